"""`Monitor`: hooks on a model's blocks, which add up statistics on its device."""

import inspect
from contextlib import ExitStack
from functools import partial
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...compat import is_in_backward
from ...errors import UnsupportedModelError
from ...ghost import LEARNED, find_backbones, ghost_count, inner_model
from ...models.blocks import blocks_of
from ...models.statistics import by_sequence
from ...wrapping.record import Record
from ...wrapping.state import record_of
from .shares import Shares

_NAMES = {"inf_norm": "block_inf_norm", "kurtosis": "block_kurtosis"}  # as in `outliers`


class Monitor:
    """Gathers statistics of outliers and sinks from the forward passes that run inside its `with` block.

    Args:
        model: Any model, wrapped or not.
        attention: Also measure attention on the first token and on the ghost, for one more call of SDPA in each layer.

    Raises:
        UnsupportedModelError: The model has no blocks to watch.

    Example:
        >>> with ghostprefix.Monitor(model) as monitor:
        ...     loss = model(ids, labels=ids).loss
        ...     figures = monitor.read()
    """

    def __init__(self, model: nn.Module, *, attention: bool = False) -> None:
        self._model, self._wants_attention = model, attention
        self._blocks = [block.module for block in blocks_of(inner_model(model))]
        if not self._blocks:
            raise UnsupportedModelError(f"{type(model).__name__} has no blocks. Keep them in an nn.ModuleList.")
        self._entries = [backbone.module for backbone in find_backbones(model)] or [inner_model(model)]
        self._ghost_tokens = len((record_of(model) or Record()).tokens)
        self._real: Tensor | None = None
        self._sums: dict[tuple[int, tuple[str, ...]], Tensor] = {}  # a row of sums, and a row of counts
        self._shares: list[Tensor] = []  # of the block that is running
        self._was_called = False
        self._hooks, self._mode = ExitStack(), ExitStack()

    def __enter__(self) -> "Monitor":
        self._hooks.close()
        keep, untraced = self._hooks.enter_context, torch.compiler.disable
        keep(self._model.register_forward_pre_hook(untraced(self._note_call)))
        for entry in self._entries:
            keep(entry.register_forward_pre_hook(untraced(self._note_padding), with_kwargs=True))
        for index, block in enumerate(self._blocks):
            if self._wants_attention:
                keep(block.register_forward_pre_hook(untraced(self._watch_attention)))
            keep(block.register_forward_hook(untraced(partial(self._see_block, index)), always_call=True))
        return self

    def __exit__(self, *error: object) -> None:
        self._mode.close()
        self._hooks.close()

    def read(self) -> dict[str, float]:
        """Return the means over the sequences since the last read, and start afresh.

        Returns:
            `block_inf_norm`, `block_kurtosis` and `first_token_norm_ratio`, and where they apply `learned_n`,
            `first_token_attention` and `ghost_attention`. Each also comes by layer, as `block_kurtosis/3`.

        Raises:
            UnsupportedModelError: The model ran and no hook did, or `attention` is on and the model did not call SDPA.
        """
        sums, was_called, self._sums, self._was_called = self._sums, self._was_called, {}, False
        if was_called and not sums:
            raise UnsupportedModelError("no block's hooks ran. Enter the monitor before a compiled model's first call.")
        found: dict[str, dict[int, float]] = {}
        for (layer, names), rows in sums.items():
            for name, total, count in zip(names, *rows.tolist(), strict=True):
                if count:
                    found.setdefault(_NAMES.get(name, name), {})[layer] = total / count
        if self._wants_attention and sums and "first_token_attention" not in found:
            raise UnsupportedModelError("`attention=True` needs SDPA. Use attn_implementation='sdpa'.")
        for layer, block in enumerate(self._blocks):
            if learned := [log_n for name, log_n in block.named_parameters() if name.endswith(LEARNED)]:
                whole = torch.cat([getattr(log_n, "full_tensor", log_n.detach)() for log_n in learned])
                found.setdefault("learned_n", {})[layer] = whole.exp().mean().item()
        overall = {name: (max if name == "block_inf_norm" else fmean)(each.values()) for name, each in found.items()}
        return overall | {f"{name}/{layer}": x for name, each in found.items() for layer, x in each.items()}

    def _note_call(self, *_: Any) -> None:
        self._was_called = True

    def _note_padding(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        masks = ((name, mask) for name, mask in given.items() if isinstance(mask, Tensor) and mask.ndim == 2)
        real = (x != 0 if name == "attention_mask" else x == 0 for name, x in masks if _is_for_padding(name))
        self._real = next(real, None)

    def _watch_attention(self, *_: Any) -> None:
        if not is_in_backward():
            self._shares = []
            self._mode.enter_context(Shares(self._real, self._shares.append))

    @torch.no_grad()
    def _see_block(self, layer: int, block: nn.Module, args: Any, output: Any) -> None:
        self._mode.close()
        if output is None or is_in_backward():  # which is when checkpointing runs a block again
            return
        states = (output if isinstance(output, Tensor) else output[0]).detach()
        if states.ndim == 2:
            states = states[None]
        elif not getattr(getattr(block, "self_attn", None), "batch_first", True):
            states = states.transpose(0, 1)
        if states.is_nested:  # torch's encoder drops padding that way
            states = torch.nested.to_padded_tensor(states, 0.0)
            real = states.any(-1)
        else:
            real = self._real_tokens(states := states.flatten(1, -2))
        figures, lengths = by_sequence(states, real), real.sum(-1)
        self._add(layer, figures, torch.stack([lengths > 0, lengths > 0, lengths > 1]))
        for shares in self._shares:
            first, ghost = (x.where(real, 0).sum(-1) / lengths for x in shares[:, -real.shape[1] :].unbind(-1))
            figures = {"first_token_attention": first, "ghost_attention": ghost * bool(ghost_count(self._entries[0]))}
            self._add(layer, figures, (lengths > 0).expand(2, -1))

    def _real_tokens(self, states: Tensor) -> Tensor:
        real = torch.ones(states.shape[:2], dtype=torch.bool, device=states.device)
        if self._real is not None and len(self._real) == len(real):
            real = F.pad(self._real.to(real.device), (real.shape[1] - self._real.shape[1], 0), value=True)
        return real & (real.cumsum(-1) > self._ghost_tokens) if self._ghost_tokens else real

    def _add(self, layer: int, figures: dict[str, Tensor], counts: Tensor) -> None:
        rows = torch.stack([torch.stack([*figures.values()]).where(counts, 0).sum(-1), counts.sum(-1)])
        key = layer, tuple(figures)
        self._sums[key] = rows + self._sums[key] if key in self._sums else rows


def _is_for_padding(name: str) -> bool:
    """Return whether an argument of this name says which tokens are padding.

    transformers marks the real tokens, and torch's layers the padding.
    """
    return name in ("attention_mask", "key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask")
