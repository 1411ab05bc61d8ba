"""`quantize`: move the sink to the ghost, condition the weights, write the graphs, and check each step."""

import logging
import math
import tempfile
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ... import defaults
from ...data.encoding import Encoder
from ...errors import InputError, UnsupportedModelError
from ...ghost import Refit
from ...models import engine
from ...models.evaluation import evaluating, perplexity
from ...models.loading import LoadOptions
from ...models.merging import merged
from ...models.source import Source
from ...options import Options
from ...output.files import json_ready, write_json, writing
from ...output.folders import drafted, require_free
from ...output.progress import progress
from ...randomness import keeping_random_state
from ...wrapping import portable
from ...wrapping.api import give_refit, remove_ghost, unwrap
from ...wrapping.folding import fold, is_folded, untie
from ...wrapping.generation import keep_saveable
from ...wrapping.state import active_refit
from ..refit import try_refit
from . import card, decoder, genai, report, sink, support
from .calibration import Ranges, calibrate
from .conditioning import Probe, condition
from .texts import TextOptions, Texts, first_tokens

log = logging.getLogger(__name__)
_PROBE_TOKENS = 24
_TOKENS_TO_CHOOSE_A_SINK = 1024


@dataclass(frozen=True)
class Scheme(Options):
    ghost: bool
    activations: str
    symmetric: bool

    def __post_init__(self) -> None:
        if self.activations not in ("linear", "all"):
            raise InputError(f"--activations must be linear or all, not {self.activations!r}.")


