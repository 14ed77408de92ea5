#!/usr/bin/env python3
"""Benchmarks, sized for the machine that they find. docs/performance.md says what each one measures."""

import argparse
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

NAMES = ["learner", "sft", "flops", "head", "overhead", "sampling", "carry-over", "publish", "step", "fp8", "convert"]
# These need no GPU and take arguments of their own, such as data sets. `all` leaves them out.
MEASUREMENTS = [
    "grading",
    "gold-answers",
    "loading",
    "language-id",
    "coverage",
    "plan",
    "kl-noise",
    "carried-learning",
    "lora-merge",
    "whole-step",
    "script-mask",
]

if sys.argv[1:] and sys.argv[1] in MEASUREMENTS:
    runpy.run_module(f"benchmarks.{sys.argv.pop(1).replace('-', '_')}", run_name="__main__", alter_sys=True)
    sys.exit()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", choices=[*NAMES, "all", *MEASUREMENTS])
parser.add_argument("settings", nargs="*", metavar="key=value", help="for the runs, such as rollout.python")
parser.add_argument("--prompts", nargs=2, default=(), metavar=("QUESTIONS", "TOKENIZER"), help="for the learner's work")
parser.add_argument("--repeats", type=int, default=2, help="the best of this many timings counts")
parser.add_argument("--full", action="store_true", help="on a CPU too, the learner on long and unshared work, and TRL")
parser.add_argument("--lengths", default="", metavar="FILE", help="real response lengths: JSON lists by language")
parser.add_argument("--model", default="", choices=["1.5B", "7B"], help="on a GPU, only this one")
parser.add_argument("--against", type=Path, metavar="FOLDER", help="for publish: another checkout to time")
parser.add_argument("--tiny", action="store_true", help="only see that it runs")
parser.add_argument("--json", action="store_true")
args = parser.parse_intermixed_args()


def show(figures: dict, indent: str = "") -> None:
    for name, value in figures.items():
        shown = "" if isinstance(value, dict) else f"{value:.3g}" if isinstance(value, float) else value
        print(f"{indent}{name}: {shown}")
        if isinstance(value, dict):
            show(value, indent + "  ")


if args.name == "all":  # a process each, so that each finds the GPU empty
    others = [word for word in sys.argv[1:] if word != "all"]
    sys.exit(max(subprocess.run([sys.executable, __file__, name, *others]).returncode for name in NAMES))
if args.tiny:
    os.environ["POLYGRPO_BENCH_TINY"] = "1"
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
    benchmark = importlib.import_module(f"benchmarks.{args.name.replace('-', '_')}")
    figures = {"benchmark": args.name} | benchmark.run(args, Path(scratch))
print(json.dumps(figures)) if args.json else show(figures)
