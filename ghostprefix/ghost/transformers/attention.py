"""The hooks that `wrap` puts on attention: slot.py, for any n and any back end, with the shortcuts in fast/."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers import EncoderDecoderCache

from ...errors import UnsupportedModelError
from ...internals import Function
from .. import subclass
from ..hooks import Hooks
from ..kernels import AtTheKernel
from ..learned import LEARNED
from ..slot import Args, GhostCache, Kwargs, ZeroToken
from . import weighting
from .backends import backend_of, kind_of
from .fast import flash, flex
from .fast.cache import CopyFreeCache
from .fast.memo import once_a_forward


class AttentionHooks(ZeroToken, Hooks):
    """Adds `n` zero tokens. If n is learned or not whole, it adds one, whose score is ln n."""

    log_n: float | None = None
    learns = False

    def __init__(self, n: float, *, learns: bool, parameters: list[str], cache_name: str) -> None:
        Hooks.__init__(self, n)
        ZeroToken.__init__(self, n if isinstance(n, int) and not learns else 1, cache_name)
        if learns or n != self.n:
            self.log_n, self.learns = math.log(n), learns
        self.positions = parameters

    def before(self, attention: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if len(args) > 1:
            args, kwargs = args[:1], dict(zip(list(self.positions)[1:], args[1:], strict=False), **kwargs)
        if self.enters_at_the_kernel(attention, args, kwargs):
            return args, kwargs
        cache = kwargs.get(self.cache_name)
        if isinstance(cache, EncoderDecoderCache):  # some BERTs' decoders make one
            kwargs[self.cache_name] = cache.self_attention_cache
        return super().before(attention, args, kwargs)

    def attach(self, attention: nn.Module) -> None:
        super().attach(attention)
        if self.log_n is not None:
            subclass.extend(attention)

    def enters_at_the_kernel(self, attention: nn.Module, args: Args, kwargs: Kwargs) -> bool:
        """Return whether this call gets its ghost at the SDPA kernel, and not through the mask.

        A lone token takes the mask, which spares it a wider copy of the whole cache, unless a new mask would cost it a
        GPU's flash kernel.
        """
        if self.log_n is None or backend_of(attention) != "sdpa" or kwargs.get("output_attentions"):
            return False
        hidden = args[0] if args else kwargs["hidden_states"]
        is_lone = bool(self.cache_name) and hidden.shape[1] == 1
        takes_a_mask = is_lone and (hidden.is_cpu or kwargs.get("attention_mask") is not None)
        return not takes_a_mask and subclass.is_extended(attention)

    def around(self, attention: nn.Module, method: Function, args: Args, kwargs: Kwargs) -> Any:
        is_on = method.__name__ == "forward" and not (self.pauses and self.is_paused())
        if not is_on or not self.enters_at_the_kernel(attention, args, kwargs):
            return method(attention, *args, **kwargs)
        mode = AtTheKernel(1, self.log_n_in(attention))
        with mode:
            output = method(attention, *args, **kwargs)
        if not mode.was_reached:
            raise UnsupportedModelError(
                f"{type(attention).__name__} did not call SDPA, where this n goes in. Use attn_implementation='eager'."
            )
        return output

    def log_n_in(self, attention: nn.Module) -> Any:
        if not self.learns:
            return self.log_n
        own = getattr(attention, LEARNED)
        frozen = None if self.state is None else self.state.frozen_log_n(self.index)
        return own if frozen is None else frozen.to(own.device)

    def reveal(self, attention: nn.Module, hidden: Tensor, kwargs: Kwargs, ghost: GhostCache) -> None:
        if "Paged" in type(ghost.cache).__name__:
            raise UnsupportedModelError(
                "a paged cache has no place for the ghost. Use `generate`, not `generate_batch`."
            )
        backend = backend_of(attention)
        if self.log_n is not None:
            kwargs["attention_mask"] = weighting.float_mask(attention, hidden, kwargs, ghost)
        if kind_of(backend) == "flash":
            kwargs[self.cache_name] = flash.reveal(attention, hidden, kwargs, ghost)
            return
        mask = kwargs.get("attention_mask")
        if isinstance(mask, BlockMask):
            kwargs["attention_mask"] = once_a_forward(flex.with_ghost, mask, ghost.keys, ghost.rows)
        elif mask is not None:
            self._reveal_in_dense_mask(attention, hidden, kwargs, ghost, is_sdpa=backend == "sdpa")
        if ghost.cache is not None:
            kwargs[self.cache_name] = CopyFreeCache(ghost.cache, ghost.rows, ghost.keys)

    def _reveal_in_dense_mask(
        self, attention: nn.Module, hidden: Tensor, kwargs: Kwargs, ghost: GhostCache, *, is_sdpa: bool
    ) -> None:
        is_at_risk = is_sdpa and self.cache_name and ghost.rows and _has_tail_bug(hidden.device)
        if needs_filler := is_at_risk and (hidden.shape[1] + ghost.rows) % 32 == 1:
            ghost.rows = ghost.keys = self.n + 1  # one more zero token, which nobody sees
        super().reveal(attention, hidden, kwargs, ghost)
        mask = kwargs["attention_mask"]
        if needs_filler:
            mask[..., 0] = torch.finfo(mask.dtype).min if mask.is_floating_point() else 0
        if self.log_n is not None:
            kwargs["attention_mask"] = weighting.weighted(mask, self.log_n_in(attention), ghost.keys - 1)

    def after(self, attention: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        ghost = kwargs.get(self.cache_name)
        if not isinstance(ghost, GhostCache):
            if self.enters_at_the_kernel(attention, args, kwargs):
                return None
            raise UnsupportedModelError("attention lost one of its hooks. Call `ghostprefix.wrap` again.")
        weights = None if isinstance(output, Tensor) or len(output) < 2 else output[1]
        if weights is not None and not torch.compiler.is_compiling():
            # transformers 4 records them before any hook runs, so the guard trims its copy.
            weights.ghosts = ghost.rows, ghost.keys
        return super().after(attention, args, kwargs, output)


@torch.compiler.assume_constant_result
def _has_tail_bug(device: torch.device) -> bool:
    """Return whether this device's attention kernel has a known fault that the ghost could meet.

    The memory-efficient kernel misreads the mask for a last block of one query, if heads share their keys.
    https://github.com/pytorch/pytorch/issues/191937
    """
    return device.type == "cuda" and torch.__version__ < "2.14.0"
