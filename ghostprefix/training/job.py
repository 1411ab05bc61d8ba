"""One run of a command that trains. The Job owns its data, identity, lock, resuming and publishing."""

import copy
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.corpus import Corpus
from ..errors import InputError, imported
from ..loading.loader import Loader, sequence_length
from ..loading.source import Source
from ..options import Data, Json, Plan, Reading, Training
from ..output.files import writing
from ..output.progress import on_first_process, progress
from ..refitting.refit import text_to_score, try_refit
from ..saving import migrations, weights
from ..saving.installing import give_refit
from ..saving.portable import require_saveable
from ..saving.state import active_refit
from .arguments import (
    lora_config,
    rehearse,
    require_no_clash,
    sequences_a_step,
    step_count,
    training_arguments,
    usual_schedule,
)
from .folder import RunFolder, opened
from .models import require_full_precision, trainable_model, training_dtype
from .sharding import is_sharded, on_the_cpu
from .trainer import Objective, RunTrainer, penalised

log = logging.getLogger(__name__)

Schedule = Callable[[int], Json]  # TrainingArguments' defaults, from the number of steps
_READER = 3  # the version of how data is cut and split
_LEAST_TOKENS_READ, _TOKENS_READ_FOR_EACH_USED = 2**19, 16  # under --steps
_AS_GIVEN = "lr batch_size steps seed lora penalty assistant_only eval_tokens".split()
_OTHER = {
    "data": "other data",
    "held-out data": "other data",
    "weights": "other weights: the files of the model that it started from have changed",
}