@keeping_random_state()
def quantize(
    name_or_path: str | PathLike[str],
    output_dir: str | PathLike[str],
    *,
    ghost: bool = True,
    activations: str = defaults.QUANTIZE_ACTIVATIONS,
    symmetric: bool = False,
    data: str | PathLike[str] | None = None,
    tokens: int = defaults.QUANTIZE_TOKENS,
    eval_data: str | PathLike[str] | None = None,
    eval_tokens: int = defaults.QUANTIZE_EVAL_TOKENS,
    seq_len: int | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    seed: int = defaults.SEED,
    allow_untested: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Write a model in 8 bits for ONNX Runtime, and score it there.

    A stock model's sink first becomes the ghost: by an exact shift of its keys and values, or else by the refit.

    Args:
        name_or_path: A hub name, a checkpoint folder or an adapter folder.
        output_dir: A new or empty folder for the result.
        ghost: False makes a control with stock softmax.
        activations: "linear" rounds the inputs of the linear maps. "all" adds their outputs and the residual sums.
        symmetric: Use signed bytes without zero points, as some NPUs need.
        data: The text to calibrate on. The default is the model's own samples.
        tokens: About how many tokens to calibrate on at most.
        eval_data: The text to score on. The default is the end of `data`, or else Python's reference text.
        eval_tokens: About how many tokens to score at most.
        seq_len: The most tokens in a sequence. The default is 256.
        text_column: The column of `data` to read as plain text.
        encoding: The encoding of text files, if it is not UTF-8.
        seed: The seed of the random numbers.
        allow_untested: Accept a model type or custom code that has not been tested. Run `verify` on it first.
        revision: The branch, tag or commit to load from the hub.
        trust_remote_code: Run Python code that comes with the model.

    Returns:
        A dictionary, as `--json` prints it. `float` and `int8` each have `perplexity`, `megabytes` and two speeds. It
        also has `source_perplexity`, `warnings` and the settings.

    Raises:
        UnsupportedModelError: The model has no such graph, or the float graph differs from it. Nothing is written.
        ValueError: A name, a file or an option cannot be used.

    Example:
        >>> result = ghostprefix.quantize("HuggingFaceTB/SmolLM2-135M", "int8")
        >>> result["int8"]["perplexity"]
    """
    scheme, text_options = Scheme.among(locals()), TextOptions.among(locals())
    loading = LoadOptions.among({**locals(), "ghost": None, "device": "cpu", "dtype": "float32"})
    support.require_libraries()
    source, destination = loading.open(name_or_path), Path(output_dir).resolve()
    support.require_support(source)
    require_free(destination, source.location)
    texts = Texts(source, text_options)
    with drafted(destination) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as scratch, torch.no_grad():
        draft.mkdir()
        result = Run(source, loading, scheme, texts, Path(scratch)).write(draft)
        require_free(destination, source.location)
    return result


class Run:
    def __init__(self, source: Source, loading: LoadOptions, scheme: Scheme, texts: Texts, scratch: Path) -> None:
        self.source, self.loading, self.scheme, self.texts, self.scratch = source, loading, scheme, texts, scratch
        self.n = source.saved_n if scheme.ghost else 0
        model = loading.model(source, n=self.n).eval()
        self.is_fused = not decoder.why_not(source.skeleton())
        self.sink_token: int | None = None
        self.refit: Refit | None = None
        self.refit_result: dict[str, Any] | None = None
        with evaluating(model):
            self.source_perplexity = self._checked_perplexity(model)
            rows = texts.calibration(model, scratch)
        if scheme.ghost and not self.n:
            if self.is_fused and not any(decoder.windows_of(source.config)):  # which a first token would slide out of
                self.sink_token = self._choose_sink(model, rows)
            else:
                model = self._refitted(model)
        with evaluating(model):
            ids = torch.cat([batch["input_ids"][0] for batch in texts.held_out.batches(1)])
            self.probe = Probe.of(source.name, model, ids[: min(_PROBE_TOKENS, texts.seq_len - 1)], self.sink_token)
        self.rows = [ids for row in rows if len(ids := sink.without_leading(self.sink_token, row))]
        with progress("rotating and smoothing"):
            self.model, self.is_rotated = condition(self._reloaded, _plain(model), self.rows, self.probe)

    def write(self, folder: Path) -> dict[str, Any]:
        from . import integers  # which needs the extra, as the graphs do

        wide, narrow = self.scratch / engine.MODEL_FILE, folder / engine.MODEL_FILE
        (self._write_fused if self.is_fused else self._write_exported)(wide, narrow)
        if self.may_saturate:
            integers.add_guard(narrow)
        with progress("scoring the graphs"):
            int8 = engine.Engine(narrow, may_saturate=self.may_saturate, optimized=self.scratch / "run.onnx")
            graphs = {"float": engine.Engine(wide), "int8": int8}
            scores = report.measured(graphs, {"float": wide, "int8": narrow}, self.texts.held_out)
        result = (
            self._settings() | scores | {"integer_share": integers.integer_share(narrow, self.scratch / "run.onnx")}
        )
        result["warnings"] = report.warnings_for(result, self._remedies())
        remove_ghost(model := self.model)
        keep_saveable(model)
        runner = genai.config_for(model.config, model.generation_config, int8.shapes, result)
        with writing(folder):
            portable.save_tokenizer(self.texts.tokenizer, folder)
            model.config.save_pretrained(folder)
            model.generation_config.save_pretrained(folder)
            if runner:
                write_json(folder / genai.FILE, runner)
            write_json(folder / engine.RECORD_FILE, result)
            card.write_card(folder, result, self.texts.tokenizer, runner)
        return result

    @property
    def signed_weights(self) -> bool:
        return self.is_fused or self.scheme.symmetric or engine.is_exact_with_signed_weights()

    @property
    def may_saturate(self) -> bool:
        return self.signed_weights and not self.is_fused  # gptq.py sees to it that a fused graph's sums cannot

    def _checked_perplexity(self, model: Any) -> float:
        support.require_finite_weights(self.source.name, model)
        if not math.isfinite(found := perplexity(model, self.texts.held_out.batches_to_score(1))):
            raise InputError(f"{self.source.name} is broken: its perplexity in float32 is {found}.")
        return found

    def _refitted(self, model: Any) -> Any:
        """Return the model with the ghost and a refit, or as it was if it cannot have those or they do not help."""
        try:
            self.loading.wrap(self.source, model, 1)
        except UnsupportedModelError as refusal:
            log.warning("This keeps stock softmax: %s", refusal)
            return model
        result = try_refit(model, self.texts.tokenizer, self.texts.corpus)
        if not result["kept"]:
            log.warning("Without a refit the ghost gains nothing, so this keeps stock softmax.")
            return unwrap(model)
        self.n, self.refit, self.refit_result = 1, active_refit(model), result
        return model

    def _remedies(self) -> list[str]:
        """Return what the user can do about a loss of quality."""
        has_own_sink = self.scheme.ghost and bool(self.source.saved_n) and not is_folded(self.model.config)
        remedies = {
            "it without --no-ghost": not self.scheme.ghost,
            "`ghostprefix handover` first": has_own_sink,
            "--activations linear": self.scheme.activations == "all",
            "it without --symmetric": self.scheme.symmetric,
            "--data like your own text": self.texts.options.data is None,
        }
        return [remedy for remedy, applies in remedies.items() if applies]

    def _choose_sink(self, model: Any, rows: list[Tensor]) -> int:
        tokenizer, chat = self.texts.tokenizer, self.texts.as_a_chat(rows[0])
        tokens = sink.candidates(tokenizer, Encoder(tokenizer).start, [] if chat is rows[0] else chat.tolist())
        with evaluating(model), progress("choosing the sink token"):
            return sink.choose(model, tokens, first_tokens(rows, _TOKENS_TO_CHOOSE_A_SINK))

    def _write_fused(self, wide: Path, narrow: Path) -> None:
        from . import fused

        weights, ranges = (
            decoder.read(self.model, self.n),
            Ranges(self.scheme.activations == "all", self.scheme.symmetric),
        )
        if self.sink_token is not None:
            sink.shift_to_ghost(weights, self.sink_token)
        fused.write(weights, wide)
        self._check_float_graph(wide)
        calibrate(weights, self.rows, ranges, clips_sinks=bool(self.n) or self.sink_token is not None)
        fused.write(weights, narrow, ranges)

    def _write_exported(self, wide: Path, narrow: Path) -> None:
        from . import graph

        with progress("exporting to ONNX"):
            graph.export_float(self.model, wide)
        shapes = self._check_float_graph(wide)
        feeds = (engine.feed_for(row[None], shapes) for row in self.rows)
        options = {"everything": self.scheme.activations == "all", "symmetric": self.scheme.symmetric}
        with progress("quantizing"):
            graph.quantize_graph(self.model, wide, narrow, feeds, signed_weights=self.signed_weights, **options)

    def _check_float_graph(self, path: Path) -> dict[str, Any]:
        """Raise unless the float graph equals the source, on a padded prompt and a step from its cache.

        Returns the shapes of the graph's inputs.
        """
        wide, ids = engine.Engine(path), torch.cat([self.probe.ids[:, :2], self.probe.ids], 1)
        mask = (torch.arange(ids.shape[1]) >= ids.shape[1] - self.probe.ids.shape[1]).long()[None]
        prompt, past = wide.step(ids[:, :-1], mask[:, :-1])
        logits = torch.cat([prompt, wide.step(ids[:, -1:], mask, past)[0]], 1)
        self.probe.require_equal("float graph", logits[:, mask[0].bool()])
        return wide.shapes

    def _settings(self) -> dict[str, Any]:
        token = self.sink_token
        return {
            "format": engine.FORMAT,
            "model": self.source.name,
            "location": self.source.location,
            "n": json_ready(self.n) if token is None else 1,
            "learn_n": bool(self.n) and self.loading.learns(self.source),
            "sink_token": None if token is None else {"id": token, "text": self.texts.tokenizer.decode([token])},
            "refit": self.refit_result,
            "activations": self.scheme.activations,
            "symmetric": self.scheme.symmetric,
            "signed_weights": self.signed_weights,
            "may_saturate": self.may_saturate,
            "rotated": self.is_rotated,
            "fused": self.is_fused,
            "calibration_tokens": sum(map(len, self.rows)),
            "held_out_tokens": self.texts.held_out.tokens,
            "source_perplexity": self.source_perplexity,
        }

    def _reloaded(self) -> Any:
        model = self.loading.model(self.source, n=self.n)
        if self.refit:
            give_refit(model, self.refit)
        return _plain(model)


def _plain(model: Any) -> Any:
    model = merged(model, may_add_biases=True).eval().requires_grad_(False)
    if model.get_output_embeddings() is None or not isinstance(model, PreTrainedModel):
        raise UnsupportedModelError("quantize needs a language model head, and an adapter that can be merged.")
    untie(model)
    return fold(model)
