"""Where a run goes on from: its newest checkpoint that is both healthy and whole. Later history is set aside."""

import logging
from pathlib import Path
from typing import NamedTuple

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import read_json_lines, write_bytes
from megatron_polygrpo.base.run_folder import RunFolder, step_of
from megatron_polygrpo.evaluation.validation import link_best
from megatron_polygrpo.models.exports import is_intact
from megatron_polygrpo.training.export import is_exported, retire_export, set_aside_export

log = logging.getLogger(__name__)

AFTER_DIVERGING = (
    "Lower train.lr or raise train.precision, and run it again: it goes back to its last healthy checkpoint."
)


class ResumePoint(NamedTuple):
    """How far a run has come."""

    checkpoints: list[Path]  # to resume from, the best first
    done: int  # unless the first of them turns out to be damaged
    finished: bool  # trained and exported


def find_resume_point(run: RunFolder, steps: int, max_skipped_steps: int) -> ResumePoint:
    """Changes nothing, and refuses a run that cannot get to `steps`."""
    checkpoints = _healthy_checkpoints(run, max_skipped_steps)
    # With every checkpoint deleted, the export still says how far the run has come.
    done = step_of(checkpoints[0]) if checkpoints else 0 if run.checkpoints() else run.exported_step()
    require(done <= steps, f"train.steps={steps}, but the run in {run.path} is at step {done}.")
    if checkpoints or not done:
        finished = done == steps == run.exported_step() and is_exported(run, checkpoints[0])
        return ResumePoint(checkpoints, done, finished)
    require(
        is_intact(run.export),
        f"{run.export} no longer holds the weights of step {done}, and the run has no checkpoint to export again. "
        "Put one of them back, or set another run.dir.",
    )
    require(
        done == steps,
        f"The run in {run.path} finished at step {done}, and has no checkpoint to go on from. To train further with a "
        f"new optimizer, set model.path={run.export} and another run.dir.",
    )
    return ResumePoint([], done, finished=True)


def _healthy_checkpoints(run: RunFolder, max_skipped_steps: int) -> list[Path]:
    """Newest first. Where the run ended by diverging, those with the weights that diverged are left out."""
    steps = list(read_json_lines(run.metrics)) if run.metrics.exists() else []
    last_finite = max((step["step"] for step in steps if not step.get("skipped_updates")), default=0)
    checkpoints = run.checkpoints()[::-1]
    if len(steps) - last_finite < max_skipped_steps or run.exported_step() == len(steps):
        return checkpoints
    log.warning("The run diverged in step %d, so it goes back to before that.", last_finite)
    return [path for path in checkpoints if step_of(path) < last_finite]


def roll_back(run: RunFolder, step: int) -> None:
    """Makes `step` the run's last. Nothing is erased."""
    run.metrics.touch()
    lines = run.metrics.read_bytes().splitlines(keepends=True)
    require(len(lines) >= step, f"{run.metrics} has {len(lines)} steps, but the newest checkpoint is of step {step}.")
    if run.after(step) or len(lines) > step:
        folder = run.set_aside(run.after(step))
        write_bytes(folder / run.metrics.name, b"".join(lines))
        write_bytes(run.metrics, b"".join(lines[:step]))
        log.info("What the run had written after step %d is set aside in %s.", step, folder)
    if not is_intact(run.export):
        set_aside_export(run, run.export)
    retire_export(run, step)
    link_best(run)
