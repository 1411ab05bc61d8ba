"""Give the ghost to attention code that is known to attend: at its call of SDPA, or else of a softmax."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import UnsupportedModelError
from ..internals import SDPA, multihead_in_the_open
from . import sdpa, softmax
from .compiler import never_compiled_alone, pass_on
from .slot import Args, Kwargs


class AtTheKernel(TorchFunctionMode):
    """Gives each call of SDPA `count` zero tokens, whose score is `log_n`.

    With `heads`, it also takes each softmax for attention, over scores whose heads are folded into the batch.
    """

    def __init__(self, count: int, log_n: Tensor | float | None, heads: int = 0) -> None:
        super().__init__()
        self.count, self.log_n, self.heads, self.was_reached = count, log_n, heads, False

    @never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is SDPA:
            self.was_reached = True
            return sdpa.attend(self.count, self.log_n, *args, **(kwargs or {}))
        if self.heads and softmax.is_softmax(func):
            scores = args[0].unflatten(0, (-1, self.heads))  # [B * H, Q, K] -> [B, H, Q, K]
            return softmax.attend(self.count, self.log_n, scores, -1, None).flatten(0, 1)
        return pass_on(func, args, kwargs or {})


def attend_in_multihead(count: int, log_n: Tensor | float | None, args: Args, kwargs: Kwargs) -> Any:
    """Call `F.multi_head_attention_forward(*args, **kwargs)` with `count` zero tokens, whose score is `log_n`.

    That calls SDPA where no mode sees it, or a softmax to return its weights.
    """
    heads, _, _, bias_k, _, has_zero_token = args[4:10]
    if bias_k is not None or has_zero_token:
        raise UnsupportedModelError("`add_zero_attn` and `add_bias_kv` are a sink of their own. Turn them off.")
    with AtTheKernel(count, log_n, heads):
        return multihead_in_the_open(*args, **kwargs)
