"""Where a run stands, from its folder and Slurm's queue. It reads only the ends of files, and imports no torch."""

import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from megatron_polygrpo.base.attempt import BEAT_SECONDS, Record, is_held, read_attempt
from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.files import lines_backwards, read_json
from megatron_polygrpo.base.logs import untimed_end
from megatron_polygrpo.base.printing import duration
from megatron_polygrpo.base.run_folder import RunFolder, step_of
from megatron_polygrpo.config.settings import RunConfig
from megatron_polygrpo.launch.queue import Job

RECENT_STEPS = 20
SLOW_STEPS = 10  # a step that takes this many times the slowest recent one has stalled
SHOWN = ("reward", "accuracy", "format", "tied", "truncated", "entropy")
KILLED = "Its process was killed, and could not say why. The usual causes are SIGKILL, no memory left and a lost node."
CANCELLED = re.compile(r"\*\*\* JOB .* CANCELLED AT")
JOB_FAILED = re.compile(r"the job ended with status (?!75)")


@dataclass(frozen=True)
class Status:
    """What `polygrpo status` says of a run."""

    path: str
    state: str  # queued, running, stalled, stopped, failed or finished
    step: int
    steps: int | None
    reason: str = ""  # why it waits, what it is doing, or the cause of its failure
    seconds_left: float | None = None  # of training, at the pace of the recent steps
    seconds_since_step: float | None = None
    checkpoint: str | None = None
    checkpoint_step: int | None = None
    scores: dict[str, dict[str, float]] = field(default_factory=dict)  # training, validation and eval; each has `step`
    job: str | None = None
    log: str | None = None


class Verdict(NamedTuple):
    """A state, and the reason for it."""

    state: str
    reason: str = ""


def run_status(run: RunFolder, jobs: dict[str, Job] | None, has_work_left: bool = False) -> Status:
    """`jobs` is from `find_jobs`. `has_work_left` is for a study's run, which is finished only once it is evaluated."""
    is_alive = is_held(run.lock)  # before the record, which a process writes before it lets go
    attempt = read_attempt(run)
    recent = _recent_steps(run)
    step = recent[0]["step"] if recent else 0
    steps = attempt.get("steps") or _recorded_steps(run, step)
    is_trained = steps == run.exported_step()
    if is_trained and not is_alive:
        step = run.exported_step()  # an attempt to train further may have left later steps, unsaved
    if is_alive:
        verdict = _while_alive(run, attempt, recent)
    elif is_trained and not has_work_left:
        verdict = Verdict("finished")
    else:
        verdict = _in_queue(attempt, jobs) or _after_the_end(attempt, step, is_trained)
    checkpoint = next(reversed(run.checkpoints()), None)
    paces = [line["seconds/step"] for line in recent if line.get("seconds/step")]
    return Status(
        path=str(run.path),
        state=verdict.state,
        step=step,
        steps=steps,
        reason=verdict.reason,
        seconds_left=round(max(0, steps - step) * fmean(paces), 1) if steps and paces else None,
        seconds_since_step=round(_age(run.metrics), 1) if recent else None,
        checkpoint=str(checkpoint) if checkpoint else None,
        checkpoint_step=step_of(checkpoint) if checkpoint else None,
        scores=_scores(run, recent),
        job=attempt.get("job"),
        log=attempt.get("log"),
    )


def _while_alive(run: RunFolder, attempt: Record, recent: list[dict[str, Any]]) -> Verdict:
    # Half, because the run's watchdog ends it after the whole.
    limit = max(attempt.get("silent_seconds", RunConfig.stall_seconds) / 2, 2 * BEAT_SECONDS)
    if (silence := _age(run.lock)) > limit:
        return Verdict("stalled", f"Its process has shown no life for {duration(silence)}.")
    if attempt.get("state") != "running":
        return Verdict("running", "Checking its model and data.")
    if attempt["activity"] != "training":
        return Verdict("running", f"{attempt['activity'].capitalize()}.")
    has_stepped = recent and recent[0]["step"] > attempt["from_step"] and run.metrics.stat().st_mtime > attempt["since"]
    if not has_stepped:
        return Verdict("running", f"Starting up or in its first step, for {duration(time.time() - attempt['since'])}.")
    slowest = max(line["seconds/step"] for line in recent)
    in_progress = run.path.glob("*/.step-*/*")  # a validation, an evaluation or a checkpoint
    idle = min(map(_age, [run.metrics, *in_progress]))
    if idle > max(SLOW_STEPS * slowest, attempt["idle_seconds"]):
        return Verdict(
            "stalled", f"No step has ended for {duration(idle)}; recent ones took up to {duration(slowest)}."
        )
    return Verdict("running")


