"""What a report says of training, and of an evaluation."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from megatron_polygrpo.analysis.looks import language_look, looks_in_order
from megatron_polygrpo.analysis.page import Section
from megatron_polygrpo.analysis.plots import Plot, curves, heat_map, intervals, stack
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
}
OPTIMIZATION = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "kl": "KL to the starting model (nats a token)",
    "sampler_gap": "Sampler gap (nats a token)",
}
PHASES = ("sample", "learn", "publish", "evaluate", "checkpoint", "other")
LANGUAGE = {
    "written_in/as_asked": "Written in the language asked for (%)",
    "written_in/as_question": "Written in the question's language (%)",
    "written_in/code_switched": "Code-switched (%)",
}
VALIDATION = {f"validation/{measure}": f"Held-out {measure} accuracy (%)" for measure in MEASURES}
_SHARES = {"written_in/free/": "The language of free responses", "asked/": "The languages asked for"}
_LANGUAGES_NAMED = 12


def training_sections(histories: Histories, named: Sequence[str], detailed: Sequence[str]) -> Iterator[Section]:
    """Those that are `named` are in the legends, and others are grey. The `detailed` also get plots of their own."""
    looks = looks_in_order(list(named))

    def plotted(titles: Mapping[str, str], of: Histories = histories) -> list[Plot]:
        return [curves(title, title, series, looks) for key, title in titles.items() if (series := _series(of, key))]

    chosen = {name: histories[name] for name in detailed}
    columns = sorted({column for seeds in histories.values() for metrics in seeds for column in metrics})
    found = filter(None, (re.fullmatch(r"eval/(.+)/(strict|lenient)/all", column) for column in columns))
    periodic = {name[0]: f"{name[1]}, {name[2]} accuracy (%)" for name in found}
    note = "Each line is the mean of the seeds, within their range." if any(s[1:] for s in histories.values()) else ""
    if plots := plotted(VALIDATION):
        yield Section("Validation", [*plots, *_validation_by_language(chosen)], note=note)
    # Only supervised runs have no sampler, and only their loss shows progress.
    supervised = {name: seeds for name, seeds in histories.items() if "sampler_gap" not in seeds[0]}
    training = plotted({"loss": "Loss (nats a token)"}, supervised) + plotted(TRAINING)
    yield Section("Training", training, [table] if (table := _by_language(chosen)).rows else [], note)
    plots = [plot for key in _SHARES for plot in _drift(chosen, key)] + plotted(LANGUAGE)
    yield Section("Language", plots, note="" if plots else "No language was detected. Give `report` a --detector.")
    if plots := plotted(OPTIMIZATION):
        gap = "The sampler gap is how far the sampler's log-probs are from the learner's, on average."
        yield Section("Optimization", plots, note=gap if "sampler_gap" in columns else "")
    if "seconds/step" in columns:
        yield _time(chosen)
    if periodic:
        yield Section("Evaluation during training", plotted(periodic))


def evaluation_sections(scores: Scores) -> Iterator[Section]:
    folder = scores.folder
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
    looks = looks_in_order(_commonest_first(list(frames.values())))
    rows: list[dict[str, Cell]] = [
        {"responses": label, "layer": layer, **row.map(Estimate)}
        for label, frame in frames.items()
        for layer, row in frame.iterrows()
    ]
    plots = [stack(label.capitalize(), frame, "Layer", "Tokens (%)", looks) for label, frame in frames.items()]
    note = "The script of the token that each layer ranks first, over the model's own responses."
    return Section("Logit lens", plots, [Table(f"lens-{kind}", "Scripts by layer (%)", rows)], note)


def _series(histories: Histories, key: str) -> dict[str, pd.DataFrame]:
    """A column for each seed."""
    found = {name: [metrics[key] for metrics in seeds if key in metrics] for name, seeds in histories.items()}
    return {name: pd.concat(seeds, axis=1).sort_index() for name, seeds in found.items() if seeds}


def _time(histories: Histories) -> Section:
    plots = []
    rows: list[dict[str, Cell]] = []
    for name, seeds in histories.items():
        timed = pd.concat(seeds).filter([f"seconds/{phase}" for phase in PHASES]).dropna(how="all")
        seconds = timed.rename(columns=lambda column: column.removeprefix("seconds/")).fillna(0).groupby("step").mean()
        if total := seconds.sum().sum():
            spent = seconds.loc[:, seconds.sum() > 0]
            plots.append(stack(f"A step's time: {name}", spent, "Step", "Seconds", looks_in_order(list(PHASES))))
            rows.append({"run": name, "seconds a step": float(total / len(seconds))})
            rows[-1] |= {phase: Estimate(seconds[phase].sum() / total) for phase in seconds}
    note = (
        "sample includes grading, and publish sends the weights. A checkpoint or an evaluation counts in the next step."
    )
    return Section("Time", plots, [Table("time", "Where the time goes (%)", rows, note)] if rows else [])


def _validation_by_language(histories: Histories) -> Iterator[Plot]:
    key = "validation/lenient"
    for name, seeds in histories.items():
        means = pd.concat(seeds).filter(like=f"{key}/").groupby("step").mean()
        if len(means.dropna(how="all")) > 1:
            series = {column.removeprefix(f"{key}/"): means[[column]] for column in means}
            looks = {code: language_look(code) for code in series}
            yield curves(f"Held-out accuracy by language: {name}", VALIDATION[key], series, looks)


def _drift(histories: Histories, key: str) -> list[Plot]:
    frames = {}
    for name, seeds in histories.items():
        free = pd.concat(seeds).filter(regex=f"^{key}").rename(columns=lambda column: column.removeprefix(key))
        if not free.empty:
            frames[name] = free.dropna(how="all").fillna(0).groupby("step").mean()
    named = _commonest_first(list(frames.values()))[: _LANGUAGES_NAMED - 1] if frames else []
    looks = {code: language_look(code) for code in (*named, "other")}
    plots = []
    for name, frame in frames.items():
        if rare := [code for code in frame if code not in named]:
            frame["other"] = frame[rare].sum(axis=1)
        plots.append(stack(f"{_SHARES[key]}: {name}", frame, "Step", "Responses (%)", looks))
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
