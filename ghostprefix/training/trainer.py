"""transformers' Trainer, with complete checkpoints, a stop on a non-finite loss, and progress on stderr."""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PrinterCallback, Trainer, TrainerCallback

from ..data.corpus import Batch, Corpus, collate
from ..errors import TrainingError
from ..ghost import layers_of
from ..output.files import writing
from ..output.progress import is_first_process, on_first_process, progress
from ..running import Scores, capturing
from .checkpoints import Checkpoints, load_weights
from .report import MONITORED, write_history

log = logging.getLogger(__name__)
# Gets the model as wrapped for training, and returns the batch's mean loss.
Objective = Callable[[Any, Batch], Tensor]


ALLOWANCE = 3  # times the median token's peak


class RunTrainer(Trainer):
    """The Trainer of a `Job`. `objective` replaces the model's own loss."""

    def __init__(self, job: Any, model: Any, objective: Objective | None, callbacks: Iterable[Any]) -> None:
        self.job, self.objective, self.keeper = job, objective, _Keeper(job.folder.checkpoints)
        data = {"train_dataset": job.data, "eval_dataset": job.held_out, "processing_class": job.tokenizer}
        super().__init__(model, job.arguments, collate, callbacks=[self.keeper, *callbacks], **data)
        if objective is not None:
            self.model_accepts_loss_kwargs = False  # so that the Trainer averages over accumulated batches
        self.remove_callback(PrinterCallback)

    def train_from(self, checkpoint: Path | None) -> None:
        try:
            with self.keeper.bar:
                self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except Exception:
            with writing(self.keeper.checkpoints.path) if self.keeper.is_saving else nullcontext():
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
        with writing(self.job.folder.path), progress("saving"):
            self.save_model(str(self.job.folder.staging))
            if is_first_process():
                write_history(self.state.log_history, self.job.folder.staging)
            if is_first_process() and hasattr(self.model, "peft_config"):  # PEFT would lose a new end token
                self.model.generation_config.save_pretrained(self.job.folder.staging)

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
        on_first_process(lambda: self.job.folder.mark_diverged(step))
        good = self.job.folder.checkpoints.latest()
        kept = f"The last good checkpoint is {good}." if good else "There is no good checkpoint yet."
        raise TrainingError(f"{what} was {value} after {step} steps. {kept} {self.job.advice}")


class _Keeper(TrainerCallback):
    """Marks checkpoints as complete, and shows the progress."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints, self.is_saving, self.bar = checkpoints, False, ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any, lr_scheduler: Any, **_: Any) -> None:
        self.advance = self.bar.enter_context(progress("training", state.max_steps - state.global_step, "steps"))
        # The learning rate that was asked for replaces the one that a checkpoint brings back.
        for index, group in enumerate(optimizer.param_groups):
            if state.global_step and group.get("initial_lr") not in (None, 0, args.learning_rate):
                group["lr"] *= args.learning_rate / group["initial_lr"]
                group["initial_lr"] = lr_scheduler.base_lrs[index] = args.learning_rate

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.advance()
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save &= state.global_step < state.max_steps
        self.is_saving = control.should_save

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps:  # resumed from its last step, the Trainer would take another
            on_first_process(lambda: self.checkpoints.mark_complete(state.global_step))
        self.is_saving = False

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        for key, name in (("loss", "loss"), ("eval_loss", "evaluation loss")):
            if key in logs:
                more = "".join(f"  {figure} {logs[figure]:.2f}" for figure in MONITORED if figure in logs)
                log.info("step %d/%d  %s %.4f%s", state.global_step, state.max_steps, name, logs[key], more)


def excess(states: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean logarithm of how far each sequence's largest magnitude is over its allowance."""
    peaks = states.abs().amax(-1).float().clamp(min=1e-12)  # [B, T]
    is_padding = torch.zeros_like(peaks, dtype=torch.bool) if mask is None else mask.to(peaks.device) == 0
    typical = peaks.detach().masked_fill(is_padding, torch.nan).nanmedian(1).values
    return (peaks.masked_fill(is_padding, 0).amax(1) / (ALLOWANCE * typical)).log().relu().mean()


def penalised(objective: Objective | None, model: nn.Module, weight: float) -> Objective:
    """Add a loss on massive activations to an objective, or to the model's own loss."""
    layers = [layer.module for layer in layers_of(model)]

    def loss(training_model: Any, batch: Batch) -> Tensor:
        with capturing(layers) as calls:
            main = objective(training_model, batch) if objective else training_model(**batch, use_cache=False).loss
        outputs = [states[-1] for states in calls.values()]
        if torch.is_grad_enabled() and not any(states.requires_grad for states in outputs):
            raise TrainingError("the penalty needs the layers' gradients. Use checkpointing that is not reentrant.")
        excesses = [excess(states, batch.get("attention_mask")) for states in outputs]
        return main + weight * torch.stack(excesses).mean()

    return loss
