"""Asks Slurm about jobs."""

import subprocess
import time
from collections.abc import Collection
from typing import NamedTuple

from megatron_polygrpo.distributed.waiting import wait_until

PATIENCE_SECONDS = 5  # squeue itself waits a minute for a controller that is down


class Job(NamedTuple):
    """A job, or an array's task, that has not left the queue."""

    state: str
    reason: str

    @property
    def is_waiting(self) -> bool:
        return self.state in ("PENDING", "CONFIGURING") or self.state.startswith(("REQUEUE", "RESV_DEL"))

    @property
    def is_ending(self) -> bool:
        return self.state == "COMPLETING"


def find_jobs(jobs: Collection[str]) -> dict[str, Job] | None:
    """Those that are in the queue, from one call. None if Slurm cannot be asked."""
    if not jobs:
        return {}
    numbers = ",".join(sorted({job.partition("_")[0] for job in jobs}))
    command = ["squeue", "--noheader", "--array", f"--jobs={numbers}", "--format=%i %T %r"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    except OSError, subprocess.TimeoutExpired:
        return None
    if listed.returncode:
        return {} if "Invalid job id" in listed.stderr else None
    rows = (line.split(" ", 2) for line in listed.stdout.splitlines())
    return {job: Job(state, reason) for job, state, reason in rows}


def wait_for_job(job: str) -> None:
    """Until it has left the queue."""
    wait_until(lambda: find_jobs([job]) == {}, pause=lambda _: time.sleep(3))  # a cluster's scheduler is shared
