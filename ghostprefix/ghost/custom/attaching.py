"""Give a user's own model the ghost, using a trial run to find its attention."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError, UnsupportedModelError
from .. import subclass
from ..compiler import make_compiler_notice_hooks
from ..counts import N
from ..hooks import hooks_in, remove_hooks, unpaused
from ..learned import LEARNED, ZeroTokens, add_learned_to
from ..transformers.anatomy import find_backbones, transformers_models_in
from .account import refuse
from .borrowing import Inputs, borrowed, call, copy_of
from .hooks import IDLE_CALLS, OwnHooks, Words
from .tape import has_values
from .watcher import FUSED, KERNELS, Watcher, calls_in_history

Findings = dict[nn.Module, OwnHooks]  # the hooks of a trial run, in the model's order
_LIBRARIES = ("torch.", "transformers.", "peft.")
_TORCH_ATTENTION = ("torch.nn.modules.transformer", "torch.nn.modules.activation.MultiheadAttention")


def is_own(model: nn.Module) -> bool:
    hooks_in(model, recurse=False)  # which refuses what is no module
    return not transformers_models_in(model)


def inner_model(model: nn.Module) -> nn.Module:
    """Look through DDP, DataParallel and `torch.compile`."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return inner_model(model.module)
    return inner_model(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def attach_own(model: nn.Module, n: N, *, learn_n: bool, found: Findings | None) -> None:
    """Give a model of one's own the ghost. Nothing changes if it raises."""
    _check(model)
    if found is None and (learn_n or isinstance(n, tuple)):
        raise InputError("to find this model's layers and heads, `wrap` needs example inputs: pass `inputs=(x,)`.")
    attending = {module: hooks for module, hooks in (found or {}).items() if hooks.heads}
    if not isinstance(n, tuple):
        tokens = dict.fromkeys(attending if learn_n else model.modules(), ZeroTokens(n, learn_n))
    elif len(n) == len(attending):
        tokens = {module: ZeroTokens(each, learn_n) for module, each in zip(attending, n, strict=True)}
    else:
        names = ", ".join(hooks.name for hooks in attending.values())
        raise InputError(f"n has {len(n)} entries, and {len(attending)} modules attend: {names}.")
    earlier = own_hooks(model)
    detach_own(model)
    for attention, each in tokens.items():
        if learn_n and each.n:
            like = next((p for owner in (attention, model) for p in owner.parameters()), torch.empty(0))
            add_learned_to(attention, attending[attention].heads, each.n, like)
    _attach(model, n, tokens, is_tried=found is not None)
    remember(model, earlier)
    remember(model, found or {})


def detach_own(model: nn.Module) -> None:
    """Take the hooks of a model of one's own off, and leave those of any transformers model in it."""
    hooked = own_hooks(model)
    remove_hooks(model, OwnHooks)
    for module in (module for module in hooked if not hasattr(module, LEARNED)):
        subclass.restore(module)


@contextmanager
def keeping_parts_stock(model: nn.Module) -> Iterator[None]:
    """Leave hooks with no ghost on what the block unwraps of a larger model, whose calls would give it one again."""
    parts = dict(_parts_of_a_larger_model(model))
    yield
    for module, hooks in parts.items():
        hooks.n, hooks.is_a_part, hooks.handles = 0, True, []
        hooks.attach(module)


def _parts_of_a_larger_model(model: nn.Module) -> Iterator[tuple[nn.Module, OwnHooks]]:
    hooks = [each for each in hooks_in(model, recurse=False) if isinstance(each, OwnHooks)]
    if not any(each.is_outermost and not each.is_a_part for each in hooks):
        yield from ((model, each) for each in hooks)
        for child in model.children():
            yield from _parts_of_a_larger_model(child)


def run_trial(model: nn.Module, inputs: Inputs, is_attention: Mapping[str, bool]) -> Findings:
    """Run a model on example inputs, to see which modules attend and which of their softmaxes are attention."""
    _check(model)
    words = Words(is_attention)
    with borrowed(model), unpaused(), torch.inference_mode(False):
        earlier = own_hooks(model)
        detach_own(model)
        _fill_zeros(model)
        _attach(model, 1, dict.fromkeys(model.modules(), ZeroTokens(1)), is_tried=True)
        found = own_hooks(model)
        for module, hooks in found.items():
            hooks.is_trial, hooks.words, hooks.settled = True, words, earlier.get(module, hooks).settled
        with torch.no_grad():
            call(model.eval(), copy_of(inputs, model))
        calls_before = Watcher.calls_seen
        if calls_in_history(_in_training(model, inputs)) > Watcher.calls_seen - calls_before:
            refuse(found[model], "attends in a function that runs in another thread, or in a kernel of its own")
    if words.unused:
        raise InputError(f"`is_attention` names {min(words.unused)!r}, and no softmax ran there on these inputs.")
    return found


def _fill_zeros(model: nn.Module) -> None:
    """Give random values to a borrowed model's weights that start at zero, which would hide what depends on what."""
    for module in (each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)):
        for name, weight in module.named_parameters(recurse=False):
            is_plain = has_values(weight) and weight.is_floating_point()
            if is_plain and (getattr(module, "padding_idx", None) is not None or not weight.any()):
                module._parameters[name] = nn.Parameter(weight.detach() + 0.02 * torch.randn_like(weight))


