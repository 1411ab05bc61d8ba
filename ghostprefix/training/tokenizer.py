"""Train a SentencePiece tokenizer of LLaMA's kind."""

import io
from collections.abc import Iterable
from pathlib import Path

import sentencepiece

from ..errors import InputError, first_line
from ..output.files import write_json


def save_sentencepiece(lines: Iterable[str], vocab_size: int, folder: Path) -> None:
    """Train a tokenizer, and save it in `folder`.

    The vocabulary is smaller than asked if the text is too short to fill it.
    """
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=2**16,
            num_threads=1,  # for the same result every time
            minloglevel=2,
        )
    except RuntimeError as error:
        raise InputError(f"cannot train a tokenizer: {first_line(error).rpartition('] ')[2]}") from error
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    write_json(folder / "tokenizer_config.json", config)
