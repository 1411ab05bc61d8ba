"""Fine-tune a refitted encoder as a classifier. Usage: python encoder.py MODEL CSV_FILE OUTPUT_DIR

The file has the columns `text` and `label`, a number from 0 up.
"""

import sys

from datasets import load_dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

import ghostprefix

name, csv_file, output_dir = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
rows = load_dataset("csv", data_files=csv_file)["train"].map(lambda row: tokenizer(row["text"], truncation=True))
model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=max(rows["label"]) + 1)
ghostprefix.refit(model, tokenizer)  # the only change

arguments = TrainingArguments(output_dir, num_train_epochs=2, per_device_train_batch_size=4, report_to="none")
trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
trainer.train()
trainer.save_model()  # open it with ghostprefix.load(output_dir)
