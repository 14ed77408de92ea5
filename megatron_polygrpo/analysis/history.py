"""Reads back what a run recorded, touching only a bounded number of its steps' rollouts."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import read_json, read_json_lines
from megatron_polygrpo.base.records import Completion, Grade, Group, Problem, Prompt, Response
from megatron_polygrpo.base.run_folder import RunFolder, step_name
from megatron_polygrpo.evaluation.folder import Row
from megatron_polygrpo.grading.language_id import LanguageDetector
from megatron_polygrpo.training.language_metrics import language_metrics

STEPS_READ = 36


def spread[T](things: Sequence[T], count: int) -> list[T]:
    """At most `count`, evenly, the first and the last included."""
    return [things[place] for place in np.linspace(0, len(things) - 1, min(count, len(things))).round().astype(int)]


def read_groups(path: Path) -> Iterator[list[Row]]:
    return (list(rows) for _, rows in groupby(read_json_lines(path), lambda row: row["group"]))


def has_trained(run: RunFolder) -> bool:
    return run.metrics.exists() and any(read_json_lines(run.metrics))


def read_metrics(run: RunFolder, detector: LanguageDetector | None) -> pd.DataFrame:
    """A row for each step. With a detector, the languages are found afresh from the rollouts."""
    require(has_trained(run), f"{run.path} is not a run that has finished a step.")
    before = run.validation / step_name(0) / "scores.json"  # metrics.jsonl begins at step 1
    start = [{"step": 0, **read_json(before)}] if before.exists() else []
    metrics = pd.DataFrame([*start, *read_json_lines(run.metrics)]).set_index("step").astype(float)
    if not detector:
        return metrics
    found = {
        step: language_metrics([_detected(rows, detector) for rows in read_groups(path)])
        for step, path in spread([*run.rollout_files().items()], STEPS_READ)
    }
    return metrics.filter(regex="^(?!written_in/)").join(pd.DataFrame(found).T.filter(like="written_in/"))


def _detected(rows: list[Row], detector: LanguageDetector) -> Group:
    """As much of a group as its language metrics need."""
    nothing = np.empty(0)
    responses = []
    problem = Problem(rows[0]["question"], rows[0]["answer"], rows[0]["question_language"])
    for row in rows:
        prompt = Prompt(row["language"], "", nothing, 0, prefix=row.get("prefix", ""))
        completion = Completion(nothing, nothing, row["truncated"])
        text = row["response"]
        grade = Grade(row["extracted"], row["correct"], row["format"])
        responses.append(detector.labelled(problem, Response(prompt, completion, text, grade, row["rewards"])))
    return Group(0, problem, responses, [])
