"""Score a masked language model as it was trained: on hidden tokens, in sequences that end as its own do."""

from typing import Any

import torch

from ...data.corpus import IGNORED, Batch

SHARE = 0.15


def masked(batch: Batch, tokenizer: Any) -> Batch:
    """Hide a share of a batch's tokens, and make them its labels.

    A sequence is masked alike in every pass. Its labels stand one place later, as a decoder's do.
    """
    ids, labels = batch["input_ids"].clone(), torch.full_like(batch["labels"], IGNORED)
    lengths = batch.get("attention_mask", torch.ones_like(ids)).sum(1).tolist()
    for row, its_labels, length in zip(ids, labels, lengths, strict=True):
        if tokenizer.sep_token_id is not None:
            row[length - 1] = tokenizer.sep_token_id
        places = (~torch.isin(row[: length - 1], torch.tensor(tokenizer.all_special_ids))).nonzero().flatten()
        order = torch.randperm(len(places), generator=torch.Generator().manual_seed(int(row[:length].sum())))
        hidden = places[order[: max(1, round(SHARE * len(places)))]]
        its_labels[hidden + 1], row[hidden] = row[hidden], tokenizer.mask_token_id
    return batch | {"input_ids": ids, "labels": labels}
