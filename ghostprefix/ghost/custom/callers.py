"""Read from the call stack whose code is calling torch: the wrapped model's, or that of a model that it was handed."""

from pathlib import Path
from typing import Any

import torch
import torch.utils.checkpoint
import transformers
from torch import nn

from ... import internals
from ..compiler import calling_frames
from ..hooks import ATTRIBUTE

FOREIGN, UNKNOWN = 0, -1
_RUNNER = "run_in_mode"  # in hooks.py, which runs each method of a wrapped module
_OURS = str(Path(__file__).parents[1])
_PLUMBING = (_OURS, internals.__file__, str(Path(torch.__file__).parent))


def find_caller() -> tuple[int, bool]:
    """Return the calling line or `FOREIGN`, and whether a checkpoint stands between it and a wrapped method."""
    found = _while_tracing()
    # The compiler may have begun below the model's own code, and would keep one answer for all callers.
    return _from_the_stack() if found[0] == UNKNOWN and torch.compiler.is_dynamo_compiling() else found


@torch.compiler.disable
def _from_the_stack() -> tuple[int, bool]:
    line, is_checkpointed, unwrapped = UNKNOWN, False, []
    frames = calling_frames()
    for code, number, first_argument in frames:
        if code.co_name == _RUNNER:
            break
        if line == UNKNOWN and not code.co_filename.startswith(_PLUMBING):
            line = number
        is_checkpointed |= code.co_filename == torch.utils.checkpoint.__file__
        if not code.co_filename.startswith(_OURS) and _is_unwrapped(module := first_argument()):
            unwrapped.append(module)
    else:  # the compiler began within the method, and knows no more
        return FOREIGN if unwrapped else line, is_checkpointed
    if unwrapped:  # a module that was added to the model after `wrap` is a part of it all the same
        running = [first_argument(), *(first() for code, _, first in frames if code.co_name == _RUNNER)]
        parts = {part for module in running for part in module.modules()}
        if any(module not in parts or isinstance(module, transformers.PreTrainedModel) for module in unwrapped):
            return FOREIGN, is_checkpointed
    return max(line, 1), is_checkpointed


def _is_unwrapped(module: Any) -> bool:
    """Return whether this is a module with weights and without the ghost of a model of one's own.

    One without weights, which tutorials make on the spot, is as good as a function.
    """
    if not isinstance(module, nn.Module) or any(hooks.is_own for hooks in vars(module).get(ATTRIBUTE, ())):
        return False
    return not isinstance(module, nn.Sequential) and any(True for _ in module.parameters())


_while_tracing = torch.compiler.assume_constant_result(lambda: _from_the_stack())
