"""Check an export's own ghost, which is a token with a zero embedding or attention sinks, and add no other.

The hooks for a token check that it is in place, and keep gradients away from it. A sink logit of ln n adds n to
softmax's denominator, as n ghosts do.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedModelError
from ..ghost import CACHE_NAMES, Backbone, N, transformers_models_in
from ..ghost.hooks import Hooks
from ..ghost.slot import Args, Kwargs
from ..ghost.transformers.anatomy import has_values, parameters_of
from ..options import Json
from .record import Record

TOKEN = "<|ghost|>"
UNTRAINABLE = "this export's weights cancel its biases on the ghost, which training would undo. Train its source."


def without_ghosts(tokenizer: Any, ids: list[int]) -> list[int]:
    """Drop an export's ghost token from `ids`, for a model whose hooks supply the ghost."""
    ghost = tokenizer.backend_tokenizer.token_to_id(TOKEN) if tokenizer.is_fast else None
    return ids if ghost is None else [token for token in ids if token != ghost]


def require_no_ghost_token(model: nn.Module) -> None:
    """Refuse an export that has lost its record, and so would get a second ghost."""
    for inner in transformers_models_in(model)[:1]:
        suppressed = getattr(getattr(inner, "generation_config", None), "suppress_tokens", None) or ()
        for token in set(suppressed) - {getattr(inner.config, "pad_token_id", None)}:
            table = inner.get_input_embeddings().weight
            if has_values(table) and token < len(table) and table[token].count_nonzero() <= 1:
                raise UnsupportedModelError(lost_record(inner.config.name_or_path or "this model"))


def lost_record(name: str) -> str:
    return (
        f'{name} has a ghost token, but its config.json has lost its "ghostprefix" record, so it would get a second '
        "ghost. Put the record back, or export its source again."
    )


def unmarked(embeddings: Tensor, marker_channel: int | None) -> Tensor:
    """Return embeddings without the channel that marks the ghost, if the export has one."""
    if marker_channel is None:
        return embeddings
    return torch.cat([embeddings[..., :marker_channel], embeddings[..., marker_channel + 1 :]], -1)


def key_and_value_maps(model: nn.Module) -> list[Any]:
    """Return the linear maps that read an export's marker channel."""
    return [module for name, module in model.named_modules() if name.endswith((".k_proj", ".v_proj"))]


def attach_token_check(backbone: Backbone, record: Record) -> None:
    embeddings = backbone.module.get_input_embeddings().weight
    if has_values(embeddings) and unmarked(embeddings[record.token_id], record.marker_channel).any():
        raise UnsupportedModelError(f"this export's {TOKEN} embedding is no longer zero, so it is not a ghost.")
    TokenCheck(record, backbone).attach(backbone.module)
    for layer in backbone.layers:
        GradientCut(record.n).attach(layer.module)


