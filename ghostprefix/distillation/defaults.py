"""How long and how hard to train. After a refit, training only polishes; without one it has to move the sink."""

from typing import Any

from ..training.settings import Settings

# Steps, learning rate, and learning rate under LoRA.
_AFTER_A_REFIT = 48, 5e-5, 2e-4
_WITHOUT_ONE = 160, 2e-4, 1e-3


def settings_for(
    lora: bool,
    lr: float | None,
    batch_size: int,
    steps: int | None,
    seed: int,
    overrides: dict[str, Any],
    *,
    refit: bool,
) -> Settings:
    default_steps, full_lr, lora_lr = _AFTER_A_REFIT if refit else _WITHOUT_ONE
    steps = steps or default_steps
    schedule = {
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": steps // 2, "decay_type": "linear"},
        "warmup_steps": steps // 16,
    }
    return Settings(lr or (lora_lr if lora else full_lr), batch_size, steps, seed, lora, schedule | overrides)
