"""Hooks on the backbone: refuse a model that changed under the ghost, and trim its recorded outputs."""

from typing import Any

from torch import Tensor, nn

from ..compat import children
from ..errors import UnsupportedModelError
from .anatomy import Backbone
from .hooks import ATTRIBUTE, Args, Hooks, Kwargs
from .slot import ghost_rows

ATTENTION_PATHS = "_ghostprefix_attention_paths"
_REWRAP = "after `wrap`, and would run stock softmax. Call `ghostprefix.wrap` again."


class Guard(Hooks):
    def __init__(self, n: int, backbone: Backbone) -> None:
        super().__init__(n)
        self.stacks = [path.split(".") for path in backbone.stacks]

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        for stack in self.stacks:
            for index, layer in enumerate(_follow(module, stack)):
                paths = getattr(layer, ATTENTION_PATHS, None)
                if paths is None:
                    raise UnsupportedModelError(f"layer {index} was added {_REWRAP}")
                for path in paths:
                    _check_attention(_follow(layer, path), index)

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
        return getattr(recorded, "without_ghost", recorded)


def _follow(module: Any, path: list[str]) -> Any:
    for name in path:
        module = getattr(module, name)
    return module


def _check_attention(attention: nn.Module, index: int) -> None:
    if not hasattr(attention, ATTRIBUTE):
        raise UnsupportedModelError(f"the attention of layer {index} was replaced {_REWRAP}")
    # Latent attention expands keys and values after the cache, and adapters can add a bias there at any time.
    expansion = children(attention).get("kv_b_proj")
    if expansion is not None and any(name.endswith("bias") for name, _ in expansion.named_parameters()):
        raise UnsupportedModelError(
            f"kv_b_proj in layer {index} has a bias, which would fill the ghost's key and value. "
            "Leave it out of `lora_bias`'s target modules."
        )
