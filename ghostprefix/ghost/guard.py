"""Hooks on the backbone: refuse a model that changed under the ghost, and trim its recorded outputs."""

from typing import Any

import torch
from torch import Tensor, nn

from ..compat import attention_backend, children
from ..errors import UnsupportedModelError
from . import witness
from .anatomy import Backbone
from .hooks import ATTRIBUTE, Args, Hooks, Kwargs, hooks_in, is_hooked
from .record import KEPT
from .sharding import why_sharded
from .slot import ghost_rows, without_ghost

ATTENTION_PATHS = "_ghostprefix_attention_paths"
_REWRAP = "after `wrap`, and would run stock softmax. Call `ghostprefix.wrap` again."


class Guard(Hooks):
    def __init__(self, n: int, backbone: Backbone) -> None:
        super().__init__(n)
        self.stacks = [path.split(".") for path in backbone.stacks]

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if fault := _inspect(module):
            raise UnsupportedModelError(fault)

    def after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        """transformers records hidden states from inside a layer's hooks, where the ghost row is present."""
        if isinstance(output, tuple):
            return tuple(self._trim(field, output[0].shape[1]) for field in output)
        for name in ("hidden_states", "attentions"):
            if output.get(name) is not None:
                output[name] = self._trim(output[name], output[0].shape[1])
        return output

    def _trim(self, recorded: Any, length: int) -> Any:
        if type(recorded) is tuple:
            return tuple(self._trim(item, length) for item in recorded)
        if not isinstance(recorded, Tensor):
            return recorded
        rows = ghost_rows(length, self.n)
        if rows and recorded.ndim == 3 and recorded.shape[1] == length + rows:
            return recorded[:, rows:]
        return without_ghost(recorded, rows, self.n) if hasattr(recorded, "ghost_rows") else recorded


def lost_backbone(model: nn.Module) -> str | None:
    """For a transformers model that was wrapped. No hook could ask this, because it may be gone with the rest."""
    kept = vars(model)[KEPT]
    for path in kept.backbones:
        backbone = _owner(_follow(model, path), ATTRIBUTE)
        if backbone is None or vars(backbone)[ATTRIBUTE][0].n != kept.record.n:
            return f"the backbone was replaced {_REWRAP}"
        if not is_hooked(backbone):
            return f"the model's hooks were removed {_REWRAP}"
    return None


@torch.compiler.assume_constant_result  # the compiler runs it once, and itself notices a changed module
def _inspect(backbone: nn.Module) -> str | None:
    guard = next(hooks for hooks in hooks_in(backbone, recurse=False) if isinstance(hooks, Guard))
    every_attention = []
    for stack in guard.stacks:
        for index, layer in enumerate(children(_follow(backbone, stack)).values()):
            if (layer := _owner(layer, ATTENTION_PATHS)) is None:
                return f"layer {index} was added {_REWRAP}"
            attentions = [_owner(_follow(layer, path), ATTRIBUTE) for path in vars(layer)[ATTENTION_PATHS]]
            if fault := _fault_in(layer, attentions, index):
                return fault
            if attentions and witness.is_patched(layer):
                witness.watch(layer, attentions, guard.n, at_least=len(attentions))
            every_attention += attentions
    if witness.is_patched(backbone):
        witness.watch(backbone, every_attention, guard.n, at_least=1)
    kept = vars(backbone).get(KEPT)
    allow_untested = kept is None or kept.record.allow_untested
    return why_sharded(attention_backend(backbone.config), every_attention[0], allow_untested=allow_untested)


def _fault_in(layer: nn.Module, attentions: list[nn.Module], index: int) -> str | None:
    if hooks_in(layer, recurse=False) and not is_hooked(layer):
        return f"the hooks of layer {index} were removed {_REWRAP}"
    for attention in attentions:
        if attention is None or not is_hooked(attention):
            return f"the attention of layer {index} was replaced, or lost its hooks, {_REWRAP}"
        # Latent attention expands keys and values after the cache, and adapters can add a bias there at any time.
        expansion = children(attention).get("kv_b_proj")
        if expansion is not None and any(name.endswith("bias") for name, _ in expansion.named_parameters()):
            return (
                f"kv_b_proj in layer {index} has a bias, which would fill the ghost's key and value. "
                "Leave it out of `lora_bias`'s target modules."
            )
    return None


def _follow(module: Any, path: list[str]) -> Any:
    for name in path:
        child = None if module is None else children(module).get(name)
        module = getattr(module, name, None) if child is None else child
    return module


def _owner(module: Any, name: str) -> Any:
    """The module that has our attribute. Wrappers for checkpointing, sharding and compiling only pass it on."""
    if module is None or name in vars(module):
        return module
    value = getattr(module, name, None)
    return next((inner for inner in module.modules() if value is not None and vars(inner).get(name) is value), None)
