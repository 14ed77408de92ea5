"""What the last command on a run was doing, and how it ended. `polygrpo status` reads it from any machine."""

import fcntl
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megatron_polygrpo.base.errors import RunError, Stopped, UserError, explain
from megatron_polygrpo.base.files import lock, read_json, write_json
from megatron_polygrpo.base.run_folder import RunFolder

BEAT_SECONDS = 2.0
Record = dict[str, Any]  # its `state` is submitted, running, stopped, failed, killed or finished


def read_attempt(run: RunFolder) -> Record:
    """Empty where there is none. A copy of a run has no claim on the original's job and log."""
    try:
        record = read_json(run.attempt)
    except UserError:
        return {}
    is_here = record.get("folder") == str(run.path.resolve())
    return record if is_here else record | {"job": None, "log": None}


def note_submission(run: RunFolder, job: str, log: Path, steps: int) -> None:
    if read_attempt(run).get("job") != job:  # else the job has been quicker
        _write(run, {"state": "submitted", "job": job, "log": str(log), "steps": steps})


def note_failure(run: RunFolder, cause: str) -> None:
    """For a process that is about to end without unwinding."""
    _write(run, read_attempt(run) | {"state": "failed", "cause": cause})


def is_held(path: Path) -> bool:
    """Whether a living process holds this lock. Asking needs no right to write."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextmanager
def holding(run: RunFolder) -> Iterator[None]:
    """Locks a run's folder, and keeps touching the lock as a sign of life."""
    try:
        held = lock(run.lock, f"Another run is using {run.path}. Stop it, or set another run.dir.")
    except OSError as error:
        raise UserError(f"run.dir={run.path} cannot be written: {error.strerror}. Set another.") from None
    released = threading.Event()

    def beat() -> None:
        while not released.wait(BEAT_SECONDS):
            with suppress(OSError):
                os.utime(run.lock)

    with held:
        os.utime(run.lock)
        if (before := read_attempt(run)).get("state") == "running":
            _write(run, before | {"state": "killed"})
        threading.Thread(target=beat, name="heartbeat", daemon=True).start()
        try:
            yield
        finally:
            released.set()


class Attempt:
    """Records how its block ends. A command that is refused before `begin` says nothing of a run that has trained."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.has_begun = False
        before = read_attempt(run)
        job = _own_job()
        log = before.get("log") if job and before.get("job") == job else _own_log()
        self.record: Record = {"job": job, "log": log, "steps": before.get("steps")}

    def begin(self, activity: str, **facts: Any) -> None:
        self.has_begun = True
        self.record |= {"state": "running", "activity": activity, "since": time.time(), **facts}
        _write(self.run, self.record)

    def __enter__(self) -> Attempt:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.has_begun or self.record["job"] or not self.run.has_trained:
            _write(self.run, self.record | _ending(error))


def _ending(error: BaseException | None) -> Record:
    if error is None:
        return {"state": "finished"}
    if isinstance(error, Stopped | KeyboardInterrupt):
        return {"state": "stopped"}
    is_explained = isinstance(error, UserError | RunError | OSError)
    return {"state": "failed", "cause": explain(error) if is_explained else f"{type(error).__name__}: {error}"}


def _write(run: RunFolder, record: Record) -> None:
    with suppress(OSError):  # a full disk is for the run itself to report
        write_json(run.attempt, record | {"folder": str(run.path.resolve())})


def _own_job() -> str | None:
    """Only a job that our script runs. An interactive allocation outlives the commands in it."""
    return os.environ.get("POLYGRPO_JOB")


def _own_log() -> str | None:
    with suppress(OSError, ValueError):
        path = Path(f"/proc/self/fd/{sys.stderr.fileno()}").readlink()
        return str(path) if path.is_file() else None
    return None
