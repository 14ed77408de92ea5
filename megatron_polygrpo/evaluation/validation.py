"""Scores held-out problems during training, and chooses the best checkpoint by them."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import read_json, read_json_lines, staged_folder, write_json
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.base.run_folder import RunFolder, step_name, step_of
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.data.prompter import Prompter
from megatron_polygrpo.evaluation.benchmarks import Item
from megatron_polygrpo.evaluation.evaluator import Evaluator, free_responses
from megatron_polygrpo.evaluation.folder import RECORD, RESPONSES
from megatron_polygrpo.rollout.sampler import Sampler

SCORES = "scores.json"
RANKED_BY = "validation/lenient"
DECODING = ("eval.max_new_tokens", "eval.temperature", "eval.top_p", "eval.top_k")


class Validation:
    """One free response to each problem, as long as training allows. Their languages need not line up."""

    def __init__(self, config: Config, problems: Sequence[Problem], prompter: Prompter, prompt_limit: int) -> None:
        self.run = RunFolder(config.run.dir)
        self.problems = [problems[index] for index in prompter.usable(problems, [None], prompt_limit)]
        require(bool(self.problems), "data.validation has no usable problem.")
        config = replace(config, eval=replace(config.eval, samples=1, max_new_tokens=config.rollout.max_new_tokens))
        items = [Item("validation", number, problem) for number, problem in enumerate(self.problems)]
        self.evaluator = Evaluator(config, items, free_responses(config.eval), prompter)

    def __call__(self, sampler: Sampler, step: int) -> dict[str, float]:
        """Metrics are named as validation/lenient and validation/strict/de."""
        description = {"kind": "eval", "model": f"{self.run.path} at step {step}", "overlap": None}
        with staged_folder(self.run.validation / step_name(step)) as folder:
            self.evaluator.score_step(folder, description, sampler)
            verdicts: defaultdict[str, list[bool]] = defaultdict(list)
            for row, measure in itertools.product(read_json_lines(folder / RESPONSES), ("lenient", "strict")):
                verdicts[f"validation/{measure}"].append(row[measure])
                if row["question_language"]:
                    verdicts[f"validation/{measure}/{row['question_language']}"].append(row[measure])
            metrics = {name: fmean(values) for name, values in sorted(verdicts.items())}
            write_json(folder / SCORES, metrics)
        return metrics


def validation_scores(run: RunFolder) -> dict[int, dict[str, float]]:
    return {step_of(folder): read_json(folder / SCORES) for folder in run.evaluations(run.validation.name)}


def validated_questions(run: RunFolder) -> set[tuple[str, str | None]]:
    """Those that the run first held out, each with its language."""
    return {
        (row["question"], row["question_language"])
        for folder in run.evaluations(run.validation.name)[:1]
        for row in read_json_lines(folder / RESPONSES)
    }


def best_checkpoints(run: RunFolder) -> list[Path]:
    """For each way in which the run was validated, its first best checkpoint that exists. The newest way is last."""
    scores = validation_scores(run)
    saved = {step_of(path): path for path in run.checkpoints()}
    rivals = ([step for step in steps if step in saved] for steps in _comparable_steps(run))
    return [saved[max(steps, key=lambda step: scores[step][RANKED_BY])] for steps in rivals if steps]


def link_best(run: RunFolder) -> None:
    best = best_checkpoints(run)[-1:]
    if best and run.best.resolve() == best[0].resolve():
        return
    if run.best.is_dir() and not run.best.is_symlink():  # a copy that followed links
        run.set_aside([run.best])
    run.best.unlink(missing_ok=True)
    if best:
        run.best.symlink_to(best[0].name)


def before_and_after(run: RunFolder) -> str:
    """The last validation beside the first that compares with it, by language."""
    scores = validation_scores(run)
    steps = _comparable_steps(run)[-1]
    shown = sorted({steps[0], steps[-1]})
    lines = [f"{'Held-out accuracy':18}" + "".join(f"{f'step {step}':>10}" for step in shown)]
    for key in scores[steps[-1]]:
        if key.startswith(RANKED_BY) and key in scores[steps[0]]:
            name = key.removeprefix(RANKED_BY).lstrip("/") or "all"
            lines.append(f"{name:18}" + "".join(f"{scores[step][key]:10.1%}" for step in shown))
    return "\n".join(lines)


def _comparable_steps(run: RunFolder) -> list[list[int]]:
    """The validated steps, grouped by how they were asked. The group of the last comes last."""
    groups: defaultdict[tuple, list[int]] = defaultdict(list)
    for folder in run.evaluations(run.validation.name):
        groups[_way_of_asking(run, folder)].append(step_of(folder))
    return sorted(groups.values(), key=max)


def _way_of_asking(run: RunFolder, folder: Path) -> tuple:
    if (folder / RECORD).exists():
        record = read_json(folder / RECORD)
        return (record["responses"], *(record["settings"][key] for key in DECODING))
    # Format 2 kept no record of its own, and the run's history begins with the settings that it last had.
    record = read_json(run.record)
    used = record["history"][0]["settings"] if record.get("history") else record["settings"]
    used = used | {"eval.max_new_tokens": used["rollout.max_new_tokens"]}
    return (sum(1 for _ in read_json_lines(folder / RESPONSES)), *(used[key] for key in DECODING))
