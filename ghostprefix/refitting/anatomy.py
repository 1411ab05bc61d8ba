"""Find the modules that make each attention's queries, keys and values, and how fast positions turn their channels.

Layouts differ without end: fused projections, norms on the keys, partial or interleaved rotation, layers with none.
So this runs the model once, and reads them all from gradients.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from ..api import disabled
from ..errors import UnsupportedModelError
from ..ghost import cache_name_of, context_of, is_decoder, layers_of, parameters_of, windows_in
from ..internals import Tensors
from ..running import last_states

_USUAL_SPAN = 4096  # of a model that states no context


@dataclass
class Part:
    """A linear map or a norm, with its name in a `Refit`."""

    name: str
    module: Any

    @property
    def is_linear(self) -> bool:
        return is_linear(self.module)

    @property
    def output_bias(self) -> str:
        return f"{self.name}.{'bias' if self.is_linear else 'output_bias'}"

    @property
    def restoring_bias(self) -> str:
        """The name of the bias that adds the sink's value back after attention. A norm gets it on its input."""
        return self.output_bias if self.is_linear else f"{self.name}.input_bias"

    def as_bias(self, values: Tensor) -> Tensor:
        return values.flatten() if self.is_linear else values

    def product(self, inputs: Tensor) -> Tensor:
        """Return a linear map's W x, without its bias or hooks. This serves for quantized weights and adapters too."""
        return self.module.forward(inputs).float() - self.module.forward(torch.zeros_like(inputs[:1])).float()


@dataclass
class Attention:
    """The modules of one attention that get a refit's biases. Each tensor is shaped as one token's output there."""

    module: nn.Module  # from the queries' projection to the output's
    core: nn.Module  # which has the ghost. It is the same, but in BERT a part
    span: int  # how far back its tokens can look
    projections: list[nn.Module]  # the linear maps that run before it attends
    query_maker: Part
    is_query: Tensor
    key_maker: Part
    is_key: Tensor
    turning: tuple[Tensor, Tensor]  # radians a position, in each channel of the queries and of the keys
    value_maker: Part
    is_value: Tensor
    head_dim: int  # of its values
    reader: Part  # of the mixed values: the output projection, or a norm before it

    @property
    def places(self) -> dict[str, nn.Module]:
        """The module that takes each of its biases, by that bias's name."""
        makers = {part.output_bias: part.module for part in (self.query_maker, self.key_maker, self.value_maker)}
        return makers | {self.reader.restoring_bias: self.reader.module}

    def written_by(self, made: Tensor) -> Tensor:
        """Return the output bias that stands for a value, given one token's output of the module that makes those."""
        by_head = made.view_as(self.is_value)[self.is_value.to(made.device)].view(-1, self.head_dim)
        sharing = _unadapted(self.reader.module).in_features // by_head.numel()  # heads that have one value
        values = by_head.repeat_interleave(sharing, 0).flatten()
        dtype = next((x.dtype for x in self.reader.module.parameters() if x.is_floating_point()), made.dtype)
        return self.reader.product(values[None].to(dtype))[0]


@dataclass
class Neurons:
    """The neurons of one MLP, which are the input of `module`. `writer` gives what they add to the residual stream."""

    name: str
    module: nn.Module
    writer: nn.Module


def is_linear(module: nn.Module) -> bool:
    """Return whether a module is a linear map, with or without an adapter on it."""
    return isinstance(_unadapted(module), nn.Linear | Conv1D)


def _unadapted(module: nn.Module) -> Any:
    """Return the module that an adapter, or PEFT's holder of a trained copy, was put on."""
    children = dict(module.named_children())
    inner = children.get("base_layer", children.get("original_module"))
    return module if inner is None else _unadapted(inner)


