"""Leave the user's random streams where they were."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy
import torch


@contextmanager
def keeping_random_state(*, seeds: bool = False) -> Iterator[None]:
    """Put back the generators of Python, NumPy, the CPU and every accelerator after the block, or the function.

    An accelerator that has not started is left asleep, unless the block `seeds`, which would change it even so.
    """
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.accelerator.is_available():
            backend = torch.get_device_module(torch.accelerator.current_accelerator())
            if seeds or getattr(backend, "is_initialized", backend.is_available)():
                for index in range(backend.device_count()):
                    undo.callback(backend.set_rng_state, backend.get_rng_state(index), index)
        yield
