"""Show text and numbers safely."""

import math


def printable(text: str, keep: str = "\n\t\u200d\xa0") -> str:
    """Escape control characters, so that text from a model or a file cannot drive a terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.2f}" if abs(value) >= 1 else f"{value:.3f}"