def _named_parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that run within one, by their names in the published model. An adapter hides none of them."""
    for name, _ in _unadapted(module).named_children():
        child = getattr(module, name)  # which PEFT passes on to its active copy
        yield prefix + name, child
        yield from _named_parts(child, f"{prefix}{name}.")


def _published_path(path: str) -> str:
    return re.sub(r"\.(original_module|modules_to_save\.[^.]+)", "", path)


def _whole(model: Any, path: str) -> str:
    """Return the path of an attention with its output projection, which BERT and its kin keep beside it."""
    return path if is_decoder(model) else path.rpartition(".")[0] or path


def neurons_by_layer(model: Any) -> list[list[Neurons]]:
    """Return the neurons of each layer's MLPs.

    Experts whose weights are stacked share one activation function, so there a neuron stands for its like in them all.
    """
    width, found = model.config.get_text_config().hidden_size, []
    for index, layer in enumerate(layers_of(model)):
        attentions, neurons = tuple(f"{_published_path(_whole(model, path))}." for path in layer.attentions), []
        for name, module in _named_parts(layer.module):
            outputs = getattr(module, "nf", getattr(module, "out_features", None))
            if is_linear(module) and outputs == width and not name.startswith(attentions):
                neurons.append(Neurons(f"{index}.{name}", module, module))
            elif isinstance(getattr(_unadapted(module), "down_proj", None), Tensor):
                activation = getattr(_unadapted(module), "act_fn", None)
                if isinstance(activation, nn.Module):
                    neurons.append(Neurons(f"{index}.{name}.act_fn", activation, module))
        found.append(neurons)
    return found


@dataclass
class _Probe:
    """Stands in for an attention's cache, and for the output of each of its parts, which it sets to ones.

    The keys then depend on the last part that makes them, and on no other.
    """

    outputs: Tensors = field(default_factory=dict)  # one for each pair of rows
    ran_later: list[str] = field(default_factory=list)
    cached: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def enter(self, attention: nn.Module, args: Any, kwargs: Any) -> Any:
        torch.set_grad_enabled(True)  # only here, or autograd would keep every MLP's weights on the device
        named = dict(zip(parameters_of(attention), args, strict=False))
        return (), named | kwargs | {cache_name_of(attention): self}

    def enter_without_a_cache(self, products: "_Products", attention: nn.Module, args: Any) -> None:
        torch.set_grad_enabled(True)
        products.probe, products.keys = self, None

    def leave(self, attention: nn.Module, args: Any, output: Any) -> None:
        torch.set_grad_enabled(False)

    def replace(self, name: str, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        one_token = output[::2, :1] if output.ndim == 3 else output[::2]  # an image has more
        self.outputs[name] = torch.ones_like(one_token).requires_grad_()
        if self.cached:
            self.ran_later.append(name)
        return self.outputs[name].repeat_interleave(2, 0).expand_as(output).contiguous()

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.cached.append((keys, values))
        return keys, values

    @torch.enable_grad()
    def gradient(self, states: Tensor) -> tuple[str, Tensor]:
        """Return the part that makes `states`, and the gradient of each pair of rows' dot product to its output."""
        product = (states[::2] * states[1::2]).sum()
        gradients = torch.autograd.grad(product, [*self.outputs.values()], allow_unused=True, retain_graph=True)
        makers = [(name, x.float()) for name, x in zip(self.outputs, gradients, strict=True) if x is not None]
        if len(makers) != 1:
            raise UnsupportedModelError("its keys or values come from more than one module")
        return makers[0]


class _Products(TorchFunctionMode):
    """Gives a probe the keys and values of an encoder's eager attention, the second factors of its products."""

    probe: _Probe | None = None
    keys: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.probe and func in (torch.matmul, Tensor.matmul, Tensor.__matmul__):
            if self.keys is None:
                self.keys = args[1].mT
            else:
                self.probe.update(self.keys, args[1])
                self.probe = None
        return func(*args, **kwargs or {})


