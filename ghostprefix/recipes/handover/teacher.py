"""The model as it was before training, which the student should keep agreeing with."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.corpus import Batch
from ...models.evaluation import evaluating, logits_for
from ...wrapping.api import disabled


class Teacher:
    """The model as it was before training.

    Under LoRA it is the student's own weights with the adapter off, so nothing is held twice.
    """

    def __init__(self, student: Any, *, shares_weights: bool, has_ghost: bool) -> None:
        self.model = student if shares_weights else copy.deepcopy(student).requires_grad_(False)
        self.shares_weights, self.has_ghost = shares_weights, has_ghost

    @contextmanager
    def teaching(self) -> Iterator[Any]:
        with ExitStack() as stack:
            if self.shares_weights:
                stack.enter_context(self.model.disable_adapter())
            if not self.has_ghost:
                stack.enter_context(disabled(self.model))
            stack.enter_context(evaluating(self.model))
            stack.enter_context(torch.no_grad())
            yield self.model

    def divergence(self, student: Any, batch: Batch) -> Tensor:
        """Return the mean over tokens of KL(teacher || student)."""
        with self.teaching() as teacher:
            expected = logits_for(teacher, batch).float().log_softmax(-1)
        actual = logits_for(student, batch).float().log_softmax(-1)
        by_token = F.kl_div(actual, expected, reduction="none", log_target=True).sum(-1)
        mask = batch.get("attention_mask")
        return by_token.mean() if mask is None else by_token[mask.bool()].mean()
