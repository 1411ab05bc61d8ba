"""Run one model with its ghost off and on. Usage: python compare.py MODEL"""

import sys

import torch
from transformers import AutoTokenizer

import ghostprefix

name = sys.argv[1]
model = ghostprefix.load(name, dtype="float32", attn_implementation="eager")
tokenizer = AutoTokenizer.from_pretrained(name)
ids = tokenizer("The tide came in, and the boats rose with it.", return_tensors="pt")["input_ids"]


@torch.no_grad()
def report(label):
    output = model(ids, labels=ids, output_attentions=True)
    spent = torch.stack(output.attentions).sum(-1).mean()  # softmax must spend it all
    print(f"{label}: perplexity {output.loss.exp():.1f}, attention spent on tokens {spent:.0%}")


with ghostprefix.disabled(model):
    report("ghost off")  # which is the stock model, unless it was trained with the ghost
report("ghost on")
