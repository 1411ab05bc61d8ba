"""The export's model card."""

from ..ghost.baked import TOKEN
from ..ghost.record import Record
from ..text import printable

_TOKENIZER = """\
- The tokenizer puts the ghost first in every text, even with `add_special_tokens=False`. Tokenize whole texts,
  and do not join pieces that were tokenized apart. A text that is empty, or one special token alone, gets no
  ghost."""
_LLAMA_CPP = """\
- **This folder is for llama.cpp's converter alone.** The ghost is declared as the BOS token, and transformers
  would not add it to raw text. If the source model had a BOS, put it in raw prompts yourself."""


def model_card(source: str, record: Record) -> str:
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

`ghostprefix verify` on this folder checks the weights and the tokenizer.
"""
