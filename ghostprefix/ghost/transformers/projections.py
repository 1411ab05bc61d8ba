"""Zero the ghost's key and value as they are projected, in attention that takes no cache, as in most encoders."""

import re
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import UnsupportedModelError
from ..hooks import Hooks, hooks_in
from ..slot import Args, GhostCache, Kwargs
from .attention import AttentionHooks
from .fast.flash import FlashCache

_APART = re.compile(r"(k|v|key|value)(_proj|_lin)?")
_FUSED = re.compile(r"W?qkv(_proj)?")


def projections_of(attention: nn.Module) -> list[nn.Module]:
    """Return the linear maps that make the keys and values, or none if they cannot be told."""
    for pattern, count in ((_APART, 2), (_FUSED, 1)):
        found = [child for name, child in attention._modules.items() if child is not None and pattern.fullmatch(name)]
        if len(found) == count:
            return found
    return []


class CachelessAttentionHooks(AttentionHooks):
    def before(self, attention: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        args, kwargs = super().before(attention, args, kwargs)
        ghost = kwargs.pop(self.cache_name, None)
        if isinstance(ghost, FlashCache):
            batch, length = (args[0] if args else kwargs["hidden_states"]).shape[:2]
            ghost.require_ghost_in_window(length)
            if ghost.total > batch * length:
                raise UnsupportedModelError("under flash attention, an encoder's rows cannot be packed. Pad them.")
        return args, kwargs

    def reveal(self, attention: nn.Module, hidden: Tensor, kwargs: Kwargs, ghost: GhostCache) -> None:
        ghost.rows = self.n  # even for a lone token: the keys come from these rows
        super().reveal(attention, hidden, kwargs, ghost)

    def after(self, attention: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        if self.enters_at_the_kernel(attention, args, kwargs):
            return None
        ghost = GhostCache(None, self.n, self.n)
        ghost.was_used = True
        return super().after(attention, args, {self.cache_name: ghost}, output)

    def hook_projections(self, attention: nn.Module) -> None:
        """Put hooks on the key and value projections.

        This runs before every forward, because an adapter may have replaced one.
        """
        for projection in projections_of(attention):
            if not hooks_in(projection, recurse=False):
                ZeroGhostRows(self.n).attach(projection)


class ZeroGhostRows(Hooks):
    """Takes the bias off leading rows of zeros, and so leaves a call without the ghost as it is."""

    # `quantize_dynamic` moves a linear map's hooks to its replacement, and forgets that they take keywords.
    def _before(self, module: nn.Module, *call: Any) -> None:
        return None

    def _after(self, module: nn.Module, *call: Any) -> Any:
        return super()._after(module, call[0], {}, call[-1])

    def after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Tensor) -> Tensor:
        if args[0].ndim != 3:
            return output
        is_real = args[0][:, : self.n].any(-1, keepdim=True)
        return output * F.pad(is_real, (0, 0, 0, output.shape[1] - is_real.shape[1]), value=True)
