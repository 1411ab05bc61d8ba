"""Load and score a model for FSDP2, so that one process reads it and no device holds all of it."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import distributed, nn

from ..errors import InputError
from ..ghost import layers_of
from ..loading.loader import Loader
from ..output.progress import is_first_process


def is_sharded(arguments: Any) -> bool:
    by_accelerate = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    return arguments.world_size > 1 and (bool(arguments.fsdp) or by_accelerate)


def on_the_cpu(loading: Loader) -> Loader:
    return replace(loading, device="cpu")


def load_once(load: Callable[[Loader], tuple[Any, Any]], loading: Loader, arguments: Any) -> tuple[Any, Any]:
    """Return the model and the facts that `load` gives.

    Under FSDP2 only the first process loads, on the CPU. The others get the facts and a model without weights, and
    accelerate sends each its shard.
    """
    from accelerate import DistributedType, PartialState

    if not is_sharded(arguments):
        return load(loading)
    if str((arguments.fsdp_config or {}).get("version") or os.environ.get("FSDP_VERSION")) != "2":
        raise InputError("finetune shards with FSDP2 alone. Pass --fsdp_version 2 to `accelerate launch`.")
    if loading.load_in_4bit:
        raise InputError("--load-in-4bit weights cannot be sharded. Leave out FSDP, and each process holds a copy.")
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "true"
    if PartialState().distributed_type == DistributedType.MULTI_CPU:
        # accelerate turns FSDP on for accelerators alone, though torch shards on CPUs too.
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    loaded = load(on_the_cpu(loading)) if is_first_process() else None
    shared = [loaded and (_without_weights(loaded[0]), loaded[1])]
    distributed.broadcast_object_list(shared)
    return loaded or shared[0]  # type: ignore[return-value]


def _without_weights(model: nn.Module) -> nn.Module:
    shells = {id(weight): nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in model.parameters()}
    return copy.deepcopy(model, shells)


@contextmanager
def streamed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Run a model that is kept on the CPU on `device` for the block, one layer at a time."""
    home = next(model.parameters()).device
    with ExitStack() as undo:
        if home.type != device.type:
            layers = [layer.module for layer in layers_of(model)]
            inside = {module for layer in layers for module in layer.modules()}
            undo.callback(model.to, home)
            for module in (module for module in model.modules() if inside.isdisjoint(module.modules())):
                module.to(device)
            for layer in layers:
                undo.enter_context(layer.register_forward_pre_hook(partial(_move, device)))
                undo.enter_context(layer.register_forward_hook(partial(_move, home), always_call=True))
        yield


def _move(device: torch.device, layer: nn.Module, *_: Any) -> None:
    layer.to(device)
