import io
import logging
import queue
import sys
from logging.handlers import QueueHandler

from ghostprefix.output import progress


def test_a_log_gets_lines_while_one_unit_is_still_under_way(monkeypatch, caplog):
    monkeypatch.setattr(progress, "SECONDS_A_LINE", 0.01)
    monkeypatch.setattr(progress.log, "handlers", [QueueHandler(lines := queue.Queue())])
    with caplog.at_level(logging.INFO, progress.log.name), progress.progress("refitting", 30, "layers") as advance:
        advance(2)
        assert any(lines.get(timeout=30).message.startswith("refitting: 2/30 layers") for _ in range(99))


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            written.put(text)

    written = queue.Queue()
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", Terminal())
    with progress.progress("refitting", 30, "layers") as advance:
        advance(2)
        assert any("2/30" in written.get(timeout=30) for _ in range(99))
