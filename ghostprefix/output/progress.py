"""Show the progress of long steps. Under torchrun, only the first process prints and writes."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger(__name__)
QUIET_SECONDS = 2.0
SECONDS_A_LINE = 10.0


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


@contextmanager
def progress(
    doing: str, total: int | None = None, unit: str = "", *, shown: bool = True
) -> Iterator[Callable[..., None]]:
    """Yield a function that counts units as done. A step that has none, such as a library's, shows its time alone."""
    if not (shown and is_first_process()):
        yield lambda count=1: None
        return
    done, is_over = 0, threading.Event()
    style = {"unit": f" {unit}"} if unit else {"bar_format": "{desc}: {elapsed}"}
    bar = tqdm(desc=doing, total=total, leave=False, delay=QUIET_SECONDS, disable=None, miniters=0, **style)

    def advance(count: int = 1) -> None:
        nonlocal done
        done += count

    def show() -> None:  # from a thread, because one unit can take minutes
        seconds, pause = 0.0, SECONDS_A_LINE if bar.disable else QUIET_SECONDS / 4
        while not is_over.wait(pause):
            seconds += pause
            if bar.disable:
                count = f"{done:,}{f'/{total:,}' if total else ''} {unit}, " if unit else ""
                log.info("%s: %s%.0f s", doing, count, seconds)
            else:
                bar.update(done - bar.n)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield advance
    finally:
        is_over.set()
        thread.join()
        bar.close()
