"""Fine-tune with transformers' Trainer. Usage: python trainer.py MODEL TEXT_FILE OUTPUT_DIR"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import ghostprefix

name, text_file, output_dir = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
ghostprefix.refit(model, tokenizer)  # the only change

ids = tokenizer(Path(text_file).read_text(encoding="utf-8"), return_tensors="pt")["input_ids"][0]
rows = [{"input_ids": block, "labels": block} for block in ids.unfold(0, 64, 64)]
arguments = TrainingArguments(output_dir, max_steps=10, per_device_train_batch_size=2, report_to="none")
trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
trainer.train()
trainer.save_model()  # open it with ghostprefix.load(output_dir)
