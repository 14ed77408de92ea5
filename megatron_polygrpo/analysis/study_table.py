"""The tables that a study ends in."""

from collections.abc import Iterator, Mapping, Sequence

from megatron_polygrpo.analysis.comparison import by_seed, results_tables, shared_measures
from megatron_polygrpo.analysis.likeness import (
    marked_unlike,
    prompt_differences,
    refuse_unlike,
    sampling_differences,
    training_differences,
)
from megatron_polygrpo.analysis.study import BASE, Study
from megatron_polygrpo.analysis.study_scores import arm_scores
from megatron_polygrpo.analysis.sweep_table import sweep_table
from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import read_json_lines
from megatron_polygrpo.evaluation.benchmark_tables import IN_LANGUAGE_NOTE, overlap_note
from megatron_polygrpo.evaluation.scores import Scores
from megatron_polygrpo.evaluation.statistics import across_seeds, holm, seed_p_value
from megatron_polygrpo.evaluation.tables import Cell, Table, mark_best_rows


def study_tables(study: Study, allow_unlike: bool = False) -> list[Table]:
    """The arms' means, their leads over each other, and the results by language. A sweep has one table."""
    if study.swept:
        return [sweep_table(study, allow_unlike)]
    left = study.unfinished()
    require(not left, f"{len(left)} runs of the study in {study.folder} are not finished. `polygrpo study` resumes.")
    base = Scores(study.folder / BASE, regrade=True)
    scores = arm_scores(study, study.arms, [base])
    evaluations = [base, *(each for seeds in scores.values() for each in seeds)]
    unlike = [*training_differences(study, study.arms), *sampling_differences(evaluations)]
    unlike += [key for seeds in scores.values() for key in prompt_differences(seeds)]
    if not allow_unlike:
        remedy = "Move away the run that was changed or continued, and the same command trains it again."
        refuse_unlike(f"The runs of {study.folder}", sorted(set(unlike)), remedy)
    unlike += prompt_differences(evaluations)  # arms may be meant to, but then a gain may be the prompt's
    models = [(BASE, [base]), *scores.items()]
    tokens = {arm: _tokens(study, arm) for arm in study.arms}

    means: list[dict[str, Cell]] = []
    leads: list[dict[str, Cell]] = []
    for benchmark, languages in (pair for pair in base.means() if pair[1] in ("en", "all")):
        where: dict[str, Cell] = {"benchmark": benchmark, "language": languages}
        measures = shared_measures(evaluations, benchmark, languages)
        for arm, seeds in models:
            figures = {measure: across_seeds(by_seed(seeds, benchmark, languages, measure)) for measure in measures}
            means.append({**where, "arm": arm, **figures, **tokens.get(arm, {})})
        mark_best_rows(means[-len(models) :], measures)
        leads += [where | lead for lead in _leads(scores, benchmark, languages, measures)]
    note = "In points, paired by seed, with 95% intervals. Only p has Holm's correction for the number of arms."
    tables = [
        Table("study", f"The study in {study.folder}", means, _note(study, base, scores)),
        Table("leads", f"Who leads: {study.arms[0]} or each other arm", leads, note),
        *results_tables(models),
    ]
    return marked_unlike(tables, sorted(set(unlike)))


def _leads(
    scores: Mapping[str, Sequence[Scores]], benchmark: str, languages: str, measures: Sequence[str]
) -> Iterator[dict[str, Cell]]:
    """The first arm against each other, on the row of whichever is ahead."""
    first, *others = scores
    for measure in measures:
        figures = {arm: by_seed(seeds, benchmark, languages, measure) for arm, seeds in scores.items()}
        p_values = holm([seed_p_value(figures[first] - figures[other]) for other in others])
        for other, p in zip(others, p_values, strict=True):
            ahead, behind = sorted((first, other), key=lambda arm: -figures[arm].mean())
            lead = across_seeds(figures[ahead] - figures[behind], least=-1)
            yield {"accuracy": measure, "arm": ahead, "lead": lead, "over": behind, "p": p}


def _note(study: Study, base: Scores, scores: Mapping[str, Sequence[Scores]]) -> str:
    notes = [
        f"In %, with 95% intervals across {len(study.seeds)} seeds; none where all seeds agree. Tokens are per run.",
        IN_LANGUAGE_NOTE,
        overlap_note(base),
    ]
    if others := [arm for arm, seeds in scores.items() if prompt_differences([base, *seeds])]:
        notes.append(f"Evaluated under another prompt than the base: {', '.join(others)}.")
    return "\n".join(notes)


def _tokens(study: Study, arm: str) -> dict[str, Cell]:
    steps = [step for seed in study.seeds for step in read_json_lines(study.run(arm, seed).metrics)]
    return {
        f"{kind} tokens": round(sum(step.get(f"tokens/{kind}", 0) for step in steps) / len(study.seeds))
        for kind in ("prompt", "sampled")
    }
