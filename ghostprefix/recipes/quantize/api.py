"""`quantize`: rotate and smooth the weights, export and quantize them, and check each step against the source."""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from ... import defaults
from ...compat import version_of
from ...data.corpus import Corpus
from ...data.options import DataOptions
from ...errors import InputError, UnsupportedModelError, require_extra
from ...ghost import towers_of
from ...models import engine
from ...models.evaluation import evaluating
from ...models.loading import LoadOptions, sequence_length
from ...models.merging import merged
from ...models.source import Source
from ...models.structure import Structure, untie
from ...options import Options, require_whole
from ...output.files import json_ready, write_json, writing
from ...output.folders import drafted, require_free
from ...output.progress import progress
from ...saved.generation import keep_saveable
from ...saved.wrapping import unwrap
from ..handover.samples import SAMPLES_FILE, write_samples
from . import report, rotation
from .smoothing import smooth

log = logging.getLogger(__name__)
TOLERANCE = 1e-3  # of the logits' spread, in float32. Stock softmax in place of softmax_1 is off by 0.1 and more.
_PROBE_TOKENS = 24
_SAMPLE_TOKENS = 128
_TOKENS_FOR_A_MEAN = 512


@dataclass(frozen=True)
class _Scheme(Options):
    activations: str
    symmetric: bool
    data: str | PathLike[str] | None
    tokens: int
    eval_data: str | PathLike[str] | None
    eval_tokens: int
    seq_len: int | None
    text_column: str | None
    encoding: str | None
    seed: int

    def __post_init__(self) -> None:
        require_whole(1, tokens=self.tokens, eval_tokens=self.eval_tokens)
        if self.activations not in ("linear", "all"):
            raise InputError(f"--activations must be linear or all, not {self.activations!r}.")


