"""Records each step in metrics.jsonl, TensorBoard, rollouts/ and the progress bar, and stops a run that is stuck."""

import logging
import os
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import msgspec
from tqdm import tqdm

from megatron_polygrpo.base.errors import RunError
from megatron_polygrpo.base.files import read_json_lines, write_bytes
from megatron_polygrpo.base.records import Group
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.settings import Config, storable_settings
from megatron_polygrpo.grading.language_id import disobedience
from megatron_polygrpo.training.history import note_settings
from megatron_polygrpo.training.metrics import rollout_metrics
from megatron_polygrpo.training.resuming import AFTER_DIVERGING
from megatron_polygrpo.training.sinks import Sinks

log = logging.getLogger(__name__)

SHOWN = ("reward", "accuracy", "format", "entropy", "tied", "truncated")
SHOWN_IF_SUPERVISED = ("loss", "entropy", "format", "truncated")
JSON = msgspec.json.Encoder(enc_hook=lambda value: value.tolist())  # NumPy's arrays and numbers


class MetricsLogger:
    """Writes a run's history. It lives on rank 0."""

    def __init__(self, config: Config, done: int, steps: int) -> None:
        """The run's folder has been rolled back to step `done`."""
        self.config = config
        self.run = RunFolder(config.run.dir)
        self.first_step = done + 1
        self.path = self.run.metrics
        self.last: dict[str, Any] = {}
        self.recent: deque[float] = deque(maxlen=20)
        self.tied_steps = self.skipped_steps = 0
        self.warned_of_disobedience = False
        for metrics in read_json_lines(self.path):
            self._count(metrics)
        self.sinks = Sinks(self.run, storable_settings(config), done)
        self.bar = tqdm(total=steps, initial=done, unit="step", dynamic_ncols=True, disable=None, mininterval=0)

    def log(self, step: int, groups: Sequence[Group], learned: dict[str, float]) -> None:
        if step == self.first_step:
            note_settings(self.run, storable_settings(self.config), step)
        groups = sorted(groups, key=lambda group: group.index)
        metrics = {"step": step} | rollout_metrics(groups) | learned
        busy = metrics["seconds/step"] - metrics.get("seconds/evaluate", 0)
        metrics["tokens_per_second"] = (metrics["tokens/prompt"] + metrics["tokens/sampled"]) / busy
        rows = (row for group in groups for row in _rows(step, group))
        write_bytes(self.run.rollout_file(step), JSON.encode_lines(rows))
        with self.path.open("ab") as file:
            file.write(JSON.encode_lines([metrics]))  # a number that is not finite becomes null
            file.flush()
            os.fsync(file.fileno())  # before any checkpoint of this step exists
        self.sinks.plot(step, metrics)
        self._count(metrics)
        self._show(metrics)

    def has(self, prefix: str) -> bool:
        """Whether the last step has any metric of that kind."""
        return any(key.startswith(prefix) for key in self.last)

    def amend(self, metrics: dict[str, float]) -> None:
        """Adds to the last step's line. Step 0 has none."""
        self.last |= metrics
        step = self.last.get("step", 0)
        if step:
            *earlier, _ = self.path.read_bytes().splitlines(keepends=True)
            write_bytes(self.path, b"".join([*earlier, JSON.encode_lines([self.last])]))
        self.sinks.plot(step, metrics)
        if "validation/lenient" in metrics:
            scores = (
                f"{metrics['validation/lenient']:.1%} right (lenient accuracy), "
                f"{metrics['validation/strict']:.1%} right and marked as the prompt asks (strict accuracy)"
            )
            log.info("validation at step %d: %s", step, scores)

    def check_progress(self, last_step: bool) -> None:
        """Stops a run that has diverged, or that has more steps to waste on tied groups."""
        if self.skipped_steps >= self.config.train.max_skipped_steps:
            raise RunError(
                f"The gradient was not finite in {self.skipped_steps} steps in a row (train.max_skipped_steps). "
                + AFTER_DIVERGING
            )
        if self.tied_steps >= self.config.train.max_tied_steps and not last_step:
            last = self.last
            right = f"{last['accuracy']:.0%} of responses were right" if "accuracy" in last else "no row had an answer"
            raise RunError(
                f"Every group was tied in {self.tied_steps} steps in a row (train.max_tied_steps), so there is nothing "
                f"to learn from. In the last step {right}, {last['format']:.0%} "
                f"had the format and {last['truncated']:.0%} were cut off. Read "
                f"{self.run.rollout_file(last['step'])}; then try easier or harder problems, a worked example in "
                "prompt.examples, or more rollout.max_new_tokens."
            )

    def close(self) -> None:
        self.bar.close()
        self.sinks.close()

    def _count(self, metrics: dict[str, Any]) -> None:
        self.last = metrics
        self.tied_steps = self.tied_steps + 1 if metrics["tied"] == 1 and not metrics.get("with_gradient") else 0
        self.skipped_steps = self.skipped_steps + 1 if metrics["skipped_updates"] else 0

    def _show(self, metrics: dict[str, Any]) -> None:
        shown = SHOWN_IF_SUPERVISED if self.config.method.is_supervised else SHOWN
        summary = ", ".join(f"{key} {metrics[key]:.2f}" for key in shown if key in metrics)
        summary += f", length {metrics['response_length']:.0f}"
        if "kl" in metrics:
            summary += f", kl {metrics['kl']:.2g}"
        if (obeyed := metrics.get("written_in/as_asked")) is not None:
            summary += f", obeyed {obeyed:.2f}"
            if obeyed < 0.5 and not self.warned_of_disobedience:
                self.warned_of_disobedience = True
                log.warning("In step %d, %s", metrics["step"], disobedience(obeyed, bool(self.config.prompt.prefix)))
        elif "written_in/unmeasured" in metrics:
            summary += ", obeyed unmeasured"
        if metrics["skipped_updates"]:
            log.warning("Step %d had a gradient that was not finite; that update was skipped.", metrics["step"])
        if self.bar.disable:  # a log file gets a line a step
            self.recent.append(metrics["seconds/step"])
            left = tqdm.format_interval((self.bar.total - metrics["step"]) * fmean(self.recent))
            log.info("step %d/%d: %s; %s left", metrics["step"], self.bar.total, summary, left)
        self.bar.set_postfix_str(summary, refresh=False)
        self.bar.update()


def _rows(step: int, group: Group) -> list[dict[str, Any]]:
    return [
        {
            "step": step,
            "group": group.index,
            "question": group.problem.question,
            "question_language": group.problem.language,
            "answer": group.problem.answer,
            "language": response.prompt.language,
            "written_in": response.written_in,
            "prefix": response.prompt.prefix,
            "response": response.text,
            "extracted": response.grade.extracted,
            "correct": response.grade.correct if group.problem.answer else None,
            "format": response.grade.format,
            "truncated": response.completion.truncated,
            "rewards": response.rewards,
            "reward": response.reward,
            "advantage": advantage,
            "mean_logprob": response.completion.logprobs.mean(),
            "prompt_ids": response.prompt.tokens,
            "response_ids": response.completion.tokens,
        }
        for response, advantage in zip(group.responses, group.advantages, strict=True)
    ]
