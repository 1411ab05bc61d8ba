"""What llama.cpp's converter needs of a tokenizer, beyond what transformers saves."""

import json
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from ...output.files import write_json
from ...wrapping.token_export import TOKEN
from .expected import PLAIN_TEXTS
from .tokenizer import edit_config, with_token

# The converter takes a vocabulary of this size for Granite's, and then prepends no token.
SIZE_WITHOUT_BOS = 49152
_PIECE = sentencepiece_model_pb2.ModelProto.SentencePiece


def save_for_llama_cpp(original: Any, folder: Path) -> None:
    """Save a tokenizer whose BOS is the ghost.

    llama.cpp prepends nothing else, and its converter refuses a tokenizer that encodes differently.
    """
    tokenizer = with_token(original, TOKEN, "{% set bos_token = " + json.dumps(original.bos_token or "") + " %}")
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    # The converter lets a post-processor overrule `add_bos_token`. One that only trims offsets says "no", and one that
    # adds the model's own BOS says "yes" only if that is the BOS or the CLS token.
    spec = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    steps = (spec["post_processor"] or {}).get("processors", [spec["post_processor"]])
    spec["post_processor"] = next((step for step in steps if step and step["type"] != "ByteLevel"), None)
    write_json(folder / "tokenizer.json", spec)
    own_bos = {"cls_token": original.bos_token} if original.bos_token else {}
    edit_config(folder, bos_token=TOKEN, add_bos_token=True, **own_bos)
    save_sentencepiece_model(tokenizer, folder)


def save_sentencepiece_model(tokenizer: Any, folder: Path) -> None:
    """Write `tokenizer.model` for a SentencePiece tokenizer.

    Without `tokenizer.model`, the converter scores all pieces alike, and llama.cpp splits words differently.
    transformers does not keep that file, so it is built again: a piece scores the higher, the earlier it is merged.
    """
    bpe = json.loads(tokenizer.backend_tokenizer.to_str())["model"] if tokenizer.is_fast else {}
    if bpe.get("type") != "BPE" or not bpe["byte_fallback"]:
        return
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.name, model.normalizer_spec.remove_extra_whitespaces = "identity", False
    model.normalizer_spec.add_dummy_prefix = tokenizer.tokenize("a")[0].startswith("▁")
    kinds = {f"<0x{byte:02X}>": _PIECE.BYTE for byte in range(256)}
    added = tokenizer.added_tokens_decoder.values()
    kinds |= {token.content: _PIECE.CONTROL if token.special else _PIECE.USER_DEFINED for token in added}
    kinds[bpe["unk_token"] or tokenizer.unk_token] = _PIECE.UNKNOWN
    for piece in tokenizer.convert_ids_to_tokens(range(len(tokenizer))):
        model.pieces.add(piece=piece, score=-ranks.get(piece, len(bpe["merges"])), type=kinds.get(piece, _PIECE.NORMAL))
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    if not model.normalizer_spec.add_dummy_prefix:
        edit_config(folder, add_prefix_space=False)


def plain_ids(folder: Path, tokenizer: Any) -> list[list[int]]:
    """Return the plain texts' ids, without special tokens, from the file that the converter reads."""
    if (file := folder / "tokenizer.model").exists():
        return SentencePieceProcessor(str(file)).encode(list(PLAIN_TEXTS))
    return tokenizer(list(PLAIN_TEXTS), add_special_tokens=False)["input_ids"]
