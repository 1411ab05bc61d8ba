"""Under torchrun, one process writes and speaks for all."""

import os
import sys
from collections.abc import Callable
from typing import Any


def is_first_process() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def on_first_process(action: Callable[[], Any]) -> None:
    """Run `action` on the first process, while the others wait for it."""
    from accelerate import PartialState

    PartialState().wait_for_everyone()
    if is_first_process():
        action()
    PartialState().wait_for_everyone()
