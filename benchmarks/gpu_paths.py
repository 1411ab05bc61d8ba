"""Two costs on a GPU's back ends that a CPU can count. Run it from the project's folder, with `python -m`."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import ghostprefix
from ghostprefix.ghost.transformers.fast import flex
from tests import flash, zoo

TOKENS = 8192


def peak_mebibytes(step):
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return sizes.cumsum(0).max().item() / 2**20


def main():
    flash.install(pytest.MonkeyPatch())
    row = {"input_ids": torch.arange(12)[None], "position_ids": torch.arange(12)[None] % 4}
    stock, wrapped = (flash.on_backend(zoo.tiny("llama")) for _ in range(2))
    counts = [flash.syncs_a_layer(model, **row) for model in (stock, ghostprefix.wrap(wrapped))]
    print("host syncs a layer, flash attention, one packed row: stock {}, ghostprefix {}".format(*counts))
    mask = create_block_mask(lambda batch, head, query, key: key <= query, 1, None, TOKENS, TOKENS, "cpu")
    print(f"extra memory, flex mask, {TOKENS:,} tokens: {peak_mebibytes(lambda: flex.with_ghost(mask, 1, 1)):.1f} MiB")


if __name__ == "__main__":
    main()
