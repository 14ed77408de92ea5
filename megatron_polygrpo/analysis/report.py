"""Puts together the report of a run, an evaluation, a study or a sweep."""

from collections.abc import Sequence
from pathlib import Path

from megatron_polygrpo.analysis.browser import Shelf, evaluation_shelves, responses_table, run_shelves
from megatron_polygrpo.analysis.history import has_trained, read_metrics
from megatron_polygrpo.analysis.names import Labelled, path_names, short_names
from megatron_polygrpo.analysis.page import Section, write_page
from megatron_polygrpo.analysis.sections import evaluation_sections, training_sections
from megatron_polygrpo.analysis.study import STUDY, Study
from megatron_polygrpo.analysis.study_sections import study_results, sweep_results
from megatron_polygrpo.analysis.summary import (
    evaluation_facts,
    headline_table,
    outcome_table,
    progress_facts,
    recorded_settings,
    settings_table,
    setup_facts,
)
from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.evaluation.folder import RECORD, newest_finished
from megatron_polygrpo.evaluation.scores import Scores
from megatron_polygrpo.evaluation.tables import save_tables
from megatron_polygrpo.grading.language_id import LanguageDetector

Contents = tuple[list[Section], list[Shelf]]
POINTS_NAMED = 5  # of a large sweep; the others are grey


def write_report(
    subject: Labelled, page: Path, controls: Sequence[Labelled], detector: LanguageDetector | None, steps: Sequence[int]
) -> None:
    folder = subject.folder
    require(page.suffix == ".html", f"The report's name, {page}, must end in .html.")
    if RunFolder(folder).is_run:
        sections, shelves = _run([subject, *controls], detector, steps)
    elif (folder / STUDY).exists():
        require(not controls, "--against is for a run. A study has its controls.")
        sections, shelves = _study(Study(folder), detector, steps)
    else:
        require((folder / RECORD).exists(), f"{folder} is not the folder of a run, an evaluation, a study or a sweep.")
        require(not (controls or detector or steps), "--against, --detector and --step are not for an evaluation.")
        sections, shelves = _evaluation(folder)

    save_tables([table for section in sections for table in section.tables], page.parent / "tables")
    save_tables([responses_table(shelves)], page.parent / "tables", for_papers=False)
    write_page(page, subject.label or str(folder), sections, shelves)


def _evaluation(folder: Path) -> Contents:
    scores = Scores(folder)
    tables = [headline_table([scores])] if scores.record["kind"] == "eval" else []
    summary = Section("Summary", tables=tables, facts=evaluation_facts(folder, scores))
    return [summary, *evaluation_sections(scores)], evaluation_shelves(folder)


def _run(given: Sequence[Labelled], detector: LanguageDetector | None, steps: Sequence[int]) -> Contents:
    """The first is the run, and the others are its controls."""
    names = short_names([each.label for each in given], [path_names(each.folder) for each in given])
    metrics = {name: read_metrics(RunFolder(each.folder), detector) for name, each in zip(names, given, strict=True)}
    run = RunFolder(given[0].folder)
    evaluations = [Scores(folder) for folder in newest_finished(run.path, "eval")]
    experiments = [Scores(folder) for folder in newest_finished(run.path, "think")]

    settings = recorded_settings(run)
    facts = setup_facts(settings) | progress_facts(run, metrics[names[0]])
    if controls := [f"{name} ({each.folder})" for name, each in zip(names[1:], given[1:], strict=True)]:
        facts["Against"] = ", ".join(controls)
    tables = [outcome_table(metrics), *([headline_table(evaluations)] if evaluations else []), settings_table(settings)]
    sections = [Section("Summary", tables=[table for table in tables if table.rows], facts=facts)]
    sections += training_sections({name: [frame] for name, frame in metrics.items()}, names, names)
    for scores in (*evaluations[:1], *experiments[:1]):
        sections += evaluation_sections(scores)
    return sections, run_shelves({"": run}, steps)


def _study(study: Study, detector: LanguageDetector | None, steps: Sequence[int]) -> Contents:
    begun = {arm: [run for seed in study.seeds if has_trained(run := study.run(arm, seed))] for arm in study.arms}
    begun = {arm: runs for arm, runs in begun.items() if runs}
    require(bool(begun), f"No run of the {study.kind} in {study.folder} has finished a step.")
    if study.swept:
        results, ranked = sweep_results(study)
        named = [arm for arm in ranked if arm in begun][:POINTS_NAMED]
    else:
        results = study_results(study)
        named = list(begun)

    first, *others = (recorded_settings(runs[0]) for runs in begun.values())
    varied = [key for key in first if key in study.swept or any(other.get(key) != first[key] for other in others)]
    facts = setup_facts(first, varied) | dict(results.facts)
    facts["Seeds"] = f"{len(study.seeds)}, from run.seed={study.seeds[0]}"
    facts["Finished"] = f"{len(study.runs()) - len(study.unfinished())} of {len(study.runs())} runs"
    histories = {
        study.label(arm): [read_metrics(run, detector if arm in named else None) for run in runs]
        for arm, runs in begun.items()
    }
    sections = [Section("Summary", facts=facts), results._replace(facts={})]
    labels = [study.label(arm) for arm in named]
    sections += training_sections(histories, labels, labels[:1] if study.swept else labels)
    firsts = {f"{study.label(arm)}, {begun[arm][0].path.name},": begun[arm][0] for arm in named}
    return sections, run_shelves(firsts, steps)
