"""The table that a sweep ends in: a row for each point of its grid."""

from collections.abc import Sequence

from megatron_polygrpo.analysis.comparison import by_seed
from megatron_polygrpo.analysis.likeness import (
    marked_unlike,
    prompt_differences,
    refuse_unlike,
    sampling_differences,
    training_differences,
)
from megatron_polygrpo.analysis.study import BASE, Study
from megatron_polygrpo.analysis.study_scores import arm_scores
from megatron_polygrpo.base.errors import require
from megatron_polygrpo.evaluation.benchmark_tables import overlap_note
from megatron_polygrpo.evaluation.folder import is_finished
from megatron_polygrpo.evaluation.scores import MEASURES, Scores
from megatron_polygrpo.evaluation.statistics import Estimate, accuracy, across_seeds
from megatron_polygrpo.evaluation.tables import Row, Table, mark_best_rows

UNFINISHED = "unfinished"


def finished_points(study: Study) -> list[str]:
    return [arm for arm in study.arms if all(study.evaluation(arm, seed) for seed in study.seeds)]


def sweep_table(study: Study, allow_unlike: bool = False) -> Table:
    """Its rows are the points in order, and then any starting model. A point that failed does not hold up the rest."""
    finished = finished_points(study)
    require(bool(finished), f"No point of the sweep in {study.folder} is finished. `polygrpo sweep` resumes.")
    base = [Scores(study.folder / BASE, regrade=True)] if study.has_base and is_finished(study.folder / BASE) else []
    scores = arm_scores(study, finished, base)
    evaluations = [*(each for seeds in scores.values() for each in seeds), *base]
    asked_otherwise = [*sampling_differences(evaluations), *prompt_differences(evaluations)]
    unlike = {*training_differences(study, finished), *(key for key in asked_otherwise if not study.may_differ(key))}
    if not allow_unlike:
        remedy = "Move away the run that was changed or continued, and the same command trains it again."
        refuse_unlike(f"The runs of {study.folder}", sorted(unlike), remedy)

    columns = {f"{name} {measure}": (name, measure) for name in evaluations[0].weights for measure in MEASURES}
    rows: list[Row] = []
    for arm in study.arms:
        figures = {title: _figure(scores[arm], *of) if arm in scores else UNFINISHED for title, of in columns.items()}
        rows.append({**study.point(arm), **figures})
    if base:
        rows.append({study.swept[0]: BASE} | {title: _figure(base, *of) for title, of in columns.items()})
    mark_best_rows(rows, columns)
    over = f"across {len(study.seeds)} seeds" if study.seeds[1:] else "over problems, which leave out a seed's luck"
    notes = [
        f"Accuracy in % over all languages, with 95% intervals {over}.",
        "The best of many is partly luck. Confirm it on other seeds and problems.",
        overlap_note(evaluations[0]),
    ]
    if base:
        notes.insert(1, f"{BASE} is the starting model, with its interval over problems.")
    return marked_unlike([Table("sweep", f"The sweep in {study.folder}", rows, "\n".join(notes))], sorted(unlike))[0]


def _figure(seeds: Sequence[Scores], benchmark: str, measure: str) -> Estimate:
    if seeds[1:]:
        return across_seeds(by_seed(seeds, benchmark, "all", measure))
    return accuracy(seeds[0].strata(benchmark, "all", measure))
