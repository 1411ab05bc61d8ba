"""Write a tokenizer that puts the ghost first, exactly once, for transformers or for llama.cpp.

A post-processor, which is how tokenizers add a BOS, cannot see that a rendered chat has the ghost already, and
would make softmax_2. So the normalizer adds the ghost, and the BOS behind it, to any text that lacks it.
"""

import copy
import json
import re
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ..errors import UnsupportedModelError
from ..options import Json
from ..output.files import read_json, write_json
from ..saving.exports import TOKEN
from .expected import PLAIN_TEXTS, varied_ids

_NO_PAIRS = "a text pair would get two ghosts"


# The converter takes a vocabulary of this size for Granite's, and then prepends no token.
SIZE_WITHOUT_BOS = 49152
_PIECE = sentencepiece_model_pb2.ModelProto.SentencePiece


def save_tokenizer(original: Any, n: int, folder: Path) -> None:
    """Save a tokenizer that puts `n` ghosts first.

    It is reloaded and compared, because transformers rebuilds parts of one as it loads.
    """
    # SentencePiece puts a space before a text's first word, which the ghost in a chat would keep it from doing.
    for gap in ("", " "):
        tokenizer = with_token(original, TOKEN * n + gap)
        _save_generic(tokenizer, _prepending(tokenizer, TOKEN * n), folder)
        saved = AutoTokenizer.from_pretrained(folder)
        if varied_ids(saved) == [[len(original)] * n + ids for ids in varied_ids(original)]:
            return
    raise UnsupportedModelError("cannot export this tokenizer: with the ghost in front, it splits text differently.")


def with_token(original: Any, chat_prefix: str, chat_setup: str = "") -> Any:
    if not original.is_fast:
        raise UnsupportedModelError("cannot export this tokenizer: it has no tokenizer.json form.")
    tokenizer = copy.deepcopy(original)
    tokenizer.add_tokens([TOKEN], special_tokens=True)
    if tokenizer.convert_tokens_to_ids(TOKEN) != len(original):
        raise UnsupportedModelError(f"cannot export this tokenizer: it has {TOKEN} already, or gaps in its ids.")
    templates = tokenizer.chat_template
    # As an expression, which the template's own whitespace control cannot trim.
    prefix = chat_setup + "{{ " + json.dumps(chat_prefix) + " }}"
    if isinstance(templates, dict):
        tokenizer.chat_template = {name: prefix + template for name, template in templates.items()}
    elif templates:
        tokenizer.chat_template = prefix + templates
    return tokenizer


def _prepending(tokenizer: Any, ghosts: str) -> Json:
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["truncation"] = spec["padding"] = None
    bos = "".join(_take_leading_tokens(spec["post_processor"]))
    spec["post_processor"] = _refusing_pairs(spec["post_processor"])
    # Unless they are normalized too, added tokens cut the text up first, and every piece would get a ghost.
    for token in spec["added_tokens"]:
        token["normalized"] = True
    # Their own spellings then pass through the normalizer, and must come out as they went in.
    added = "|".join(re.escape(token["content"]) for token in spec["added_tokens"])
    start = rf"\A(?!{re.escape(TOKEN)}|(?:{added})\z)(?:{re.escape(bos)})?"
    prepend = {"type": "Replace", "pattern": {"Regex": start}, "content": ghosts + bos}
    spec["normalizer"] = {"type": "Sequence", "normalizers": [*filter(None, [spec["normalizer"]]), prepend]}
    return spec


def _refusing_pairs(processor: Json | None) -> Json:
    """Make a post-processor fail on a text pair, by naming a token that is not defined.

    The normalizer would give both texts a ghost.
    """
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    pair = [first, {"SpecialToken": {"id": _NO_PAIRS, "type_id": 0}}, second]
    refusal = {"type": "TemplateProcessing", "single": [first], "pair": pair, "special_tokens": {}}
    others = [] if processor is None else processor.get("processors", [processor])
    return {"type": "Sequence", "processors": [refusal, *others]}


def _take_leading_tokens(processor: Json | None) -> list[str]:
    """Remove from a post-processor the special tokens that it puts before the text, and return them."""
    if processor is None:
        return []
    taken = [token for inner in processor.get("processors", ()) for token in _take_leading_tokens(inner)]
    while processor.get("single") and "SpecialToken" in processor["single"][0]:
        taken.append(processor["single"].pop(0)["SpecialToken"]["id"])
    return taken


def _save_generic(tokenizer: Any, spec: Json, folder: Path) -> None:
    """Save a tokenizer as the plain class, because a model's own class would put its own normalizer back."""
    kept = ("model_max_length", "padding_side", "model_input_names", "clean_up_tokenization_spaces", "chat_template")
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    backend = Tokenizer.from_str(json.dumps(spec))
    options = {name: getattr(tokenizer, name) for name in kept}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special, **options).save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "special_tokens_map.json").unlink(missing_ok=True)
    added = {str(token["id"]): {k: v for k, v in token.items() if k != "id"} for token in spec["added_tokens"]}
    edit_config(folder, tokenizer_class="PreTrainedTokenizerFast", added_tokens_decoder=added)


def edit_config(folder: Path, **changes: Any) -> None:
    path = folder / "tokenizer_config.json"
    write_json(path, read_json(path) | changes)


def save_for_llama_cpp(original: Any, folder: Path) -> None:
    """Save a tokenizer whose BOS is the ghost.

    llama.cpp prepends nothing else, and its converter refuses a tokenizer that encodes differently.
    """
    tokenizer = with_token(original, TOKEN, "{% set bos_token = " + json.dumps(original.bos_token or "") + " %}")
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    # The converter lets a post-processor overrule `add_bos_token`. One that only trims offsets says "no", and one that
    # adds the model's own BOS says "yes" only if that is the BOS or the CLS token.
    spec = read_json(folder / "tokenizer.json")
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
    file = folder / "tokenizer.model"
    if file.exists():
        return SentencePieceProcessor(str(file)).encode(list(PLAIN_TEXTS))
    return tokenizer(list(PLAIN_TEXTS), add_special_tokens=False)["input_ids"]
