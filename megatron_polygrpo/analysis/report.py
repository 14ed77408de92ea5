"""Writes a folder's report: one HTML file that needs nothing else, and its tables and plots beside it."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from megatron_polygrpo.analysis.browser import Shelf, evaluation_shelves, responses_table, run_shelves
from megatron_polygrpo.analysis.history import has_trained, read_metrics
from megatron_polygrpo.analysis.plots import Plot, intervals
from megatron_polygrpo.analysis.sections import Section, evaluation_sections, training_sections
from megatron_polygrpo.analysis.study import STUDY, Study
from megatron_polygrpo.analysis.study_table import study_tables
from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import write_bytes, write_text
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.evaluation.folder import RECORD, newest_finished
from megatron_polygrpo.evaluation.tables import save_tables
from megatron_polygrpo.grading.language_id import LanguageDetector

Contents = tuple[list[Section], list[Shelf]]


def write_report(
    folder: Path, page: Path, controls: Sequence[Path], detector: LanguageDetector | None, steps: Sequence[int]
) -> None:
    require(page.suffix == ".html", f"The report's name, {page}, must end in .html.")
    if RunFolder(folder).is_run:
        sections, shelves = _run(folder, controls, detector, steps)
    elif (folder / STUDY).exists():
        require(not controls, "--against is for a run. A study has its controls.")
        sections, shelves = _study(Study(folder), detector, steps)
    else:
        require((folder / RECORD).exists(), f"{folder} is not the folder of a run, an evaluation or a study.")
        require(not (controls or detector or steps), "--against, --detector and --step are not for an evaluation.")
        sections = list(evaluation_sections(folder))
        shelves = evaluation_shelves(folder)

    tables = [table for section in sections for table in section.tables]
    save_tables([*tables, responses_table(shelves)], page.parent / "tables")
    _save_plots([plot for section in sections for plot in section.plots], page.parent / "plots")
    pages = Environment(loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined)
    pages.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
    write_text(page, pages.get_template("report.html").render(title=str(folder), sections=sections, shelves=shelves))


def _save_plots(plots: Sequence[Plot], folder: Path) -> None:
    """Each is named after its title."""
    folder.mkdir(exist_ok=True)
    seen: Counter[str] = Counter()
    for plot in plots:
        name = "-".join(re.findall(r"[a-z0-9]+", plot.title.lower()))[:150] or "plot"
        seen[name] += 1
        write_bytes(folder / f"{name}{f'_{seen[name]}' if seen[name] > 1 else ''}.pdf", plot.pdf)


def _run(run: Path, controls: Sequence[Path], detector: LanguageDetector | None, steps: Sequence[int]) -> Contents:
    runs = [path.resolve() for path in (run, *controls)]
    # Each run is named by as few of its path's last parts as tell them all apart.
    depth = next((n for n in range(1, 9) if len({path.parts[-n:] for path in runs}) == len(set(runs))), 0)
    histories = {"/".join(path.parts[-depth:]): [read_metrics(RunFolder(path), detector)] for path in runs}
    sections = list(training_sections(histories))
    for kind in ("eval", "think"):
        if newest := newest_finished(run, kind):
            sections += evaluation_sections(newest)
    return sections, run_shelves({"": RunFolder(run)}, steps)


def _study(study: Study, detector: LanguageDetector | None, steps: Sequence[int]) -> Contents:
    begun = {arm: [run for seed in study.seeds if has_trained(run := study.run(arm, seed))] for arm in study.arms}
    begun = {arm: runs for arm, runs in begun.items() if runs}
    require(bool(begun), f"No run of the study in {study.folder} has finished a step.")
    if left := study.unfinished():
        results = Section("Results", note=f"{len(left)} of {len(study.runs())} runs are not finished.")
    else:
        means, *_ = tables = study_tables(study, allow_unlike=True)  # a report shows what there is, marked
        plots = [
            intervals(f"{name}, all languages", means, "arm", ["strict", "lenient"], benchmark=name, language="all")
            for name in dict.fromkeys(str(row["benchmark"]) for row in means.rows)
        ]
        results = Section("Results", plots, tables)
    histories = {arm: [read_metrics(run, detector) for run in runs] for arm, runs in begun.items()}
    firsts = {f"{arm}, {runs[0].path.name},": runs[0] for arm, runs in begun.items()}
    return [results, *training_sections(histories)], run_shelves(firsts, steps)
