"""Most encoders' attention takes no cache. There, the ghost's key and value are zeroed as they are projected."""

import re
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..compat import children
from ..errors import UnsupportedModelError
from .cache import GhostCache
from .hooks import Args, Hooks, Kwargs, hooks_in
from .slot import Slot, without_ghost

_APART = re.compile(r"(k|v|key|value)(_proj|_lin)?")
_FUSED = re.compile(r"W?qkv(_proj)?")


def projections_of(attention: nn.Module) -> list[nn.Module]:
    """Those that make the keys and values, or none if they cannot be told."""
    for pattern, count in ((_APART, 2), (_FUSED, 1)):
        if len(found := [child for name, child in children(attention).items() if pattern.fullmatch(name)]) == count:
            return found
    return []


class SlotWithoutCache(Slot):
    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        args, kwargs = self.by_keyword(args, kwargs)
        hidden, ghost = args[0] if args else kwargs["hidden_states"], GhostCache(None, self.n)
        ghost.rows = self.n
        args, kwargs = self.with_ghost(module, args, kwargs, ghost)
        if ghost.layout is not None:
            ghost.layout.require_ghost_in_window(self.n + hidden.shape[1])
            if ghost.layout.total > len(hidden) * (self.n + hidden.shape[1]):
                raise UnsupportedModelError("under flash attention, an encoder's rows cannot be packed. Pad them.")
        return args, kwargs

    def after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        return without_ghost(output, self.n, self.n)

    def strip(self, attention: nn.Module) -> None:
        """Before every forward: an adapter takes a projection's place, and may add to its output."""
        for projection in projections_of(attention):
            if not hooks_in(projection, recurse=False):
                Strip(self.n).attach(projection)


class Strip(Hooks):
    """Takes the bias off leading rows of zeros, and so leaves a call without the ghost as it is."""

    def after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Tensor) -> Tensor:
        if args[0].ndim != 3:
            return output
        is_real = args[0][:, : self.n].any(-1, keepdim=True)
        return output * F.pad(is_real, (0, 0, 0, output.shape[1] - is_real.shape[1]), value=True)
