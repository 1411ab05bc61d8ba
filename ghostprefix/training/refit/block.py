"""A copy of one decoder layer, which can be run on its own, watched and edited."""

import copy
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import tree_map_only
from ...errors import UnsupportedModelError
from ...ghost import Layer
from ...models.activations import capturing, watching
from ...models.structure import Structure

_TOKENS_A_BATCH = 2048
# What the model passes to a layer besides the hidden states, for one unpadded sequence.
Extras = tuple[tuple[Any, ...], dict[str, Any]]


class _SeenEnough(Exception):
    pass


def extras_for(model: nn.Module, layers: list[Layer], ids: Tensor) -> list[Extras]:
    """Return what the model passes to each layer besides the hidden states."""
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
    """Return the hidden states that enter the first layer."""

    def stop(*_: Any) -> None:
        raise _SeenEnough

    layer = [first.module]
    with capturing(layer, inputs=True) as seen, watching(layer, stop, inputs=True), suppress(_SeenEnough):
        model(input_ids=ids, use_cache=False)
    return seen[first.module][0].float()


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
    """A layer's copy in float32, without adapters. Raises `UnsupportedModelError` unless it is attention plus an MLP.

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
        structure = Structure(self.module, lambda: self.watch(states[:1], extras, [], [self.module]))
        inside = set(self.module.get_submodule(next(iter(layer.attentions))).modules())
        attention, mlp = (
            [part for stage in structure.all_stages if (part := [m for m in stage.readers if (m in inside) == wanted])]
            for wanted in (True, False)
        )
        if any(len(stages) != 2 or len(stages[1]) != 1 for stages in (attention, mlp)):
            raise UnsupportedModelError("its attention or its MLP is not a pair of plain linear stages")
        (self.attention_readers, [self.attention_writer]), (self.mlp_readers, [self.mlp_writer]) = attention, mlp
        self.gated_mlp: Any = next((each for each in structure.gated_mlps() if hasattr(each, "act_fn")), None)
        _, outputs = self.watch(states[:1], extras, [], [self.attention_writer, self.mlp_writer, self.module])
        summed = states[:1] + outputs[self.attention_writer] + outputs[self.mlp_writer]
        if not (outputs[self.module] - summed).norm() <= 1e-4 * summed.norm():
            raise UnsupportedModelError("it scales or normalizes what attention and the MLP add to the residual stream")

    def input_of(self, module: nn.Module, states: Tensor, extras: Extras) -> Tensor:
        return self.watch(states, extras, [module], [])[0][module]

    def watch(
        self, states: Tensor, extras: Extras, inputs_of: list[nn.Module], outputs_of: list[nn.Module]
    ) -> tuple[dict[nn.Module, Tensor], dict[nn.Module, Tensor]]:
        """Return those inputs and outputs as [B, T, width], without the ghost's rows. It stops once it has them."""
        length, missing = states.shape[1], 0

        def real_rows(value: Tensor) -> Tensor:
            return value.reshape(len(batch), -1, value.shape[-1])[:, -length:]

        def count(*_: Any) -> None:
            nonlocal missing
            if not (missing := missing - 1):
                raise _SeenEnough

        with (
            capturing(inputs_of, real_rows, inputs=True) as inputs,
            capturing(outputs_of, real_rows) as outputs,
            watching(inputs_of, count, inputs=True),
            watching(outputs_of, count),
        ):
            for batch in states.split(max(1, _TOKENS_A_BATCH // length)):
                missing = len(inputs_of) + len(outputs_of)
                args, kwargs = tree_map_only(Tensor, partial(_mask_for, len(batch)), extras)
                with suppress(_SeenEnough):
                    self.module(batch, *args, **kwargs)
        return {m: torch.cat(parts) for m, parts in inputs.items()}, {m: torch.cat(p) for m, p in outputs.items()}
