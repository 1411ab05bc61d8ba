"""Put hooks.py's hooks on a model. An n that is learned or goes by layer takes a trial run, to find the layers."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import compat
from ...errors import InputError, UnsupportedModelError
from .. import subclass
from ..attaching import detach
from ..counts import N
from ..hooks import hooks_in, unpaused
from ..learned import ZeroTokens, add_learned_to
from ..transformers.anatomy import transformers_models_in
from .hooks import GhostMode, OwnHooks, name_of

Inputs = Tensor | tuple[Any, ...] | Mapping[str, Any]
_TORCH_ATTENTION = ("torch.nn.modules.transformer", "torch.nn.modules.activation.MultiheadAttention")


def is_own(model: nn.Module) -> bool:
    hooks_in(model, recurse=False)  # which refuses what is no module
    return not transformers_models_in(model)


def inner_model(model: nn.Module) -> nn.Module:
    """Look through DDP, DataParallel and `torch.compile`."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return inner_model(model.module)
    return inner_model(inner) if (inner := compat.compiled_module(model)) is not None else model


def call(model: Any, inputs: Inputs) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def attach_own(model: nn.Module, n: N, *, learn_n: bool, inputs: Inputs | None) -> None:
    """Give a model of one's own the ghost. Nothing changes if it raises."""
    _check(model)
    heads = {} if inputs is None else heads_by_attention(model, inputs)
    if not learn_n and not isinstance(n, tuple):
        detach(model)
        return _attach(model, n, ZeroTokens(n))
    if inputs is None:
        raise InputError("to find this model's layers and heads, `wrap` needs example inputs: pass `inputs=(x,)`.")
    if isinstance(n, tuple) and len(n) != len(heads):
        raise InputError(f"n has {len(n)} entries, and {len(heads)} modules attend: {', '.join(heads)}.")
    detach(model)
    tokens = {}
    for path, each in zip(heads, n if isinstance(n, tuple) else [n] * len(heads), strict=True):
        tokens[attention := model.get_submodule(path)] = ZeroTokens(each, learn_n)
        if learn_n and each:
            like = next((p for owner in (attention, model) for p in owner.parameters()), torch.empty(0))
            add_learned_to(attention, heads[path], each, like)
    return _attach(model, n, tokens)


def heads_by_attention(model: nn.Module, inputs: Inputs) -> dict[str, int]:
    """Run a copy once, and return the paths of the modules that attend, in the model's order."""
    trial = scratch_copy(model).eval()
    detach(trial)
    _attach(trial, 1, ZeroTokens(1))
    uncompiled = torch.compiler.set_stance("force_eager")
    with uncompiled, torch.no_grad(), torch.random.fork_rng(devices=[]), unpaused(), GhostMode(is_trial=True):
        call(trial, inputs)
    hooks = ((path, each) for path, module in trial.named_modules() for each in hooks_in(module, recurse=False))
    return {path: each.heads for path, each in hooks if isinstance(each, OwnHooks) and each.heads}


def own_counts(model: nn.Module) -> dict[nn.Module, float | Tensor]:
    """Return the n that each hooked module would attend with now. A tensor is ln n for each head."""
    counts: dict[nn.Module, float | Tensor] = {}
    for module in model.modules():
        for hooks in hooks_in(module, recurse=False):
            if isinstance(hooks, OwnHooks) and hooks.tokens and not hooks.is_paused():
                log_n = hooks.tokens.log_n_in(module)
                counts[module] = log_n if isinstance(log_n, Tensor) else hooks.tokens.n
    return counts


def scratch_copy(model: nn.Module) -> nn.Module:
    """Return a copy that shares the parameters, so that running it leaves the model's buffers and caches alone."""
    known: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    for module in model.modules():
        known |= {id(x): x.detach().clone() for x in compat.tensors_in(vars(module)) if not x.is_leaf}
    return copy.deepcopy(model, known)


def unreached_attention(model: nn.Module) -> list[str]:
    """Name the attention modules of one's own that stand beside a transformers model."""
    covered = {module for inner in transformers_models_in(model) for module in inner.modules()}
    return [name_of(path, m) for path, m in model.named_modules() if m not in covered and _calls_attention(m)]


def _calls_attention(module: nn.Module) -> bool:
    names = {name for method in subclass.methods_of(type(module)).values() for name in method.__code__.co_names}
    return isinstance(module, nn.MultiheadAttention) or "scaled_dot_product_attention" in names


def _attach(model: nn.Module, n: N, tokens: ZeroTokens | dict[nn.Module, ZeroTokens]) -> None:
    for path, module in model.named_modules():
        if module is model or _may_attend(module):
            own = tokens.get(module) if isinstance(tokens, dict) else tokens
            OwnHooks(n, name_of(path, module), own, is_outermost=module is model).attach(module)
    compat.make_compiler_notice_hooks()


def _may_attend(module: nn.Module) -> bool:
    """Return whether a module may attend, or has a fused path that skips one that does. Few of torch's own do."""
    homes = (f"{method.__module__}.{method.__qualname__}" for method in subclass.methods_of(type(module)).values())
    is_plain = all(home.startswith("torch.") and not home.startswith(_TORCH_ATTENTION) for home in homes)
    return not is_plain and not isinstance(module, torch.jit.ScriptModule)


def _check(model: nn.Module) -> None:
    for path, module in model.named_modules():
        name = name_of(path, module)
        if isinstance(module, torch.jit.ScriptModule):
            graph = str(getattr(module, "inlined_graph", ""))
            if module is model or "softmax" in graph or "attention" in graph:
                raise UnsupportedModelError(f"{name} is TorchScript, out of the ghost's reach. Wrap its Python source.")
        elif isinstance(module, nn.MultiheadAttention) and (module.add_zero_attn or module.bias_k is not None):
            raise UnsupportedModelError(f"{name} has a sink of its own. Turn `add_zero_attn` and `add_bias_kv` off.")
    if not any(map(_may_attend, model.modules())):
        raise UnsupportedModelError(f"{type(model).__name__} has no attention.")
    if type(model).forward is nn.Module.forward or "forward" in vars(model):
        raise UnsupportedModelError(
            f"{type(model).__name__} does not run a `forward` of its class. Wrap the module that has one, and do so "
            "before another library replaces it."
        )
