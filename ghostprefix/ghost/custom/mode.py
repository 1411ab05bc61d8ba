"""Give the ghost to each attention call of a user's own model, and raise for attention that cannot take it.

SDPA and `nn.MultiheadAttention` are attention. A softmax is known by its line, once judging.py has seen it: in `wrap`'s
trial run, or else as it first runs, which is too late for the ghost and so raises unless it was no attention.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...errors import UnsupportedModelError
from ...internals import SDPA, tensors_in, without_function_modes
from .. import sdpa, softmax
from ..compiler import assign, is_in_autograd_function, never_compiled_alone, pass_on, replay_traced_local
from ..kernels import attend_in_multihead
from ..slot import Args, Kwargs
from . import flaws
from .account import PASS_INPUTS, Caller, enter_verdicts, refuse
from .callers import FOREIGN, find_caller
from .judging import is_over_choices, verdicts_of
from .watcher import FUSED, MULTIHEAD_CALL, SDPA_CALL, Softmax, Watcher, declare_state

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
        self.is_trial = is_trial  # its watcher then sees everything, TorchScript too
        self.running: Any = None
        self.has_attended = self.is_checkpointed = False
        self.watcher: Watcher | None = None
        self._first_calls: set[tuple[Any, tuple[str, bool]]] = set()
        self._is_a_plain_call = False  # whether the softmax that the watcher is about to see could take the ghost
        self._is_hidden = False  # from the watcher, which must not take a known call's insides for the model's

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
            if not self.is_trial and not (hooks.n and hooks.settled.get(line, True)):  # as the user has said
                return self._hidden(pass_on, func, args, kwargs)
            if is_attention:
                return self._attend(line, func, args, kwargs, is_checkpointed)
            if softmax.is_softmax(func):
                return self._softmax(line, is_checkpointed, *softmax.arguments(*args, **kwargs))
            refuse(hooks, f"attends with {name}")
        if torch.compiler.is_dynamo_compiling() or self.watcher is None:
            return pass_on(func, args, kwargs)
        # A compiled graph calls operations by names such as "softmax.int", and was judged as it was traced.
        is_watched = not self.is_trial and "." not in name and (self.running.is_first_call or self.watcher.waiting)
        with self.watcher if is_watched else nullcontext():
            return func(*args, **kwargs)

    def _hidden(self, function: Any, *args: Any) -> Any:
        assign(self, "_is_hidden", True)
        try:
            return function(*args)
        finally:
            assign(self, "_is_hidden", False)

    def _attend(self, line: int, func: Any, args: Args, kwargs: Kwargs, is_checkpointed: bool) -> Any:
        count, log_n = self._zero_tokens(is_checkpointed)
        output = self._hidden(_attend_in_torch, count, log_n, func, args, kwargs)
        if self.running.is_first_call:
            query = args[0] if args else kwargs["query"]
            heads = int(query.shape[1:-2].numel() if func is SDPA else args[4])
            if self.is_trial and self.watcher:
                result = self.watcher.tape.view_of(tensors_in(output)[0])
                has_a_sink = func is SDPA and self._hidden(lambda: flaws.attends_to_zeros(*args, **kwargs))
                caller, operation = (
                    Caller(self.running.hooks, line, heads=heads),
                    SDPA_CALL if func is SDPA else MULTIHEAD_CALL,
                )
                self.watcher.waiting.append(
                    Softmax(caller, operation, result, flaw=flaws.HAS_A_SINK if has_a_sink else "")
                )
            else:
                self.running.hooks.note_heads(heads)
        return output

    def _softmax(self, line: int, is_checkpointed: bool, scores: Tensor, dim: int, dtype: Any) -> Tensor:
        hooks = self.running.hooks
        is_attention = hooks.sites.get((line, scores.ndim))
        if is_attention is None and (line, -scores.ndim) in hooks.sites and scores.shape[dim] == 1:
            is_attention = False
        if is_attention is None and torch.compiler.is_dynamo_compiling():
            if not _traced_scores_are_over_choices(dim):
                raise UnsupportedModelError(
                    f"{hooks.name} has a softmax in line {line} that may be attention. {PASS_INPUTS} Or call it once "
                    "before you compile it."
                )
        elif is_attention is None or self.is_trial:
            self._is_a_plain_call = True
            try:
                with nullcontext() if self.is_trial else self.watching(self.running.module):
                    return softmax.kernel(scores, dim, dtype)
            finally:
                self._is_a_plain_call = False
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
        """Return whether this method has not yet been watched as it ran, and if so, start watching."""
        call = method_name, module.training
        is_first = self.is_trial or not (call in hooks.followed or (hooks, call) in self._first_calls)
        if is_first:
            self._first_calls.add((hooks, call))
            self.watching(module)
        return is_first

    @torch.compiler.disable
    def watching(self, module: nn.Module) -> Watcher:
        """Return the `Watcher` of this call, after telling it which tensors are the module's own."""
        self.watcher = self.watcher or Watcher(self._whose_softmax, is_trial=self.is_trial)
        with without_function_modes():
            declare_state(self.watcher.tape, module)
        return self.watcher

    def _whose_softmax(self) -> Caller | None:
        line = FOREIGN if self.running is None or self._is_hidden else find_caller()[0]
        return None if line == FOREIGN else Caller(self.running.hooks, line, self._is_a_plain_call)

    def unjudged(self) -> int:
        return len(self.watcher.waiting) if self.watcher else 0

    @torch.compiler.disable
    def account_for_softmaxes(self, module: nn.Module) -> None:
        """Judge the softmaxes that have run, and raise for one in doubt, or for attention that lacks the ghost."""
        verdicts = verdicts_of(self.watcher, is_training=module.training) if self.watcher else []
        if verdicts and enter_verdicts(verdicts, is_trial=self.is_trial, is_training=module.training):
            self.has_attended = True
            count_attentions(1)

    def finish(self, module: nn.Module) -> None:
        """Account for the last softmaxes, and tell each module's hooks which of its methods were watched."""
        self.account_for_softmaxes(module)
        for hooks, call in self._first_calls:
            hooks.followed |= {call}


def _attend_in_torch(count: int, log_n: Tensor | float | None, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if func is SDPA:
        return sdpa.attend(count, log_n, *args, **kwargs) if count else sdpa.kernel(*args, **kwargs)
    return attend_in_multihead(count, log_n, args, kwargs) if count else func(*args, **kwargs)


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
def _traced_scores_are_over_choices(dim: int) -> bool:
    """Return whether a softmax that is being compiled runs over classes or experts."""
    with Watcher(lambda: None) as watcher:
        scores = replay_traced_local("scores")
    return is_over_choices(watcher.tape, scores, dim)
