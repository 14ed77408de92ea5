"""Tells a Slurm job's script that work has been saved. It requeues itself only then, or it might never end."""

import os
from pathlib import Path


def note_saved_work() -> None:
    if marker := os.environ.get("POLYGRPO_PROGRESS"):
        Path(marker).touch()
