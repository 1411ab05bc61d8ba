"""Tell which kind of attention back end a model runs on."""

from torch import nn

from ..compat import attention_backend
from ..errors import UnsupportedModelError


def kind_of(implementation: str | None) -> str:
    """Return "dense", "flex" or "flash", and refuse any other."""
    if implementation in (None, "eager", "sdpa"):
        return "dense"
    if implementation == "flex_attention":
        return "flex"
    if implementation and "flash" in implementation and "paged" not in implementation:
        return "flash"
    raise UnsupportedModelError(
        f"the ghost is not known to be exact under attn_implementation={implementation!r}. "
        "Use 'sdpa', 'eager', 'flex_attention' or flash attention."
    )


def backend_of(attention: nn.Module) -> str | None:
    config = getattr(attention, "config", None)
    return None if config is None else attention_backend(config)
