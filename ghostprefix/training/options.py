"""What a command that trains was asked for."""

from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from .. import defaults
from ..data.options import DataOptions
from ..errors import InputError
from ..options import Options, require_finite, require_whole


@dataclass(frozen=True)
class TrainOptions(Options):
    """The options of a command that trains. `settled` fills in those that are None."""

    eval_tokens: int
    data: str | PathLike[str] | None = None
    eval_data: str | PathLike[str] | None = None
    text_column: str | None = None
    encoding: str | None = None
    assistant_only: bool = False
    steps: int | None = None
    seq_len: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    seed: int = defaults.SEED
    lora: bool = False
    gradient_checkpointing: bool = False
    penalty: float = 0.0
    overrides: dict[str, Any] | None = None  # of TrainingArguments, or `lora.` and LoraConfig
    resume: bool = False

    def __post_init__(self) -> None:
        require_whole(1, steps=self.steps, batch_size=self.batch_size, eval_tokens=self.eval_tokens)
        require_whole(0, seed=self.seed)
        require_finite("lr", self.lr, may_be_zero=False)
        require_finite("penalty", self.penalty, may_be_zero=True)

    @property
    def reading(self) -> DataOptions:
        return DataOptions.among(vars(self))

    def require_no_clash(self) -> None:
        for name, fields in defaults.SET_BY.items():
            for field in set(fields).intersection(self.overrides or {}):
                if getattr(self, name) not in (getattr(TrainOptions, name), (self.overrides or {})[field]):
                    raise InputError(f"--{name.replace('_', '-')} and --set {field} contradict each other. Give one.")

    def settled(self, usual: defaults.Training, begun: dict[str, Any]) -> "TrainOptions":
        """Return the options with their defaults filled in.

        A run that has `begun` goes on as it did, whatever the defaults have become since.
        """
        return replace(
            self,
            steps=self.steps or begun.get("steps", usual.steps),
            batch_size=self.batch_size or begun.get("batch_size", usual.batch_size),
            lr=self.lr or begun.get("lr", usual.lora_lr if self.lora else usual.lr),
        )
