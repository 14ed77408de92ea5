"""What a report says of a run, an evaluation or a study."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from megatron_polygrpo.analysis.plots import Plot, curves, heat_map, intervals, shares
from megatron_polygrpo.base.files import read_json
from megatron_polygrpo.evaluation.benchmark_tables import benchmark_tables
from megatron_polygrpo.evaluation.folder import LENS
from megatron_polygrpo.evaluation.measures import measure_tables
from megatron_polygrpo.evaluation.scores import MEASURES, Scores
from megatron_polygrpo.evaluation.statistics import Estimate
from megatron_polygrpo.evaluation.tables import Cell, Table
from megatron_polygrpo.evaluation.thinking import MATRICES, thinking_tables

# The metrics of each seed, by the name of an arm or a run.
Histories = Mapping[str, Sequence[pd.DataFrame]]
# Each metric's name on a plot's axis, with its unit.
TRAINING = {
    "reward": "Reward",
    "entropy": "Policy entropy (nats a token)",
    "accuracy": "Accuracy (%)",
    "format": "In the format (%)",
    "response_length": "Response length (tokens)",
    "truncated": "Truncated (%)",
    "tied": "Groups with all rewards equal (%)",
    "kl": "KL to the starting model (nats a token)",
}
LANGUAGE = {
    "written_in/as_asked": "Written in the language asked for (%)",
    "written_in/as_question": "Written in the question's language (%)",
    "written_in/code_switched": "Code-switched (%)",
}
VALIDATION = {f"validation/{measure}": f"Held-out {measure} accuracy (%)" for measure in MEASURES}
_SHARES = {"written_in/free/": "The language of free responses", "asked/": "The languages asked for"}
_LANGUAGES_NAMED = 12


class Section(NamedTuple):
    """A titled part of the report."""

    title: str
    plots: Sequence[Plot] = ()
    tables: Sequence[Table] = ()
    note: str = ""


def training_sections(histories: Histories) -> Iterator[Section]:
    columns = sorted({column for seeds in histories.values() for metrics in seeds for column in metrics})
    found = filter(None, (re.fullmatch(r"eval/(.+)/(strict|lenient)/all", column) for column in columns))
    periodic = {name[0]: f"{name[1]}, {name[2]} accuracy (%)" for name in found}
    note = "Each line is the mean of the seeds, within their range." if any(s[1:] for s in histories.values()) else ""
    if plots := _curves(histories, VALIDATION):
        yield Section("Validation", [*plots, *_validation_by_language(histories)], note=note)
    # Only supervised runs have no sampler, and only their loss shows progress.
    supervised = {name: seeds for name, seeds in histories.items() if "sampler_gap" not in seeds[0]}
    training = _curves(supervised, {"loss": "Loss (nats a token)"}) + _curves(histories, TRAINING)
    yield Section("Training", training, [_by_language(histories)], note)
    plots = [plot for key in _SHARES for plot in _drift(histories, key)] + _curves(histories, LANGUAGE)
    yield Section("Language", plots, note="" if plots else "No language was detected. Give `report` a --detector.")
    if periodic:
        yield Section("Evaluation during training", _curves(histories, periodic))


def evaluation_sections(folder: Path) -> Iterator[Section]:
    scores = Scores(folder)
    if scores.record["kind"] == "think":
        tables = thinking_tables(scores)
        plots = []
        for table in tables:
            if table.name.startswith("matrix-"):
                plots.append(heat_map(table, f"{MATRICES[table.name.removeprefix('matrix-')]} (%)"))
                continue
            along, *_ = table.columns[1:]
            columns = ["best", "English", "free"] if table.name == "best" else ["languages", "English"]
            plots += [
                intervals(f"{table.title} ({measure})", table, along, columns, accuracy=measure) for measure in MEASURES
            ]
        title = "The Polyglot Thinking Experiment"
    else:
        tables = [*benchmark_tables(scores), *measure_tables(scores)]
        title = "Benchmarks"
        columns = [column for column in tables[0].columns if column.startswith(MEASURES)]
        plots = [intervals(name, tables[0], "language", columns, benchmark=name) for name in scores.record["questions"]]
    yield Section(title, plots, tables, f"{scores.record['model']}, from {folder}")
    if (folder / LENS).exists():
        yield _lens(folder, scores.record["kind"])


def _lens(folder: Path, kind: str) -> Section:
    counts = {label: pd.DataFrame(layers).fillna(0) for label, layers in read_json(folder / LENS).items()}
    frames = {label: frame.div(frame.sum(axis=1), axis=0).rename(lambda n: n + 1) for label, frame in counts.items()}
    order = _commonest_first(list(frames.values()))
    rows: list[dict[str, Cell]] = [
        {"responses": label, "layer": layer, **row.map(Estimate)}
        for label, frame in frames.items()
        for layer, row in frame.iterrows()
    ]
    plots = [shares(label.capitalize(), frame, "Layer", "Tokens (%)", order) for label, frame in frames.items()]
    note = "The script of the token that each layer ranks first, over the model's own responses."
    return Section("Logit lens", plots, [Table(f"lens-{kind}", "Scripts by layer (%)", rows)], note)


def _curves(histories: Histories, titles: Mapping[str, str]) -> list[Plot]:
    plots = []
    for key, title in titles.items():
        found = {name: [metrics[key] for metrics in seeds if key in metrics] for name, seeds in histories.items()}
        if series := {name: pd.concat(seeds, axis=1).sort_index() for name, seeds in found.items() if seeds}:
            plots.append(curves(title, title, series))
    return plots


def _validation_by_language(histories: Histories) -> Iterator[Plot]:
    key = "validation/lenient"
    for name, seeds in histories.items():
        means = pd.concat(seeds).filter(like=f"{key}/").groupby("step").mean()
        if series := {column.removeprefix(f"{key}/"): means[[column]] for column in means}:
            yield curves(f"Held-out accuracy by language: {name}", VALIDATION[key], series)


def _drift(histories: Histories, key: str) -> list[Plot]:
    frames = {}
    for name, seeds in histories.items():
        free = pd.concat(seeds).filter(regex=f"^{key}").rename(columns=lambda column: column.removeprefix(key))
        if not free.empty:
            frames[name] = free.dropna(how="all").fillna(0).groupby("step").mean()
    named = _commonest_first(list(frames.values()))[: _LANGUAGES_NAMED - 1] if frames else []
    plots = []
    for name, frame in frames.items():
        if rare := [code for code in frame if code not in named]:
            frame["other"] = frame[rare].sum(axis=1)
        plots.append(shares(f"{_SHARES[key]}: {name}", frame, "Step", "Responses (%)", [*named, "other"]))
    return plots


def _commonest_first(frames: list[pd.DataFrame]) -> list[str]:
    return list(pd.concat(frames).sum().sort_values(ascending=False).index)


def _by_language(histories: Histories) -> Table:
    rates = {name: name.replace("_", " ") for name in ("accuracy", "format", "too_short", "truncated")}
    rates["written_in/as_asked"] = "as asked"
    rows: list[dict[str, Cell]] = []
    for name, seeds in histories.items():
        late = pd.concat(metrics[metrics.index > 0.9 * metrics.index.max()] for metrics in seeds).mean().dropna()
        for code in sorted(key.removeprefix("reward/") for key in late.index if key.startswith("reward/")):
            row: dict[str, Cell] = {"run": name, "asked": code, "reward": float(late[f"reward/{code}"])}
            row |= {title: Estimate(late[f"{key}/{code}"]) for key, title in rates.items() if f"{key}/{code}" in late}
            rows.append(row | {"tokens": round(late[f"response_length/{code}"])})
    return Table("training", "By the language asked for, over the last tenth of the steps (rates in %)", rows)
