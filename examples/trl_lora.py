"""Train a LoRA adapter with TRL. Usage: python trl_lora.py MODEL TEXT_FILE OUTPUT_DIR"""

import sys
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import ghostprefix

name, text_file, output_dir = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
ghostprefix.refit(model, AutoTokenizer.from_pretrained(name))  # the only change

lines = [line for line in Path(text_file).read_text(encoding="utf-8").splitlines() if line.strip()]
trainer = SFTTrainer(
    model,
    SFTConfig(output_dir, max_steps=10, max_length=64, per_device_train_batch_size=2, bf16=False, report_to="none"),
    train_dataset=Dataset.from_dict({"text": lines}),
    peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
)
trainer.train()
trainer.save_model()  # open it with ghostprefix.load(output_dir)
