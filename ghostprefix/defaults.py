"""What the commands do unless told otherwise. The functions and `--help` both read it, so it imports no torch."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Training:
    steps: int | None  # None is one pass over the data
    seq_len: int
    batch_size: int
    lr: float
    eval_tokens: int
    lora_lr: float | None = None
    penalty: float = 0.0


FINETUNE = Training(steps=None, seq_len=256, batch_size=4, lr=5e-5, lora_lr=3e-4, eval_tokens=8192)
FINETUNE_ON_A_GPU = replace(FINETUNE, seq_len=1024)
# After a refit, training only polishes. Without one, it has to move the sink.
HANDOVER = Training(steps=48, seq_len=96, batch_size=4, lr=5e-5, lora_lr=2e-4, eval_tokens=2048, penalty=0.3)
HANDOVER_WITHOUT_TRAINING = replace(HANDOVER, seq_len=FINETUNE.seq_len)
HANDOVER_WITHOUT_REFIT = replace(HANDOVER, steps=160, lr=2e-4, lora_lr=1e-3)
HANDOVER_OF_HUGE_SCORES = replace(HANDOVER, lr=5e-6, lora_lr=2e-5)
EXPERIMENT = Training(steps=200, seq_len=128, batch_size=8, lr=3e-3, eval_tokens=4096)
EXPERIMENT_FROM_WEIGHTS = replace(EXPERIMENT, lr=1e-4)
BACKCOPY = replace(EXPERIMENT, steps=1500, seq_len=32, batch_size=16, lr=2e-2)

QUALITY_LIMIT = 0.03  # a larger rise in perplexity is a loss of quality
GHOST_ALONE_LIMIT = 0.1  # a larger rise, where there is no refit, is an error
REFIT_LIMIT = 1.0  # so is this one after a refit. It is wide, because a few hundred tokens are a rough measure
OTHER_DOMAIN_TOKENS = 2048
ENOUGH_SCORED_TOKENS = 512

# An option -> the fields of TrainingArguments through which `--set` says the same.
SET_BY = {
    "steps": ("max_steps", "num_train_epochs"),
    "lr": ("learning_rate",),
    "batch_size": ("per_device_train_batch_size",),
    "seed": ("seed",),
}

SEED = 0
DTYPE = "auto"
LEAST_TOKENS_READ, TOKENS_READ_FOR_EACH_USED = 2**19, 16  # under --steps
HELD_OUT_SHARE = 0.05
LORA = {"task_type": "CAUSAL_LM", "r": 16, "lora_alpha": 32, "target_modules": "all-linear"}

EXPERIMENT_SEEDS = 3
EXPERIMENT_LAYERS = 4
EXPERIMENT_WIDTH = 128
EXPERIMENT_VOCAB_SIZE = 2048
EXPERIMENT_TASK = "text"
BACKCOPY_LAYERS, BACKCOPY_WIDTH = 1, 32

OUTLIERS_SEQ_LEN = 256
OUTLIERS_TOKENS = 4096

MAX_NEW_TOKENS = 128
TEMPERATURE = 0.0

QUANTIZE_ACTIVATIONS = "all"
QUANTIZE_TOKENS = 16_384  # to calibrate on
QUANTIZE_EVAL_TOKENS = 4096
