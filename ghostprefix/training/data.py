"""Read the data to train on, and set some aside to score on."""

import logging
from typing import Any

from ..data.corpus import Corpus

log = logging.getLogger(__name__)


def train_and_held_out(
    data: str | None,
    eval_data: str | None,
    tokenizer: Any,
    *,
    seq_len: int,
    eval_tokens: int,
    text_column: str | None,
    vocab_size: int,
) -> tuple[Corpus, Corpus]:
    def read(name: str | None, max_tokens: int | None = None) -> Corpus:
        corpus = Corpus.read(name, tokenizer, seq_len, text_column=text_column, max_tokens=max_tokens)
        corpus.require_vocabulary(vocab_size)
        log.info("%s", corpus.describe())
        return corpus

    return read(data).split(eval_tokens) if eval_data is None else (read(data), read(eval_data, eval_tokens))
