"""Turn the options into the Trainer's arguments, and try them out before any work depends on them."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from ..errors import InputError, blaming, did_you_mean, imported
from ..options import LORA, SET_BY, Json, Training

# Resuming after a kill depends on these.
_RESERVED = ("output_dir", "resume_from_checkpoint", "save_only_model", "save_total_limit", "load_best_model_at_end")
_LORA_PREFIX = "lora."


def training_arguments(options: Training, checkpoints: Path, device: torch.device, schedule: Json) -> TrainingArguments:
    """Return the Trainer's arguments for a run. `schedule` holds the defaults that depend on the length of the run."""
    overrides = {key: value for key, value in (options.overrides or {}).items() if not key.startswith(_LORA_PREFIX)}
    _require_fields(TrainingArguments, overrides)
    if reserved := [key for key in _RESERVED if key in overrides]:
        raise InputError(f"--set cannot change {reserved[0]}, which safe resuming depends on.")
    if overrides.get("deepspeed") or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise InputError("DeepSpeed is not supported. To shard the model, start `finetune` with --set fsdp=true.")
    if overrides.get("fsdp"):
        overrides["fsdp_config"] = _fsdp_config(overrides.get("fsdp_config") or {})
    on_gpu = device.type == "cuda"
    chooses_precision = "bf16" in overrides or "fp16" in overrides
    usual = {
        "output_dir": str(checkpoints),
        "max_steps": options.steps or -1,
        "num_train_epochs": 1,
        "learning_rate": options.lr,
        "per_device_train_batch_size": options.batch_size,
        "per_device_eval_batch_size": options.batch_size,
        "seed": options.seed,
        "use_cpu": device.type == "cpu",
        "bf16": has_bfloat16(device) and not chooses_precision,
        "fp16": on_gpu and not has_bfloat16(device) and not chooses_precision,
        "dataloader_pin_memory": on_gpu,
        "ddp_find_unused_parameters": False,
        "remove_unused_columns": False,
        "label_names": ["labels"],
        "prediction_loss_only": True,
        "report_to": "none",
        "disable_tqdm": True,
    }
    if options.gradient_checkpointing:
        is_renamed = hasattr(TrainingArguments, "activation_checkpointing")
        name = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
        usual |= {name: True, f"{name}_kwargs": {"use_reentrant": False}}
    with blaming("bad training argument"):
        arguments = TrainingArguments(**usual | schedule | overrides)
    for name in ("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs"):
        if not getattr(arguments, name) > 0:
            raise InputError(f"--set {name} must be more than 0.")
    if device.type != "cpu" and arguments.world_size == 1:
        use_one_gpu(arguments, device)
    return arguments


def _fsdp_config(config: Any) -> Json:
    """Complete a dictionary or a file, so that one process reads the weights and sends the others their shards."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2:
        raise InputError("--set fsdp shards over several processes. Start it with torchrun.")
    with blaming("bad fsdp_config"):
        config = json.loads(Path(config).read_bytes()) if isinstance(config, str) else config
        return {"version": 2, **config, "cpu_ram_efficient_loading": True}


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def sequences_a_step(arguments: TrainingArguments) -> int:
    return arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size


def step_count(arguments: TrainingArguments, sequences: int) -> int:
    if arguments.max_steps > 0:
        return arguments.max_steps
    return math.ceil(arguments.num_train_epochs * math.ceil(sequences / sequences_a_step(arguments)))


def usual_schedule(steps: int) -> Json:
    return {
        "warmup_steps": min(steps // 20, 100),
        "save_steps": min(max(steps // 5, 10), 500),
        "logging_steps": min(max(steps // 20, 1), 50),
    }


def lora_config(options: Training) -> Any:
    """Return the LoRA config that the options ask for, or None without `lora`."""
    pairs = (options.overrides or {}).items()
    overrides = {key.removeprefix(_LORA_PREFIX): value for key, value in pairs if key.startswith(_LORA_PREFIX)}
    if overrides and not options.lora:
        raise InputError(f"--set {_LORA_PREFIX}{next(iter(overrides))} needs --lora.")
    if not options.lora:
        return None
    peft = imported("peft", "train", "--lora")
    _require_fields(peft.LoraConfig, overrides)
    start = overrides.get("init_lora_weights", True)
    if start not in (True, False, "gaussian", "orthogonal"):
        raise InputError(
            f"lora.init_lora_weights={start} draws on the base's weights or on data, and the adapter "
            "would reload as another model. Use true, gaussian or orthogonal."
        )
    with blaming("cannot add LoRA"):
        return peft.LoraConfig(**LORA | overrides)


def rehearse(arguments: TrainingArguments, options: Training, skeleton: Any) -> None:
    """Build the adapter, optimizer, schedule and loggers on a model without weights."""
    if lora := lora_config(options):
        from peft import get_peft_model

        lora.init_lora_weights = True  # the other ways read the weights
        with blaming("cannot add LoRA"), torch.device("meta"):
            get_peft_model(skeleton, lora)
    with blaming("bad training argument"):
        optimizer_class, settings = Trainer.get_optimizer_cls_and_kwargs(arguments, skeleton)
        is_torchs_own = "torch.optim" in getattr(optimizer_class, "__module__", "") and "params" not in settings
        weights = [torch.nn.Parameter(torch.zeros(1))]
        optimizer = optimizer_class(weights, **settings) if is_torchs_own else torch.optim.SGD(weights)
        steps = step_count(arguments, 1000)
        warmup = arguments.get_warmup_steps(steps)
        get_scheduler(arguments.lr_scheduler_type, optimizer, warmup, steps, arguments.lr_scheduler_kwargs)
        for callback in get_reporting_integration_callbacks(arguments.report_to):
            callback()


def _require_fields(cls: Any, values: Json) -> None:
    usual = {entry.name: entry.default for entry in dataclasses.fields(cls) if entry.init}
    takes_words = {entry.name for entry in dataclasses.fields(cls) if "Literal" in str(entry.type)}
    for name, value in values.items():
        if name not in usual:
            raise InputError(f"{cls.__name__} has no setting {name!r}.{did_you_mean(name, usual)}")
        if isinstance(usual[name], int | float) and not isinstance(value, int | float) and name not in takes_words:
            kind = "true or false" if isinstance(usual[name], bool) else "a number"
            raise InputError(f"--set {name} must be {kind}, not {value!r}.")


def use_one_gpu(arguments: Any, device: torch.device) -> None:
    """Make a Trainer use `device` alone.

    It would take GPU 0, or with several, DataParallel, which changes the batch size.
    """
    arguments._n_gpu = 1
    arguments._setup_devices = arguments.distributed_state.device = device
    if device.type == "cuda":
        torch.cuda.set_device(device)


def require_no_clash(options: Training) -> None:
    """Raise if an option and `--set` give one setting two values."""
    overrides = options.overrides or {}
    for name, fields in SET_BY.items():
        for field in overrides.keys() & fields:
            if getattr(options, name) not in (getattr(Training, name), overrides[field]):
                raise InputError(f"--{name.replace('_', '-')} and --set {field} contradict each other. Give one.")
