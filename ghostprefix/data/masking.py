"""Make a corpus's sequences an encoder's: end them as it expects, and hide tokens to score it on."""

from typing import Any

import torch

from .corpus import IGNORED, Batch

MASKED_SHARE = 0.15


def with_separator(batch: Batch, tokenizer: Any) -> Batch:
    """End each sequence in the tokenizer's separator, as an encoder's inputs always do."""
    ids = batch["input_ids"].clone()
    if tokenizer is not None and tokenizer.sep_token_id is not None:
        ids[range(len(ids)), batch.get("attention_mask", torch.ones_like(ids)).sum(1) - 1] = tokenizer.sep_token_id
    return batch | {"input_ids": ids}


def masked(batch: Batch, tokenizer: Any) -> Batch:
    """Hide a share of a batch's tokens, and make them its labels.

    A sequence is masked alike in every pass. Its labels stand one place later, as a decoder's do.
    """
    ids, labels = with_separator(batch, tokenizer)["input_ids"], torch.full_like(batch["labels"], IGNORED)
    lengths = batch.get("attention_mask", torch.ones_like(ids)).sum(1).tolist()
    for row, its_labels, length in zip(ids, labels, lengths, strict=True):
        places = (~torch.isin(row[: length - 1], torch.tensor(tokenizer.all_special_ids))).nonzero().flatten()
        order = torch.randperm(len(places), generator=torch.Generator().manual_seed(int(row[:length].sum())))
        hidden = places[order[: max(1, round(MASKED_SHARE * len(places)))]]
        its_labels[hidden + 1], row[hidden] = row[hidden], tokenizer.mask_token_id
    return batch | {"input_ids": ids, "labels": labels}
