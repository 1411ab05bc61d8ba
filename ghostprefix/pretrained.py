"""`load`: open a model by its name, with the ghost."""

import logging
from typing import Any

from .loading.source import Source
from .options import Asked, Name, require_number
from .randomness import keeping_random_state
from .refitting.refit import refit
from .saving.installing import give_window

log = logging.getLogger(__name__)


@keeping_random_state()
def load(
    name_or_path: Name,
    *,
    n: Asked = None,
    learn_n: bool | None = None,
    window: int | None = None,
    allow_untested: bool = False,
    **kwargs: Any,
) -> Any:
    """Load a model with the ghost, whether or not it was saved with one.

    Args:
        name_or_path: A hub name, a checkpoint folder or an adapter folder.
        n: The n of softmax_n, as in `wrap`. The default is what was saved, or 1.
        learn_n: Give each head an n to train, as in `wrap`.
        window: Let each token see only this many of the last ones, so that the model's `generate` goes on past its
            context in fixed memory. A stock model is then refitted for that window.
        allow_untested: Accept a model type or custom code that has not been tested. Run `verify` on it first.
        **kwargs: Passed on to `from_pretrained`.

    Returns:
        The wrapped model, as a `PeftModel` if it has an adapter.

    Raises:
        UnsupportedModelError: The model cannot be made exactly softmax_n.
        ValueError: A name, a file or an option cannot be used.

    Example:
        >>> model = ghostprefix.load("tuned", dtype="bfloat16")
        >>> endless = ghostprefix.load("HuggingFaceTB/SmolLM2-135M", window=256)
    """
    require_number("window", window, 2)
    source = Source.open(name_or_path, **kwargs)
    if window:
        source.require_window_support(window)
    model = source.wrap(source.model(), n=n, learn_n=learn_n, allow_untested=allow_untested)
    if window and not source.saved_n:
        log.warning("The model has no ghost of its own, so it is refitted for the window.")
        refit(model, source.tokenizer(), window=window)
    elif window:
        give_window(model, window)
    return model
