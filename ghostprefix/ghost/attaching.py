"""Put the hooks on a model, and take them off."""

import torch
from torch import nn

from . import subclass
from .counts import N, add_learned, by_attention
from .custom.hooks import OwnHooks
from .hooks import Hooks, hooks_in, is_hooked, remove_hooks
from .learned import LEARNED
from .refit import lift_hooks
from .transformers.anatomy import Layer, cache_name_of, find_backbones, layers_of, parameters_of, transformers_models_in
from .transformers.attention import AttentionHooks
from .transformers.guard import ATTENTION_PATHS, Guard, HeadGuard
from .transformers.projections import CachelessAttentionHooks


def attach(model: nn.Module, n: N, *, learn_n: bool = False, allow_untested: bool = False) -> None:
    """Put hooks on every attention of a model that support.py accepts, or on none if that fails.

    Those that already have their hooks keep them.
    """
    backbones, layers = find_backbones(model), layers_of(model)
    was_wrapped, counts = ghost_count(model), by_attention(layers, n)
    try:
        if learn_n:
            add_learned(layers, n)
        for layer in layers:
            _attach_to_layer(layer, counts, learns=learn_n)
        for backbone in backbones:
            guards = [hooks for hooks in hooks_in(backbone.module) if isinstance(hooks, Guard)]
            if not guards:
                guards.append(Guard(n, backbone))
                guards[0].attach(backbone.module)
            guards[0].allow_untested = allow_untested
    except BaseException:
        if not was_wrapped:
            detach(model)
        raise


def guard_heads(model: nn.Module, n: N) -> None:
    """Make each transformers model in `model` notice if a backbone under it loses the ghost."""
    remove_hooks(model, HeadGuard)
    backbones = [backbone.module for backbone in find_backbones(model)]
    for head in transformers_models_in(model):
        if paths := [path for path, module in head.named_modules() if path and module in backbones]:
            HeadGuard(n, paths).attach(head)


def detach(model: nn.Module) -> None:
    for module in model.modules() if hooks_in(model) else ():
        for hooks in _attention_hooks(module, recurse=False):
            _resize_causal_buffer(module, -hooks.n)
        vars(module).pop(ATTENTION_PATHS, None)
        if not hasattr(module, LEARNED):
            subclass.restore(module)
    remove_hooks(model)
    lift_hooks(model)


def ghost_count(model: nn.Module) -> N:
    """Return the model's n, or 0."""
    return next((hooks.n for hooks in hooks_in(model) if hooks.n), 0)


def is_damaged(model: nn.Module) -> bool:
    """Return whether something else has removed a part of the ghost."""
    return any(hooks_in(module, recurse=False) and not is_hooked(module) for module in model.modules())


def has_zero_tokens(model: nn.Module, *, recurse: bool = True) -> bool:
    """Return whether hooks supply the ghost. An export's own token or sinks do not count."""
    return any(isinstance(hooks, AttentionHooks | OwnHooks) for hooks in hooks_in(model, recurse=recurse))


def learns_n(model: nn.Module) -> bool:
    return any(hooks.learns for hooks in _attention_hooks(model))


def zero_tokens_in(attention: nn.Module) -> int:
    """Return how many zero tokens this attention would get in a call now, which is none inside `disabled`."""
    return sum(hooks.n for hooks in _attention_hooks(attention, recurse=False) if not hooks.is_paused())


def zero_tokens_by_name(model: nn.Module) -> dict[str, int]:
    return {f"{x.name}.{path}": zero_tokens_in(each) for x in layers_of(model) for path, each in x.attentions.items()}


def _attention_hooks(model: nn.Module, *, recurse: bool = True) -> list[AttentionHooks]:
    return [hooks for hooks in hooks_in(model, recurse=recurse) if isinstance(hooks, AttentionHooks)]


def _attach_to_layer(layer: Layer, counts: dict[nn.Module, float], *, learns: bool) -> None:
    for attention in layer.attentions.values():
        if hooks_in(attention, recurse=False):
            continue
        if not counts[attention]:
            Hooks(0).attach(attention)  # which tells the guard that it is stock on purpose
            continue
        cache_name = cache_name_of(attention) or ""
        kind = AttentionHooks if cache_name else CachelessAttentionHooks
        hooks = kind(counts[attention], learns=learns, parameters=parameters_of(attention), cache_name=cache_name)
        hooks.attach(attention)
        if isinstance(hooks, CachelessAttentionHooks):
            hooks.hook_projections(attention)
        _resize_causal_buffer(attention, hooks.n)
    vars(layer.module)[ATTENTION_PATHS] = [path.split(".") for path in layer.attentions]


def _resize_causal_buffer(attention: nn.Module, change: int) -> None:
    """Resize the causal triangle that some attention keeps, which the ghost would overflow in a full context."""
    for name in attention._non_persistent_buffers_set:
        buffer = attention._buffers[name]
        if buffer is not None and buffer.dtype == torch.bool and buffer.ndim == 4:
            size = buffer.shape[-1] + change
            attention._buffers[name] = buffer.new_ones((1, 1, size, size)).tril()
