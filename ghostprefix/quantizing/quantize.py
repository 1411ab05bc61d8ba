"""`quantize`: move the sink to the ghost, condition the weights, write the graphs, and check each step."""

import gc
import logging
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..api import unwrap
from ..data.encoding import Encoder
from ..errors import InputError, QualityError, UnsupportedModelError, imported
from ..ghost import Refit, cache_name_of, layers_of, towers_of
from ..internals import IS_TRANSFORMERS_5, version_of
from ..loading.loader import Loader, require_memory
from ..loading.merging import merged
from ..loading.source import INT8_RECORD_FILE, Source
from ..options import Json, Quantize, takes
from ..output.files import drafted, json_ready, write_json, writing
from ..output.progress import progress
from ..randomness import keeping_random_state
from ..refitting.refit import try_refit
from ..running import evaluating, perplexity
from ..saving import portable
from ..saving.folding import fold, is_folded, untie
from ..saving.installing import give_refit, remove_ghost
from ..saving.portable import keep_saveable
from ..saving.state import active_refit
from . import decoder, engine, report, sink
from .calibration import TOKENS_A_STEP, Ranges, calibrate
from .conditioning import Probe, condition, give_each_output_a_range
from .folder import GENAI_FILE, config_for, write_int8_card
from .texts import Texts, first_tokens

log = logging.getLogger(__name__)
STRICTEST_FIRST = ("all", "linear")
_KEPT_BY_THE_ALLOCATOR = 2**29  # bytes
_PROBE_TOKENS = 24
_TOKENS_TO_CHOOSE_A_SINK = 1024


@takes(Quantize)
@keeping_random_state()
def quantize(options: Quantize) -> Json:
    """Write a model in 8 bits for ONNX Runtime, and score it there.

    A stock model's sink first becomes the ghost: by an exact shift of its keys and values, or else by the refit.

    Returns:
        A dictionary, as `--json` prints it. `float` and `int8` each have `perplexity`, `megabytes` and two speeds. It
        also has `source_perplexity`, `warnings` and the settings.

    Raises:
        UnsupportedModelError: The model has no such graph, or the float graph differs from it. Nothing is written.
        ValueError: A name, a file or an option cannot be used.
        RuntimeError: No `activations` was given, and none keeps perplexity within 5% of the source's. Nothing is
            written.

    Example:
        >>> result = ghostprefix.quantize("HuggingFaceTB/SmolLM2-135M", "int8")
        >>> result["int8"]["perplexity"]
    """
    loading = Loader.of(options, ghost=None, device="cpu", dtype="float32")
    require_libraries()
    source = loading.open(options.name_or_path)
    require_support(source)
    with (
        drafted(Path(options.output_dir), source.location) as draft,
        tempfile.TemporaryDirectory(dir=draft.parent, ignore_cleanup_errors=True) as scratch,
        torch.no_grad(),
    ):
        draft.mkdir()
        return Quantizer(source, loading, options, Path(scratch)).write(draft)


