"""The status of a folder, whether it holds a run, a study or a sweep."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatron_polygrpo.analysis.study import STUDY, Study
from megatron_polygrpo.base.attempt import is_held, read_attempt
from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.launch.queue import Job, find_jobs
from megatron_polygrpo.launch.status import Status, run_status

STATES = ("stalled", "running", "queued", "failed", "stopped", "finished")  # a study has the first that any run has


def read_status(folder: Path) -> dict[str, Any]:
    """A study's has `runs`, and its `step` and `steps` are their sums."""
    if (folder / STUDY).exists():
        return _study_status(Study(folder))
    run = RunFolder(folder)
    require(
        run.is_run or run.attempt.exists() or is_held(run.lock),
        f"{folder} is not the folder of a run, a study or a sweep. Give the run.dir that it was started with.",
    )
    return asdict(run_status(run, _jobs_of([run])))


def _study_status(study: Study) -> dict[str, Any]:
    runs = {(arm, seed): study.run(arm, seed) for arm in study.arms for seed in study.seeds}
    unfinished = study.unfinished()
    jobs = _jobs_of([runs[key] for key in unfinished])
    found = {key: run_status(run, jobs, has_work_left=key in unfinished) for key, run in runs.items()}
    if is_held(study.folder / ".lock"):  # a command is working through them, one after another
        found |= _in_line({key: found[key] for key in unfinished})
    lengths = [status.steps or study.record["settings"][arm]["train.steps"] for (arm, _), status in found.items()]
    return {
        "path": str(study.folder),
        "state": min((status.state for status in found.values()), key=STATES.index),
        "step": sum(status.step for status in found.values()),
        "steps": sum(lengths) if all(lengths) else None,
        "runs": [
            {"arm": study.label(arm), "seed": seed, **asdict(replace(status, steps=steps))}
            for ((arm, seed), status), steps in zip(found.items(), lengths, strict=True)
        ],
    }


def _in_line(unfinished: dict[tuple[str, int], Status]) -> dict[tuple[str, int], Status]:
    waiting = [key for key, status in unfinished.items() if status.state == "stopped"]
    changed = {key: replace(unfinished[key], state="queued", reason="It waits for its turn.") for key in waiting}
    if waiting and not any(status.state in ("running", "stalled") for status in unfinished.values()):
        changed[waiting[0]] = replace(unfinished[waiting[0]], state="running", reason="Starting up.")
    return changed


def _jobs_of(runs: list[RunFolder]) -> dict[str, Job] | None:
    return find_jobs([job for run in runs if (job := read_attempt(run).get("job"))])
