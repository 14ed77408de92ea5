"""How the log looks: each line begins with the time, and only a terminal gets progress bars."""

import logging
import os
import re
import sys
from contextlib import nullcontext, suppress
from itertools import islice, takewhile
from pathlib import Path

from megatron_polygrpo.base.files import lines_backwards

# The libraries read these when they are imported.
NO_PROGRESS_BARS = dict.fromkeys(
    ("TQDM_DISABLE", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"), "1"
)
TIME = "%Y-%m-%d %H:%M:%S"
TIMED_LINE = re.compile(rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\b")
LAST_LINES = 12


class _Handler(logging.Handler):
    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        separator = "\n" if "\n" in message else " "  # a table's columns stay in line
        return f"{logging.Formatter().formatTime(record, TIME)}{separator}{message}"

    def emit(self, record: logging.LogRecord) -> None:
        bars = sys.modules.get("tqdm")
        try:
            with bars.tqdm.external_write_mode(sys.stderr) if bars and sys.stderr.isatty() else nullcontext():
                sys.stderr.write(f"{self.format(record)}\n")  # above a progress bar, and not through it
                sys.stderr.flush()
        except Exception:
            self.handleError(record)


def start_logging() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.update(NO_PROGRESS_BARS | dict(os.environ))
    log = logging.getLogger("megatron_polygrpo")
    log.handlers = [_Handler()]
    log.propagate = False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def untimed_end(log: Path) -> str:
    """What follows a log's last ordinary line: the words of a failure, from us, a library or Slurm."""
    with suppress(OSError):
        lines = takewhile(lambda line: not TIMED_LINE.match(line), lines_backwards(log))
        last = list(islice(filter(bytes.strip, lines), LAST_LINES))
        return b"\n".join(line[-1000:] for line in reversed(last)).decode(errors="replace")
    return ""
