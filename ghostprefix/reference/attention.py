import torch
from torch import Tensor, nn

from .softmax import softmax_one


class QuietAttention(nn.Module):
    """Multi-head self-attention with explicit softmax_1, for a model of your own.

    Input and output are `[batch, tokens, embed_dim]`. `causal` hides later tokens, and `dropout` applies to
    the attention weights in training. Without `bias`, a token that attends to nothing outputs zero.
    """

    def __init__(
        self, embed_dim: int, num_heads: int, *, causal: bool = False, dropout: float = 0.0, bias: bool = True
    ) -> None:
        super().__init__()
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise ValueError(f"embed_dim={embed_dim} must be a positive multiple of num_heads={num_heads}.")
        self.num_heads, self.causal = num_heads, causal
        self.in_proj = nn.Linear(embed_dim, 3 * embed_dim, bias=bias)
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias=bias)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is `[batch, keys]`, `[batch, queries, keys]` or `[batch, heads, queries, keys]`.

        Axes of size 1 broadcast. A boolean or integer mask is true where attention is allowed, and a
        floating-point mask is added to the scores.
        """
        if x.ndim != 3:
            raise ValueError(f"x must be [batch, tokens, embed_dim], not {list(x.shape)}.")
        # [B, T, 3 * D] -> 3 x [B, H, T, D / H]
        query, key, value = self.in_proj(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        if mask is not None:
            scores = _apply_mask(scores, mask)
        if self.causal:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
            scores = scores.masked_fill(later, -torch.inf)
        weights = self.dropout(softmax_one(scores, -1))
        return self.out_proj((weights @ value).transpose(1, 2).flatten(2))


def _apply_mask(scores: Tensor, mask: Tensor) -> Tensor:
    shape = (*mask.shape[:1], *[1] * (4 - mask.ndim), *mask.shape[1:])
    if not 2 <= mask.ndim <= 4 or any(size not in (1, full) for size, full in zip(shape, scores.shape, strict=True)):
        raise ValueError(f"a mask of shape {list(mask.shape)} does not fit scores of shape {list(scores.shape)}.")
    mask = mask.reshape(shape)
    return scores + mask.to(scores.dtype) if mask.is_floating_point() else scores.masked_fill(mask == 0, -torch.inf)
