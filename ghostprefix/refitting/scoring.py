"""Score a model on a little text or a few images, to compare it with the stock model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.corpus import ENOUGH_SCORED_TOKENS, IGNORED, Corpus
from ..data.masking import masked, with_separator
from ..errors import InputError
from ..ghost import Inputs, call, is_decoder, transformers_models_in
from ..options import Json
from ..running import capturing, largest_activations, last_states, logits_for

_MOST_FITTED, _MOST_SCORED = 8, 16  # images


@dataclass
class Images:
    """The user's images, parted so that the refit is scored on others than it is made on."""

    to_fit: Tensor
    to_score: Tensor

    @classmethod
    def of(cls, inputs: Inputs, model: Any) -> "Images":
        given = call(lambda *args, **kwargs: [*args, *kwargs.values()], inputs)
        if len(given) != 1 or not isinstance(given[0], Tensor) or given[0].ndim != 4 or len(given[0]) < 2:
            raise InputError("`inputs` must be two or more images, as one tensor of [images, channels, height, width].")
        if not (given[0].is_floating_point() and given[0].isfinite().all()):
            raise InputError("`inputs` must be the `pixel_values` that the model's image processor gives.")
        images, scored = given[0].detach(), min(max(len(given[0]) // 4, 1), _MOST_SCORED)
        chosen = torch.linspace(0, len(images) - scored - 1, _MOST_FITTED).round().long().unique()
        return cls(images[chosen].to(model.dtype), images[-scored:].to(model.dtype))


@dataclass
class Predictions:
    """What a model makes of the first scored tokens of a corpus, or of some images."""

    states: Tensor | None  # the last hidden states by token, unless it predicts tokens
    log_probabilities: Tensor | None  # of tokens, or of an image's classes
    perplexity: float | None
    largest_activation: float

    @classmethod
    def of(cls, model: nn.Module, sample: Corpus | Images, tokenizer: Any = None) -> "Predictions":
        with largest_activations(model) as peaks:
            if isinstance(sample, Images):
                return cls(*_of_images(model, sample.to_score), None, max(peaks))
            rows, labels = [], []
            for outputs, its_labels in _of_text(model, sample, tokenizer):
                rows.append(outputs)
                labels += its_labels
                if len(labels) >= 0.95 * ENOUGH_SCORED_TOKENS:  # a sequence's first token is not scored
                    break
        if not _predicts_tokens(model, tokenizer):
            return cls(torch.cat(rows), None, None, max(peaks))
        perplexity = F.nll_loss(torch.cat(rows), torch.tensor(labels)).double().exp().item()
        return cls(None, torch.cat(rows), perplexity, max(peaks))

    def __len__(self) -> int:
        return len(next(each for each in (self.states, self.log_probabilities) if each is not None))

    def compared_with(self, stock: "Predictions") -> Json:
        """Return the figures of `refit`'s result that describe these outputs."""
        figures = {"perplexity": self.perplexity, "largest_activation": self.largest_activation, "cosine": None}
        if self.states is not None and stock.states is not None:
            figures["cosine"] = F.cosine_similarity(self.states, stock.states).mean().item()
        ours, theirs = self.log_probabilities, stock.log_probabilities
        if ours is not None and theirs is not None:
            figures["divergence"] = F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item()
            figures["same_top_token"] = (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()
        return figures


def _predicts_tokens(model: nn.Module, tokenizer: Any) -> bool:
    has_a_head = transformers_models_in(model)[0].get_output_embeddings() is not None
    return has_a_head and (is_decoder(model) or tokenizer.mask_token_id is not None)


def _of_text(model: nn.Module, corpus: Corpus, tokenizer: Any) -> Iterator[tuple[Tensor, list[int]]]:
    """Yield each sequence's log-probabilities or last hidden states where it is scored, and the labels there."""
    predicts = _predicts_tokens(model, tokenizer)
    for batch in corpus.batches(1):
        if not is_decoder(model):
            batch = (masked if predicts else with_separator)(batch, tokenizer)
        if predicts:
            outputs = logits_for(model, batch)
        else:
            outputs = last_states(transformers_models_in(model)[0], {"input_ids": batch["input_ids"]})
        is_scored = batch["labels"][0, 1:] != IGNORED
        scored = outputs[0, :-1].cpu()[is_scored].float()
        yield scored.log_softmax(-1) if predicts else scored, batch["labels"][0, 1:][is_scored].tolist()


def _of_images(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor | None]:
    inner = transformers_models_in(model)[0]
    with capturing([inner.base_model]) as states:
        logits = getattr(inner(pixel_values=images.to(inner.device), return_dict=True), "logits", None)
    has_classes = logits is not None and logits.ndim == 2 and logits.shape[1] > 1
    log_probabilities = logits.float().log_softmax(-1).cpu() if logits is not None and has_classes else None
    return states[inner.base_model][0].flatten(0, -2).float().cpu(), log_probabilities
