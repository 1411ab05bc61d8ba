"""Give the ghost to each attention call of a user's own model, and raise for attention that cannot take it.

SDPA and `nn.MultiheadAttention` are attention. A softmax is known by its line, once flow.py has judged it: in `wrap`'s
trial run, or else as it first runs, which is too late for the ghost and so raises if it was attention.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...errors import UnsupportedModelError
from ...internals import SDPA, without_function_modes
from .. import sdpa, softmax
from ..compiler import assign, is_in_autograd_function, never_compiled_alone, pass_on, replay_traced_local
from ..kernels import attend_in_multihead
from ..slot import Args, Kwargs
from .callers import FOREIGN, find_caller
from .flow import FUSED, Flow, Softmax, weights_in

Site = tuple[int, int]  # of a softmax within a module: its line, and the number of its axes
ADVICE = "Have it call F.softmax or F.scaled_dot_product_attention, from Python."
PASS_INPUTS = "Pass `wrap` example inputs that run it, as `ghostprefix.wrap(model, inputs=(x,))`."
_attentions = [0]


class Running(NamedTuple):
    """The innermost method of a wrapped module that is running."""

    module: nn.Module
    hooks: Any
    is_in_autograd_function: bool
    is_first_call: bool


class GhostMode(TorchFunctionMode):
    def __init__(self, *, is_trial: bool) -> None:
        super().__init__()
        self.is_trial = is_trial  # its flow then sees everything, TorchScript too
        self.running: Any = None
        self.has_attended = self.is_checkpointed = False
        self.flow: Flow | None = None
        self._first_calls: set[tuple[Any, tuple[str, bool]]] = set()
        self._site: Site | None = None  # of the softmax that the flow is about to see
        self._is_hidden = False  # from the flow, which must not take the ghost's own calls for the model's

    @never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.running is None:
            return func(*args, **kwargs)
        hooks, name = self.running.hooks, getattr(func, "__name__", "")
        is_attention = func is SDPA or func is F.multi_head_attention_forward
        if is_attention or softmax.is_softmax(func) or _is_another_kernel(name):
            if is_in_autograd_function():
                self.is_checkpointed = True
            line, is_checkpointed = find_caller()
            if line == FOREIGN or (hooks.pauses and hooks.is_paused()):
                return pass_on(func, args, kwargs)
            if is_attention:
                return self._attend(func, args, kwargs, is_checkpointed)
            if softmax.is_softmax(func):
                return self._softmax(line, is_checkpointed, *softmax.arguments(*args, **kwargs))
            refuse(hooks, f"attends with {name}")
        if torch.compiler.is_dynamo_compiling() or self.flow is None or self.is_trial:
            return pass_on(func, args, kwargs)
        # A compiled graph calls operations by names such as "softmax.int", and was judged as it was traced.
        is_followed = "." not in name and (self.running.is_first_call or self.flow.has_softmax_in((args, kwargs)))
        with self.flow if is_followed else nullcontext():
            return func(*args, **kwargs)

    def _attend(self, func: Any, args: Args, kwargs: Kwargs, is_checkpointed: bool) -> Any:
        count, log_n = self._zero_tokens(is_checkpointed)
        if self.running.is_first_call:
            query = args[0] if args else kwargs["query"]
            self.running.hooks.note_heads(int(query.shape[1:-2].numel() if func is SDPA else args[4]))
        assign(self, "_is_hidden", True)
        try:
            if func is SDPA:
                return sdpa.attend(count, log_n, *args, **kwargs) if count else sdpa.kernel(*args, **kwargs)
            return attend_in_multihead(count, log_n, args, kwargs) if count else func(*args, **kwargs)
        finally:
            assign(self, "_is_hidden", False)

    def _softmax(self, line: int, is_checkpointed: bool, scores: Tensor, dim: int, dtype: Any) -> Tensor:
        hooks, site = self.running.hooks, (line, scores.ndim)
        is_attention = hooks.sites.get(site)
        if is_attention is None and torch.compiler.is_dynamo_compiling():
            if not _traced_scores_are_from_a_weight(dim):
                raise UnsupportedModelError(
                    f"{hooks.name} has a softmax in line {line} that may be attention. {PASS_INPUTS} Or call it once "
                    "before you compile it."
                )
        elif is_attention is None or self.is_trial:
            self._site = site
            try:
                with nullcontext() if self.is_trial else self.following(self.running.module):
                    return softmax.kernel(scores, dim, dtype)
            finally:
                self._site = None
        elif is_attention:
            count, log_n = self._zero_tokens(is_checkpointed)
            if count:
                return softmax.attend(count, log_n, scores, dim, dtype)
        return softmax.kernel(scores, dim, dtype)

    def _zero_tokens(self, is_checkpointed: bool) -> tuple[int, Tensor | float | None]:
        """Return how many zero tokens the running module's attention gets, and their score."""
        module, hooks, was_in_autograd_function, _ = self.running
        assign(self, "has_attended", True)
        count_attentions(1)
        # The compiler keeps the ghost in a checkpoint's second run, and a trial cannot know whether it will be used.
        may_run_again = (
            is_checkpointed and torch.is_grad_enabled() and not (torch.compiler.is_compiling() or self.is_trial)
        )
        if may_run_again or (is_in_autograd_function() and not was_in_autograd_function):
            raise UnsupportedModelError(
                f"{hooks.name} checkpoints a plain function, whose second run would lack the ghost. "
                "Checkpoint a module, or one of its methods."
            )
        if hooks.tokens is None:
            raise UnsupportedModelError(
                f"{hooks.name} attends now, and did not on the `inputs` that `wrap` was given, so it has no n."
            )
        return hooks.tokens.count, hooks.tokens.log_n_in(module)

    def begin_first_call(self, module: nn.Module, hooks: Any, method_name: str) -> bool:
        """Return whether the flow has not yet watched this method run, and if so, start watching."""
        call = method_name, module.training
        is_first = self.is_trial or not (call in hooks.followed or (hooks, call) in self._first_calls)
        if is_first:
            self._first_calls.add((hooks, call))
            self.following(module)
        return is_first

    @torch.compiler.disable
    def following(self, module: nn.Module) -> Flow:
        """Return the `Flow` that watches this call, after telling it which tensors are the module's weights."""
        self.flow = self.flow or Flow(self._whose_softmax, spares_parameters=self.is_trial)
        with without_function_modes():
            self.flow.add_weights(weights_in(module))
        return self.flow

    def _whose_softmax(self) -> tuple[Any, Site | None] | None:
        is_ours = self.running is not None and not self._is_hidden and find_caller()[0] != FOREIGN
        return (self.running.hooks, self._site) if is_ours else None

    def check_softmaxes(self) -> None:
        """Raise if the flow has found attention that cannot have the ghost, or that has just run without it."""
        for found in self.flow.softmaxes if self.flow else ():
            if found.is_attention and not found.was_checked:
                self._check(found)
                found.was_checked = self.has_attended = True
                count_attentions(1)

    @torch.compiler.disable
    def _check(self, attention: Softmax) -> None:
        hooks, site = attention.caller
        if site is None:
            refuse(hooks, f"attends by `{attention.operation.strip('_')}`")
        if attention.is_shifted:
            raise UnsupportedModelError(
                f"{hooks.name} subtracts the largest score before its softmax in line {site[0]}, which would shift "
                "the scores against the ghost's. Delete that step: softmax does it by itself."
            )
        if not self.is_trial:
            raise UnsupportedModelError(f"{hooks.name} attends by hand, in line {site[0]}. {PASS_INPUTS}")

    def finish(self) -> None:
        """Tell each module's hooks which of its methods were followed, and which of its softmaxes are attention."""
        self.check_softmaxes()
        for hooks, call in self._first_calls:
            hooks.followed |= {call}
        judged = [found for found in self.flow.softmaxes if found.caller[1]] if self.flow else []
        for found in sorted(judged, key=lambda found: not found.is_attention):
            hooks, site = found.caller
            if hooks.sites.get(site) and not found.is_over_activations:
                raise UnsupportedModelError(
                    f"{hooks.name} uses the softmax in line {site[0]} both for attention and for something else, such "
                    "as routing. Give each a line of its own."
                )
            hooks.sites = {site: False, **hooks.sites} | ({site: True} if found.is_attention else {})
            if found.is_attention:
                hooks.note_heads(found.heads)


def refuse(hooks: Any, what_it_does: str) -> NoReturn:
    raise UnsupportedModelError(f"{hooks.name} {what_it_does}, out of the ghost's reach. {ADVICE}")


@torch.compiler.assume_constant_result
def count_attentions(more: int) -> int:
    """Add to the count of attention calls, and return it. It is global, as the compiler forgets other state."""
    _attentions[0] += more
    return _attentions[0]


@torch.compiler.assume_constant_result
def _is_another_kernel(name: str) -> bool:
    is_from_a_graph = name.lstrip("_").startswith(("scaled_dot_product", "safe_softmax")) and "." in name
    return bool(FUSED.search(name)) and not is_from_a_graph


@torch.compiler.assume_constant_result
def _traced_scores_are_from_a_weight(dim: int) -> bool:
    """Return whether a softmax that is being compiled runs over an axis that came from a weight, as a router's does."""
    with Flow(lambda: None) as flow:
        return flow.is_from_a_weight(replay_traced_local("scores"), dim)
