"""transformers' Trainer, with complete checkpoints, a stop on a non-finite loss, and progress on stderr."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainerCallback

from ..data.corpus import Batch, Corpus, collate
from ..errors import InputError, TrainingError
from ..models.evaluation import Scores
from ..output.files import write_error, writing
from ..output.progress import progress
from ..processes import is_first_process, on_first_process
from .checkpoints import Checkpoints, load_weights
from .folder import RunFolder
from .history import MONITORED, write_history

log = logging.getLogger(__name__)
# Gets the model as wrapped for training, and returns the batch's mean loss.
Objective = Callable[[Any, Batch], Tensor]


class Run(Trainer):
    def __init__(
        self,
        model: Any,
        arguments: Any,
        folder: RunFolder,
        *,
        tokenizer: Any,
        data: Corpus,
        held_out: Corpus,
        objective: Objective | None,
        advice: str,  # after a loss that is not finite
    ) -> None:
        super().__init__(
            model, arguments, collate, train_dataset=data, eval_dataset=held_out, processing_class=tokenizer
        )
        self.folder, self.held_out, self.objective, self.advice = folder, held_out, objective, advice
        if objective is not None:
            self.model_accepts_loss_kwargs = False  # so that the Trainer averages over accumulated batches
        self.remove_callback(PrinterCallback)
        self.keeper = _Keeper(folder.checkpoints)
        self.add_callback(self.keeper)
        self.progress = _Progress()
        self.add_callback(self.progress)

    def train_or_resume(self) -> None:
        if checkpoint := self.folder.checkpoints.latest():
            log.info("Resuming from %s", checkpoint)
        try:
            with self.progress.shown:
                self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except Exception as error:
            if self.keeper.is_saving and not isinstance(error, InputError):
                raise write_error(self.folder.checkpoints.path, error) from error
            raise

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.is_fsdp_enabled:  # whose checkpoints have the names in memory, and load strictly
            Trainer._load_from_checkpoint(self, resume_from_checkpoint, model)
        else:
            load_weights(self.model, resume_from_checkpoint)

    def scores_on(self, corpus: Corpus) -> Scores:
        """Score the model. Every process scores all the text, because a sharded model needs them in step."""
        with self.accelerator.autocast():
            return Scores.of(self.model_wrapped.eval(), corpus.batches_to_score(self.args.per_device_train_batch_size))

    def stage(self) -> None:
        """Save the model, out of sight until `publish`."""
        if self.is_fsdp_enabled:
            self.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        with writing(self.folder.path), progress("saving"):
            self.save_model(str(self.folder.staging))
            if is_first_process():
                write_history(self.state.log_history, self.folder.staging)
            if is_first_process() and hasattr(self.model, "peft_config"):  # PEFT would lose a new end token
                self.model.generation_config.save_pretrained(self.folder.staging)

    def compute_loss(self, model: Any, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        if self.objective is None or return_outputs:
            return super().compute_loss(model, inputs, return_outputs, **kwargs)
        return self.objective(model, inputs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self.require_finite(self.accelerator.reduce(loss.clone()).item(), "the loss")
        return loss

    def require_finite(self, value: float, what: str) -> None:
        if math.isfinite(value):
            return
        step = self.state.global_step
        on_first_process(lambda: self.folder.mark_diverged(step))
        good = self.folder.checkpoints.latest()
        kept = f"The last good checkpoint is {good}." if good else "There is no good checkpoint yet."
        raise TrainingError(f"{what} was {value} after {step} steps. {kept} {self.advice}")


class _Keeper(TrainerCallback):
    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints, self.is_saving = checkpoints, False

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any, lr_scheduler: Any, **_: Any) -> None:
        """Apply the learning rate that was asked for, in place of the one that a checkpoint brings back."""
        for index, group in enumerate(optimizer.param_groups):
            if state.global_step and group.get("initial_lr") not in (None, 0, args.learning_rate):
                group["lr"] *= args.learning_rate / group["initial_lr"]
                group["initial_lr"] = lr_scheduler.base_lrs[index] = args.learning_rate

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save &= state.global_step < state.max_steps
        self.is_saving = control.should_save

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_step_end(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps:  # resumed from its last step, the Trainer would take another
            on_first_process(lambda: self.checkpoints.mark_complete(state.global_step))
        self.is_saving = False


class _Progress(TrainerCallback):
    def __init__(self) -> None:
        self.shown = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.advance = self.shown.enter_context(progress("training", state.max_steps - state.global_step, "steps"))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.advance()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        for key, name in (("loss", "loss"), ("eval_loss", "evaluation loss")):
            if key in logs:
                more = "".join(f"  {figure} {logs[figure]:.2f}" for figure in MONITORED if figure in logs)
                log.info("step %d/%d  %s %.4f%s", state.global_step, state.max_steps, name, logs[key], more)
