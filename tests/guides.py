"""Runs a guide's commands as they are written, with a tiny model in place of the guide's."""

import json
import re
import shlex
from pathlib import Path

from tests import forked

DOCS = Path(__file__).parents[1] / "docs"
FILE = re.compile(r"`([\w.]+)`[^`\n]*:\n\n```\w+\n(.*?)^```", re.MULTILINE | re.DOTALL)
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def open_guide(name):
    """Writes the files that the guide shows into the working directory, and returns its commands' arguments."""
    text = (DOCS / f"{name}.md").read_text()
    for file, content in FILE.findall(text):
        Path(file).write_text(content)
    lines = [line for kind, body in BLOCK.findall(text) if not kind for line in body.splitlines()]
    assert all(line.startswith("polygrpo ") for line in lines)
    return [shlex.split(line)[1:] for line in lines]


def shrinking(toy, **sections):
    """A config to name last: the toy's model and reward, on this CPU."""
    settings = json.loads(toy.read_text())
    small = {key: settings[key] for key in ("model", "rollout", "run")}
    small["reward"] = settings["reward"] | {"detector": None}
    small["train"] = {"steps": 1, "questions_per_step": 2, "micro_batch_tokens": 2048}
    small["parallel"] = {"tp": 1, "dp": 1}
    for name, values in sections.items():
        small[name] = small.get(name, {}) | values
    Path("tiny.yaml").write_text(json.dumps(small))
    return "tiny.yaml"


def run(command, *added, status=0):
    return forked.polygrpo(*command, *added, status=status)