class Quantizer:
    def __init__(self, source: Source, loading: Loader, options: Quantize, scratch: Path) -> None:
        self.source, self.loading, self.options, self.scratch = source, loading, options, scratch
        self.texts = texts = Texts(source, options)
        self.n = source.saved_n if options.ghost else 0
        self.is_fused = not decoder.why_not(source.skeleton())
        needed = memory_needed(source.skeleton(), texts.seq_len, options.tokens, is_fused=self.is_fused)
        require_memory(needed, loading.target, advice="quantize holds several copies of the model in float32.")
        model = loading.model(source, n=self.n).eval().requires_grad_(False)
        self.activations = STRICTEST_FIRST[0]  # the setting that is being tried
        self.sink_token: int | None = None
        self.refit: Refit | None = None
        self.refit_result: Json | None = None
        with evaluating(model):
            self.source_perplexity = self._checked_perplexity(model)
            rows = texts.calibration(model, scratch)
        if options.ghost and not self.n:
            if self.is_fused and not any(decoder.windows_of(source.config)):  # which a first token would slide out of
                self.sink_token = self._choose_sink(model, rows)
            else:
                model = self._refitted(model)
        with evaluating(model):
            ids = torch.cat([batch["input_ids"][0] for batch in texts.held_out.batches(1)])
            self.probe = Probe.of(source.name, model, ids[: min(_PROBE_TOKENS, texts.seq_len - 1)], self.sink_token)
        self.rows = [*filter(len, (sink.without_leading(self.sink_token, row) for row in rows))]
        with progress("rotating and smoothing"):
            self.model, self.is_rotated = condition(self._reloaded, _plain(model), self.rows, self.probe)
            if not self.is_fused:
                give_each_output_a_range(self.model, self.rows)
        _move_to_disk(self.model, scratch / "weights.pt")

    def write(self, folder: Path) -> Json:
        """Write the strictest setting that keeps the model's quality, or the one that the user has named."""
        rises = {}
        for activations in [self.options.activations] if self.options.activations else STRICTEST_FIRST:
            self.activations = activations
            shapes, result = self._write_and_score(folder)
            rises[activations] = report.rise_of(result)
            if self.options.activations or rises[activations] <= report.QUALITY_LIMIT:
                break
            log.info("With --activations %s, perplexity rises by %.1f%%.", activations, 100 * rises[activations])
        else:
            raise QualityError(report.refusal(rises, self._remedies()))
        result["warnings"] = report.warnings_for(result, self._remedies())
        model = self.model
        remove_ghost(model)
        keep_saveable(model)
        runner = config_for(model.config, model.generation_config, shapes, result)
        with writing(folder):
            portable.save_tokenizer(self.texts.tokenizer, folder)
            model.config.save_pretrained(folder)
            model.generation_config.save_pretrained(folder)
            if runner:
                write_json(folder / GENAI_FILE, runner)
            write_json(folder / INT8_RECORD_FILE, result)
            write_int8_card(folder, result, self.texts.tokenizer, runner)
        return result

    def _write_and_score(self, folder: Path) -> tuple[Json, Json]:
        """Write the graph, and return the shapes of its inputs and the run's record."""
        from . import graph

        wide, narrow = self.scratch / engine.MODEL_FILE, folder / engine.MODEL_FILE
        for earlier in folder.glob(f"{narrow.name}*"):  # ONNX would append to a file of weights
            earlier.unlink()
        (self._write_fused if self.is_fused else self._write_exported)(wide, narrow)
        gc.collect()
        if self.may_saturate:
            graph.add_guard(narrow)
        with progress("scoring the graphs"):
            int8 = engine.Engine(narrow, may_saturate=self.may_saturate, optimized=self.scratch / "run.onnx")
            graphs = {"float": engine.Engine(wide), "int8": int8}
            scores = report.measured(graphs, {"float": wide, "int8": narrow}, self.texts.held_out)
        integer_share = graph.integer_share(narrow, self.scratch / "run.onnx")
        return int8.shapes, self._settings() | scores | {"integer_share": integer_share}

    @property
    def signed_weights(self) -> bool:
        return self.is_fused or self.options.symmetric or engine.is_exact_with_signed_weights()

    @property
    def may_saturate(self) -> bool:
        return self.signed_weights and not self.is_fused  # gptq.py sees to it that a fused graph's sums cannot

    def _checked_perplexity(self, model: Any) -> float:
        require_finite_weights(self.source.name, model)
        found = perplexity(model, self.texts.held_out.batches_to_score(1))
        if not math.isfinite(found):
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
        """Return the options that may help after a loss of quality."""
        has_own_sink = self.options.ghost and bool(self.source.saved_n) and not is_folded(self.model.config)
        remedies = {
            "it without --no-ghost": not self.options.ghost,
            "`ghostprefix handover` first": has_own_sink,
            "--activations linear": self.activations == "all",
            "it without --symmetric": self.options.symmetric,
            "--data like your own text": self.options.data is None,
        }
        return [remedy for remedy, applies in remedies.items() if applies]

    def _choose_sink(self, model: Any, rows: list[Tensor]) -> int:
        tokenizer, chat = self.texts.tokenizer, self.texts.as_a_chat(rows[0])
        tokens = sink.candidates(tokenizer, Encoder(tokenizer).start, [] if chat is rows[0] else chat.tolist())
        with evaluating(model), progress("choosing the sink token"):
            return sink.choose(model, tokens, first_tokens(rows, _TOKENS_TO_CHOOSE_A_SINK))

    def _write_fused(self, wide: Path, narrow: Path) -> None:
        from . import fused

        if not wide.exists():
            fused.write(self._decoder(), wide)
            self._check_float_graph(wide)  # which holds a copy, so the decoder is read again after it
        weights, ranges = self._decoder(), Ranges(self.activations == "all", self.options.symmetric)
        calibrate(weights, self.rows, ranges, clips_sinks=bool(self.n) or self.sink_token is not None)
        fused.write(weights, narrow, ranges)

    def _decoder(self) -> decoder.Decoder:
        weights = decoder.read(self.model, self.n)
        if self.sink_token is not None:
            sink.shift_to_ghost(weights, self.sink_token)
        return weights

    def _write_exported(self, wide: Path, narrow: Path) -> None:
        from . import graph

        if not wide.exists():
            with progress("exporting to ONNX"):
                graph.export_float(self.model, wide)
        shapes = self._check_float_graph(wide)
        feeds = graph.feeds_for(self.model, self.rows, shapes)
        options = {"everything": self.activations == "all", "symmetric": self.options.symmetric}
        with progress("quantizing"):
            graph.quantize_graph(self.model, wide, narrow, feeds, signed_weights=self.signed_weights, **options)

    def _check_float_graph(self, path: Path) -> Json:
        """Raise unless the float graph equals the source, on a padded prompt and a step from its cache.

        Returns the shapes of the graph's inputs.
        """
        gc.collect()  # a graph's nodes refer to each other, and hold its weights
        wide, ids = engine.Engine(path), torch.cat([self.probe.ids[:, :2], self.probe.ids], 1)
        mask = (torch.arange(ids.shape[1]) >= ids.shape[1] - self.probe.ids.shape[1]).long()[None]
        prompt, past = wide.step(ids[:, :-1], mask[:, :-1])
        logits = torch.cat([prompt, wide.step(ids[:, -1:], mask, past)[0]], 1)
        self.probe.require_equal("float graph", logits[:, mask[0].bool()])
        return wide.shapes

    def _settings(self) -> Json:
        token = self.sink_token
        return {
            "format": engine.INT8_FORMAT,
            "model": self.source.name,
            "location": self.source.location,
            "n": json_ready(self.n) if token is None else 1,
            "learn_n": bool(self.n) and self.loading.learns(self.source),
            "sink_token": None if token is None else {"id": token, "text": self.texts.tokenizer.decode([token])},
            "refit": self.refit_result,
            "activations": self.activations,
            "symmetric": self.options.symmetric,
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


def memory_needed(skeleton: Any, seq_len: int, tokens: int, *, is_fused: bool) -> int:
    """Return about how many bytes a run holds at its peak. docs/results.md has the measurements."""
    config, step = skeleton.config.get_text_config(), max(seq_len, TOKENS_A_STEP)
    copy = 4 * sum(weight.numel() for _, weight in skeleton.named_parameters(remove_duplicate=False))  # once untied
    logits = 4 * step * config.vocab_size
    if not is_fused:
        return 5 * copy + 8 * logits  # inside ONNX Runtime's quantizer
    for_backward = step * config.num_hidden_layers * (12 * config.hidden_size + 8 * config.intermediate_size)
    learning = int(1.3 * copy) + 4 * (for_backward + tokens * config.hidden_size)
    return max(learning, 2 * copy) + 6 * logits + _KEPT_BY_THE_ALLOCATOR


def _move_to_disk(model: Any, file: Path) -> None:
    """Have a model read its weights from a mapped file, so that they need no memory while its copies do."""
    torch.save([weight.data for weight in model.parameters()], file)
    for weight, mapped in zip(model.parameters(), torch.load(file, mmap=True), strict=True):
        weight.data = mapped


def require_libraries() -> None:
    engine.runtime()
    imported("onnxscript", "int8", "quantize")  # which needs the rest of the extra
    if not IS_TRANSFORMERS_5 or version_of(torch) < (2, 9):
        raise InputError("quantize needs transformers 5 and torch 2.9, whose exports take a cache of any length.")


def require_support(source: Source) -> None:
    source.require_decoder("quantize")
    if source.is_int8:
        raise InputError(f"{source.name} is an int8 model already. To score it, use `ghostprefix outliers`.")
    if source.is_export or towers_of(source.config) or hasattr(source.config, "quantization_config"):
        raise UnsupportedModelError(
            f"{source.name} is an export, has a vision tower or is quantized. quantize takes a plain text model."
        )
    if reason := why_not(source.skeleton()):
        raise UnsupportedModelError(f"cannot quantize {source.config.model_type}: {reason}.")


def why_not(model: Any) -> str | None:
    layers = layers_of(model)
    if any("dynamic" in str(getattr(module, "rope_type", "")) for module in model.modules()):
        return "its rotary scaling is dynamic, so its rotations change as a text grows, and a graph's are fixed"
    if any(re.search(r"expert|moe\.router|mlp\.router", path) for path, _ in model.named_parameters()):
        return "it routes tokens to experts, and a static graph would run them all"
    for layer in layers:
        others = (part for path, part in layer.module.named_modules() if path and path not in layer.attentions)
        if not layer.attentions or any(map(cache_name_of, others)):
            return "it has recurrent or convolutional layers, and the graph's cache holds only keys and values"
    return None if layers else "it has no layers with softmax attention"


def require_finite_weights(name: str, model: Any) -> None:
    if broken := [path for path, weight in model.named_parameters() if not weight.isfinite().all()]:
        raise InputError(f"{name} is broken: {len(broken)} of its weights hold NaN or infinity, such as {broken[0]}.")
