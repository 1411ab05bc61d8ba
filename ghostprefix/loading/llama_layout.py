"""Give a model's weights LLaMA's names, for the exports and the int8 graph."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedModelError
from ..ghost import layers_of

_RENAMED = {r"mlp\.experts\.": "block_sparse_moe.experts.", r"mlp\.gate\.": "block_sparse_moe.router."}
Weights = dict[str, Tensor]


def attentions_of(model: Any) -> list[Any]:
    """Return each layer's attention, or raise if the layers are of another layout."""
    attentions = [getattr(layer.module, "self_attn", None) for layer in layers_of(model)]
    if not all(hasattr(attention, "scaling") and hasattr(attention, "head_dim") for attention in attentions):
        raise UnsupportedModelError("its layers are not laid out as LLaMA's")
    return attentions


@torch.no_grad()
def weights_of(model: Any) -> Weights:
    """Return the weights with fused projections split, and with what each norm multiplies by as its weight."""
    weights: Weights = {}
    queries = model.config.num_attention_heads * attentions_of(model)[0].head_dim
    for name, weight in model.state_dict().items():
        if name.endswith("norm.weight") and (offset := offset_of(model.get_submodule(name.removesuffix(".weight")))):
            weight = weight + offset
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if ".qkv_proj." in name:
            parts = weight.split([queries, *[(len(weight) - queries) // 2] * 2])
            weights |= {name.replace("qkv_", f"{kind}_"): part.clone() for kind, part in zip("qkv", parts, strict=True)}
        elif ".mlp.gate_up_proj." in name:
            halves = zip(("gate_", "up_"), weight.chunk(2), strict=True)
            weights |= {name.replace("gate_up_", kind): half.clone() for kind, half in halves}
        else:
            weights[name] = weight
    return weights


@torch.no_grad()
def offset_of(norm: Any) -> int:
    """Return what a norm adds to its weight. Gemma's multiply by 1 + weight."""
    if not isinstance(norm, nn.Module) or [name for name, _ in norm.named_parameters()] != ["weight"]:
        return 0
    zero = torch.zeros(norm.get_parameter("weight").shape)
    return round(torch.func.functional_call(norm, {"weight": zero}, zero + 1e3).mean().item())
