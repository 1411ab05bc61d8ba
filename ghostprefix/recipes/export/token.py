"""Give a model a token that is a ghost: one whose embedding is zero, or, where biases would fill that, marker.py's."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UnsupportedModelError
from ...ghost import layers_of, towers_of
from ...wrapping.record import Record
from . import marker
from .expected import Expected
from .llama_cpp import SIZE_WITHOUT_BOS

# These change where a row looks or which expert it gets, and leave a zero row zero.
_HARMLESS_BIAS = re.compile(r"(q_proj|router|gate)\.")


def with_ghost_token(model: Any, record: Record, expected: Expected) -> tuple[Any, Record]:
    """Return the model to save and its record, or raise with the reason why no token can be its ghost."""
    if reason := _why_not(model):
        raise UnsupportedModelError(reason)
    if record.marker_channel is not None:  # it is such an export already
        return model, record
    if not _has_filling_bias(model):
        return _with_zero_token(model, record), record
    wider = _with_zero_token(marker.widened(model, expected), record)
    return wider, marker.mark_the_ghost(wider, record, channel=model.config.hidden_size)


def _why_not(model: Any) -> str | None:
    config = model.config.get_text_config()
    if towers := towers_of(model.config):
        return f"it has a {towers[0]} tower, and a ghost token has been checked on text alone"
    if any(re.search(r"wpe|embed_positions|position_embed", name) for name, _ in model.named_modules()):
        return "it adds learned or fixed positions to the embeddings, the ghost's too"
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type") == "longrope" or rope.get("llama_4_scaling_beta"):
        return "its attention depends on absolute positions, which the ghost would shift"
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and window < getattr(config, "max_position_embeddings", torch.inf):
        return f"its sliding window of {window} tokens is shorter than its context, and would leave the ghost behind"
    return None


def _has_filling_bias(model: Any) -> bool:
    weights = (item for layer in layers_of(model) for item in layer.module.named_parameters())
    return any(name.endswith("bias") and not _HARMLESS_BIAS.search(name) and bias.any() for name, bias in weights)


@torch.no_grad()
def _with_zero_token(model: Any, record: Record) -> Any:
    """Give the model a token with a zero embedding, at the first id that its tokenizer does not use."""
    assert record.token_id is not None
    _set_zero_row(model, record.token_id)
    if record.ghost_is_bos:
        model.config.bos_token_id = model.generation_config.bos_token_id = record.token_id
        if model.config.vocab_size == SIZE_WITHOUT_BOS:
            _set_zero_row(model, SIZE_WITHOUT_BOS)
    return model


def _set_zero_row(model: Any, token_id: int) -> None:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    # A tied zero row would score 0, above every real token whenever they all score below it. The mean row
    # scores their mean, so it is never the likeliest, and its probability is at most 1 / vocabulary.
    for name, parameter in list(head.named_parameters()):
        setattr(head, name, _with_row(parameter, token_id, parameter.mean(0, dtype=torch.float32)))
    embeddings.weight = _with_row(embeddings.weight, token_id, 0.0)
    model.config.vocab_size = embeddings.num_embeddings = head.out_features = len(embeddings.weight)
    model.config.tie_word_embeddings = False
    generation = model.generation_config
    generation.suppress_tokens = sorted({*(generation.suppress_tokens or ()), token_id})


def _with_row(table: Tensor, index: int, row: Tensor | float) -> nn.Parameter:
    table = torch.cat([table, table[:1]]) if index == len(table) else table.clone()
    table[index] = row
    return nn.Parameter(table)
