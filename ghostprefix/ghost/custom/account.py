"""Act on each verdict of judging.py, or on the user's word: note it in the module's hooks, or refuse the model."""

from typing import Any, NamedTuple, NoReturn

from ...errors import UnsupportedModelError
from .judging import Verdict
from .watcher import Softmax

PASS_INPUTS = "Pass `wrap` example inputs that run it, as `ghostprefix.wrap(model, inputs=(x,))`."
_ADVICE = "Have it call F.softmax or F.scaled_dot_product_attention, from Python."


class Caller(NamedTuple):
    """The module and the line that a softmax belongs to."""

    hooks: Any
    line: int
    is_a_plain_call: bool = False  # of one of torch's softmax functions, from Python
    heads: int = 0  # if it is a call of SDPA or of `nn.MultiheadAttention`


def refuse(hooks: Any, what_it_does: str, way_on: str = "") -> NoReturn:
    raise UnsupportedModelError(f"{hooks.name} {what_it_does}, out of the ghost's reach. {_ADVICE} {way_on}".strip())


def enter_verdicts(verdicts: list[tuple[Softmax, Verdict]], *, is_trial: bool, is_training: bool) -> bool:
    """Note which softmaxes get the ghost, and return whether any does."""
    has_attended = False
    for softmax, verdict in sorted(verdicts, key=lambda pair: not pair[1].is_attention):  # attention first
        hooks, line, is_a_plain_call, heads = softmax.caller
        word, axes = hooks.word_on(line), len(softmax.scores.shape) if softmax.scores and is_a_plain_call else 0
        has_one_entry = len(softmax.order) == 1
        # What evaluation has shown stands: in training a batch norm mixes the tokens, and one entry shows no axis.
        if hooks.sites.get((line, axes)) and (is_training or has_one_entry):
            verdict = Verdict(True, flaw=verdict.flaw, heads=hooks.heads)
        if word is not None and word is not verdict.is_attention:
            hooks.settled = {**hooks.settled, line: word}
        is_attention = verdict.is_attention if word is None else word
        if is_attention is not False and hooks.n:
            _require_exact(softmax, verdict, is_attention, is_trial=is_trial)
            hooks.note_heads(heads or verdict.heads)
            has_attended = True
        if axes:
            site = line, -axes if has_one_entry and not is_attention else axes
            if hooks.sites.get(site) and verdict.is_over_choices and word is None:
                raise UnsupportedModelError(
                    f"{hooks.name} uses the softmax in line {line} both for attention and for something else, such "
                    "as routing. Give each a line of its own."
                )
            if hooks.n:
                hooks.sites = {**hooks.sites, site: bool(is_attention or hooks.sites.get(site))}
    return has_attended


def _require_exact(softmax: Softmax, verdict: Verdict, is_attention: bool | None, *, is_trial: bool) -> None:
    hooks, line, is_a_plain_call, heads = softmax.caller
    argument = f'`is_attention={{"{hooks.class_name}:{line}": %s}}`'
    to_keep = f"To leave it stock, pass `wrap` its `inputs` and {argument % False}."
    if not (is_a_plain_call or heads):
        refuse(hooks, f"attends by `{softmax.operation.strip('_')}` in line {line}", to_keep)
    if verdict.flaw:
        raise UnsupportedModelError(
            f"{hooks.name} has attention in line {line} that {verdict.flaw}. It would not be softmax_n. {to_keep}"
        )
    if is_attention is None:
        raise UnsupportedModelError(
            f"{hooks.name} has a softmax in line {line} that may or may not be attention: it {verdict.doubt}. Pass "
            f"`wrap` its `inputs` and {argument % True} to give it the ghost, or False to leave it stock."
        )
    if not is_trial:
        raise UnsupportedModelError(f"{hooks.name} attends by hand, in line {line}. {PASS_INPUTS}")
