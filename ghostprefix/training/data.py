"""Read the data to train on, and set some aside to score on."""

import logging
from typing import Any

from ..data.corpus import Corpus

log = logging.getLogger(__name__)


def read_for_model(
    name: str | None,
    tokenizer: Any,
    *,
    seq_len: int,
    text_column: str | None,
    vocab_size: int,
    max_tokens: int | None = None,
) -> Corpus:
    corpus = Corpus.read(name, tokenizer, seq_len, text_column=text_column, max_tokens=max_tokens)
    corpus.require_vocabulary(vocab_size)
    log.info("%s", corpus.describe())
    return corpus


def train_and_held_out(
    data: str | None, eval_data: str | None, tokenizer: Any, *, eval_tokens: int, **reading: Any
) -> tuple[Corpus, Corpus]:
    corpus = read_for_model(data, tokenizer, **reading)
    if eval_data is None:
        return corpus.split(eval_tokens)
    return corpus, read_for_model(eval_data, tokenizer, max_tokens=eval_tokens, **reading)
