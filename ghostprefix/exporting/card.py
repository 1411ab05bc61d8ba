"""The export's model card, with a probe that tells whether an engine runs it rightly."""

from typing import Any

from torch import Tensor

from ..data.encoding import Encoder
from ..ghost import N
from ..output.cards import verbatim
from ..output.text import markdown_table, printable
from ..saving.exports import TOKEN, sinks_at, without_ghosts
from ..saving.record import Record
from .expected import PLAIN_TEXTS, logits_in_float64
from .sinks import caveats

# The second splits differently as soon as an engine merges pieces in another order.
PROBES = ("Once upon a", PLAIN_TEXTS[1])
_TOKEN_LIMITS = """\
- Each ghost takes one position of the context.
- Left truncation, context shifting and lm-eval's rolling windows lose the ghost, and then silently run stock softmax.\
"""
_WINDOW = "\n- It sees the last {:,} tokens, and forgets what has left them, a system prompt included."
_TRAINING = "- Train it further only through ghostprefix. Stock training gives NaN gradients."
_NO_TRAINING = (
    "- Do not train it: that would give the ghost a key and a value. Train its source, and export that again."
)
_TOKENIZER = """\
- The tokenizer puts the ghost first in every text, even with `add_special_tokens=False`. Tokenize whole texts,
  and do not join pieces that were tokenized apart. A text pair is an error. A text that is empty, or one special
  token alone, gets no ghost.
- `tokenizer.model` is there to stop llama.cpp's converter, which would drop the ghost."""
_LLAMA_CPP = """\
- **This folder is for llama.cpp's converter alone.** The ghost is declared as the BOS token, and transformers
  would not add it to raw text."""
_PROBING = """\
Each prompt must become exactly these ids, and give the first row's log-probabilities for the next token.
Quantization moves them too, so check before you quantize.

{}

`ghostprefix verify` on this folder checks the weights and the tokenizer."""


def card_sections(source: str, model: Any, tokenizer: Any, record: Record, window: int | None) -> dict[str, str]:
    """Return the card's text by heading. `tokenizer` is the source's."""
    bos = Encoder(tokenizer).start
    spelled = tokenizer.decode(bos) if record.ghost_is_bos else ""
    return {
        "Source": f"{verbatim(source)}\n\n{_how(record)} No custom code is needed. The source's licence applies.",
        "Limits": _limits(model, record, spelled) + (_WINDOW.format(model.config.sliding_window) if window else ""),
        "Does your engine run it rightly?": _PROBING.format(_probes(model, tokenizer, record, bos, spelled)),
    }


def _how(record: Record) -> str:
    if record.sinks:
        return f"Every attention sink is ln n, which makes attention {record.formula}."
    zero = "an all-zero embedding" if record.marker_channel is None else "a key and a value of zero in every layer"
    return (
        f"The token `{TOKEN}` (id {record.token_id}) has {zero}. With exactly {record.n} of it in front "
        f"of\nevery input, ordinary attention computes softmax_{record.n}."
    )


def _limits(model: Any, record: Record, bos: str) -> str:
    if record.sinks:
        lines = [f"- The engine must know `{model.config.model_type}`. Stock training would move the sinks."]
        lines += [f"- {caveat}" for caveat in caveats(model.config)]
        return "\n".join(lines)
    training = _TRAINING if record.marker_channel is None else _NO_TRAINING
    own_bos = [f"- **Start each raw prompt with `{printable(bos)}`.** Chats have it already."] if bos else []
    return "\n".join([_LLAMA_CPP if record.ghost_is_bos else _TOKENIZER, *own_bos, _TOKEN_LIMITS, training])


def _probes(model: Any, tokenizer: Any, record: Record, bos: list[int], spelled: str) -> str:
    ghosts = record.tokens

    def chances(ids: list[int], n: N | None = record.fixed_n) -> Tensor:
        with sinks_at(model, n):
            return logits_in_float64(model, ids)[-1].log_softmax(-1)

    parts = []
    for prompt in PROBES:
        words = without_ghosts(tokenizer, tokenizer(prompt)["input_ids"])[len(bos) :]
        rows = {"this model": chances(ghosts + bos + words), "ghost missing": chances(bos + words, 0)}
        rows |= {"ghost doubled": chances(2 * ghosts + bos + words)} if ghosts else {}
        rows |= {"BOS missing": chances(ghosts + words)} if bos else {}
        top = rows["this model"].topk(3).indices
        table = [["next token's id", *map(str, top.tolist())]]
        table += [[name, *(f"{value:.3f}" for value in row[top].tolist())] for name, row in rows.items()]
        parts.append(f"`{printable(spelled)}{prompt}` is `{ghosts + bos + words}`\n\n{markdown_table(table)}")
    return "\n\n".join(parts)