class GradientCut(Hooks):
    """Keeps gradients away from the ghost's rows.

    A norm multiplies a zero row's gradient by 1/sqrt(eps). Over many layers, that overflows.
    """

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if args:
            return (_cut(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": _cut(kwargs["hidden_states"])}

    def after(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        return _cut(output) if isinstance(output, Tensor) else (_cut(output[0]), *output[1:])


def _cut(hidden: Tensor) -> Tensor:
    return hidden.where(hidden.any(-1, keepdim=True), 0) if hidden.requires_grad else hidden


class TokenCheck(Hooks):
    marker_channel: int | None = None

    def __init__(self, record: Record, backbone: Backbone) -> None:
        super().__init__(record.n)
        self.token_id, self.marker_channel = record.token_id, record.marker_channel
        self.positions = parameters_of(backbone.module)

    def _is_zero(self, embeddings: Tensor) -> Tensor:
        return ~unmarked(embeddings, self.marker_channel).any(-1)

    def before(self, module: Any, args: Args, kwargs: Kwargs) -> None:
        if self.marker_channel is not None and module.training and torch.is_grad_enabled():
            raise UnsupportedModelError(UNTRAINABLE)
        if any(name.endswith("bias") and "lora_" in name for name, _ in module.named_parameters()):
            raise UnsupportedModelError("an adapter's bias would fill an export's ghost. Turn `lora_bias` off.")
        call: Json = defaultdict(lambda: None, zip(self.positions, args, strict=False), **kwargs)
        ids, mask, positions = call["input_ids"], call["attention_mask"], call["position_ids"]
        is_ghost = self._is_zero(call["inputs_embeds"]) if ids is None else ids == self.token_id
        length = is_ghost.shape[1]
        with torch.no_grad():  # through the module, and so through whatever hooks and adapters it has
            if ids is not None and not self._is_zero(
                module.get_input_embeddings()(ids.new_full((1, 1), self.token_id))
            ):
                raise UnsupportedModelError(
                    f"something fills this export's {TOKEN} embedding, as NEFTune's noise does. Turn it off, or train "
                    "with `ghostprefix finetune`."
                )
        is_padding_mask = isinstance(mask, Tensor) and mask.ndim == 2
        if is_padding_mask and (positions is None or not mask.all()):
            positions = (mask.long().cumsum(1) - 1)[:, -length:]
        elif positions is None:
            past = next((call[name].get_seq_length() for name in CACHE_NAMES if call[name] is not None), 0)
            positions = past + torch.arange(length, device=is_ghost.device)
        belongs = positions < self.n
        if is_padding_mask:
            belongs = belongs & mask[:, -length:].bool()
        # Under any other mask, a token out of place may be padding.
        is_missing = (belongs & ~is_ghost).any(1) & (mask is None or is_padding_mask or ~is_ghost.any(1))
        if is_missing.any() or (is_ghost & ~belongs).any():
            raise UnsupportedModelError(
                f"an export's input must start with exactly {self.n} {TOKEN}, and this has "
                f"{'too few' if is_missing.any() else 'too many'}. Use the export's own tokenizer, on whole texts."
            )


def sinks_in(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for name, parameter in model.named_parameters() if name.endswith(".sinks")]


def sink_logit(n: float) -> float:
    """Return ln n. For n = 0 it is a number far below any score, because engines refuse an infinite weight."""
    return math.log(n) if n else -(2.0**13)


def _with_n(model: nn.Module, n: N) -> list[tuple[nn.Parameter, float]]:
    """Return each layer's sinks, with its n."""
    return list(zip(sinks_in(model), n if isinstance(n, tuple) else repeat(n), strict=False))


def sink_limit(n: N) -> float:
    """Return how far a sink may be from ln n, which half precision rounds unless n is 1."""
    return max(abs(math.log(x)) for x in (n if isinstance(n, tuple) else [n]) if x) / 2**8


def sink_error(model: nn.Module, n: N) -> float:
    errors = [(sinks.detach().float() - sink_logit(x)).abs().max().cpu() for sinks, x in _with_n(model, n)]
    return torch.stack(errors).max().item() if errors else math.inf


@contextmanager
def sinks_at(model: nn.Module, n: N | None) -> Iterator[None]:
    """Set the model's sinks to ln n in float64 for the block, in all threads.

    0 is stock softmax, and None leaves them.
    """
    with ExitStack() as undo:
        for sinks, x in () if n is None else _with_n(model, n):
            undo.callback(setattr, sinks, "data", sinks.data)
            sinks.data = torch.full_like(sinks, math.log(x) if x else -math.inf, dtype=torch.float64 if x else None)
        yield


def attach_sink_check(backbone: Backbone, record: Record) -> None:
    """Check an export's sinks, and freeze them unless n is learned, so that training leaves it softmax_n."""
    fixed, n = [] if record.learn_n else sinks_in(backbone.module), record.n
    if not record.learn_n and all(map(has_values, fixed)) and not sink_error(backbone.module, n) <= sink_limit(n):
        raise UnsupportedModelError(f"this export's sinks are no longer ln {n}, so it is not {record.formula}.")
    for sinks in fixed:
        sinks.requires_grad_(False)
    OwnSinks(n).attach(backbone.module)


class OwnSinks(Hooks):
    """Marks a model whose own sinks give it its n. It changes no call."""