def _in_queue(attempt: Record, jobs: dict[str, Job] | None) -> Verdict | None:
    name = attempt.get("job")
    if name and jobs is None and attempt["state"] == "submitted":
        return Verdict(
            "queued", f"It was submitted as job {name}. Slurm does not answer here, so that is all that is known."
        )
    if not (name and (job := (jobs or {}).get(name))):
        return None
    if job.is_waiting:
        return Verdict("queued", f"Job {name} is waiting" + ("." if job.reason == "None" else f": {job.reason}."))
    if job.is_ending or attempt["state"] == "failed":
        return None
    if job.state != "RUNNING":
        return Verdict("stalled", f"Slurm has job {name} as {job.state}.")
    return Verdict("running", f"Job {name} is starting or ending a command.")


def _after_the_end(attempt: Record, step: int, is_trained: bool) -> Verdict:
    state = attempt.get("state")
    log = Path(attempt["log"]) if attempt.get("log") else None
    last_words = untimed_end(log) if log else ""
    is_cancelled = CANCELLED.search(last_words)
    if state == "failed":
        return Verdict("failed", attempt["cause"])
    if state == "submitted" and not (log and log.exists()):
        return Verdict("stopped", "Its job left the queue before it started.")
    if state in ("submitted", "running", "killed"):
        return Verdict("stopped" if is_cancelled else "failed", last_words or KILLED)
    if state == "stopped" and attempt["job"] and JOB_FAILED.search(last_words) and not is_cancelled:
        return Verdict("failed", last_words)  # of another node, which stopped this one
    if state == "stopped":
        return Verdict("stopped", (attempt["job"] and last_words) or "A signal stopped it. The same command resumes.")
    if is_trained:
        return Verdict("stopped", "It is trained, but not evaluated.")
    return Verdict("stopped", "The same command resumes." if step else "It has not started.")


def _recent_steps(run: RunFolder) -> list[dict[str, Any]]:
    """The last comes first."""
    if not run.metrics.exists():
        return []
    return [_parsed(run, line) for line in islice(lines_backwards(run.metrics), RECENT_STEPS)]


def _parsed(run: RunFolder, line: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(metrics := json.loads(line), dict) and "step" in metrics:
            return metrics
    raise UserError(f"{run.metrics} is damaged: a line near its end is not a step's metrics.")


def _recorded_steps(run: RunFolder, step: int) -> int | None:
    """For a run with no record of an attempt. One that was given epochs knows its length only once it is exported."""
    given = read_json(run.record)["settings"].get("train.steps") if run.is_run else None
    return given or (step if step and step == run.exported_step() else None)


def _scores(run: RunFolder, recent: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    scores = {}
    if recent:
        scores["training"] = {name: recent[0][name] for name in ("step", *SHOWN) if recent[0].get(name) is not None}
    for folder in run.evaluations(run.validation.name)[-1:]:
        found = read_json(folder / "scores.json")
        scores["validation"] = {"step": step_of(folder)}
        scores["validation"] |= {measure: found[f"validation/{measure}"] for measure in ("lenient", "strict")}
    if recent and run.periodic.exists():
        for line in islice((line for line in lines_backwards(run.metrics) if b'"eval/' in line), 1):
            metrics = _parsed(run, line)
            means = filter(None, (re.fullmatch(r"eval/(.+/(?:lenient|strict))/all", name) for name in metrics))
            scores["eval"] = {"step": metrics["step"]} | {mean[1]: metrics[mean[0]] for mean in means}
    return scores


def _age(path: Path) -> float:
    try:
        return max(0.0, time.time() - path.stat().st_mtime)
    except FileNotFoundError:  # it has just been renamed
        return 0.0
