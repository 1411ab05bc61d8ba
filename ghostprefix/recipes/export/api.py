"""`export`: write the folder beside its destination, check it as a stranger would load it, and rename it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ... import defaults
from ...errors import InputError, UnsupportedModelError
from ...ghost import KEY, Record
from ...models.loading import LoadOptions
from ...models.merging import merged
from ...models.source import Source
from ...output.files import require_writable, writing
from ...output.folders import drafted
from ..verify.exported import verify_export
from ..verify.report import Report
from .card import model_card
from .tokenizer import save_for_llama_cpp, save_tokenizer
from .weights import add_zero_token, require_exportable


def export(
    name_or_path: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    n: int | None = None,
    for_llama_cpp: bool = False,
    allow_untested: bool = False,
    dtype: torch.dtype | str = defaults.DTYPE,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Write a stock checkpoint that computes softmax_n, from a hub model, a checkpoint or a LoRA folder.

    Returns the checks that the folder passed. If it cannot be exact, raises `UnsupportedModelError` and writes
    nothing. `for_llama_cpp` lays the tokenizer out for llama.cpp's converter instead of for transformers.
    """
    loading = LoadOptions.among(locals())
    source, destination = loading.open(name_or_path), Path(output_dir).resolve()
    _require_free(destination, source)
    loading.require_support(source)
    tokenizer = source.tokenizer()
    record = _record(source, tokenizer, n, for_llama_cpp, allow_untested)
    with drafted(destination) as draft, writing(destination):
        if source.is_export:
            tokenizer.save_pretrained(draft)
        elif for_llama_cpp:
            save_for_llama_cpp(tokenizer, draft)
        else:
            save_tokenizer(tokenizer, record.n, draft)
        _save_weights(loading, source, record, draft)
        written = Source.open(str(draft), trust_remote_code=trust_remote_code)
        model, tokenizer = written.stock_model(dtype="auto").to(loading.target), written.tokenizer()
        report = verify_export(model, tokenizer, record)
        if not report.passed:
            raise UnsupportedModelError(f"the export failed its own check, so nothing was written.\n{report}")
        (draft / "README.md").write_text(model_card(source.name, model, tokenizer, record), encoding="utf-8")
        _require_free(destination, source)
    return replace(report, model=str(output_dir))


def _require_free(destination: Path, source: Source) -> None:
    require_writable(destination)
    if destination.exists() and any(destination.iterdir()):
        raise InputError(f"{destination} is not empty. Choose another folder.")
    if destination == Path.cwd() or destination.is_mount() or destination.is_relative_to(source.location):
        raise InputError(f"cannot replace {destination}. Name a new folder, outside the model's own.")


def _record(source: Source, tokenizer: Any, n: int | None, for_llama_cpp: bool, allow_untested: bool) -> Record:
    saved = source.record or Record()
    if source.is_export:
        if n not in (None, saved.n) or for_llama_cpp or saved.ghost_is_bos:
            raise InputError(f"{source.name} is an export already, and its n and its tokenizer cannot change.")
        return saved
    if for_llama_cpp and (n or saved.n) > 1:
        raise UnsupportedModelError("llama.cpp prepends one token, so it can run softmax_1 alone.")
    if len(tokenizer) > source.vocab_size:
        raise InputError(f"the tokenizer of {source.name} has more tokens than its model.")
    return Record(n or saved.n, allow_untested or saved.allow_untested, len(tokenizer), for_llama_cpp)


def _save_weights(loading: LoadOptions, source: Source, record: Record, folder: Path) -> None:
    # Half precision would round away much of what an adapter learned.
    model = merged(loading.model(source, n=0, default_dtype=torch.float32 if source.adapter else None))
    if not isinstance(model, PreTrainedModel):
        raise UnsupportedModelError(f"the adapter in {source.name} cannot be merged into the weights.")
    require_exportable(model)
    assert record.token_id is not None
    add_zero_token(model, record.token_id)
    if record.ghost_is_bos:
        model.config.bos_token_id = model.generation_config.bos_token_id = record.token_id
    setattr(model.config, KEY, record.to_dict())
    model.save_pretrained(folder)
