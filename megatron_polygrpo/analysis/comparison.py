"""Tables that set models side by side: each language's accuracy, and the paired differences."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatron_polygrpo.analysis.likeness import (
    UNLIKE,
    marked_unlike,
    prompt_differences,
    refuse_unlike,
    sampling_differences,
)
from megatron_polygrpo.analysis.names import Labelled, path_names, short_names
from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.run_folder import RunFolder, step_of
from megatron_polygrpo.evaluation.benchmark_tables import IN_LANGUAGE_NOTE, LEGEND
from megatron_polygrpo.evaluation.folder import current_evaluations, newest_finished, read_evaluation, sampling_name
from megatron_polygrpo.evaluation.scores import Scores
from megatron_polygrpo.evaluation.statistics import Estimate, across_seeds, difference
from megatron_polygrpo.evaluation.tables import Cell, Table, mark_best, mark_best_rows

# Each model's name and evaluations: one, or one for each seed. The first is the base model.
Models = Sequence[tuple[str, Sequence[Scores]]]
_ROUNDING = ("train.precision", "rollout.backend")


class Comparison:
    """Evaluations that were asked alike, graded by one grader. The first is the base."""

    def __init__(self, given: Sequence[Labelled], allow_unlike: bool = False) -> None:
        """Each folder is an evaluation's, or a run's for the evaluation of its newest model."""
        folders = _sampled_alike([_evaluations_in(each.folder) for each in given])
        choices = [_names(each.folder, folder) for each, folder in zip(given, folders, strict=True)]
        self.names = short_names([each.label for each in given], choices)
        self.evaluations = [Scores(folder, regrade=True) for folder in folders]
        self.sources = [f"{scores.record['model']}, from {scores.folder}" for scores in self.evaluations]
        base, *others = self.evaluations
        for other in others:
            _check_pairs(base, other)
            other.high_resource = base.high_resource
        self.unlike = [*prompt_differences(self.evaluations), *sampling_differences(self.evaluations)]
        if not allow_unlike:
            remedy = "Evaluate them alike: `polygrpo eval MODEL RUN/config.yaml` gives a model a run's prompt."
            refuse_unlike("The evaluations", self.unlike, remedy)

    def tables(self) -> list[Table]:
        """Each model against the base, and then all of them by language."""
        base, *others = self.evaluations
        tables = []
        for place, other in enumerate(others, 1):
            name = "comparison" if place == 1 else f"comparison-{place}"
            table = _paired_table(name, f"A is {self._with_step(0)}; B is {self._with_step(place)}", base, other)
            tables.append(table._replace(note=f"A: {self.sources[0]}\nB: {self.sources[place]}\n{table.note}"))
        tables += results_tables([(name, [scores]) for name, scores in zip(self.names, self.evaluations, strict=True)])
        return marked_unlike(tables, self.unlike)

    def gains(self) -> list[Table]:
        """For each benchmark and measure: a row for each language, and a column for each model but the base."""
        base, *others = self.evaluations
        # A label may be the name of another column.
        titles = [f"{name} " if name in ("language", UNLIKE) else name for name in self.names[1:]]
        tables = []
        for benchmark in (name for name in base.weights if all(name in other.weights for other in others)):
            for measure in shared_measures(self.evaluations, benchmark, "all"):
                rows: list[dict[str, Cell]] = []
                for code in _language_columns(base, benchmark):
                    gains = (_paired(base, other, benchmark, code, measure)[0] for other in others)
                    rows.append({"language": code, **dict(zip(titles, gains, strict=True))})
                    mark_best((rows[-1], title) for title in titles)
                note = f"In points over {self.names[0]}, with 95% intervals over problems."
                title = f"{benchmark}: gain in {measure} accuracy"
                tables.append(Table(f"gains-{benchmark}-{measure}", title, rows, note))
        return marked_unlike(tables, self.unlike)

    def _with_step(self, place: int) -> str:
        """A run stands for its newest model, and the reader should see which that was."""
        name = self.names[place]
        _, has_step, step = self.evaluations[place].record["model"].rpartition(" at step ")
        return f"{name} at step {step}" if has_step and f"step {step}" not in name else name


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


def _language_columns(scores: Scores, benchmark: str) -> list[str]:
    return [*sorted(scores.languages(benchmark), key=lambda code: code != "en"), "all"]


def _results(models: Models, benchmark: str, measure: str) -> list[dict[str, Cell]]:
    base = models[0][1][0]
    columns = _language_columns(base, benchmark)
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
    mark_best_rows(rows, columns)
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
            mark_best([(rows[-1], "A"), (rows[-1], "B")])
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


def _evaluations_in(folder: Path) -> list[Path]:
    run = RunFolder(folder)
    if not run.is_run:
        return [folder]
    if current := current_evaluations(run):
        return current
    earlier = newest_finished(folder, "eval")
    hint = f", or name an earlier one's folder, such as {earlier[0]}" if earlier else ""
    raise UserError(f"The newest model of {folder} has no finished evaluation. Run `polygrpo eval {folder}`{hint}.")


def _sampled_alike(choices: Sequence[Sequence[Path]]) -> list[Path]:
    """One folder of each. A run may have been evaluated in several ways, and the first that all share is taken."""
    by_way = [{sampling_name(read_evaluation(path)["settings"]): path for path in theirs} for theirs in choices]
    shared = next((way for way in by_way[0] if all(way in theirs for theirs in by_way)), None)
    return [theirs[shared] if shared else next(iter(theirs.values())) for theirs in by_way]


def _names(given: Path, evaluation: Path) -> list[str]:
    """From the shortest to the fullest."""
    run = given.absolute().parent.parent
    if RunFolder(run).is_run and given.name.startswith("step-"):
        way = "".join(f" {rest}" for rest in given.name.split("-", 2)[2:])
        return [f"{name} step {step_of(given)}{way}" for name in path_names(run)]
    if given == evaluation and given.name.startswith("eval-"):  # `eval` named it after the model's whole path
        return [read_evaluation(given)["model"].rstrip("/").rpartition("/")[2] or given.name, *path_names(given)]
    return path_names(given)
