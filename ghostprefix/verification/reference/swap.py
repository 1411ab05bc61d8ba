"""Swap the softmax inside a model's own attention, which keeps its scaling, capping and masks."""

import inspect
import re
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...internals import SDPA, multihead_in_the_open, overriding
from .softmax import sdpa_written_out, softmax_n

# Gets the attention module's name, its scores and its weights.
Observer = Callable[[str, Tensor, Tensor], None]
# One n for all, or one for each attention module. There, a tensor is ln n for each head.
Counts = float | Mapping[nn.Module, float | Tensor]
SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax)
# Where a model of one's own makes a call: the module's name, and the lines that lead from its method to the call.
Site = tuple[str, tuple[int, ...]]
# Gets a site, its weights and their axis, and returns the weights to go on with.
Change = Callable[[Site, Tensor, int], Tensor]
_LIBRARIES = (str(Path(__file__).parents[2]), str(Path(torch.__file__).parent))


class _Swap(TorchFunctionMode):
    """Computes explicit softmax_n in a transformers model's attention."""

    def __init__(self, attentions: dict[str, nn.Module], n: Counts, observer: Observer | None) -> None:
        super().__init__()
        self.n, self.observer = n, observer
        self.names = {module: name for name, module in attentions.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is SDPA:
            return sdpa_written_out(self._softmax, *args, **kwargs)
        if func in SOFTMAXES and self._is_attention(args[0] if args else kwargs["input"]):
            return self._softmax(*args, **kwargs)
        return func(*args, **kwargs)

    def _is_attention(self, scores: Tensor) -> bool:
        # Scores are [B, H, Q, K], or [B * H, Q, K] inside attention. Routers have fewer axes.
        return scores.ndim >= (3 if self._callers() else 4)

    def _callers(self) -> list[nn.Module]:
        """Return the attentions that are running, innermost first. A method may be called without its hooks."""
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe()))
        return [owner for owner in owners if isinstance(owner, nn.Module) and owner in self.names]

    def _softmax(self, input: Tensor, dim: Any = -1, dtype: torch.dtype | None = None, **others: Any) -> Tensor:
        n: Any = self.n
        scores, callers = input, self._callers()
        dim = others.get("axis", int(scores.ndim not in (0, 1, 3)) if dim is None else dim)
        if isinstance(n, Mapping):
            n = next((n[module] for module in callers if module in n), 0)
        if isinstance(n, Tensor):
            heads = scores.shape[1:-2]
            n = n.exp().view(() if n.numel() == 1 else (*(heads if heads.numel() == n.numel() else [-1]), 1, 1))
        if isinstance(n, Tensor) or n:
            weights = softmax_n(scores.to(dtype or scores.dtype), dim, n)
        else:
            weights = scores.softmax(dim, dtype=dtype)
        if self.observer:
            self.observer(self.names[callers[0]] if callers else "", scores.movedim(dim, -1), weights.movedim(dim, -1))
        return self._changed(weights, dim)

    def _changed(self, weights: Tensor, dim: int) -> Tensor:
        return weights


class SwapInOwnModel(_Swap):
    """Computes explicit softmax_n in the calls that `modules` make, unless their site is to stay `stock`.

    That goes for torch's attention functions, and for the softmaxes at the sites `by_hand`, or with None for all.
    """

    def __init__(
        self,
        model: nn.Module,
        modules: dict[str, nn.Module],
        n: Counts,
        *,
        by_hand: Collection[Site] | None = (),
        stock: Collection[Site] = (),
        observer: Observer | None = None,
        change: Change | None = None,
    ) -> None:
        super().__init__(modules, n, observer)
        self.model, self.by_hand, self.stock, self.change = model, by_hand, stock, change
        self.kernel_sites: set[Site] = set()
        self._heads = 0  # of the `nn.MultiheadAttention` that is running, which folds them into the batch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_a_kernel = func is SDPA or func is F.multi_head_attention_forward
        if is_a_kernel or func in SOFTMAXES:
            site = self.site()
            if site is None or site in self.stock:
                return func(*args, **kwargs or {})
            self.kernel_sites.update([site] if is_a_kernel else ())
        if func is F.multi_head_attention_forward:
            with self, ExitStack() as undo:
                undo.callback(setattr, self, "_heads", 0)
                self._heads = args[4]
                return multihead_in_the_open(*args, **kwargs)
        if self._heads and func in SOFTMAXES:
            return self._softmax(args[0].unflatten(0, (-1, self._heads))).flatten(0, 1)
        return super().__torch_function__(func, types, args, kwargs)

    def _is_attention(self, scores: Tensor) -> bool:
        return self.by_hand is None or self.site() in self.by_hand

    def _changed(self, weights: Tensor, dim: int) -> Tensor:
        site = self.site()
        return self.change(site, weights, dim) if self.change and site else weights

    def _callers(self) -> list[nn.Module]:
        site = self.site()
        assert site is not None
        path = site[0].split(".") if site[0] else []
        return [self.model.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]

    def site(self) -> Site | None:
        """Return where the present call is made, or None if that is in another model, such as a teacher."""
        lines = []
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            code = frame.f_code
            lines += [] if code.co_filename.startswith(_LIBRARIES) else [line]
            owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if isinstance(owner, nn.Module) and hasattr(type(owner), code.co_name):
                is_torchs_plumbing = not lines and not isinstance(owner, nn.MultiheadAttention)
                if owner in self.names and not is_torchs_plumbing:
                    return self.names[owner], tuple(lines)
                if owner not in self.names and any(True for _ in owner.parameters()):
                    return None
        return "", tuple(lines)


@contextmanager
def implementation(model: nn.Module, **choices: str) -> Iterator[None]:
    """Choose back ends for the block, such as `attn="eager"` and `experts="eager"`."""
    configs = {id(m.config): m.config for m in model.modules() if "config" in vars(m)}
    # The public setter refuses to change some back ends.
    fields = {f"_{kind}_implementation_internal": choice for kind, choice in choices.items()}
    with ExitStack() as undo:
        for config in configs.values():
            undo.enter_context(overriding(config, **{name: fields[name] for name in fields if hasattr(config, name)}))
        yield


@contextmanager
def explicit_softmax(
    model: nn.Module, n: Counts = 1, observer: Observer | None = None, *, backend: str = "eager"
) -> Iterator[None]:
    """Make a transformers model attend with explicit softmax_n inside the block. With `n=0` it is only observed."""
    named = {name: each for name, each in model.named_modules() if re.search("Attention|Attn|MLA", type(each).__name__)}
    with implementation(model, attn=backend), _Swap(named, n, observer):
        yield
