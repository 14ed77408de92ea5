"""Say whether a run is queued, running, stalled, stopped, failed or finished. A study or a sweep gets a line a run."""

import json
import textwrap
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from megatron_polygrpo.base.printing import duration, print_as_utf8, printable

SCORES = {"training": "Training", "validation": "Held out", "eval": "Benchmarks"}
MARGIN = 12


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", type=Path, help="the folder of a run, a study or a sweep")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    from megatron_polygrpo.analysis.status import read_status

    status = read_status(args.folder.expanduser())
    print_as_utf8()
    if args.json:
        print(json.dumps(status))
    else:
        print(printable(_describe_runs(status) if "runs" in status else _describe_run(status)))


def _describe_run(status: dict[str, Any]) -> str:
    progress = f"{status['step']:,}" + (f" of {status['steps']:,}" if status["steps"] else "")
    if status["seconds_since_step"] is not None:
        progress += f", {duration(status['seconds_since_step'])} ago"
    if status["seconds_left"]:
        progress += f"; about {duration(status['seconds_left'])} of training left"
    rows = {
        "State": status["state"],
        "Cause" if status["state"] == "failed" else "Detail": status["reason"],
        "Step": progress,
        "Checkpoint": status["checkpoint"] or "none",
    }
    for kind, scores in status["scores"].items():
        figures = ", ".join(f"{name} {value:.2f}" for name, value in scores.items() if name != "step")
        rows[SCORES[kind]] = f"{figures} at step {scores['step']:,}"
    rows |= {"Job": status["job"], "Log": status["log"]}
    return "\n".join(f"{name:{MARGIN}}{text}".replace("\n", "\n" + " " * MARGIN) for name, text in rows.items() if text)


def _describe_runs(status: dict[str, Any]) -> str:
    table = [["run", "seed", "state", "step", "left", "saved", "reward", "held out", ""], *map(_row, status["runs"])]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table]
    counts = Counter(each["state"] for each in status["runs"])
    return "\n".join([*lines, ", ".join(f"{count} {state}" for state, count in counts.items())])


def _row(status: dict[str, Any]) -> list[str]:
    reward = status["scores"].get("training", {}).get("reward")
    held_out = status["scores"].get("validation", {}).get("lenient")
    return [
        status["arm"],
        str(status["seed"]),
        status["state"],
        f"{status['step']}/{status['steps'] or '?'}",
        duration(status["seconds_left"]) if status["seconds_left"] else "",
        str(status["checkpoint_step"] or ""),
        "" if reward is None else f"{reward:.2f}",
        "" if held_out is None else f"{held_out:.2f}",
        textwrap.shorten(status["reason"], 100, placeholder="..."),
    ]
