"""`refit`: give a model in memory the ghost at its stock quality, and say what that cost."""

import logging
import math
from typing import Any

import torch
from torch import nn

from ..api import wrap
from ..data.corpus import ENOUGH_SCORED_TOKENS, Corpus
from ..errors import InputError, UnsupportedModelError
from ..ghost import (
    MAX_LENGTH,
    Inputs,
    context_of,
    ghost_count,
    is_decoder,
    is_encoder,
    require_window_support,
    transformers_models_in,
    window_of,
)
from ..loading.loader import sequence_length
from ..options import Asked, Cutting, Data, Json, Reading, require_number
from ..output.text import number
from ..randomness import keeping_random_state
from ..running import evaluating
from ..saving.folding import has_folded_refit
from ..saving.installing import give_refit, give_window, restoring, stock_softmax
from ..saving.state import active_refit, state_of
from . import choosing
from .scoring import Images, Predictions
from .texts import encoder_inputs

log = logging.getLogger(__name__)
QUALITY_LIMIT = 0.03  # a larger rise in perplexity is a loss of quality
GHOST_ALONE_LIMIT = 0.1  # a larger rise, where there is no refit, is an error
REFIT_LIMIT = 1.0  # so is this one after a refit. It is wide, because a few hundred tokens are a rough measure
# What an encoder's refit may cost. A few hundred masked tokens show a KL divergence better than a perplexity.
_MOST_DIVERGENCE, _LEAST_COSINE = 0.1, 0.85
_TOKENS_READ = 4 * ENOUGH_SCORED_TOKENS  # in a chat, only the answers are scored
_FIGURES = """perplexity perplexity_stock perplexity_before largest_activation largest_activation_stock divergence
same_top_token cosine cosine_before scored_tokens token reach silenced_neurons""".split()


@keeping_random_state()
def refit(
    model: nn.Module,
    tokenizer: Any = None,
    data: Data = None,
    *,
    inputs: Inputs | None = None,
    n: Asked = None,
    max_length: int | None = None,
    window: int | None = None,
    seq_len: int | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    allow_untested: bool = False,
) -> Json:
    """Wrap a pretrained model, and move its attention sink to the ghost, in place and without training.

    The model keeps its quality, which `wrap` alone does not, and loses its massive activations. The ghost gets a few
    biases in each layer, and silences a few neurons. No weight is written, so `disabled` and `unwrap` give the
    published model back. A few lines on stderr say what it cost. If it would not help, and the ghost alone costs
    little, the model is only wrapped, and the lines say why.

    Args:
        model: A transformers decoder, text encoder or vision model, with any head or none, and with or without a
            PEFT adapter.
        tokenizer: The tokenizer of a model that reads text.
        data: Text to score the refit on: a file, a folder, a hub data set, or rows in memory. About 500 tokens are
            scored, and of a chat only its answers. The default is Python's reference text.
        inputs: For a vision model, `(pixel_values,)`: two or more images like those that it will see. The refit is
            made on up to 8, and scored on the last quarter.
        n: The n of softmax_n, as in `wrap`.
        max_length: The most tokens in any text that the model will read. A longer one is then an error. It helps a
            model whose rotary positions were not scaled for the context that it states. The default is that context.
        window: Let each token see only this many of the last ones, so that the model's `generate` goes on past its
            context in fixed memory. It is also the default `max_length`, so a saved model needs its window again.
        seq_len: The most tokens in a sequence of `data`. The default is 256.
        text_column: The column of `data` to read as plain text.
        encoding: The encoding of text files, if it is not UTF-8.
        allow_untested: Accept a model type that has not been tested, as in `wrap`.

    Returns:
        A dictionary. `kept` says whether the model was refitted, and `reason` why not. `perplexity_stock`,
        `perplexity_before` and `perplexity` are of the stock, the wrapped and the refitted model, on `scored_tokens`
        tokens, which an encoder gets masked. `divergence` is the KL divergence from the stock model's predictions, and
        `same_top_token` the share of its likeliest tokens or image classes that stay so. A model that predicts no
        tokens has `cosine_before` and `cosine`, between its last hidden states and the stock model's.
        `largest_activation_stock` and `largest_activation` are the largest values in the residual stream. `token`,
        `reach` and `silenced_neurons` are what was chosen.

    Raises:
        UnsupportedModelError: The model cannot be wrapped, or reads neither text nor images. Or no refit helps, and
            the ghost alone raises its perplexity by over 10%. After any error, the model is as it came.
        ValueError: `data` or another argument cannot be used, or the model overflows in float16.

    Example:
        >>> result = ghostprefix.refit(model, tokenizer)
        >>> model.save_pretrained("refitted")
        >>> ghostprefix.refit(vit, inputs=(images,))
    """
    ghost_count(model)  # which refuses a name
    require_number("max_length", max_length, 2)
    require_number("window", window, 2, (max_length or math.inf) + 1)
    if window:
        require_window_support(model, window)
    window = window or window_of(model)
    max_length = max_length or window
    if max_length and not is_decoder(model):
        raise InputError("`max_length` is for a decoder.")
    sample: Corpus | Images
    if _reads(model) == "pixel_values":
        if inputs is None or data is not None:
            raise InputError("a vision model is refitted on images, and no text: pass `inputs=(pixel_values,)`.")
        sample = Images.of(inputs, transformers_models_in(model)[0])
    elif _reads(model) == "input_ids":
        if inputs is not None or not callable(tokenizer):
            raise InputError("a model that reads text is refitted with its `tokenizer`, and no `inputs`.")
        options = Cutting(seq_len=seq_len, text_column=text_column, encoding=encoding)
        sample = text_to_score(model, tokenizer, data, options, seq_len, max_length)
    else:
        raise UnsupportedModelError(
            f"the refit needs a transformers decoder, text encoder or vision model, and {type(model).__name__} is "
            "none. Use `wrap`."
        )
    with restoring(model) as undo:
        result = try_refit(wrap(model, n=n, allow_untested=allow_untested), tokenizer, sample, max_length)
        require_quality(result, way_out="`wrap`")
        if max_length and result["kept"] and (made := active_refit(model)):
            give_refit(model, made.changed({MAX_LENGTH: torch.tensor(max_length)}))
        if window:
            give_window(model, window)
        undo.pop_all()
    return result


