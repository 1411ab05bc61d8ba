"""The export's model card."""

from typing import Any

import torch

from ...ghost import TOKEN, Record, without_ghosts
from ...output.text import printable
from ..verify import runs
from ..verify.float64 import in_float64

_TOKENIZER = """\
- The tokenizer puts the ghost first in every text, even with `add_special_tokens=False`. Tokenize whole texts,
  and do not join pieces that were tokenized apart. A text that is empty, or one special token alone, gets no
  ghost."""
_LLAMA_CPP = """\
- **This folder is for llama.cpp's converter alone.** The ghost is declared as the BOS token, and transformers
  would not add it to raw text. If the source model had a BOS, put it in raw prompts yourself."""


PROBE = "Once upon a"


def _probe_table(model: Any, tokenizer: Any, record: Record) -> str:
    ids = without_ghosts(tokenizer, tokenizer(PROBE, add_special_tokens=False)["input_ids"])
    counts = {"this model": record.n, "ghost missing": 0, "ghost doubled": 2 * record.n}
    with in_float64(model):
        inputs = (torch.tensor([record.token_id] * count + ids, device=model.device) for count in counts.values())
        rows = [runs.run(model, runs.plain(tokens)).output[-1].log_softmax(-1) for tokens in inputs]
    top = rows[0].topk(3).indices
    lines = [
        f"The prompt `{PROBE}` must become the ids `{[record.token_id] * record.n + ids}`, and give these",
        "log-probabilities for the next token. Quantization moves them too, so check before you quantize.",
        "",
        f"| next token's id | {' | '.join(map(str, top.tolist()))} |",
        "|---|---:|---:|---:|",
    ]
    for name, row in zip(counts, rows, strict=True):
        lines.append(f"| {name} | {' | '.join(f'{value:.3f}' for value in row[top].tolist())} |")
    return "\n".join(lines)


def model_card(source: str, model: Any, tokenizer: Any, record: Record) -> str:
    return f"""\
---
library_name: transformers
tags:
- ghostprefix
---
# A softmax_{record.n} model for stock engines

Exported by ghostprefix from:

    {printable(source, keep="")}

The token `{TOKEN}` (id {record.token_id}) has an all-zero embedding. With exactly {record.n} of it in front of
every input, ordinary attention computes softmax_{record.n}. No custom code is needed. The source's licence
applies.

## Limits

{_LLAMA_CPP if record.ghost_is_bos else _TOKENIZER}
- Each ghost takes one position of the context.
- Left truncation and context shifting must keep the ghost. Without it, the model silently runs stock softmax.
- Train it further only through ghostprefix. Stock training gives NaN gradients.

## Does your engine see the ghost?

{_probe_table(model, tokenizer, record)}

`ghostprefix verify` on this folder checks the weights and the tokenizer.
"""
