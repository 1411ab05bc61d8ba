"""A copy of one decoder layer, which can be run on its own, watched and edited."""

import copy
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...compat import tree_map_only
from ...errors import UnsupportedModelError
from ...ghost import Layer

_TOKENS_A_BATCH = 2048
# What the model passes to a layer besides the hidden states, for one unpadded sequence.
Extras = tuple[tuple[Any, ...], dict[str, Any]]


class _SeenEnough(Exception):
    pass


def extras_for(model: nn.Module, layers: list[Layer], ids: Tensor) -> list[Extras]:
    found: list[Extras] = []

    def keep(module: nn.Module, args: Any, kwargs: Any) -> None:
        found.append((args[1:], {name: value for name, value in kwargs.items() if name != "hidden_states"}))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.module.register_forward_pre_hook(keep, with_kwargs=True, prepend=True))
        model(input_ids=ids[:1], use_cache=False)
    if len(found) != len(layers):
        raise UnsupportedModelError("its layers do not run once each")
    return found


def embedded(model: nn.Module, first: Layer, ids: Tensor) -> Tensor:
    found: list[Tensor] = []

    def stop(module: nn.Module, args: Any, kwargs: Any) -> None:
        found.append(args[0] if args else kwargs["hidden_states"])
        raise _SeenEnough

    with first.module.register_forward_pre_hook(stop, with_kwargs=True, prepend=True), suppress(_SeenEnough):
        model(input_ids=ids, use_cache=False)
    return found[0].float()


def _mask_for(batch_size: int, extra: Tensor) -> Tensor:
    """Some attention refuses a mask that would have to broadcast."""
    return extra.expand(batch_size, -1, -1, -1) if extra.ndim == 4 else extra


def dequantized(linear: Any) -> Any:
    if not hasattr(linear.weight, "quant_state"):
        return linear
    from peft.utils.integrations import dequantize_module_weight

    plain = nn.Linear(linear.in_features, linear.out_features, bias=False, device="meta")
    plain.weight, plain.bias = nn.Parameter(dequantize_module_weight(linear).float(), False), linear.bias
    return plain


class Block:
    """In float32 and without adapters. Raises `UnsupportedModelError` unless it is attention plus an MLP.

    Each of the two has `readers`, the linear maps of its input, and a `writer`, which adds to the residual stream.
    """

    attention_writer: Any
    mlp_writer: Any

    def __init__(self, layer: Layer, states: Tensor, extras: Extras) -> None:
        if not layer.is_plain or len(layer.attentions) != 1:
            raise UnsupportedModelError("a layer holds more than one attention and one MLP")
        self.module = copy.deepcopy(layer.module)
        vars(self.module)["is_a_working_copy"] = True  # so the hooks that stream the layer leave it on its device
        for name, module in list(self.module.named_modules()):
            if hasattr(module, "base_layer"):
                self.module.set_submodule(name, dequantized(module.get_submodule("base_layer")))
        self.module.to(states.device, torch.float32).requires_grad_(False)
        linears = [module for module in self.module.modules() if type(module) in (nn.Linear, Conv1D)]
        inputs, outputs = self.watch(states[:1], extras, linears, [*linears, self.module])
        inside = set(self.module.get_submodule(next(iter(layer.attentions))).modules())
        attention, mlp = ([module for module in inputs if (module in inside) == wanted] for wanted in (True, False))
        if any(
            len(part) < 2 or not all(inputs[m].equal(inputs[part[0]]) for m in part[:-1]) for part in (attention, mlp)
        ):
            raise UnsupportedModelError("its attention or its MLP is not a pair of plain linear stages")
        self.attention_readers, self.attention_writer = attention[:-1], attention[-1]
        self.mlp_readers, self.mlp_writer = mlp[:-1], mlp[-1]
        summed = states[:1] + outputs[self.attention_writer] + outputs[self.mlp_writer]
        if not (outputs[self.module] - summed).norm() <= 1e-4 * summed.norm():
            raise UnsupportedModelError("it scales or normalizes what attention and the MLP add to the residual stream")

    @property
    def gated_mlp(self) -> Any:
        """The MLP, if it computes `down_proj(act_fn(gate_proj(x)) * up_proj(x))`."""
        for mlp in self.module.children():
            readers = {getattr(mlp, name, None) for name in ("gate_proj", "up_proj")}
            if readers == set(self.mlp_readers) and hasattr(mlp, "act_fn"):
                return mlp
        return None

    def input_of(self, module: nn.Module, states: Tensor, extras: Extras) -> Tensor:
        return self.watch(states, extras, [module], [])[0][module]

    def watch(
        self, states: Tensor, extras: Extras, inputs_of: Iterable[nn.Module], outputs_of: Iterable[nn.Module]
    ) -> tuple[dict[nn.Module, Tensor], dict[nn.Module, Tensor]]:
        """Runs only as far as it must. Results are [B, T, width], without the ghost's rows, in order of running."""
        length, missing = states.shape[1], 0
        seen: tuple[dict[nn.Module, list[Tensor]], ...] = {}, {}
        watched: list[tuple[int, nn.Module, Callable[..., Any]]] = [
            *((0, module, module.register_forward_pre_hook) for module in inputs_of),
            *((1, module, module.register_forward_hook) for module in outputs_of),
        ]

        def keep(side: int, module: nn.Module, *passed: Any) -> None:
            nonlocal missing
            value = passed[side] if isinstance(passed[side], Tensor) else passed[side][0]
            seen[side].setdefault(module, []).append(value.reshape(len(batch), -1, value.shape[-1])[:, -length:])
            if not (missing := missing - 1):
                raise _SeenEnough

        with ExitStack() as hooks:
            for side, _, register in watched:
                hooks.enter_context(register(partial(keep, side)))
            for batch in states.split(max(1, _TOKENS_A_BATCH // length)):
                missing = len(watched)
                args, kwargs = tree_map_only(Tensor, partial(_mask_for, len(batch)), extras)
                with suppress(_SeenEnough):
                    self.module(batch, *args, **kwargs)
        inputs, outputs = ({module: torch.cat(parts) for module, parts in side.items()} for side in seen)
        return inputs, outputs
