"""Tables that set models side by side: each language's accuracy, and the paired differences."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatron_polygrpo.analysis.likeness import marked_unlike, prompt_differences, refuse_unlike, sampling_differences
from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.evaluation.benchmark_tables import IN_LANGUAGE_NOTE, LEGEND
from megatron_polygrpo.evaluation.folder import current_evaluation, newest_finished
from megatron_polygrpo.evaluation.scores import Scores
from megatron_polygrpo.evaluation.statistics import Estimate, across_seeds, difference
from megatron_polygrpo.evaluation.tables import Cell, Table

# Each model's name and evaluations: one, or one for each seed. The first is the base model.
Models = Sequence[tuple[str, Sequence[Scores]]]
_ROUNDING = ("train.precision", "rollout.backend")


def comparison_tables(folders: Sequence[Path], allow_unlike: bool = False) -> list[Table]:
    """Each is an evaluation's folder, or a run's for the evaluation of its newest model. The first is the base."""
    base, *others = evaluations = [Scores(_evaluation_in(folder), regrade=True) for folder in folders]
    for other in others:
        _check_pairs(base, other)
        other.high_resource = base.high_resource
    unlike = [*prompt_differences(evaluations), *sampling_differences(evaluations)]
    if not allow_unlike:
        remedy = "Evaluate them alike: `polygrpo eval MODEL RUN/config.yaml` gives a model a run's prompt."
        refuse_unlike("The evaluations", unlike, remedy)
    names = [scores.record["model"] for scores in evaluations]
    if len(set(names)) < len(names):  # one model, asked in several ways
        names = [f"{name} ({scores.folder})" for name, scores in zip(names, evaluations, strict=True)]
    tables = [
        _paired_table("comparison" if n == 1 else f"comparison-{n}", f"A is {names[0]}; B is {names[n]}", base, other)
        for n, other in enumerate(others, 1)
    ]
    tables += results_tables([(name, [scores]) for name, scores in zip(names, evaluations, strict=True)])
    return marked_unlike(tables, unlike)


def results_tables(models: Models) -> list[Table]:
    """For each benchmark that all have, and each measure: a row for each model and a column for each language."""
    (base_name, (base,)), (_, others), *_ = models
    over = f"across {len(others)} seeds" if others[1:] else "over problems"
    note = f"The gain is in the mean of all languages, over {base_name}, with a 95% interval {over}."
    shared = [name for name in base.weights if all(name in seeds[0].weights for _, seeds in models)]
    return [
        Table(f"results-{name}-{measure}", f"{name}: {measure} accuracy (%)", _results(models, name, measure), note)
        for name in shared
        for measure in shared_measures([scores for _, seeds in models for scores in seeds], name, "all")
    ]


def shared_measures(evaluations: Sequence[Scores], benchmark: str, languages: str) -> list[str]:
    return min((scores.measures(benchmark, languages) for scores in evaluations), key=len)


def by_seed(seeds: Sequence[Scores], benchmark: str, languages: str, measure: str) -> np.ndarray:
    return np.array([scores.mean(benchmark, languages, measure) for scores in seeds])


def _results(models: Models, benchmark: str, measure: str) -> list[dict[str, Cell]]:
    base = models[0][1][0]
    columns = [*sorted(base.languages(benchmark), key=lambda code: code != "en"), "all"]
    rows: list[dict[str, Cell]] = []
    for name, seeds in models:
        row: dict[str, Cell] = {"model": name}
        row |= {column: Estimate(float(by_seed(seeds, benchmark, column, measure).mean())) for column in columns}
        if seeds[1:]:
            gains = by_seed(seeds, benchmark, "all", measure) - base.mean(benchmark, "all", measure)
            row["gain"] = across_seeds(gains, least=-1)
        elif seeds[0] is not base:
            row["gain"], _ = _paired(base, seeds[0], benchmark, "all", measure)
        rows.append(row)
    return rows


def _check_pairs(a: Scores, b: Scores) -> None:
    require(a.record["kind"] == b.record["kind"] == "eval", "Only the folders of `polygrpo eval` can be compared.")
    ours = a.record["questions"]
    theirs = b.record["questions"]
    both = f"{a.folder} and {b.folder}"
    require(bool(ours.keys() & theirs.keys()), f"{both} have no benchmark in common.")
    for key in ours.keys() & theirs.keys():
        require(ours[key] == theirs[key], f"{both} were asked different questions of {key}, so they do not pair.")


def _paired_table(name: str, title: str, a: Scores, b: Scores) -> Table:
    rows: list[dict[str, Cell]] = []
    for benchmark, mean in a.means():
        for measure in shared_measures([a, b], benchmark, mean) if benchmark in b.weights else ():
            before, after = (Estimate(scores.mean(benchmark, mean, measure)) for scores in (a, b))
            change, p = _paired(a, b, benchmark, mean, measure)
            row: dict[str, Cell] = {"benchmark": benchmark, "language": mean, "accuracy": measure}
            rows.append(row | {"A": before, "B": after, "B - A": change, "p": p})
    notes = [LEGEND, IN_LANGUAGE_NOTE]
    notes.append("Each p stands alone. It speaks of these two models; `polygrpo study` tests a method over seeds.")
    if unshared := a.record["questions"].keys() ^ b.record["questions"].keys():
        notes.append(f"Left out, since only one has it: {', '.join(sorted(unshared))}.")
    if rounding := [key for key in _ROUNDING if a.record["settings"].get(key) != b.record["settings"].get(key)]:
        notes.append(f"The two also differ in {' and '.join(rounding)}, which changes only the rounding.")
    return Table(name, title, rows, "\n".join(notes))


def _paired(a: Scores, b: Scores, benchmark: str, languages: str, measure: str) -> tuple[Estimate, float]:
    before = a.strata(benchmark, languages, measure)
    after = b.strata(benchmark, languages, measure)
    return difference([(weight, new - old) for (weight, old), (_, new) in zip(before, after, strict=True)])


def _evaluation_in(folder: Path) -> Path:
    run = RunFolder(folder)
    if not run.is_run:
        return folder
    if current := current_evaluation(run):
        return current
    earlier = newest_finished(folder, "eval")
    hint = f", or name an earlier one's folder, such as {earlier}" if earlier else ""
    raise UserError(f"The newest model of {folder} has no finished evaluation. Run `polygrpo eval {folder}`{hint}.")