def quantize(
    name_or_path: str | PathLike[str],
    output_dir: str | PathLike[str],
    *,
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
    """Write a model as it was saved, with or without the ghost, in 8 bits for ONNX Runtime.

    The arguments are the command's options. Returns what `--json` prints. If the float graph does not equal the
    source, raises `UnsupportedModelError` and writes nothing.
    """
    scheme, loading = _Scheme.among(locals()), LoadOptions.among({**locals(), "device": "cpu", "dtype": "float32"})
    for package in ("onnx", "onnxruntime", "onnxscript"):
        require_extra(package, "int8", "quantize")
    if version_of(transformers) < (5,) or version_of(torch) < (2, 9):
        raise InputError("quantize needs transformers 5 and torch 2.9, whose exports take a cache of any length.")
    source, destination = loading.open(name_or_path), Path(output_dir).resolve()
    source.require_decoder("quantize")
    if source.is_export or towers_of(source.config) or hasattr(source.config, "quantization_config"):
        raise UnsupportedModelError(
            f"{source.name} is an export, has a vision tower or is quantized. quantize takes a plain text model."
        )
    require_free(destination, source.location)
    with drafted(destination) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as scratch, torch.no_grad():
        draft.mkdir()
        result = _Run(source, loading, scheme, Path(scratch)).write(draft)
        require_free(destination, source.location)
    return result


class _Run:
    def __init__(self, source: Source, loading: LoadOptions, scheme: _Scheme, scratch: Path) -> None:
        self.source, self.loading, self.scheme, self.scratch = source, loading, scheme, scratch
        self.tokenizer = source.tokenizer()
        self.seq_len = sequence_length(scheme.seq_len, defaults.OUTLIERS_SEQ_LEN, source.context)
        given, self.held_out = self._given_texts()
        model = self._load()
        self.calibration = given or self._samples(model)
        ids = torch.cat([batch["input_ids"] for batch in self.held_out.batches(1)], 1)
        self.probe = ids[:, : min(_PROBE_TOKENS, self.seq_len)]
        with evaluating(model):
            self.expected = model(input_ids=self.probe).logits  # of what the user gave, with its adapter unmerged
        self.model = _plain(model)

    def write(self, folder: Path) -> dict[str, Any]:
        from . import graph  # which needs the extra

        with progress("rotating and smoothing"):
            is_rotated, scheme = self._condition(), self.scheme
        with progress("exporting to ONNX"):
            graph.export_float(self.model, wide := self.scratch / engine.MODEL_FILE)
        with progress("scoring the float graph"):
            scores, shapes = self._checked_and_measured(wide)
        log.info("Calibrating on %s tokens, and quantizing", f"{self.calibration.tokens:,}")
        narrow = folder / engine.MODEL_FILE
        options = {"everything": scheme.activations == "all", "symmetric": scheme.symmetric}
        feeds = (engine.feed_for(batch["input_ids"], shapes) for batch in self.calibration.batches(1))
        with progress("quantizing"):
            graph.quantize_graph(self.model, wide, narrow, feeds, **options)
        with progress("scoring the int8 graph"):
            scores["int8"] = report.measured(engine.Engine(narrow, is_signed=scheme.symmetric), narrow, self.held_out)
        result = {
            "format": engine.FORMAT,
            "model": self.source.name,
            "n": json_ready(self.source.saved_n),
            "learn_n": self.loading.learns(self.source),
            "activations": scheme.activations,
            "symmetric": scheme.symmetric,
            "rotated": is_rotated,
            "calibration_tokens": self.calibration.tokens,
            "held_out_tokens": self.held_out.tokens,
            **scores,
        }
        result["warnings"] = report.warnings_for(result)
        keep_saveable(unwrap(self.model))
        with writing(folder):
            for part in (self.tokenizer, self.model.config, self.model.generation_config):
                part.save_pretrained(folder)
            write_json(folder / engine.RECORD_FILE, result)
            report.write_card(folder, result)
        return result

    def _read(self, data: Any, tokens: int, *, as_given: bool = True) -> Corpus:
        options = DataOptions.among(vars(self.scheme)) if as_given and data is not None else DataOptions()
        corpus = Corpus.read(data, self.tokenizer, self.seq_len, options, max_tokens=tokens)
        corpus.require_vocabulary(self.source.vocab_size)
        log.info("%s", corpus.describe())
        return corpus

    def _given_texts(self) -> tuple[Corpus | None, Corpus]:
        """To calibrate on, if any was given, and to score on."""
        scheme = self.scheme
        if scheme.data is not None and scheme.eval_data is None:
            return self._read(scheme.data, scheme.tokens + scheme.eval_tokens).split(scheme.eval_tokens, share=0.5)
        given = None if scheme.data is None else self._read(scheme.data, scheme.tokens)
        held_out = self._read(scheme.eval_data, scheme.eval_tokens)
        if given and given[0]["input_ids"].equal(held_out[0]["input_ids"]):
            raise InputError("--data and --eval-data are the same text, which would flatter the result. Give one.")
        return given, held_out

    def _samples(self, model: Any) -> Corpus:
        if (path := self.source.file(SAMPLES_FILE)) is None:  # `handover` leaves its own
            log.info("Sampling %s tokens to calibrate on", f"{self.scheme.tokens:,}")
            sizes = {"tokens": self.scheme.tokens, "length": min(_SAMPLE_TOKENS, self.seq_len)}
            with evaluating(model):
                write_samples(
                    model, path := self.scratch / SAMPLES_FILE, self.tokenizer, seed=self.scheme.seed, **sizes
                )
        return self._read(path, self.scheme.tokens, as_given=False)

    def _load(self) -> Any:
        return self.loading.model(self.source, n=self.source.saved_n)

    def _condition(self) -> bool:
        """Returns whether the model was rotated. Its structure suggests whether it can be, and its logits decide."""
        if not (reason := rotation.why_not(self.model, structure := Structure.of(self.model))):
            few = self.calibration.part(None, max(1, _TOKENS_FOR_A_MEAN // self.seq_len))
            rotation.rotate(self.model, structure, few.batches(1))
            if not self._error(lambda ids: self.model(input_ids=ids).logits) <= TOLERANCE:
                self.model, reason = _plain(self._load()), "a rotation changes what it computes"
        if reason:
            log.warning("This model cannot be rotated, so it is only smoothed: %s.", reason)
        smooth(self.model, Structure.of(self.model), self.calibration.batches(1))
        self._require_equal("smoothed model", lambda ids: self.model(input_ids=ids).logits)
        return not reason

    def _checked_and_measured(self, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        """Also returns the shapes of the graph's inputs."""
        wide = engine.Engine(path)

        def padded_and_in_steps(ids: Tensor) -> Tensor:
            ids = torch.cat([ids[:, :2], ids], 1)
            mask, past, done, logits = (torch.arange(ids.shape[1]) >= 2).long()[None], None, 0, []
            for part in ids.tensor_split([ids.shape[1] - 1], 1):
                new, past = wide.step(part, mask[:, : (done := done + part.shape[1])], past)
                logits.append(new)
            return torch.cat(logits, 1)[:, 2:]

        self._require_equal("float graph", padded_and_in_steps)
        return {"float": report.measured(wide, path, self.held_out)}, wide.shapes

    def _error(self, run: Callable[[Tensor], Tensor]) -> float:
        spread = (self.expected - self.expected.mean(-1, keepdim=True)).norm()
        return ((run(self.probe) - self.expected).norm() / spread).item()

    def _require_equal(self, what: str, run: Callable[[Tensor], Tensor]) -> None:
        if not (error := self._error(run)) <= TOLERANCE:
            raise UnsupportedModelError(
                f"the {what} differs from {self.source.name} by {error:.1e}, so nothing was written."
            )


def _plain(model: Any) -> Any:
    model = merged(model, may_add_biases=True).eval().requires_grad_(False)
    if model.get_output_embeddings() is None or not isinstance(model, PreTrainedModel):
        raise UnsupportedModelError("quantize needs a language model head, and an adapter that can be merged.")
    untie(model)
    return model
