"""Attention with explicit softmax_n, as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from .softmax import softmax_one


class QuietAttention(nn.Module):
    """Multi-head attention with explicit softmax_n: a reference to read and to test against.

    It builds the whole matrix of scores, and takes several times SDPA's time. To train, `wrap` your model instead.

    Args:
        embed_dim: The width of a token.
        num_heads: The number of heads.
        causal: Hide later tokens from earlier ones.
        dropout: The dropout on the attention weights, in training.
        bias: Give the projections biases. Without them, attending to nothing gives zero.
        batch_first: Whether inputs are `[batch, tokens, embed_dim]`. A call with a query, a key and a value needs it.
        n: The n of softmax_n.

    Raises:
        ValueError: `n` is not positive, or `embed_dim` is no multiple of `num_heads`.

    Example:
        >>> ghostprefix.QuietAttention(64, 4, causal=True)(torch.randn(2, 10, 64))
    """

    _qkv_same_embed_dim = False  # keeps torch's transformer layers off their fused path, which would skip `forward`
    batch_first: bool | None = None
    n: float = 1

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        batch_first: bool | None = None,
        n: float = 1,
    ) -> None:
        super().__init__()
        if not 0 < n < torch.inf:
            raise ValueError(f"n must be a positive number, not {n!r}.")
        self.n = n
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise ValueError(f"embed_dim={embed_dim} must be a positive multiple of num_heads={num_heads}.")
        self.embed_dim, self.num_heads, self.causal, self.batch_first = embed_dim, num_heads, causal, batch_first
        self.in_proj = nn.Linear(embed_dim, 3 * embed_dim, bias=bias)
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias=bias)
        self.dropout = nn.Dropout(dropout)

    @classmethod
    def like(cls, attention: nn.MultiheadAttention, *, n: float = 1) -> "QuietAttention":
        """Return a `QuietAttention` to stand in for one of torch's, with the same settings.

        Args:
            attention: The module to stand in for.
            n: The n of softmax_n.

        Returns:
            A module that shares the weights of `attention`.

        Raises:
            ValueError: `attention` uses `kdim`, `vdim`, `add_bias_kv` or `add_zero_attn`.

        Example:
            >>> layer.self_attn = ghostprefix.QuietAttention.like(layer.self_attn)
        """
        if attention.in_proj_weight is None or attention.bias_k is not None or attention.add_zero_attn:
            raise ValueError("QuietAttention has no `kdim`, `vdim`, `add_bias_kv` or `add_zero_attn`.")
        with torch.device("meta"):
            quiet = cls(attention.embed_dim, attention.num_heads, dropout=attention.dropout, n=n)
        quiet.in_proj.weight, quiet.in_proj.bias = attention.in_proj_weight, attention.in_proj_bias
        quiet.out_proj, quiet.batch_first = attention.out_proj, attention.batch_first
        return quiet.train(attention.training)

    @property
    def in_proj_weight(self) -> Tensor:
        return self.in_proj.weight

    @property
    def in_proj_bias(self) -> Tensor | None:
        return self.in_proj.bias

    def forward(self, x: Tensor, mask: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """Attend over `x`, or given a query, a key and a value, do as `nn.MultiheadAttention` does.

        Args:
            x: The tokens, `[batch, tokens, embed_dim]`.
            mask: `[batch, keys]`, `[batch, queries, keys]` or `[batch, heads, queries, keys]`. Axes of size 1
                broadcast. A boolean or integer mask is true where attention is allowed, and a floating-point one is
                added to the scores.
            *args: The rest of `nn.MultiheadAttention`'s arguments.
            **kwargs: The same, by name.

        Returns:
            A tensor like `x`, or as from `nn.MultiheadAttention`, the output and the weights.

        Raises:
            ValueError: `x` or `mask` has the wrong shape.
        """
        if args or kwargs:
            inputs: list[Any] = [x, *([] if mask is None else [mask]), *args]
            return self._as_multihead(*inputs, **kwargs)
        if x.ndim != 3:
            raise ValueError(f"x must be [batch, tokens, embed_dim], not {list(x.shape)}.")
        x = x.transpose(0, 1) if self.batch_first is False else x
        output = self._attend(self.in_proj(x).chunk(3, -1), [] if mask is None else [mask], self.causal)[0]
        return output.transpose(0, 1) if self.batch_first is False else output

    def _as_multihead(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if self.batch_first is None:
            raise ValueError("pass `batch_first` to QuietAttention, or make it with `QuietAttention.like`.")
        if query.is_nested:  # nn.TransformerEncoder drops padding that way
            rows = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
            outputs = [self._as_multihead(*row, is_causal=is_causal)[0] for row in rows]
            return torch.nested.as_nested_tensor(outputs), None
        is_batched, axis = query.ndim == 3, 0 if self.batch_first else 1
        inputs = [x.transpose(0, axis) if is_batched else x[None] for x in (query, key, value)]
        masks = [] if key_padding_mask is None else [key_padding_mask.reshape(len(inputs[0]), -1)]
        if attn_mask is not None:
            masks.append(attn_mask[None] if attn_mask.ndim == 2 else attn_mask.unflatten(0, (-1, self.num_heads)))
        masks = [mask if mask.is_floating_point() else mask == 0 for mask in masks]  # there, true means hidden
        if query is key is value:
            parts = self.in_proj(inputs[0]).chunk(3, -1)
        else:
            parts = tuple(self.in_proj(x).chunk(3, -1)[index] for index, x in enumerate(inputs))
        output, weights = self._attend(parts, masks, self.causal or bool(is_causal))
        weights = weights.mean(1) if average_attn_weights else weights
        output, weights = (output.transpose(0, axis), weights) if is_batched else (output[0], weights[0])
        return output, weights if need_weights else None

    def _attend(self, parts: tuple[Tensor, ...], masks: list[Tensor], is_causal: bool) -> tuple[Tensor, Tensor]:
        query, key, value = (x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for x in parts)  # [B, H, T, D / H]
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        for mask in masks:
            scores = _apply_mask(scores, mask)
        if is_causal:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
            scores = scores.masked_fill(later, -torch.inf)
        weights = self.dropout(softmax_one(scores, -1, self.n))
        return self.out_proj((weights @ value).transpose(1, 2).flatten(2)), weights


def _apply_mask(scores: Tensor, mask: Tensor) -> Tensor:
    shape = (*mask.shape[:1], *[1] * (4 - mask.ndim), *mask.shape[1:])
    if not 2 <= mask.ndim <= 4 or any(size not in (1, full) for size, full in zip(shape, scores.shape, strict=True)):
        raise ValueError(f"a mask of shape {list(mask.shape)} does not fit scores of shape {list(scores.shape)}.")
    mask = mask.reshape(shape)
    return scores + mask.to(scores.dtype) if mask.is_floating_point() else scores.masked_fill(mask == 0, -torch.inf)