@torch.no_grad()
def find_attentions(model: Any, window: int | None = None, images: Tensor | None = None) -> list[Attention]:
    """Describe each attention of a transformers model, whose tokens look back `window` tokens at most."""
    span = max(2, min(filter(None, (context_of(model.config), window)), default=_USUAL_SPAN))
    spans = dict(enumerate(windows_in(model.config, span))) if is_decoder(model) else {}
    distances = torch.tensor([0, *(2**power for power in range((span - 1).bit_length()))], device=model.device)
    positions = torch.stack([0 * distances, distances], 1).view(-1, 1)  # pairs of rows, of one token each
    ones = torch.ones_like(positions)
    inputs = {"input_ids": ones, "attention_mask": ones, "position_ids": positions}
    if images is not None:
        inputs = {"pixel_values": images[[0, 0]]}
    elif not is_decoder(model) and "position_ids" not in parameters_of(model.base_model):
        del inputs["position_ids"]
    probed = []
    with ExitStack() as hooks:
        products = None if is_decoder(model) else hooks.enter_context(_Products())
        for index, layer in enumerate(layers_of(model)):
            for path, core in layer.attentions.items():
                if hasattr(core, "kv_b_proj"):
                    raise UnsupportedModelError("its keys and values share one latent vector")
                attention, probe = layer.module.get_submodule(_whole(model, path)), _Probe()
                parts = _parts_of(
                    attention, f"{index}.{_published_path(_whole(model, path))}", is_nested=attention is not core
                )
                probed.append((attention, core, probe, parts, spans.get(index, span)))
                hooks.enter_context(attention.register_forward_hook(probe.leave))
                hooks.enter_context(
                    attention.register_forward_pre_hook(partial(probe.enter_without_a_cache, products))
                    if products
                    else attention.register_forward_pre_hook(probe.enter, with_kwargs=True)
                )
                for name, part in parts.items():
                    hooks.enter_context(part.module.register_forward_hook(partial(probe.replace, name)))
        with disabled(model):
            last_states(model, inputs)
    return [_described(*each, distances) for each in probed if each[2].outputs]  # PEFT keeps copies that do not run


def _parts_of(attention: nn.Module, path: str, *, is_nested: bool) -> dict[str, Part]:
    return {
        name: Part(f"{path}.{name}", child)
        for name, child in (_named_parts(attention) if is_nested else attention.named_children())
        if is_linear(child) or _is_a_norm(_unadapted(child))
    }


def _is_a_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and not any(map(is_linear, module.children()))


def _described(
    module: nn.Module, core: nn.Module, probe: _Probe, parts: dict[str, Part], span: int, distances: Tensor
) -> Attention:
    if len(probe.cached) != 1 or not probe.ran_later:
        raise UnsupportedModelError("its layers do not each make their own keys and values, once")
    (key_maker, by_key), (value_maker, by_value) = map(probe.gradient, probe.cached[0])
    # Two keys that are alike but for their positions have a product of cos(frequency * distance) in each channel.
    angles = (by_key / by_key[0]).nan_to_num(1).clamp(-1, 1).acos()
    is_past_a_radian = angles > 1  # at the first such distance, the angle has not yet come round
    is_past_a_radian[-1] = True
    first = is_past_a_radian.int().argmax(0, keepdim=True)
    frequencies = (angles.gather(0, first) / distances.to(first.device)[first])[0].nan_to_num()
    last_linear = max(index for index, name in enumerate(probe.ran_later) if parts[name].is_linear or not index)
    norms = [name for name in probe.ran_later[:last_linear] if not parts[name].is_linear]
    reader = parts[norms[0] if norms else probe.ran_later[last_linear]]
    earlier = [name for name in probe.outputs if name not in probe.ran_later]
    is_key, is_value = by_key[0] != 0, by_value[0] != 0
    query_maker = next((name for name in reversed(earlier) if name.rpartition(".")[2].startswith("q")), key_maker)
    is_query = torch.ones_like(probe.outputs[query_maker][0], dtype=torch.bool)
    for maker, is_taken in ((key_maker, is_key), (value_maker, is_value)):  # in a fused projection
        is_query = is_query & ~is_taken if maker == query_maker else is_query
    in_a_head = frequencies[is_key][: probe.cached[0][0].shape[-1]]
    repeated = in_a_head.repeat(is_query.numel() // len(in_a_head) + 1)
    return Attention(
        module,
        core,
        span,
        [parts[name].module for name in earlier if parts[name].is_linear],
        parts[query_maker],
        is_query,
        parts[key_maker],
        is_key,
        (torch.zeros_like(is_query, dtype=repeated.dtype).masked_scatter(is_query, repeated), frequencies),
        parts[value_maker],
        is_value,
        probe.cached[0][1].shape[-1],
        reader,
    )
