"""Refuse to run a model that has changed under the ghost. The backbone's guard also trims recorded weights."""

from functools import partial
from typing import Any

import torch
from torch import nn

from ...errors import UnsupportedModelError
from ..compiler import allow_modes_in_checkpoints, make_compiler_notice_hooks, run_while_tracing
from ..counts import N
from ..hooks import ATTRIBUTE, Hooks, is_hooked
from ..refit import place_hooks
from ..slot import Args, Kwargs, real_weights
from . import bypass
from .anatomy import Backbone, follow
from .backends import attention_backend, kind_of, why_sharded
from .fast.memo import set_remembering
from .projections import CachelessAttentionHooks, projections_of

ATTENTION_PATHS = "_ghostprefix_attention_paths"
_REWRAP = "after `wrap`, and would run stock softmax. Call `ghostprefix.wrap` again."


class HeadGuard(Hooks):
    """Raises if a backbone under this model was replaced, and so took its own guard with it."""

    def __init__(self, n: N, paths: list[str]) -> None:
        super().__init__(n)
        self.paths = [path.split(".") for path in paths]

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if fault := _inspect_head(module):
            raise UnsupportedModelError(fault)

    def is_on(self, module: nn.Module) -> bool:
        return super().is_on(module) and not _inspect_head(module)


class Guard(Hooks):
    """Raises before a backbone's call if a layer or an attention has lost the ghost.

    It also keeps a refit's hooks in place. Those act exactly when it does.
    """

    allow_untested = False
    has_refit = False  # which also tells the compiler, since that overlooks new hooks

    def __init__(self, n: N, backbone: Backbone) -> None:
        super().__init__(n)
        self.__setstate__({"stacks": [path.split(".") for path in backbone.stacks]})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        make_compiler_notice_hooks()

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if fault := _inspect(module):
            raise UnsupportedModelError(fault)
        set_remembering(True)
        allow_modes_in_checkpoints()

    def after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        set_remembering(False)
        if isinstance(output, tuple):
            return _trimmed(output)
        if output.get("attentions") is not None:
            output["attentions"] = _trimmed(output["attentions"])
        return output

    def _before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        if self.has_refit:  # also while paused, or a copied layer would go on with a copy of this guard
            _place_refit(module)
        return super()._before(module, args, kwargs)

    def _after(self, module: Any, args: Args, kwargs: Kwargs, output: Any) -> Any:
        """Arrange for a checkpointed backward pass to raise if `disabled` was entered or left since this call."""
        may_rerun = module.training and not torch.compiler.is_compiling() and output[0].requires_grad
        if may_rerun and is_checkpointing(module):
            output[0].register_hook(partial(self.require_same_side, self.is_paused()))
        return super()._after(module, args, kwargs, output)


def place_refit(model: nn.Module) -> None:
    """Put the hooks of a model's refit in place, and tell its guards whether it has one."""
    for module in model.modules():
        for guard in (hooks for hooks in vars(module).get(ATTRIBUTE, ()) if isinstance(hooks, Guard)):
            guard.has_refit = _place_refit(module)


@run_while_tracing
def _place_refit(backbone: nn.Module) -> bool:
    guard = _hooks_on(backbone, Guard)
    layers = [layer for stack in guard.stacks for layer in follow(backbone, stack)._modules.values()]
    return sum(place_hooks(owner, guard) for owner in (backbone, *layers)) > 0


def _trimmed(recorded: Any) -> Any:
    if type(recorded) is tuple:
        return tuple(map(_trimmed, recorded))
    return real_weights(recorded, *recorded.ghosts) if hasattr(recorded, "ghosts") else recorded


def _hooks_on(module: nn.Module, kind: type) -> Any:
    return next(hooks for hooks in vars(module)[ATTRIBUTE] if isinstance(hooks, kind))


@run_while_tracing  # the compiler runs it once, and itself notices a changed module
def _inspect_head(head: nn.Module) -> str | None:
    guard = _hooks_on(head, HeadGuard)
    for path in guard.paths:
        backbone = _owner(follow(head, path), ATTRIBUTE)
        if backbone is None or vars(backbone)[ATTRIBUTE][0].n != guard.n:
            return f"the backbone was replaced {_REWRAP}"
        if not is_hooked(backbone):
            return f"the model's hooks were removed {_REWRAP}"
    return None


@run_while_tracing
def _inspect(backbone: nn.Module) -> str | None:
    guard = _hooks_on(backbone, Guard)
    every_attention: list[nn.Module] = []
    for stack in guard.stacks:
        for index, layer in enumerate(follow(backbone, stack)._modules.values()):
            layer = _owner(layer, ATTENTION_PATHS)
            if layer is None:
                return f"layer {index} was added {_REWRAP}"
            attentions = [_owner(follow(layer, path), ATTRIBUTE) for path in vars(layer)[ATTENTION_PATHS]]
            if fault := _fault_in(attentions, index):
                return fault
            if attentions and bypass.is_patched(layer):
                bypass.watch(layer, attentions, guard.n, at_least=len(attentions))
            every_attention += attentions
    if bypass.is_patched(backbone):
        bypass.watch(backbone, every_attention, guard.n, at_least=1)
    backend = attention_backend(backbone.config)
    kind_of(backend)
    return why_sharded(backend, every_attention[0], allow_untested=guard.allow_untested)


def _fault_in(attentions: list[nn.Module], index: int) -> str | None:
    for attention in attentions:
        if attention is None or not is_hooked(attention):
            return f"the attention of layer {index} was replaced, or lost its hooks, {_REWRAP}"
        hooks = vars(attention)[ATTRIBUTE][0]
        if isinstance(hooks, CachelessAttentionHooks):
            hooks.hook_projections(attention)
            if not all(map(is_hooked, projections_of(attention))):
                return f"a projection in layer {index} lost its hooks {_REWRAP}"
        # Latent attention expands keys and values after the cache, and adapters can add a bias there at any time.
        expansion = attention._modules.get("kv_b_proj")
        if expansion is not None and any(name.endswith("bias") for name, _ in expansion.named_parameters()):
            return (
                f"kv_b_proj in layer {index} has a bias, which would fill the ghost's key and value. "
                "Leave it out of `lora_bias`'s target modules."
            )
    return None


def _owner(module: Any, name: str) -> Any:
    """Return the module that has this attribute itself, inside any wrappers for checkpointing or sharding."""
    if module is None or name in vars(module):
        return module
    value = getattr(module, name, None)
    return next((inner for inner in module.modules() if value is not None and vars(inner).get(name) is value), None)


def is_checkpointing(model: nn.Module) -> bool:
    """Return whether gradient checkpointing is on, under either name that transformers has for it."""
    is_new = hasattr(type(model), "is_activation_checkpointing")
    return bool(getattr(model, "is_activation_checkpointing" if is_new else "is_gradient_checkpointing"))
