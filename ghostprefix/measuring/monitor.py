"""`Monitor`: put taps on a model's blocks, and report what they have gathered."""

import warnings
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from ..ghost import LEARNED, inner_model, is_own
from .blocks import HANDED_ON, NO_STATES, OWN, Named, blocks_of, streams_of
from .gatherer import ATTENTION, RATIO, STATES, UNREADABLE, Gatherer

_NAMES = {  # as in `outliers`
    "inf_norm": "block_inf_norm",
    "kurtosis": "block_kurtosis",
    **{name: name for name in (RATIO, "first_token_attention", "ghost_attention", "sink_attention", "learned_n")},
}
_NO_SDPA = "it did not call SDPA. For a transformers model, use attn_implementation='sdpa'."
_NO_PADDING = "a mask does not show which tokens are padding. Pass it as `attention_mask`, with 1 for each real token."


class Monitor:
    """Gathers statistics of outliers and sinks from the forward passes that run inside its `with` block.

    It changes no gradient and no random number, and raises nothing within the model's call. Its `blocks` are the
    paths of those that it took, in the order of the figures' numbers. Its `unmeasured` says what the last `read` left
    out, and why.

    Args:
        model: Any model, wrapped or not.
        attention: Also measure attention on the first token, the ghost and sinks, which takes two more attentions.
        blocks: The modules whose outputs to measure, or their paths, or a list module that holds them. The default is
            to find the blocks, and to measure the residual stream after each.

    Raises:
        UnsupportedModelError: The model has no blocks to watch.
        ValueError: `blocks` names something that is not in the model.

    Example:
        >>> with ghostprefix.Monitor(model) as monitor:
        ...     loss = model(ids, labels=ids).loss
        ...     figures = monitor.read()
    """

    def __init__(self, model: nn.Module, *, attention: bool = False, blocks: Named = None) -> None:
        model, self._wants_attention = inner_model(model), attention
        self._gatherer = Gatherer(model, blocks_of(model, blocks), finds_the_stream=blocks is None and is_own(model))
        self.blocks = [block.name for block in self._gatherer.blocks]
        self.unmeasured: dict[str, str] = {}
        self._taps, self._said = ExitStack(), set[str]()

    def __enter__(self) -> "Monitor":
        self._taps.close()
        self._taps.enter_context(self._gatherer.tapping(attention=self._wants_attention))
        return self

    def __exit__(self, *error: object) -> None:
        self._taps.close()

    def read(self) -> dict[str, float]:
        """Return the means over the sequences since the last read, and start afresh.

        What could not be measured is left out, and is named in `unmeasured` and in a warning, once.

        Returns:
            `block_inf_norm`, `block_kurtosis` and `first_token_norm_ratio`, and where they apply `learned_n`,
            `first_token_attention`, `ghost_attention` and `sink_attention`. Each also comes by block, as
            `block_kurtosis/3`.

        Raises:
            RuntimeError: The device has failed, which shows only when its results are fetched.

        Example:
            >>> wandb.log(monitor.read())
        """
        by_block, reasons = self._figures()
        self._gatherer.start_afresh()
        self.unmeasured = {f"{what} of {self.blocks[block]}": why for (block, what), why in sorted(reasons.items())}
        for why in dict.fromkeys(why for why in self.unmeasured.values() if why not in self._said):
            names = [name for name, reason in self.unmeasured.items() if reason == why]
            others = f" and {len(names) - 1} more" if names[1:] else ""
            warnings.warn(f"The monitor leaves out the {names[0]}{others}: {why}", stacklevel=2)
            self._said.add(why)
        found: dict[str, dict[int, float]] = defaultdict(dict)
        for block, figures in by_block.items():
            for name in (name for name in _NAMES if name in figures):
                found[_NAMES[name]][block] = figures[name]
        values = {name: torch.tensor([*each.values()], dtype=torch.float64) for name, each in found.items()}
        overall = {name: (x.max() if name == "block_inf_norm" else x.mean()).item() for name, x in values.items()}
        return overall | {f"{name}/{block}": x for name, each in found.items() for block, x in each.items()}

    def _figures(self) -> tuple[dict[int, dict[str, float]], dict[tuple[int, str], str]]:
        """Return each block's figures, and the reasons for those that it lacks."""
        means, reasons = self._gatherer.means(), dict(self._gatherer.reasons)
        streams = streams_of(self._gatherer.blocks, means)
        has_attended = any(kind == ATTENTION for _, kind in (*means, *reasons))
        by_block: dict[int, dict[str, float]] = {}
        for index, block in enumerate(self._gatherer.blocks):
            by_block[index] = _learned_n(block.module)
            stream = streams.get(index, NO_STATES)
            if stream not in (OWN, HANDED_ON) and self._gatherer.was_called:
                reasons.setdefault((index, STATES), stream)
            if self._wants_attention and index in streams and not has_attended:
                reasons[index, ATTENTION] = _NO_SDPA
            for what, kind in ((STATES, stream), (ATTENTION, ATTENTION)):
                figures = means.get((index, kind), {})
                if figures.get(UNREADABLE):
                    reasons[index, what] = _NO_PADDING
                if (index, what) not in reasons:
                    by_block[index] |= {name: x for name, x in figures.items() if (index, name) not in reasons}
        return by_block, {key: why for key, why in reasons.items() if key[0] >= 0}


def _learned_n(block: nn.Module) -> dict[str, float]:
    learned = [log_n for name, log_n in block.named_parameters() if name.endswith(LEARNED)]
    whole = [getattr(log_n, "full_tensor", log_n.detach)() for log_n in learned]
    return {"learned_n": torch.cat(whole).exp().mean().item()} if whole else {}


class MonitorCallback(TrainerCallback):
    """Adds a `Monitor`'s figures for the training steps to each of a Trainer's logs.

    Loggers such as TensorBoard, and the log's history, get each block's figures. The console gets the overall ones.

    Args:
        attention: Also measure attention on the first token, the ghost and sinks, which takes two more attentions.
        blocks: The modules whose outputs to measure, as for `Monitor`.

    Example:
        >>> Trainer(model, arguments, train_dataset=rows, callbacks=[ghostprefix.MonitorCallback()]).train()
    """

    adds_to_logs = True  # so `Trainer.train` has it `order` the callbacks

    def __init__(self, *, attention: bool = False, blocks: Named = None) -> None:
        self._attention, self._blocks = attention, blocks
        self._monitor: Monitor | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._monitor = Monitor(model, attention=self._attention, blocks=self._blocks)

    def on_step_begin(self, *args: Any, **_: Any) -> None:
        if self._monitor:
            self._monitor.__enter__()

    def on_step_end(self, *args: Any, **_: Any) -> None:
        if self._monitor:
            self._monitor.__exit__()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._monitor and "loss" in logs:
            figures = self._monitor.read()
            logs.update(figures)
            state.log_history[-1].update(figures)

    def order(self, callbacks: list[Any]) -> None:
        """Put this callback before a Trainer's loggers, and its console last, with the overall figures alone."""
        consoles = [each for each in callbacks if isinstance(each, PrinterCallback | ProgressCallback)]
        others = [each for each in callbacks if each not in (self, *consoles) and not isinstance(each, _WithoutBlocks)]
        callbacks[:] = [self, *others, _WithoutBlocks(), *consoles]


class _WithoutBlocks(TrainerCallback):
    """Takes the figures of single blocks out of a log."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        for name in [name for name in logs if "/" in name and name.partition("/")[0] in _NAMES.values()]:
            del logs[name]
