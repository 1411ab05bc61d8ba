"""Turn the ghost into a token, or the sinks, of an ordinary checkpoint. docs/export.md says what each can do."""

from .api import export

__all__ = ["export"]
