"""Make transformers' `generate` work in fixed memory under a window, and refuse what has no place for the ghost."""

import copy
from functools import partial
from typing import Any

from torch import Tensor
from transformers import DynamicCache, NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor
from transformers.cache_utils import DynamicSlidingWindowLayer

from ...errors import UnsupportedModelError
from ...ghost import cache_name_of, window_of
from ...options import Json
from ..state import needs_hooks
from . import Method


def start_batching(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Refuse continuous batching now. Its own thread would only log the refusal, and return empty texts."""
    if needs_hooks(model):
        raise UnsupportedModelError("continuous batching has a paged cache, with no place for the ghost. Turn it off.")
    return original(model, *args, **kwargs)


def prepare_cache(
    original: Method, model: Any, /, generation_config: Any, model_kwargs: Json, *args: Any, **kwargs: Any
) -> Any:
    """Give a model with a window a cache that slides. The config is `generate`'s own copy."""
    window = window_of(model)
    if window is None:
        return original(model, generation_config, model_kwargs, *args, **kwargs)
    generation_config.use_cache = True
    if generation_config.cache_implementation != "offloaded":  # the others are as long as the whole text
        generation_config.cache_implementation = None
    original(model, generation_config, model_kwargs, *args, **kwargs)
    cache = model_kwargs[cache_name_of(model) or ""]
    # An assistant's cache has to roll back, and has been told so already.
    if type(cache) is DynamicCache and not cache.get_seq_length() and not generation_config.is_assistant:
        count = len(DynamicCache(config=model.config).layers)
        cache.layers = [DynamicSlidingWindowLayer(sliding_window=window) for _ in range(count)]


def get_processors(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Have the processors that punish repetition count only the tokens in the window."""
    processors, window = original(model, *args, **kwargs), window_of(model)
    for index, processor in enumerate(processors):
        if window and isinstance(processor, RepetitionPenaltyLogitsProcessor | NoRepeatNGramLogitsProcessor):
            processors[index] = partial(_on_the_last_tokens, processor, window)
    return processors


def _on_the_last_tokens(processor: Any, window: int, input_ids: Tensor, scores: Tensor) -> Tensor:
    gone, ignored = max(input_ids.shape[1] - window, 0), getattr(processor, "prompt_ignore_length", None)
    if ignored is not None:  # a number, or each row's padding
        processor = copy.copy(processor)
        processor.prompt_ignore_length = (ignored - gone) * (ignored > gone)
    return processor(input_ids[:, gone:], scores)


def get_criteria(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Drop the warning that a text has passed the context, which is what a window is for."""
    criteria = original(model, *args, **kwargs)
    for criterion in criteria if window_of(model) else ():
        if hasattr(criterion, "max_position_embeddings"):
            criterion.max_position_embeddings = None
    return criteria
