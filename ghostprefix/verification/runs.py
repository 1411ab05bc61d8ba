"""Run a model on the inputs of each check, and keep what the checks compare."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..ghost import CACHE_NAMES, is_decoder, layers_of
from ..internals import Tensors, without_function_modes
from ..options import Json
from ..running import capturing


@dataclass
class Outputs:
    """The results of one pass, on the CPU. Outputs and layers are [tokens, width], without padding."""

    output: Tensor
    layers: Tensors
    gradients: Tensors = field(default_factory=dict)


def plain(ids: Tensor) -> Tensors:
    return {"input_ids": ids[None]}


def padded(ids: Tensor) -> Tensors:
    """Split `ids` into a batch of two rows, one padded on the left and one on the right."""
    half = len(ids) // 2
    mask = torch.ones(2, half, dtype=torch.long, device=ids.device)
    mask[0, : half // 3] = mask[1, half - half // 3 :] = 0
    return {"input_ids": ids[: 2 * half].view(2, half), "attention_mask": mask}


def packed(ids: Tensor) -> Tensors:
    """Return three documents in one row, the second of one token."""
    lengths = (len(ids) // 2, 1, len(ids) - len(ids) // 2 - 1)
    positions = torch.cat([torch.arange(length, device=ids.device) for length in lengths])
    return {"input_ids": ids[None], "position_ids": positions[None]}


def run(model: nn.Module, inputs: Tensors, sketches: Tensors | None = None, keep: Tensor | None = None) -> Outputs:
    """Run a model, and keep its output and each layer's.

    With `sketches`, also take the gradient of a fixed random function of the output. `keep` picks the tokens to return,
    if the inputs have no mask.
    """
    inputs = {name: tensor.to(next(model.parameters()).device) for name, tensor in inputs.items()}
    with _layer_outputs(model) as layers, torch.set_grad_enabled(sketches is not None):
        output = model(**inputs, **{"use_cache": False} if is_decoder(model) else {}, return_dict=True)[0]
        gradients = {} if sketches is None else _gradients(output, sketches)
    mask = inputs.get("attention_mask", keep)
    return Outputs(_real_tokens(output, mask), _by_name(model, layers, mask), gradients)


def run_cached(model: nn.Module, ids: Tensor) -> Outputs:
    """Run ids through a cache in four steps: a prompt, one token, a second turn, and one more token."""
    outputs = []
    cache: Json = {}
    first = len(ids) // 2
    with _layer_outputs(model) as layers, torch.no_grad():
        for chunk in ids[None].to(next(model.parameters()).device).split([first, 1, len(ids) - first - 2, 1], 1):
            result = model(input_ids=chunk, use_cache=True, return_dict=True, **cache)
            outputs.append(result[0])
            cache = next(({name: result[name]} for name in CACHE_NAMES if name in result), {})
    return Outputs(_real_tokens(torch.cat(outputs, 1), None), _by_name(model, layers, None))


def _gradients(output: Tensor, sketches: Tensors) -> Tensors:
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    loss = (output * direction).sum()
    with without_function_modes():  # backward is in float64 already
        gradients = torch.autograd.grad(loss, list(sketches.values()), materialize_grads=True)
    return dict(zip(sketches, gradients, strict=True))


def _real_tokens(states: Tensor, mask: Tensor | None) -> Tensor:
    states = states.detach().cpu()
    if mask is not None and states.shape[-3:-1] == mask.shape:
        states = states[..., mask.cpu().bool(), :]
    return states.reshape(-1, states.shape[-1])


def _layer_outputs(model: nn.Module) -> Any:
    return capturing((layer.module for layer in layers_of(model)), lambda states: states.detach().cpu())


def _by_name(model: nn.Module, outputs: dict[nn.Module, list[Tensor]], mask: Tensor | None) -> Tensors:
    names = {layer.module: layer.name for layer in layers_of(model)}
    return {names[layer]: _real_tokens(torch.cat(states, -2), mask) for layer, states in outputs.items()}
