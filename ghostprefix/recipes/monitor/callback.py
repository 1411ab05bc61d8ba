"""The monitor as a callback for transformers' Trainer."""

from typing import Any

from transformers import TrainerCallback

from ...models.blocks import Named
from .watching import Monitor


class MonitorCallback(TrainerCallback):
    """Adds a `Monitor`'s figures for the training steps to each of a Trainer's logs.

    Args:
        attention: Also measure attention on the first token and on the ghost, for one more call of SDPA in each layer.
        blocks: The modules whose outputs to measure, as for `Monitor`.

    Example:
        >>> Trainer(model, arguments, train_dataset=rows, callbacks=[ghostprefix.MonitorCallback()]).train()
    """

    adds_to_logs = True  # so `Trainer.train` puts it before the callbacks that report them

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
            logs.update(figures := self._monitor.read())
            state.log_history[-1].update(figures)
