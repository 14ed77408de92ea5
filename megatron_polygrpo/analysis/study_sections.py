"""The results in a study's or a sweep's report. It shows what there is, marked where the runs are unlike."""

from collections.abc import Iterator
from statistics import fmean

from megatron_polygrpo.analysis.page import Section
from megatron_polygrpo.analysis.plots import Plot, intervals
from megatron_polygrpo.analysis.study import BASE, Study
from megatron_polygrpo.analysis.study_table import study_tables
from megatron_polygrpo.analysis.sweep_table import finished_points, sweep_table
from megatron_polygrpo.evaluation.scores import MEASURES
from megatron_polygrpo.evaluation.statistics import Estimate
from megatron_polygrpo.evaluation.tables import Best, Row, Table

POINTS_PLOTTED = 20


def study_results(study: Study) -> Section:
    facts = {"Arms": ", ".join(study.arms)}
    if left := study.unfinished():
        return Section("Results", note=f"{len(left)} of {len(study.runs())} runs are not finished.", facts=facts)
    means, *_ = tables = study_tables(study, allow_unlike=True)
    plots = []
    for name in dict.fromkeys(str(row["benchmark"]) for row in means.rows):
        plots.append(intervals(f"{name}, all languages", means, "arm", MEASURES, benchmark=name, language="all"))
        its = [row for row in means.rows if (row["benchmark"], row["language"]) == (name, "all")]
        facts[f"Highest on {name}"] = _leaders({str(row["arm"]): row for row in its}, "lenient")
    return Section("Results", plots, tables, facts=facts)


def sweep_results(study: Study) -> tuple[Section, list[str]]:
    """Also the points, from the best down, by their mean lenient accuracy over the benchmarks."""
    values = {key: list(dict.fromkeys(study.point(arm)[key] for arm in study.arms)) for key in study.swept}
    facts = {"Swept": "; ".join(f"{key}: {', '.join(theirs)}" for key, theirs in values.items())}
    finished = finished_points(study)
    if not finished:
        return Section("Results", note="No point is finished.", facts=facts), study.arms
    table = sweep_table(study, allow_unlike=True)
    rows = dict(zip([*study.arms, BASE], table.rows, strict=False))
    benchmarks = [column.removesuffix(" lenient") for column in table.columns if column.endswith(" lenient")]
    lenient = [f"{name} lenient" for name in benchmarks]
    score = {arm: fmean(_share(rows[arm], column) for column in lenient) for arm in finished}
    ranked = sorted(finished, key=lambda arm: -score[arm])

    labelled = {study.label(arm): rows[arm] for arm in ranked} | ({BASE: rows[BASE]} if BASE in rows else {})
    shown = [*map(study.label, ranked[:POINTS_PLOTTED]), *labelled.keys() & {BASE}]
    top = table._replace(rows=[labelled[label] | {"point": label} for label in shown])
    which = f"the best {POINTS_PLOTTED} points" if ranked[POINTS_PLOTTED:] else "each point"
    plots = []
    for name in benchmarks:
        plots.append(intervals(f"{name}: {which}", top, "point", [f"{name} {measure}" for measure in MEASURES]))
        facts[f"Highest on {name}"] = _leaders(labelled, f"{name} lenient")
    if study.swept[1:]:
        plots += _by_key({key: values[key] for key in study.swept}, [rows[arm] for arm in finished], lenient)
    return Section("Results", plots, [table], facts=facts), list(dict.fromkeys([*ranked, *study.arms]))


def _by_key(values: dict[str, list[str]], rows: list[Row], columns: list[str]) -> Iterator[Plot]:
    for key, theirs in values.items():
        spans: list[Row] = []
        for value in theirs:
            if having := [row for row in rows if row[key] == value]:
                shares = {column: [_share(row, column) for row in having] for column in columns}
                spans.append({key: value} | {c: Estimate(fmean(s), min(s), max(s)) for c, s in shares.items()})
        yield intervals(f"By {key}: the mean of its points, within their range", Table(key, key, spans), key, columns)


def _share(row: Row, column: str) -> float:
    cell = row[column]
    assert isinstance(cell, Estimate)
    return cell.value


def _leaders(rows: dict[str, Row], column: str) -> str:
    names = [name for name, row in rows.items() if isinstance(row[column], Best)] or list(rows)
    more = f" and {len(names) - 3} more" if names[3:] else ""
    return f"{', '.join(names[:3])}{more}, with {_share(rows[names[0]], column):.1%} (lenient, all languages)"
