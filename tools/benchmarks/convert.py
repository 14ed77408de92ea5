"""Conversion's time against `cp`, and its peak memory, on real shapes. The 7B shape needs 46 GiB of disk."""

import filecmp
import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import torch

from benchmarks.sizes import TINY
from benchmarks.work import SMALL, find_shape
from megatron_polygrpo.models.random_model import write_random_model

POLYGRPO = [sys.executable, "-m", "megatron_polygrpo", "convert"]
IMPORTS = [sys.executable, "-c", "import megatron_polygrpo.models.convert"]
# A child's peak starts at its parent's, so a small process stands between.
PEAK_OF_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
SHAPES = {f"72B, {layers} layers": find_shape("72B") | {"num_hidden_layers": layers} for layers in (2, 4)}
SHAPES |= {"7B": find_shape("7B")}


def measure(command: list) -> tuple[float, float]:
    """Seconds and peak GiB, mapped pages included. Earlier writes are flushed first, so none is charged to this."""
    os.sync()
    start = time.perf_counter()
    peak_kib = subprocess.check_output([sys.executable, "-c", PEAK_OF_CHILD, *command], stderr=subprocess.DEVNULL)
    return time.perf_counter() - start, int(peak_kib.split()[-1]) / 2**20


def run(args: Namespace, scratch: Path) -> dict:
    start_up, imports = min(measure(IMPORTS) for _ in range(args.repeats))
    figures: dict = {"start_up_seconds": start_up, "imports_gib": imports}
    for name, shape in ({"small": SMALL} if TINY else SHAPES).items():
        hf, megatron, back = (scratch / part for part in ("hf", "megatron", "back"))
        arch = write_random_model(hf, shape, torch.bfloat16).arch
        row: dict = {"gib": sum(path.stat().st_size for path in hf.iterdir()) / 2**30}
        row["allowed_gib"] = 3 * arch.vocab * arch.hidden * 2 / 2**30 + 1
        for direction, source, out in [("to-megatron", hf, megatron), ("to-hf", megatron, back)]:
            commands: list = [["cp", "-r", "--reflink=never", source, out], [*POLYGRPO, direction, source, out]]
            runs = []
            for command in commands * args.repeats:
                shutil.rmtree(out, ignore_errors=True)
                runs.append(measure(command))
            copy, seconds = min(runs[::2])[0], min(runs[1::2])[0] - start_up
            peak = max(gib for _, gib in runs[1::2])
            row[direction] = {
                "seconds": seconds,
                "cp_seconds": copy,
                "times_cp": seconds / copy,
                "peak_gib": peak - imports,
            }
        row["bit_exact"] = all(filecmp.cmp(path, back / path.name, shallow=False) for path in hf.iterdir())
        figures[name] = row
        for folder in (hf, megatron, back):
            shutil.rmtree(folder)
    return figures
