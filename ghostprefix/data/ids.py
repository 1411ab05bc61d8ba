"""A tensor of token ids, where a corpus would stand."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..errors import InputError
from .corpus import Batch


class Ids:
    def __init__(self, ids: Tensor, context: int | None = None) -> None:
        if ids.is_floating_point() or ids.ndim not in (1, 2) or not ids.numel() or ids.min() < 0:
            raise InputError(
                f"token ids are whole numbers, [tokens] or [rows, tokens]. Got {ids.dtype} {[*ids.shape]}."
            )
        if ids.shape[-1] > (context or ids.shape[-1]):
            raise InputError(f"a row has {ids.shape[-1]} tokens, and the model's context is {context}.")
        self.rows, self.tokens = ids.reshape(-1, ids.shape[-1]).long().cpu(), ids.numel()

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, size: int) -> Iterator[Batch]:
        return ({"input_ids": rows, "labels": rows} for rows in self.rows.split(size))

    def require_vocabulary(self, size: int) -> None:
        if self.rows.max() >= size:
            raise InputError(f"there is an id {int(self.rows.max())}, and the model has {size} tokens.")

    def summary(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "sequences": len(self)}
