"""Ends a run in which a rank has frozen. The others would wait for it in a collective, and hold the allocation.

Each rank writes a heartbeat to the run's folder, with how far its learner has come. Rank 0 watches them all, and rank 1
watches rank 0; an only rank has a sentinel. Silence is counted in the watcher's own beats, so a job that was suspended
as a whole raises no alarm.
"""

import faulthandler
import json
import math
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_polygrpo.base.attempt import note_failure
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.base.stopwatch import Stopwatch
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed import sentinel

BEATS = 12  # in run.stall_seconds
STUCK_BEATS = 5 * BEATS  # compiling a kernel can hold the main thread for a minute or two
FINISHED = "finished"  # a rank's last heartbeat. Rank 0 may have a long way to go after the others.

_progress = 0


def note_progress() -> None:
    """The learner calls it for each micro-batch."""
    global _progress
    _progress += 1


def _last_words(reason: str) -> str:
    return f"polygrpo: {reason} What was saved is intact, and the same command resumes."


class Watchdog:
    """Every rank has one, on a thread of its own."""

    def __init__(self, config: Config, watch: Stopwatch) -> None:
        self.seconds = config.run.stall_seconds
        self.watch = watch
        self.run = RunFolder(config.run.dir)
        self.rank = dist.get_rank()
        self.reward_seconds = config.reward.timeout_seconds if self.rank == 0 and config.hooks else 0.0
        self.watched = range(dist.get_world_size()) if self.rank == 0 else range(1 if self.rank == 1 else 0)
        self.sentinel = self._start_sentinel() if dist.get_world_size() == 1 else None
        self.main = threading.get_ident()
        self.closing = threading.Event()
        self.thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
        self.thread.start()

    def close(self) -> None:
        self.closing.set()
        self.thread.join()
        self._write(FINISHED)
        if self.sentinel:
            self.sentinel.kill()
            self.sentinel.communicate()

    def _start_sentinel(self) -> subprocess.Popen[bytes]:
        beat_seconds = self.seconds / BEATS
        running_beats = STUCK_BEATS + math.ceil(self.reward_seconds / beat_seconds)
        arguments = [os.getpid(), beat_seconds, BEATS, running_beats, _last_words(self._silence_of(0))]
        command = [sys.executable, "-I", "-S", sentinel.__file__, *map(str, arguments)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)

    def _silence_of(self, rank: int) -> str:
        return f"Learner rank {rank} has shown no life for run.stall_seconds={self.seconds:g}."

    def _run(self) -> None:
        seen: dict[int, Any] = {}
        silent: Counter[int] = Counter()
        beat = stuck = 0
        while not self.closing.wait(self.seconds / BEATS):
            if self.reward_seconds:
                # A reward that hangs inside a regex or a big power stops every thread. This timer needs none, and
                # prints where each one is.
                faulthandler.dump_traceback_later(self.seconds + self.reward_seconds, exit=True, file=2)
            beat += 1
            if self.sentinel and self.sentinel.stdin:
                with suppress(OSError):
                    self.sentinel.stdin.write(b".")
            self._write([beat, [self.watch.since, _progress] if self.watch.current == "learn" else None, self._place()])
            before = seen
            seen = {rank: self._read(rank) for rank in self.watched}
            for rank, heartbeat in seen.items():
                is_silent = heartbeat == before.get(rank) != FINISHED and rank != self.rank
                silent[rank] = silent[rank] + 1 if is_silent else 0
                if silent[rank] >= BEATS:
                    self._end(self._silence_of(rank))
            learning = self._learning(seen)
            stuck = stuck + 1 if self.rank == 0 and learning and learning == self._learning(before) else 0
            if stuck >= STUCK_BEATS:
                places = "; ".join(f"rank {rank} in {seen[rank][2]}" for rank in learning)
                self._end(f"The learner has not moved for {STUCK_BEATS // BEATS} x run.stall_seconds: {places}.")
        if self.reward_seconds:
            faulthandler.cancel_dump_traceback_later()

    def _place(self) -> str:
        frame = sys._current_frames()[self.main]
        return f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})"

    def _write(self, heartbeat: Any) -> None:
        with suppress(OSError):  # a full disk is for the run itself to report
            self.run.heartbeat(self.rank).write_text(json.dumps(heartbeat))

    def _read(self, rank: int) -> Any:
        try:
            return json.loads(self.run.heartbeat(rank).read_text())
        except OSError, ValueError:  # not yet written, or half written
            return None

    @staticmethod
    def _learning(heartbeats: dict[int, Any]) -> dict[int, Any]:
        """The progress of each rank that is in the learner's own work."""
        return {rank: beat[1] for rank, beat in heartbeats.items() if isinstance(beat, list) and beat[1]}

    def _end(self, reason: str) -> None:
        message = _last_words(reason)
        print(message, file=sys.stderr, flush=True)
        note_failure(self.run, message.removeprefix("polygrpo: "))
        if "POLYGRPO_WORKER" in os.environ:  # rank 0 started this one, and is in no state to notice its end
            with suppress(OSError), Path(f"/proc/{os.getppid()}/fd/2").open("a") as terminal:
                print(message, file=terminal)
            os.kill(os.getppid(), signal.SIGKILL)
        os._exit(1)
