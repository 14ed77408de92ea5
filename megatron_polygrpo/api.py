"""Training and evaluation from Python. Each runs the command in a process of its own, so nothing stays behind."""

import json
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from megatron_polygrpo.base.errors import RunError, UserError
from megatron_polygrpo.base.files import read_json, read_json_lines
from megatron_polygrpo.base.run_folder import STAMP, RunFolder, step_name

MESSAGE = "polygrpo: "
type Settings = str | Path | Mapping[str, Any]  # a config's name, a `key=value`, or a config as a dict


@dataclass(frozen=True)
class Run:
    """A finished run. It stands for the weights that it finished with, even if its folder is trained further."""

    path: Path
    metrics: list[dict[str, Any]]  # one for each step
    stamp: dict[str, Any] = field(repr=False)  # what its export said of itself

    @property
    def model_path(self) -> Path:
        """A Hugging Face folder: `hf/`, or wherever later training has moved that."""
        folder = RunFolder(self.path)
        for export in (*folder.exports(), *sorted(folder.superseded.glob("*/hf*"))):
            if (export / STAMP).exists() and read_json(export / STAMP) == self.stamp:
                return export
        raise UserError(f"{self.path} no longer holds the model that was exported at step {self.stamp['step']}.")


class Results(NamedTuple):
    """A finished evaluation."""

    path: Path  # with the responses and the tables
    metrics: dict[str, float]  # named as mgsm/strict/de and mgsm/lenient/all


def train(config: Settings, *overrides: Settings) -> Run:
    """As `polygrpo train`, so calling it again resumes. Bad input raises UserError, and a failed run RunError."""
    from megatron_polygrpo.config.reading import load_config

    words = _words([config, *overrides])
    if isinstance(config, Mapping) and not config.get("extends"):
        words.insert(0, "defaults")
    run = RunFolder(Path(load_config(words[0], words[1:]).run.dir).absolute())
    _run("train", *words)
    return Run(run.path, list(read_json_lines(run.metrics)), read_json(run.export / STAMP))


def evaluate(model: str | Path | Run, *overrides: Settings) -> Results:
    """As `polygrpo eval`."""
    named = _name_weights(model) if isinstance(model, Run) else [str(model)]
    output = json.loads(_run("eval", *named, *_words(overrides), "--json"))
    return Results(Path(output["folder"]).absolute(), output["metrics"])


def status(run: str | Path | Run) -> dict[str, Any]:
    """As `polygrpo status --json`, for a run, a study or a sweep."""
    from megatron_polygrpo.analysis.status import read_status

    return read_status(run.path if isinstance(run, Run) else Path(run).expanduser())


def _words(settings: Sequence[Settings]) -> list[str]:
    from megatron_polygrpo.config.reading import words_of

    return [word for each in settings for word in (words_of(each) if isinstance(each, Mapping) else [str(each)])]


def _name_weights(run: Run) -> list[str]:
    """The arguments of `polygrpo eval` for the weights that the run finished with."""
    from megatron_polygrpo.models.locate import provenance

    folder = RunFolder(run.path)
    checkpoint = folder.checkpoint_root / step_name(run.stamp["step"])
    if (recorded := provenance(checkpoint)) and recorded.items() <= run.stamp.items():
        return [str(checkpoint)]
    export = run.model_path
    # What was set aside is no longer a part of the run, but is asked in the same way.
    return [str(export)] if export.parent == run.path else [str(export), str(folder.config), "run.seed=0"]


def _run(*arguments: str) -> str:
    """Returns the JSON that it printed. Its log is copied to `sys.stderr`, which in a notebook is not a file."""
    from megatron_polygrpo.distributed.processes import POLYGRPO
    from megatron_polygrpo.distributed.saving_child import run_saving_child

    lines: deque[str] = deque(maxlen=50)

    def show(line: str) -> None:
        lines.append(line)
        if not line.startswith("{"):
            sys.stderr.write(line)

    if code := run_saving_child([*POLYGRPO, *arguments], show):
        raise (UserError if code == 2 else RunError)("".join(lines).rpartition(MESSAGE)[2].strip())
    return next((line for line in reversed(lines) if line.startswith("{")), "")
