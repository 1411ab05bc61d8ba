"""Fine-tune a model, and report its held-out perplexity as stock, wrapped before and wrapped after."""

import logging
from dataclasses import asdict
from typing import Any

import torch
from transformers import set_seed

from ..checkpoint import Source
from ..data.corpus import Corpus
from ..errors import InputError, first_line
from ..ghost.wrapping import disabled, ghost_count, is_wrapped, wrap
from ..loader import Loader
from .folder import RunFolder
from .settings import Settings
from .trainer import Run

log = logging.getLogger(__name__)


def finetune(
    loader: Loader,
    source: Source,
    data: Corpus,
    held_out: Corpus,
    folder: RunFolder,
    settings: Settings,
    *,
    n: int,
    allow_untested: bool = False,
) -> dict[str, Any]:
    """With `n=0` there is no ghost, which is the control. All that can be checked is, before weights load."""
    identity = {"model": source.location, "n": n, "data": data.digest, "held-out data": held_out.digest}
    identity |= {"sequences": len(data), **asdict(settings)}
    arguments = settings.arguments(folder, loader.device, len(data))
    folder.require_same(identity := identity | {"processes": arguments.world_size})
    if folder.result is not None:
        log.info("This run has already finished.")
        return folder.result
    lora = settings.lora_config()
    set_seed(settings.seed)
    # Updates are lost to rounding in half precision, so weights that train are float32.
    frozen_in_half = settings.lora and arguments.bf16 and loader.device.type == "cuda"
    dtype = torch.bfloat16 if frozen_in_half else torch.float32
    model = _trainable(loader.model(source, n=n, allow_untested=allow_untested, default_dtype=dtype), source, lora)
    run = Run(model, arguments, folder, tokenizer=source.tokenizer(), data=data, held_out=held_out)

    log.info("Scoring %s held-out tokens before training", f"{held_out.tokens:,}")
    with disabled(model):
        scores = {"stock": run.held_out_perplexity()}
    scores["before"] = run.held_out_perplexity() if n else scores["stock"]
    run.train_or_resume(identity)
    scores["after"] = run.held_out_perplexity()
    run.require_finite(scores["after"], "held-out perplexity")
    result = {"n": ghost_count(model), "steps": run.state.global_step, "held_out_tokens": held_out.tokens}
    run.publish(result := result | {"perplexity": scores})
    return result


def _trainable(model: Any, source: Source, lora: Any) -> Any:
    """An adapter that came with the model goes on training under LoRA, and is merged otherwise."""
    if source.adapter is not None and lora is not None:
        model.set_adapter(model.active_adapter, inference_mode=False)
    elif source.adapter is not None:
        model = source.merged(model).requires_grad_()
    elif lora is not None:
        model = _with_lora(model, source, lora)
    return wrap(model) if is_wrapped(model) else model  # so that the new outer model saves the record


def _with_lora(model: Any, source: Source, lora: Any) -> Any:
    from peft import get_peft_model

    try:
        model = get_peft_model(model, lora, revision=source.options.get("revision"))
    except ValueError as error:
        raise InputError(f"cannot add LoRA: {first_line(error)}") from error
    model.peft_config["default"].base_model_name_or_path = source.location
    return model
