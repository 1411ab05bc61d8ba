"""Fine-tune a model, and report its held-out perplexity as stock, wrapped before and wrapped after."""

import logging
from dataclasses import asdict
from typing import Any

from torch import Tensor

from ..checkpoint import Source
from ..data.corpus import Batch, Corpus
from ..ghost.wrapping import disabled
from ..loader import Loader
from .folder import RunFolder
from .models import trainable_model
from .penalty import penalised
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
    penalty: float = 0.0,
    allow_untested: bool = False,
) -> dict[str, Any]:
    """With `n=0` there is no ghost, which is the control. All that can be checked is, before weights load."""
    arguments = settings.arguments(folder, loader.device, len(data))
    identity = {"command": "finetune", "model": source.location, "n": n, "penalty": penalty, **asdict(settings)}
    identity |= {"data": data.digest, "held-out data": held_out.digest}
    identity |= {"sequences": len(data), "processes": arguments.world_size}
    if (result := folder.earlier_result(identity)) is not None:
        return result
    model = trainable_model(loader, source, settings, n=n, allow_untested=allow_untested)
    objective = penalised(_next_token_loss, model, penalty) if penalty else None
    run = Run(model, arguments, folder, tokenizer=source.tokenizer(), data=data, held_out=held_out, objective=objective)

    log.info("Scoring %s held-out tokens before training", f"{held_out.tokens:,}")
    with disabled(model):
        scores = {"stock": run.held_out_perplexity()}
    scores["before"] = run.held_out_perplexity() if n else scores["stock"]
    run.train_or_resume(identity)
    scores["after"] = run.held_out_perplexity()
    run.require_finite(scores["after"], "held-out perplexity")
    run.stage()
    return run.publish(
        {"n": n, "steps": run.state.global_step, "held_out_tokens": held_out.tokens, "perplexity": scores}
    )


def _next_token_loss(model: Any, batch: Batch) -> Tensor:
    return model(**batch, use_cache=False).loss
