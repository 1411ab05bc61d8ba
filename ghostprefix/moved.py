"""The modules and classes that pickles of earlier releases name, and that have moved or gone since."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {
    "ghost.own": "ghost.custom.hooks",
    "ghost.multihead": "ghost.custom.multihead",
    "saved.own_models": "wrapping.own_models",
    "wrapping.biases": "wrapping.folding",
}
_GONE = """ghost.attention ghost.baked ghost.bypass ghost.guard ghost.projections ghost.record ghost.sinks ghost.witness
ghost.wrapping saved saved.record saved.sink_export saved.softmaxes saved.token_export saved.wrapping
wrapping.adapter_ghosts wrapping.refits""".split()
_GONE_CLASSES = "Folded RecordHolder Rows SaveWithRecord Slot".split()  # from modules that are still there


class Inert:
    """Stands in for an object of a class that is gone, until wrapping/migrations.py has read and dropped it."""

    n = pauses = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__"):  # a pickled hook is one of its private methods
            return self.ask
        raise AttributeError(name)

    def ask(self, *args: Any) -> None:
        """Do nothing."""


def gone_class(name: str) -> type:
    """Serve as the `__getattr__` of a module that has lost a class."""
    if name not in _GONE_CLASSES:
        raise AttributeError(name)
    return Inert


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        home = _MOVED.get(self.__name__.partition(".")[2])
        return getattr(import_module(f".{home}", __package__), name) if home else Inert


def install() -> None:
    sys.modules.update({f"{__package__}.{old}": _OldModule(f"{__package__}.{old}") for old in (*_MOVED, *_GONE)})
