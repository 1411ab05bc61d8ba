"""The mechanism. Start with slot.py."""

from .wrapping import disabled, is_wrapped, unwrap, wrap

__all__ = ["disabled", "is_wrapped", "unwrap", "wrap"]