def _in_training(model: nn.Module, inputs: Inputs) -> Any:
    """Call a model as in training, where some attend otherwise. Return None if it cannot train on these inputs."""
    try:
        with torch.enable_grad():
            return call(model.train(), copy_of(inputs, model))
    except UnsupportedModelError:
        raise
    except Exception:  # it may lack labels, or a second row for its batch norm
        return None


def remember(model: nn.Module, found: Findings) -> None:
    """Copy into a wrapped model's hooks what a trial run, or earlier hooks, learned of its attention."""
    for module, hooks in own_hooks(model).items():
        if seen := found.get(module):
            hooks.sites = {**seen.sites, **hooks.sites} | {site: True for site in seen.sites if seen.sites[site]}
            hooks.settled = seen.settled
            hooks.is_a_part |= seen.is_a_part or (hooks.is_outermost and not seen.is_outermost)
            hooks.followed |= seen.followed
            hooks.heads, hooks.has_attended = seen.heads or hooks.heads, seen.has_attended or hooks.has_attended


def own_hooks(model: nn.Module) -> Findings:
    found = ((module, hooks) for module in model.modules() for hooks in hooks_in(module, recurse=False))
    return {module: hooks for module, hooks in found if isinstance(hooks, OwnHooks)}


def own_counts(model: nn.Module) -> dict[nn.Module, float | Tensor]:
    """Return the n that each hooked module would attend with now. A tensor is ln n for each head."""
    counts: dict[nn.Module, float | Tensor] = {}
    for module, hooks in own_hooks(model).items():
        if hooks.n and hooks.tokens and not hooks.is_paused():
            log_n = hooks.tokens.log_n_in(module)
            counts[module] = log_n if isinstance(log_n, Tensor) else hooks.tokens.n
    return counts


def own_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return by path the modules that are the user's own, and not those of a transformers model."""
    covered = {module for backbone in find_backbones(model) for module in backbone.module.modules()}
    for inner in (each for each in model.modules() if type(each).__module__.startswith("transformers.")):
        if not is_own(model):  # a tower stays stock, and a tested head has no attention
            covered.update(inner.modules())
    return {path: module for path, module in model.named_modules() if module not in covered}


def has_own_code(model: nn.Module) -> bool:
    return any(not type(each).__module__.startswith(_LIBRARIES) for each in own_modules(model).values())


def names_attention(model: nn.Module, *, or_softmax: bool = False) -> bool:
    """Return whether the code of a user's own modules names torch's attention, or a softmax."""
    modules = [each for each in own_modules(model).values() if not type(each).__module__.startswith("peft.")]
    has_softmax = (isinstance(each, nn.Softmax) or "softmax" in _names_in_code(each) for each in modules)
    return any(map(_calls_attention, modules)) or (or_softmax and any(has_softmax))


def name_of(path: str, module: nn.Module) -> str:
    return f"{path} ({type(module).__name__})" if path else type(module).__name__


def _names_in_code(module: nn.Module) -> dict[str, Any]:
    """Return the names that a module's methods use, with the value of each that is a global."""
    methods = subclass.methods_of(getattr(type(module), subclass.STOCK, type(module))).values()
    names = {name: method.__globals__.get(name) for method in methods for name in method.__code__.co_names}
    helpers = [each for each in names.values() if inspect.isfunction(each) and not each.__module__.startswith("torch")]
    return {name: None for helper in helpers for name in helper.__code__.co_names if name != "aten"} | names


def _calls_attention(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) or "scaled_dot_product_attention" in _names_in_code(module)


def _kernel_named_by(module: nn.Module, *, is_tried: bool) -> str:
    """Return the name of an attention function that the module's code may call, and that no mode can change.

    A trial run sees into TorchScript, and tells a router there from attention.
    """
    names = _names_in_code(module)
    for name, value in names.items():
        is_scripted = not is_tried and isinstance(value, torch.jit.ScriptFunction) and _graph_attends(value)
        is_operation = "aten" in names and (FUSED.search(name) or name == "softmax")
        if is_scripted or is_operation or (value is not None and name.islower() and KERNELS.search(name)):
            return name
    return ""


def _graph_attends(scripted: Any) -> bool:
    graph = str(getattr(scripted, "inlined_graph", ""))
    return "softmax" in graph or "attention" in graph


def _attach(model: nn.Module, n: N, tokens: Mapping[nn.Module, ZeroTokens], *, is_tried: bool) -> None:
    for path, module in ({"": model} | own_modules(model)).items():
        if module is model or _may_attend(module):
            hooks = OwnHooks(n, name_of(path, module), tokens.get(module), is_outermost=module is model)
            hooks.kernel = _kernel_named_by(module, is_tried=is_tried)
            hooks.idle_calls_left = IDLE_CALLS if module is model and names_attention(model) else 0
            hooks.has_attended = module is model and not is_own(model)  # in its transformers model
            hooks.attach(module)
    make_compiler_notice_hooks()


def _may_attend(module: nn.Module) -> bool:
    """Return whether a module may attend, or has a fused path that skips one that does. Few of torch's own do."""
    homes = (f"{method.__module__}.{method.__qualname__}" for method in subclass.methods_of(type(module)).values())
    is_plain = all(home.startswith("torch.") and not home.startswith(_TORCH_ATTENTION) for home in homes)
    return not is_plain and not isinstance(module, torch.jit.ScriptModule)


def _check(model: nn.Module) -> None:
    for path, module in own_modules(model).items():
        name = name_of(path, module)
        if isinstance(module, torch.jit.ScriptModule):
            if module is model or _graph_attends(module):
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
