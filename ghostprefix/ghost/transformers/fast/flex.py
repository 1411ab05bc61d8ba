"""Give flex attention's mask the ghost, by blocks: to build one anew would visit every pair of tokens."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask


def with_ghost(mask: BlockMask, n: int, rows: int) -> BlockMask:
    sees = mask.mask_mod

    def sees_with_ghost(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        real = sees(batch, head, (query - rows).clamp(min=0), (key - n).clamp(min=0))
        return (key < n) | real

    def shifted(blocks: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Shift a grid of blocks by the ghost. A new block may straddle two old ones on each axis."""
        for axis, by, length, size in zip((-2, -1), (rows, n), mask.seq_lengths, mask.BLOCK_SIZE, strict=True):
            starts = torch.arange(-by, length, size, device=blocks.device)
            first, last = (token.clamp(0, length - 1) // size for token in (starts, starts + size - 1))
            blocks = combine(blocks.index_select(axis, first), blocks.index_select(axis, last))
        return blocks

    used = shifted(mask.to_dense().bool(), torch.logical_or)
    used[..., : math.ceil(n / mask.BLOCK_SIZE[1])] = True
    full = torch.zeros_like(used)  # those that need no look at `mask_mod`
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        old = BlockMask.from_kv_blocks(mask.full_kv_num_blocks, mask.full_kv_indices).to_dense().bool()
        full[..., :-1, :-1] = shifted(old, torch.logical_and)[..., :-1, :-1]  # the last may reach past the end
    lengths = (mask.seq_lengths[0] + rows, mask.seq_lengths[1] + n)
    return BlockMask.from_kv_blocks(*_listed(used & ~full), *_listed(full), mask.BLOCK_SIZE, sees_with_ghost, lengths)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many blocks each row has, and their indices."""
    order = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1).int().contiguous(), order.int().contiguous()
