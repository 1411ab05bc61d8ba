"""Compare a model's outputs with those of the stock model."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.corpus import IGNORED, Corpus
from ..defaults import ENOUGH_SCORED_TOKENS
from ..ghost import transformers_models_in
from ..models.evaluation import largest_activations, logits_for


@dataclass
class Outputs:
    """What a model gives on the first scored tokens of a corpus."""

    values: Tensor  # log-probabilities by token, or the last hidden states of a model that predicts no tokens
    perplexity: float | None
    largest_activation: float

    @classmethod
    def of(cls, model: nn.Module, corpus: Corpus) -> "Outputs":
        inner, values, labels = transformers_models_in(model)[0], [], []
        predicts = inner.get_output_embeddings() is not None
        with largest_activations(model) as peaks:
            for batch in corpus.batches(1):
                if predicts:
                    outputs = logits_for(model, batch).float().log_softmax(-1)
                else:
                    outputs = inner.base_model(input_ids=batch["input_ids"].to(inner.device))[0].float()
                is_scored = batch["labels"][0, 1:] != IGNORED
                values.append(outputs[0, :-1].cpu()[is_scored])
                labels += batch["labels"][0, 1:][is_scored].tolist()
                if len(labels) >= 0.95 * ENOUGH_SCORED_TOKENS:  # a sequence's first token is not scored
                    break
        joined = torch.cat(values)
        perplexity = F.nll_loss(joined, torch.tensor(labels)).double().exp().item() if predicts else None
        return cls(joined, perplexity, max(peaks))

    def compared_with(self, stock: "Outputs") -> dict[str, Any]:
        """Return the figures of `refit`'s result that describe these outputs."""
        figures = {"perplexity": self.perplexity, "largest_activation": self.largest_activation, "cosine": None}
        if self.perplexity is None:
            return figures | {"cosine": F.cosine_similarity(self.values, stock.values).mean().item()}
        return figures | {
            "divergence": F.kl_div(self.values, stock.values, reduction="batchmean", log_target=True).item(),
            "same_top_token": (self.values.argmax(-1) == stock.values.argmax(-1)).float().mean().item(),
        }
