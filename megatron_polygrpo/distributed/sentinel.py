"""Watches a run's only rank, which has no other to notice that it froze. It is run as a script.

It shares the rank's process group, so it is suspended with the job or by Ctrl-Z, and counts silence in its own beats.
"""

import os
import select
import signal
import sys
from pathlib import Path


def watch(rank: int, beat_seconds: float, stopped_beats: int, running_beats: int, message: str) -> None:
    """The rank writes a byte at each of its beats. One that is silent but running may have more time."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    silent = 0
    while os.getppid() == rank:
        if select.select([0], [], [], beat_seconds)[0]:
            if not os.read(0, 4096):
                return
            silent = 0
            continue
        silent += 1
        if silent >= running_beats or (silent >= stopped_beats and _is_stopped(rank)):
            try:
                print(message, file=sys.stderr, flush=True)
            finally:
                os.kill(rank, signal.SIGKILL)
            return


def _is_stopped(process: int) -> bool:
    return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "T"


if __name__ == "__main__":
    watch(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5])
