"""Tell attention that the ghost cannot reach from any other softmax, such as a router's, by what a model computes.

Attention by hand is a product of two activations, a softmax, and a product of that with a third. A router's scores
come from a product with weights. A softmax along the rows of squares, by batch and head, is attention however it is
multiplied. Only shapes are remembered, so the compiler can trace this.
"""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import compat

KERNELS = re.compile(r"flash_?att|flex_att|efficient_att|varlen_att|paged_att|sageatt|fmha", re.IGNORECASE)
_FUSED = re.compile(f"{KERNELS.pattern}|dot_product|multi_head|encoder_layer", re.IGNORECASE)
_FROM_A_GRAPH = re.compile(r"_?scaled_dot_product\w+\.default")  # which got its ghost when it was traced
_PRODUCTS = ("matmul", "__matmul__", "__rmatmul__", "bmm", "baddbmm", "mm", "addmm", "einsum")
_SOFTMAXES = ("softmax", "log_softmax", "special_softmax", "logsumexp")


class Watch:
    def __init__(self) -> None:
        self.has_scores = self.has_exponentials = self.has_routed_by_head = False
        self.rows: Any = None  # of the last softmax of scores

    def fault_in(self, func: Any, args: Any, kwargs: Any) -> str | None:
        """Take note of one call, and say what the model is doing if that is attention."""
        name = getattr(func, "__name__", "")
        if name == "softmax" and args and _is_square_by_head(args, kwargs) and not self.has_routed_by_head:
            return "computes attention by hand"
        if func is F.linear:
            self._note(has_scores=False)
            compat.assign(self, "has_routed_by_head", bool(args) and args[0].ndim > 3)
        elif name in _PRODUCTS:
            factors = [x for x in (args[1] if isinstance(args[-1], (list, tuple)) else args) if isinstance(x, Tensor)]
            is_of_activations = not any([_is_weight(x, factors[-2:]) for x in factors[-2:]])
            if is_of_activations and any([x.shape[:-1].numel() == self.rows for x in factors]):
                return "computes attention by hand"
            self._note(has_scores=is_of_activations)
        elif self.has_scores and name in ("exp", "exp_"):
            compat.assign(self, "has_exponentials", True)
        elif self.has_scores and args and (name in _SOFTMAXES or (self.has_exponentials and name == "sum")):
            compat.assign(self, "rows", args[0].shape[:-1].numel())
        elif _is_fused_attention(name):
            return f"attends with {name}"
        return None

    def _note(self, *, has_scores: bool) -> None:
        if has_scores or self.has_scores:
            compat.assign(self, "has_scores", has_scores)
            compat.assign(self, "has_exponentials", False)


def _is_square_by_head(args: Any, kwargs: Any) -> bool:
    scores, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim")
    return scores.ndim > 3 and dim in (-1, scores.ndim - 1) and scores.shape[-1] == scores.shape[-2] > 1


def _is_weight(x: Tensor, factors: list[Tensor]) -> bool:
    """Return whether a product's factor is a weight: a parameter, or any matrix that serves a whole batch."""
    is_shared = x.ndim < 3 and any([other.ndim > x.ndim for other in factors])
    return is_shared or isinstance(x, nn.Parameter) or isinstance(compat.viewed_tensor(x), nn.Parameter)


@torch.compiler.assume_constant_result
def _is_fused_attention(name: str) -> bool:
    return bool(_FUSED.search(name)) and not _FROM_A_GRAPH.fullmatch(name)
