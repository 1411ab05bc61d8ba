"""Watch for outliers and sinks during one's own training. docs/monitor.md defines the figures."""

from .callback import MonitorCallback
from .watching import Monitor

__all__ = ["Monitor", "MonitorCallback"]
