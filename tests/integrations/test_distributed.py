"""This file is also the script that torchrun starts."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ghostprefix
from ghostprefix.ghost import learned_in
from tests import own, zoo
from tests.oracle import TOLERANCE, error, explicit, tokens


def trained(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for ids in batches:
        optimizer.zero_grad()
        output = model(ids)
        loss = torch.nn.functional.cross_entropy(getattr(output, "logits", output).mT, ids)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses), [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.slow
def test_two_processes_match_one(tmp_path):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([*command, __file__, tmp_path / "results"], env=environment, check=True, timeout=300)
    stock = zoo.tiny("llama", backend="sdpa", attention_bias=True)
    expected = trained(explicit(stock), tokens(3, 4, 9))
    *results, of_own = torch.load(tmp_path / "results")
    assert error(of_own, trained(own.by_formula(own.net(), 1), tokens(3, 4, 9))) <= TOLERANCE
    errors = [error(result, expected) for result in results]
    assert len(errors) == 3 and max(errors) <= TOLERANCE
    assert error(trained(stock, tokens(3, 4, 9)), expected) > 0.01


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    stock, results = zoo.tiny("llama", backend="sdpa", attention_bias=True), []
    for prepare in (
        lambda model: torch.nn.parallel.DistributedDataParallel(ghostprefix.wrap(model)),
        lambda model: sharded(ghostprefix.wrap(model)),
        lambda model: ghostprefix.wrap(sharded(model)),
        lambda _: ghostprefix.wrap(torch.nn.parallel.DistributedDataParallel(own.net())),
    ):
        losses, weights = trained(prepare(copy.deepcopy(stock)), tokens(3, 4, 9).chunk(2, 1)[distributed.get_rank()])
        distributed.all_reduce(losses)
        results.append((losses / 2, weights))
    with pytest.warns(UserWarning, match="FSDP trains a layer in one dtype"):
        half = sharded(ghostprefix.wrap(stock.bfloat16(), learn_n=True))
    trained(half, tokens(3, 4, 9))
    assert all(log_n.full_tensor().abs().max() > 0 for log_n in learned_in(half).values())
    if distributed.get_rank() == 0:
        torch.save(results, sys.argv[1])
    distributed.destroy_process_group()
