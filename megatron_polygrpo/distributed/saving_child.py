"""Runs a command that saves its work on SIGTERM, and lets it do so however its caller ends."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from megatron_polygrpo.base.errors import Stopped

# It waits on a pipe from us, which closes with no line if we die, and then asks the command to stop.
_NOTIFIER = "trap '' TERM INT HUP; read -r line || kill -TERM $0"


def run_saving_child(command: Sequence[str], show: Callable[[str], None]) -> int:
    """Returns its status. `show` gets each line that it prints. A second Ctrl-C does not wait for the save."""
    # A file and not a pipe, which would break under the command just when it has to save.
    with tempfile.TemporaryFile() as output, _sigterm_deferred():
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0)
        notifier = subprocess.Popen(
            ["/bin/sh", "-c", _NOTIFIER, str(process.pid)], stdin=subprocess.PIPE, process_group=0
        )
        try:
            for line in _lines(output, process):
                show(line)
        except BaseException:
            process.terminate()
            process.wait()
            with suppress(Exception):  # showing may be what failed
                show("Stopped. The same call resumes.\n")
            raise
        finally:
            process.kill()
            process.wait()
            notifier.communicate(b"\n")
    return process.returncode


def _lines(output: IO[bytes], process: subprocess.Popen[bytes]) -> Iterator[str]:
    """Those in the file, as they are written, until the process has ended."""
    offset = 0
    unfinished = b""
    while True:
        has_ended = process.poll() is not None
        if written := os.pread(output.fileno(), 1 << 16, offset):  # the file's own offset is the writer's
            offset += len(written)
            *whole, unfinished = (unfinished + written).split(b"\n")
            yield from (line.rpartition(b"\r")[2].decode(errors="replace") + "\n" for line in whole)
        elif has_ended:
            yield unfinished.decode(errors="replace")
            return
        else:
            time.sleep(0.05)


@contextmanager
def _sigterm_deferred() -> Iterator[None]:
    """A SIGTERM ends this process only after the block has cleaned up, since its job or container would end with it."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)
        raise Stopped(number)

    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    except Stopped:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