class Job:
    """One run of a command that trains.

    The command calls `prepare` and `earlier_result`, and if there is none, `train` and `publish`.
    """

    source: Source
    tokenizer: Any
    seq_len: int
    data: Corpus  # set if there is data; see `use`
    held_out: Corpus
    arguments: Any
    identity: Json  # the settings that `--resume` must match

    def __init__(self, folder: RunFolder, options: Training) -> None:
        self.command, self.folder, self.loading = type(options).__name__.lower(), folder, Loader.of(options)
        self.asked = self.options = options  # the second has its defaults filled in by `plan`
        self.advice = "Pass --resume with a lower --lr."
        self.description = ""  # of all the data that was read
        self._read: dict[str, Corpus] = {}

    @classmethod
    @contextmanager
    def open(cls, options: Training) -> Iterator["Job"]:
        imported("accelerate", "train", "training")
        if not options.output_dir:
            raise InputError("training needs a folder for its result: -o / --output-dir.")
        with opened(Path(options.output_dir), resume=options.resume) as folder:
            yield cls(folder, options)

    @contextmanager
    def part(self, name: str, *, seed: int, **identity: Any) -> Iterator["Job"]:
        """Yield a run of its own in a subfolder, on the same data and settings."""
        with opened(self.folder.path / name, resume=True) as folder:
            part = copy.copy(self)
            part.folder, part.options = folder, replace(self.options, seed=seed)
            part.identity = self.identity | {"seed": seed, **identity}
            part.arguments = part._arguments(self._schedule)
            part.advice = "Start again with a lower --lr, in another folder."  # the other parts must match
            yield part

    def prepare(self, source: Source, tokenizer: Any, usual: Plan, schedule: Schedule = usual_schedule) -> None:
        """Check the settings, and then read the data, which may take long."""
        if self.command != "handover":
            source.require_decoder(self.command)
        require_saveable(tokenizer)
        self.source, self.tokenizer, self.description, asked = source, tokenizer, "", self.asked
        length = self.folder.begun.get("seq_len", usual.seq_len)
        self.seq_len = sequence_length(asked.seq_len, source.context, default=length)
        self.plan(usual, schedule)
        if is_sharded(self.arguments) and self.command != "finetune":
            raise InputError(f"{self.command} cannot shard its model. Leave out FSDP, and each process holds a copy.")
        if not self.folder.begun:
            require_no_clash(asked)
            require_full_precision(self.loading, asked, self.arguments)
        if asked.eval_data is not None:
            self.held_out = self._read["held-out data"] = self.read(asked.eval_data, asked, asked.eval_tokens)
        if asked.data is not None or self.command == "experiment":  # whose default is the built-in text
            self.use(self.read(asked.data, asked, self._tokens_to_read()))
            self._read = {"data": self.data, "held-out data": self.held_out}
            self.plan(usual, schedule)

    def plan(self, usual: Plan, schedule: Schedule = usual_schedule) -> None:
        """Fill in the options that were left out, and make the Trainer's arguments. A run that began keeps its own."""
        defaults: Json = {"steps": usual.steps, "batch_size": usual.batch_size}
        defaults["lr"] = usual.lora_lr if self.asked.lora else usual.lr
        settled: Json = {
            name: getattr(self.asked, name) or self.folder.begun.get(name, x) for name, x in defaults.items()
        }
        self.options = replace(self.asked, **settled)
        steps = step_count(self._arguments({}), len(self._read.get("data", ())))
        begun, overrides = self.folder.state.get("schedule", {}), self.options.overrides or {}
        self._schedule = usual_schedule(steps) | (begun or schedule(steps))
        if overrides.get("lr_scheduler_type") not in (None, self._schedule.get("lr_scheduler_type")):
            self._schedule.pop("lr_scheduler_kwargs", None)  # they belong to the type that was replaced
        if "warmup_ratio" in overrides and "warmup_steps" not in begun:
            del self._schedule["warmup_steps"]  # which would win
        self.arguments = self._arguments(self._schedule)
        rehearse(self.arguments, self.options, self.source.skeleton())

    def read(self, data: Data, reading: Reading | None = None, max_tokens: int | None = None) -> Corpus:
        """Read data as this run's sequences."""
        limits: Json = {"max_tokens": max_tokens, "assistant_only": self.asked.assistant_only}
        corpus = migrations.corpus_to_resume(self.folder.begun)(data, self.tokenizer, self.seq_len, reading, **limits)
        corpus.require_vocabulary(self.source.vocab_size)
        log.info("%s", corpus.describe())
        self.description = f"{corpus.describe()}\n{self.description}".strip()
        return corpus

    def use(self, corpus: Corpus) -> None:
        """Set the training data, and hold out its end unless there is other text to score on."""
        if self.asked.eval_data is None:
            corpus, self.held_out = corpus.split(self.asked.eval_tokens)
        self.data = corpus

    def earlier_result(self, **own_settings: Any) -> Json | None:
        """Return the result if this run has finished. Raises if the folder holds a run with other settings.

        Settings that only one side knows are left alone, so that a later release can resume this run.
        """
        with progress("hashing the weights"):
            self.identity = json.loads(json.dumps(self._settings() | own_settings))
        before, now = (
            settings | {"overrides": self._schedule | settings["overrides"]}
            for settings in (self.identity | self.folder.begun, self.identity)
        )
        for name in now:
            if before[name] != now[name] and not (name == "lr" and self.folder.state.get("diverged")):
                change = _OTHER.get(name, f"{name}={before[name]!r}, and this has {now[name]!r}")
                raise InputError(f"cannot resume: the run in {self.folder.path} had {change}.")
        if self.folder.result:
            self.folder.require_published()
            log.info("This run has already finished.")
        return self.folder.result

    def start(self) -> None:
        on_first_process(lambda: self.folder.start(self.identity, self._schedule))

    def model(self, loading: Loader | None = None) -> Any:
        """Load the model to train. A sharded one needs no room for training where it is loaded."""
        batch = 0 if is_sharded(self.arguments) else self.arguments.per_device_train_batch_size
        length = self.data.tokens // len(self.data) if "data" in self._read else self.seq_len
        lora = lora_config(self.options)
        migrations.adapter_to_resume(lora, self.folder.state)
        return trainable_model(self.source, loading or self.loading, self.options, lora, batch * length)

    def refit(self, model: Any) -> Json:
        """Refit the model if that helps on this run's text, and return what `refit` does."""
        data = self.asked.eval_data or self.asked.data
        return try_refit(model, self.tokenizer, text_to_score(model, self.tokenizer, data, self.asked, self.seq_len))

    def train(self, model: Any, objective: Objective | None = None, *callbacks: Any) -> RunTrainer:
        """Train a model, or go on from the last checkpoint. The default objective is the loss on the next token."""
        self.start()
        checkpoint = self.folder.checkpoints.latest()
        if checkpoint:
            log.info("Resuming from %s", checkpoint)
            callbacks += tuple(migrations.model_to_resume(model, self.folder.state, checkpoint))
            if refit := self.folder.kept_refit():
                give_refit(model, refit)
        else:
            on_first_process(lambda: self.folder.keep_refit(active_refit(model)))
        if self.options.penalty:
            objective = penalised(objective, model, self.options.penalty)
        trainer = RunTrainer(self, model, objective, callbacks)
        trainer.train_from(checkpoint)
        return trainer

    def publish(self, result: Json, write: Callable[[Path], Any] = lambda folder: None) -> Json:
        """Move the staged model into place, with the files that `write` adds, and record the result."""

        def finish() -> None:
            with writing(self.folder.path):
                self.folder.staging.mkdir(exist_ok=True)
                write(self.folder.staging)
                if (self.folder.staging / "tokenizer_config.json").exists() and self.source.is_saved:
                    self.source.copy_processor(self.folder.staging)
            self.folder.finish(result)

        on_first_process(finish)
        return result

    def _tokens_to_read(self) -> int | None:
        """Return how many tokens to read, or None for all. A short run reads only the start of a large file."""
        if self.folder.begun or self.arguments.max_steps <= 0:
            return self.folder.begun.get("tokens_to_read")
        needed = self.arguments.max_steps * sequences_a_step(self.arguments) * self.seq_len + self.asked.eval_tokens
        return max(_LEAST_TOKENS_READ, _TOKENS_READ_FOR_EACH_USED * needed)

    def _arguments(self, schedule: Json) -> Any:
        return training_arguments(self.options, self.folder.checkpoints.path, self.loading.target, schedule)

    def _settings(self) -> Json:
        source, options = self.source, self.options
        dtype = training_dtype(on_the_cpu(self.loading) if is_sharded(self.arguments) else self.loading, options)
        configs = filter(None, map(source.file, ("config.json", "adapter_config.json")))
        return {
            "command": self.command,
            "model": source.location,
            "revision": options.revision,
            "weights": weights.digest([*configs, *source.weight_files()]) if source.is_saved else None,
            "dtype": str(dtype).removeprefix("torch."),
            **{name: getattr(options, name) for name in _AS_GIVEN},
            "overrides": options.overrides or {},
            "learn_n": self.loading.learns(source),
            "load_in_4bit": self.loading.load_in_4bit,
            "reader": self.folder.begun.get("reader", _READER),
            "seq_len": self.seq_len,
            **{name: self._read[name].digest if name in self._read else None for name in ("data", "held-out data")},
            "tokens_to_read": self._tokens_to_read(),
            "sequences": len(self._read.get("data", ())),
            "processes": self.arguments.world_size,
        }
