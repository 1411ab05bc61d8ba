"""Make the `generate` of a model with a window work in fixed memory, by overriding methods on that model alone."""

import copy
import weakref
from functools import partial
from typing import Any

from torch import Tensor
from transformers import DynamicCache, NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor
from transformers.cache_utils import DynamicSlidingWindowLayer

from ...internals import Function
from ..refit import WINDOW
from ..slot import Kwargs
from .anatomy import cache_name_of


class Override:
    """Stands in for a method of one model. It can be copied and pickled with that model, and does not keep it alive."""

    def __init__(self, model: Any, name: str) -> None:
        self.model, self.name = weakref.ref(model), name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model()
        return OVERRIDES[self.name](partial(getattr(type(model), self.name), model), model, *args, **kwargs)

    def __reduce__(self) -> Any:
        return Override, (self.model(), self.name)


def _prepare_cache(original: Function, model: Any, generation_config: Any, model_kwargs: Kwargs, *args: Any) -> None:
    """Give `generate` a cache that slides. The config is its own copy."""
    generation_config.use_cache = True
    if generation_config.cache_implementation != "offloaded":  # the others are as long as the whole text
        generation_config.cache_implementation = None
    original(generation_config, model_kwargs, *args)
    cache = model_kwargs[cache_name_of(model) or ""]
    # An assistant's cache has to roll back, and has been told so already.
    if type(cache) is DynamicCache and not cache.get_seq_length() and not generation_config.is_assistant:
        count = len(DynamicCache(config=model.config).layers)
        cache.layers = [DynamicSlidingWindowLayer(sliding_window=getattr(model, WINDOW)) for _ in range(count)]


def _get_processors(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Have the processors that punish repetition count only the tokens in the window."""
    processors = original(*args, **kwargs)
    for index, processor in enumerate(processors):
        if isinstance(processor, RepetitionPenaltyLogitsProcessor | NoRepeatNGramLogitsProcessor):
            processors[index] = partial(_on_the_last_tokens, processor, getattr(model, WINDOW))
    return processors


def _on_the_last_tokens(processor: Any, window: int, input_ids: Tensor, scores: Tensor) -> Tensor:
    gone, ignored = max(input_ids.shape[1] - window, 0), getattr(processor, "prompt_ignore_length", None)
    if ignored is not None:  # a number, or each row's padding
        processor = copy.copy(processor)
        processor.prompt_ignore_length = (ignored - gone) * (ignored > gone)
    return processor(input_ids[:, gone:], scores)


def _get_criteria(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Drop the warning that a text has passed the context, which is what a window is for."""
    criteria = original(*args, **kwargs)
    for criterion in criteria:
        if hasattr(criterion, "max_position_embeddings"):
            criterion.max_position_embeddings = None
    return criteria


OVERRIDES: dict[str, Function] = {
    "_prepare_cache_for_generation": _prepare_cache,
    "_get_logits_processor": _get_processors,
    "_get_stopping_criteria": _get_criteria,
}
