"""What to ask of the Trainer, with defaults that suit the device."""

import dataclasses
import difflib
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments

from ..errors import InputError, first_line, require_extra
from .folder import RunFolder

# Resuming after a kill depends on these.
_RESERVED = ("output_dir", "resume_from_checkpoint", "save_only_model", "save_total_limit", "load_best_model_at_end")
_LORA_PREFIX = "lora."


@dataclass
class Settings:
    lr: float
    batch_size: int
    steps: int | None = None  # one pass over the data
    seed: int = 0
    lora: bool = False
    overrides: dict[str, Any] = field(default_factory=dict)  # of TrainingArguments, or `lora.` and LoraConfig

    def arguments(self, folder: RunFolder, device: torch.device, sequences: int) -> TrainingArguments:
        overrides = {key: value for key, value in self.overrides.items() if not key.startswith(_LORA_PREFIX)}
        _require_fields(TrainingArguments, overrides)
        if reserved := [key for key in _RESERVED if key in overrides]:
            raise InputError(f"--set cannot change {reserved[0]}, which safe resuming depends on.")
        steps = self.steps or math.ceil(sequences / self.batch_size)
        on_gpu = device.type == "cuda"
        has_bfloat16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        chooses_precision = "bf16" in overrides or "fp16" in overrides
        defaults = {
            "output_dir": str(folder.checkpoints),
            "max_steps": self.steps or -1,
            "num_train_epochs": 1,
            "learning_rate": self.lr,
            "per_device_train_batch_size": self.batch_size,
            "warmup_steps": min(steps // 20, 100),
            "save_steps": min(max(steps // 5, 10), 500),
            "logging_steps": min(max(steps // 20, 1), 50),
            "seed": self.seed,
            "use_cpu": device.type == "cpu",
            "bf16": has_bfloat16 and not chooses_precision,
            "fp16": on_gpu and not has_bfloat16 and not chooses_precision,
            "dataloader_pin_memory": on_gpu,
            "ddp_find_unused_parameters": False,
            "remove_unused_columns": False,
            "label_names": ["labels"],
            "report_to": "none",
            "disable_tqdm": True,
        }
        try:
            arguments = TrainingArguments(**defaults | overrides)
        except (ValueError, TypeError) as error:
            raise InputError(f"bad training argument: {first_line(error)}") from error
        if on_gpu and arguments.world_size == 1:
            arguments._n_gpu = 1  # several GPUs need torchrun; DataParallel would change the batch size unasked
        return arguments

    def lora_config(self) -> Any:
        """None without `lora`."""
        pairs = self.overrides.items()
        overrides = {key.removeprefix(_LORA_PREFIX): value for key, value in pairs if key.startswith(_LORA_PREFIX)}
        if overrides and not self.lora:
            raise InputError(f"--set {_LORA_PREFIX}{next(iter(overrides))} needs --lora.")
        if not self.lora:
            return None
        require_extra("peft", "train", "--lora")
        from peft import LoraConfig

        _require_fields(LoraConfig, overrides)
        defaults = {"task_type": "CAUSAL_LM", "r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
        return LoraConfig(**defaults | overrides)


def _require_fields(cls: Any, values: dict[str, Any]) -> None:
    defaults = {entry.name: entry.default for entry in dataclasses.fields(cls) if entry.init}
    for name, value in values.items():
        if name not in defaults:
            close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, defaults, 1))
            raise InputError(f"{cls.__name__} has no setting {name!r}.{close}")
        if isinstance(defaults[name], int | float) and not isinstance(value, int | float):
            kind = "true or false" if isinstance(defaults[name], bool) else "a number"
            raise InputError(f"--set {name} must be {kind}, not {value!r}.")
