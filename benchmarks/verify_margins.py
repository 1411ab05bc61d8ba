"""How near `verify`'s half-precision check comes to failing a right model, and to passing a planted fault."""

import random
from functools import partial
from statistics import median

import click
import torch
from transformers import AutoTokenizer
from transformers.pytorch_utils import Conv1D

import ghostprefix
from ghostprefix.ghost import layers_of, zero_tokens_in
from ghostprefix.saving.record import Record
from ghostprefix.verification import runs
from ghostprefix.verification.as_run import worst_token
from ghostprefix.verification.checks import Checker
from ghostprefix.verification.inputs import TEXT

TEXTS = [
    TEXT,
    "def area(r):\n    return 3.14159 * r ** 2\n\nprint(area(2))",
    "<|im_start|>user\nWhat is a tide?<|im_end|>\n<|im_start|>assistant\nThe sea rising.<|im_end|>",
    "the the the the the the the the the the the the",
    "1, 1, 2, 3, 5, 8, 13, 21, 34",
    "Der Zug nach Hamburg fährt heute von Gleis sieben ab.",
    "今日は雨が降っています。",
    "It ended there.<|endoftext|>A new story began in May.<|endoftext|>",
    "\n\n\n    \t  Indented, after blank lines.\n\n",
    "SELECT name FROM users WHERE age > 30 ORDER BY name;",
    '{"id": 7, "tags": ["a", "b"], "ok": true}',
    "WARNING: DO NOT OPEN THE DOOR WHILE THE TRAIN MOVES!",
    r"Let $f(x) = \int_0^x e^{-t^2} dt$, so that $f'(0) = 1$.",
    "https://example.org/a/b?c=1&d=2#top",
    "Ha 😀 that was fun 🎉🎉 see you",
    "Stir the flour into the butter, add two eggs, and bake for 25 minutes.",
    "KING: Who goes there?\nGUARD: A friend, my lord.",
    "The court held that the contract was void for want of consideration.",
    "Вчера мы долго шли по лесу.",
    "... --- ... !!! ??? ;;; ((( ))) ...",
]


def lose_the_ghost(token, attention, args, kwargs):
    """One token runs stock softmax."""
    if zero_tokens_in(attention):
        length = (args[0] if args else kwargs["hidden_states"]).shape[1]
        kwargs["attention_mask"] = torch.ones(1, 1, length, length, dtype=torch.bool).tril()
        kwargs["attention_mask"][..., 1 + token, 0] = False


def double_the_output(token, attention, args, output):
    if zero_tokens_in(attention):
        output[0][:, token] *= 2


def errors_over_limits(model, ids, chance):
    checker = Checker(model, runs.plain(ids), Record())
    right = checker.as_run()
    attention, token = chance.choice(list(checker.n)), chance.randrange(1, len(ids))
    faults = (
        partial(attention.register_forward_pre_hook, partial(lose_the_ghost, token), with_kwargs=True),
        partial(attention.register_forward_hook, partial(double_the_output, token)),
    )
    found, run = [right.error / right.tolerance], partial(runs.run, model, runs.plain(ids))
    for plant in faults:
        with plant():
            worst = worst_token(model, run, None, checker.n, backend="sdpa", reference="sdpa")
        layer = next(layer for layer in layers_of(model) if attention in layer.attentions.values())
        assert worst.passed or worst.place == f"{layer.name}, token {token}", worst
        found.append(worst.error / worst.limit)
    return found


@click.command()
@click.argument("names", nargs=-1)
@click.option("--texts", default=len(TEXTS))
def main(names, texts):
    click.echo("| model | dtype | right: worst | lost ghost: caught, median | doubled output: caught, least |")
    for name in names:
        tokenizer = AutoTokenizer.from_pretrained(name)
        for dtype in ("bfloat16", "float16"):
            model, chance = ghostprefix.load(name, dtype=dtype), random.Random(0)
            for module in (module for module in model.modules() if isinstance(module, Conv1D)):
                module.weight.data = module.weight.T.contiguous().T  # in half precision, many times quicker on a CPU
            rows = [errors_over_limits(model, torch.tensor(tokenizer.encode(text)), chance) for text in TEXTS[:texts]]
            right, lost, wrong = zip(*rows, strict=True)
            cells = [
                f"{sum(x > 1 for x in each)}/{texts}, {how(each):.1f}" for each, how in ((lost, median), (wrong, min))
            ]
            click.echo(f"| {name} | {dtype} | {max(right):.2f} | {' | '.join(cells)} |")
            click.echo([[round(x, 2) for x in row] for row in rows], err=True)


if __name__ == "__main__":
    main()