def _reads(model: nn.Module) -> str | None:
    """Return the name of a transformers decoder's or encoder's input."""
    inner = transformers_models_in(model)[:1]
    return next((each.main_input_name for each in inner if is_decoder(each) or is_encoder(each.config)), None)


def refit_for_a_command(model: Any, tokenizer: Any, window: int | None = None) -> None:
    """Refit a stock model that a command has just wrapped. Its tokens look back `window` tokens at most."""
    if _reads(model) == "input_ids":
        log.warning("The model has no ghost of its own, so it is refitted first. --no-refit only wraps it.")
        corpus = text_to_score(model, tokenizer, None, Reading(), None, window)
        require_quality(try_refit(model, tokenizer, corpus, window), way_out="--no-refit")


def text_to_score(
    model: nn.Module, tokenizer: Any, data: Data, reading: Reading, seq_len: int | None, window: int | None = None
) -> Corpus:
    """Read the start of `data`, to score a refit on. In a chat, only the answers are scored."""
    config = transformers_models_in(model)[0].config
    seq_len = sequence_length(seq_len, context_of(config), window)
    corpus = Corpus(data, tokenizer, seq_len, reading, max_tokens=_TOKENS_READ, assistant_only=tokenizer.is_fast)
    corpus.require_vocabulary(config.get_text_config().vocab_size)
    return corpus


def try_refit(model: nn.Module, tokenizer: Any, sample: Corpus | Images, window: int | None = None) -> Json:
    """Refit a wrapped model if that helps on the start of `sample`, and return what `refit` does."""
    result: Json = {"kept": False, "reason": _why_it_has_one(model), **dict.fromkeys(_FIGURES)}
    if result["reason"]:
        log.warning("The model stays as it is, because %s.", result["reason"])
        return result
    inner = transformers_models_in(model)[0]
    with evaluating(model), torch.no_grad():
        with stock_softmax(model):
            stock = Predictions.of(model, sample, tokenizer)
        if inner.dtype == torch.float16 and stock.largest_activation == torch.inf:
            raise InputError(
                "this model overflows in float16. Refit it in float32 or bfloat16, and cast it afterwards."
            )
        before = Predictions.of(model, sample, tokenizer).compared_with(stock)
        result |= {"scored_tokens": len(stock), "largest_activation_stock": stock.largest_activation}
        result |= {"perplexity_stock": stock.perplexity, "perplexity_before": before["perplexity"]}
        result |= {"cosine_before": before["cosine"]}
        try:
            choice = _choice(inner, tokenizer, sample, window)
        except UnsupportedModelError as obstacle:
            return _reported(result | {"reason": str(obstacle)})
        give_refit(model, choice.refit)
        result |= Predictions.of(model, sample, tokenizer).compared_with(stock)
    silenced = sum(len(neurons) for name, neurons in choice.refit.changes.items() if name.endswith("silenced"))
    token = None if choice.token is None else tokenizer.decode([choice.token])
    result |= {"token": token, "reach": choice.reaches, "silenced_neurons": silenced}
    if not _helps(result, is_decoder(model)):
        give_refit(model, None)
        return _reported(result | {"reason": f"with a refit, {_described(result, '')}, and {_activations(result)}"})
    return _reported(result | {"kept": True})


