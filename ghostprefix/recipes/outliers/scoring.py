"""Perplexity alone, which is all that an int8 graph shows."""

import logging
from collections.abc import Callable
from typing import Any

from ...data.corpus import Corpus
from ...errors import InputError
from ...models import engine
from ...models.evaluation import evaluating, perplexity, perplexity_of
from ...models.loading import LoadOptions
from ...models.source import Source
from ...output.files import json_ready

log = logging.getLogger(__name__)


def scores(sources: list[Source], loading: LoadOptions, read: Callable[..., Corpus]) -> list[dict[str, Any]]:
    """Return each model's perplexity. An int8 folder on its own is scored beside its source."""
    if len(sources) == 1:
        try:
            sources = [loading.open((record := _record(sources[0])).get("location", record["model"])), *sources]
        except InputError as error:
            log.warning("It is scored without its source, which you can name before it: %s", error)
    results = []
    for source in sources:
        corpus = read(source.tokenizer(), *(each.context for each in sources))
        corpus.require_vocabulary(source.vocab_size)
        if source.is_int8:
            n = _record(source)["n"]
            score = perplexity_of(source.in_its_engine().logits, corpus.batches_to_score(1))
        else:
            with evaluating(model := loading.model(source, n=(n := source.saved_n), default_dtype=loading.fast_dtype)):
                score = perplexity(model, corpus.batches_to_score(1))
        results.append({"name": source.name, "n": json_ready(n), "tokens": corpus.tokens, "perplexity": score})
        results[-1]["data"] = corpus.summary()
    return results


def _record(source: Source) -> dict[str, Any]:
    file = source.file(engine.RECORD_FILE)
    assert file is not None
    return engine.read_record(file)
