"""One run of a command that trains. The Job owns its data, identity, lock, resuming and publishing."""

import copy
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from .. import defaults
from ..data.corpus import Corpus
from ..data.options import DataOptions
from ..errors import InputError, require_extra
from ..models.loading import LoadOptions, sequence_length
from ..models.source import Source
from ..output.files import writing
from ..output.folders import claimed
from ..output.progress import progress
from ..processes import is_first_process, on_first_process
from ..wrapping import migrations, portable, weights
from ..wrapping.api import give_refit
from ..wrapping.state import active_refit
from .arguments import rehearse, sequences_a_step, step_count, training_arguments, usual_schedule
from .folder import RunFolder
from .models import require_full_precision, trainable_model, training_dtype
from .options import TrainOptions
from .sharding import is_sharded, on_the_cpu
from .trainer import Objective, Run

log = logging.getLogger(__name__)
Schedule = Callable[[int], dict[str, Any]]  # TrainingArguments' defaults, from the number of steps


class Job:
    """One run of a command that trains.

    A recipe calls `prepare` and `earlier_result`, and if there is none, `trainer` and `publish`.
    """

    source: Source
    tokenizer: Any
    seq_len: int
    options: TrainOptions  # as asked, and then as settled by `plan`
    data: Corpus  # set if there is data; see `use`
    held_out: Corpus
    arguments: Any
    identity: dict[str, Any]

    def __init__(self, command: str, folder: RunFolder, options: TrainOptions, loading: LoadOptions) -> None:
        self.command, self.folder, self.loading = command, folder, loading
        self.asked = self.options = options
        self.advice = "Pass --resume with a lower --lr."
        self.description = ""  # of all the data that was read
        self._read: dict[str, Corpus] = {}
        self._reader = folder.begun.get("reader", 3)  # the version of reading and splitting that the run began with

    @classmethod
    @contextmanager
    def open(
        cls, command: str, output_dir: str | PathLike[str] | None, options: TrainOptions, loading: LoadOptions
    ) -> Iterator["Job"]:
        require_extra("accelerate", "train", command)
        if not output_dir:
            raise InputError(f"{command} needs a folder for its result: -o / --output-dir.")
        with _opened(Path(output_dir), resume=options.resume) as folder:
            yield cls(command, folder, options, loading)

    @contextmanager
    def part(self, name: str, *, seed: int, **identity: Any) -> Iterator["Job"]:
        """Yield a run of its own in a subfolder, on the same data and settings."""
        with _opened(self.folder.path / name, resume=True) as folder:
            part = copy.copy(self)
            part.folder, part.options = folder, replace(self.options, seed=seed)
            part.identity = self.identity | {"seed": seed, **identity}
            part.arguments = part._arguments(self._schedule)
            part.advice = "Start again with a lower --lr, in another folder."  # the other parts must match
            yield part

    def prepare(
        self,
        source: Source,
        tokenizer: Any,
        usual: defaults.Training,
        schedule: Schedule = usual_schedule,
        *,
        reads_built_in_text: bool = False,  # if no data was given
    ) -> None:
        """Check the settings, and then read the data, which may take long."""
        source.require_decoder(self.command)
        portable.require_saveable(tokenizer)
        self.source, self.tokenizer, self.description = source, tokenizer, ""
        usual_length = self.folder.begun.get("seq_len", usual.seq_len)
        self.seq_len = sequence_length(self.asked.seq_len, usual_length, source.context)
        self.plan(usual, schedule)
        if is_sharded(self.arguments) and self.command != "finetune":
            raise InputError(f"{self.command} cannot shard its model. Leave out FSDP, and each process holds a copy.")
        if not self.folder.begun:  # a run that an earlier release began goes on as it did
            self.asked.require_no_clash()
            require_full_precision(self.loading, self.options, self.arguments)
        if self.asked.eval_data is not None:
            self.held_out = self._read["held-out data"] = self.read(self.asked.eval_data, self.asked.eval_tokens)
        if self.asked.data is not None or reads_built_in_text:
            self.use(self.read(self.asked.data, self._tokens_to_read()))
            self._read = {"data": self.data, "held-out data": self.held_out}
            self.plan(usual, schedule)

    def plan(self, usual: defaults.Training, schedule: Schedule = usual_schedule) -> None:
        self.options = self.asked.settled(usual, self.folder.begun)
        steps = step_count(self._arguments({}), len(self._read.get("data", ())))
        begun = self.folder.state.get("schedule", {})
        self._schedule = usual_schedule(steps) | (begun or schedule(steps))
        overrides = self.options.overrides or {}
        if overrides.get("lr_scheduler_type") not in (None, self._schedule.get("lr_scheduler_type")):
            self._schedule.pop("lr_scheduler_kwargs", None)  # they belong to the type that was replaced
        if "warmup_ratio" in overrides and "warmup_steps" not in begun:
            del self._schedule["warmup_steps"]  # which would win
        self.arguments = self._arguments(self._schedule)
        rehearse(self.arguments, self.options, self.source.skeleton())

    def read(self, data: str | PathLike[str] | None, max_tokens: int | None = None, *, as_given: bool = True) -> Corpus:
        """Read data as this run's sequences.

        `as_given` is false for data that the recipe brings, which the user's way of reading must not touch.
        """
        options = self.asked.reading if as_given else DataOptions()
        options = replace(options, as_format_1=self._reader == 1)
        corpus = Corpus.read(data, self.tokenizer, self.seq_len, options, max_tokens=max_tokens)
        corpus.require_vocabulary(self.source.vocab_size)
        log.info("%s", corpus.describe())
        self.description = f"{corpus.describe()}\n{self.description}".strip()
        return corpus

    def use(self, corpus: Corpus) -> None:
        """Set the training data, and hold out its end unless there is other text to score on."""
        if self.asked.eval_data is None:
            enough = min(defaults.ENOUGH_SCORED_TOKENS, self.asked.eval_tokens // 2) if self._reader >= 3 else 0
            corpus, self.held_out = corpus.split(self.asked.eval_tokens, scored=enough)
        self.data = corpus

    def earlier_result(self, **own_settings: Any) -> dict[str, Any] | None:
        """Return the result if this run has finished. Raises if the folder holds a run with other settings.

        Settings that only one side knows are left alone, so that a later release can resume this run.
        """
        with progress("hashing the weights"):
            self.identity = json.loads(json.dumps(self._settings() | own_settings))
        before, now = ({**s, **self._in_effect(s)} for s in (self.folder.begun, self.identity))
        if self.folder.state.get("diverged"):
            del before["lr"]
        for name in (name for name in now if before.get(name, now[name]) != now[name]):
            change = _OTHER.get(name, f"{name}={before[name]!r}, and this has {now[name]!r}")
            raise InputError(f"cannot resume: the run in {self.folder.path} had {change}.")
        if self.folder.result is not None:
            self.folder.require_published()
            log.info("This run has already finished.")
        return self.own_result()

    def own_result(self) -> dict[str, Any] | None:
        """Return the run's result, or None if there is training left, whose checkpoint is then known to be whole."""
        if self.folder.result is None:
            self.folder.checkpoints.require_whole()
        return self.folder.result

    def start(self) -> None:
        on_first_process(lambda: self.folder.start(self.identity, self._schedule))

    def model(self, loading: LoadOptions, options: TrainOptions | None = None) -> Any:
        """Load the model to train. A sharded one needs no room for training where it is loaded."""
        batch = 0 if is_sharded(self.arguments) else self.arguments.per_device_train_batch_size
        return trainable_model(self.source, loading, options or self.options, batch * self._mean_length)

    @property
    def _mean_length(self) -> int:
        return self.data.tokens // len(self.data) if self._read.get("data") else self.seq_len

    def trainer(self, model: Any, objective: Objective | None = None) -> Run:
        self.start()
        checkpoint = self.folder.checkpoints.latest()
        if checkpoint and (refit := self.folder.kept_refit()):
            if self.folder.state.get("refit_is_in_the_weights"):
                migrations.add_biases_of(model, checkpoint)
            else:
                give_refit(model, refit)
        elif not checkpoint:
            on_first_process(lambda: self.folder.keep_refit(active_refit(model)))
        parts = {"tokenizer": self.tokenizer, "data": self.data, "held_out": self.held_out}
        return Run(model, self.arguments, self.folder, objective=objective, advice=self.advice, **parts)

    def publish(self, result: dict[str, Any], write: Callable[[Path], Any] = lambda folder: None) -> dict[str, Any]:
        """Move the staged model into place, with the files that `write` adds, and record the result."""

        def finish() -> None:
            with writing(self.folder.path):
                self.folder.staging.mkdir(exist_ok=True)
                if (self.folder.staging / "tokenizer_config.json").exists() and self.source.is_saved:
                    for file in self.source.processor_files():
                        shutil.copyfile(file, self.folder.staging / file.name)
                write(self.folder.staging)
            self.folder.finish(result)

        on_first_process(finish)
        return result

    def _tokens_to_read(self) -> int | None:
        """Return how many tokens to read, or None for all. A short run reads only the start of a large file."""
        if self.folder.begun or self.arguments.max_steps <= 0:
            return self.folder.begun.get("tokens_to_read")
        needed = self.arguments.max_steps * sequences_a_step(self.arguments) * self.seq_len + self.asked.eval_tokens
        return max(defaults.LEAST_TOKENS_READ, defaults.TOKENS_READ_FOR_EACH_USED * needed)

    def _arguments(self, schedule: dict[str, Any]) -> Any:
        return training_arguments(self.options, self.folder.checkpoints.path, self.loading.target, schedule)

    def _settings(self) -> dict[str, Any]:
        source, options = self.source, self.options
        dtype = training_dtype(on_the_cpu(self.loading) if is_sharded(self.arguments) else self.loading, options)
        configs = filter(None, map(source.file, ("config.json", "adapter_config.json"))) if source.is_saved else ()
        return {
            "command": self.command,
            "model": source.location,
            "revision": self.loading.revision,
            "weights": weights.digest([*configs, *source.weight_files()]) if source.is_saved else None,
            "dtype": str(dtype).removeprefix("torch."),
            **{name: getattr(options, name) for name in ("lr", "batch_size", "steps", "seed", "lora", "penalty")},
            "overrides": options.overrides or {},
            "learn_n": self.loading.learns(source),
            "load_in_4bit": self.loading.load_in_4bit,
            "reader": self._reader,
            "assistant_only": options.assistant_only,
            "seq_len": self.seq_len,
            "eval_tokens": options.eval_tokens,
            **{name: self._read[name].digest if name in self._read else None for name in ("data", "held-out data")},
            "tokens_to_read": self._tokens_to_read(),
            "sequences": len(self._read.get("data", ())),
            "processes": self.arguments.world_size,
        }

    def _in_effect(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the overrides with the schedule's defaults filled in."""
        return {"overrides": self._schedule | settings["overrides"]} if "overrides" in settings else {}


_OTHER = {
    "data": "other data",
    "held-out data": "other data",
    "weights": "other weights: the files of the model that it started from have changed",
}


@contextmanager
def _opened(path: Path, *, resume: bool) -> Iterator[RunFolder]:
    with ExitStack() as stack:
        if is_first_process():  # the others write only when it does
            stack.enter_context(claimed(path))
        folder = RunFolder(path, resume=resume)
        is_new = not folder.begun
        try:
            yield folder
        except Exception:
            if is_new and is_first_process():
                folder.withdraw_if_empty()
            raise