def _choice(model: Any, tokenizer: Any, sample: Corpus | Images, window: int | None) -> choosing.Choice:
    if is_decoder(model):
        return choosing.choose(model, tokenizer, window)
    if isinstance(sample, Images):
        return choosing.choose_for_an_encoder(model, {"pixel_values": sample.to_fit})
    return choosing.choose_for_an_encoder(model, encoder_inputs(tokenizer, context_of(model.config)))


def require_quality(result: Json, *, way_out: str) -> Json:
    """Return the result of `try_refit`, or raise if that has left a model much worse than the stock one."""
    when, limit = ("", REFIT_LIMIT) if result["kept"] else ("_before", GHOST_ALONE_LIMIT)
    if result["scored_tokens"] is None or _cost(result, when) <= limit:
        return result
    how = "even after a refit" if result["kept"] else f"and it gets no refit, because {result['reason']}"
    raise UnsupportedModelError(
        f"with the ghost, {_described(result, when)}, {how}. Use {way_out} if you mean to train it, or to try the "
        "ghost alone."
    )


def _why_it_has_one(model: nn.Module) -> str | None:
    state = state_of(model)
    assert state is not None
    if not state.record.needs_hooks:
        return "it is an export, whose ghost is among its weights"
    if has_folded_refit(model) or any(ghost and ghost.refit for ghost in state.ghosts.values()):
        return "it has been refitted already"
    return None


def _cost(result: Json, when: str) -> float:
    """Return the rise in perplexity over stock, or else the last hidden states' squared distance from it."""
    if result["perplexity_stock"] is None:
        return 2 * (1 - result[f"cosine{when}"])
    return result[f"perplexity{when}"] / result["perplexity_stock"] - 1


def _helps(result: Json, is_a_decoder: bool) -> bool:
    """Return whether the refit lowers the ghost's cost, or removes massive activations for a little more."""
    removes_sink = result["largest_activation"] < result["largest_activation_stock"] / 2
    if not is_a_decoder:  # which the ghost alone hardly changes, so that only its outliers are at stake
        is_near = result["cosine"] > _LEAST_COSINE if result["cosine"] else result["divergence"] < _MOST_DIVERGENCE
        return removes_sink and is_near
    return _cost(result, "") < _cost(result, "_before") + (QUALITY_LIMIT if removes_sink else 0)


def _activations(result: Json) -> str:
    before, after = number(result["largest_activation_stock"]), number(result["largest_activation"])
    return f"the largest activation went from {before} to {after}"


def _described(result: Json, when: str) -> str:
    if result["perplexity_stock"] is None:
        return f"its last hidden states have a cosine of {result[f'cosine{when}']:.3f} to those under stock softmax"
    stock, now = number(result["perplexity_stock"]), number(result[f"perplexity{when}"])
    return f"perplexity is {_cost(result, when):+.1%} over stock softmax ({stock} to {now})"


def _reported(result: Json) -> Json:
    """Log the outcome as a warning, which is the lowest level that a library's user sees."""
    tokens = f"on {result['scored_tokens']:,} tokens"
    if not result["kept"]:
        lines = [f"The model gets no refit, because {result['reason']}."]
        lines.append(f"With the ghost alone, {_described(result, '_before')}, {tokens}.")
    else:
        lines = [f"Refitted: {_described(result, '')}, {tokens}."]
        if result["divergence"] is not None:
            lines.append(
                f"The KL divergence from stock is {result['divergence']:.3f}, and {result['same_top_token']:.0%} of "
                f"the likeliest {'tokens' if result['perplexity'] else 'classes'} stay."
            )
        lines.append(f"{_activations(result).capitalize()}.")
    log.warning("%s", "\n".join(lines))
    return result
