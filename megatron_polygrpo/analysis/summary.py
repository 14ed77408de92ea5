"""What a report opens with: what was run, and how it came out."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from megatron_polygrpo.base.files import read_json
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.migration import upgraded_record
from megatron_polygrpo.config.settings import Config, storable_settings
from megatron_polygrpo.evaluation.folder import Row, sampling_name
from megatron_polygrpo.evaluation.scores import MEASURES, Scores
from megatron_polygrpo.evaluation.statistics import Estimate, accuracy
from megatron_polygrpo.evaluation.tables import Cell, Table

Facts = dict[str, str]
_RATES = {"accuracy": "training accuracy (%)", "format": "in the format (%)", "truncated": "truncated (%)"}
_RATES["written_in/as_asked"] = "in the language asked for (%)"


def recorded_settings(run: RunFolder) -> Row:
    return upgraded_record(read_json(run.record).get("settings", {}))


def setup_facts(settings: Row, varied: Sequence[str] = ()) -> Facts:
    """A line is left out if any of its settings differs among the runs, or was not recorded."""
    lines = {
        "Model": "{model.path}",
        "Data": "{data.train}",
        "Method": "{method.objective}: {method.free} free and {method.constrained} constrained responses a question",
        "Languages": "{method.languages}",
        "Batch": "{train.questions_per_step} questions a step, with up to {rollout.max_new_tokens} tokens a response",
        "Learning rate": "{train.lr}",
        "Layout": "TP {parallel.tp} × PP {parallel.pp} × DP {parallel.dp} on {run.device}, in {train.precision}",
    }
    if settings.get("method.objective") == "sft":
        lines["Method"] = "{method.objective}: supervised training on worked responses"
    if not settings.get("method.constrained") or settings.get("method.objective") == "sft":
        del lines["Languages"]
    facts = {}
    for title, line in lines.items():
        parts = line.replace("}", "{").split("{")
        if all(key in settings and key not in varied for key in parts[1::2]):
            parts[1::2] = [_text(settings[key]) for key in parts[1::2]]
            facts[title] = "".join(parts)
    return facts


def progress_facts(run: RunFolder, metrics: pd.DataFrame) -> Facts:
    step = int(metrics.index.max())
    state = "finished" if run.exported_step() == step else "not finished"
    facts = {"Trained": f"To step {step:,}, {state}"}
    if "seconds/step" in metrics:
        facts["Trained"] += f". The steps took {_duration(metrics['seconds/step'].sum())}."
    if "skipped_updates" in metrics and (skipped := int(metrics["skipped_updates"].sum())):
        facts["Skipped"] = f"{skipped} updates, whose gradient was not finite"
    return facts


def settings_table(settings: Row) -> Table:
    defaults = storable_settings(Config())
    changed = {key: value for key, value in settings.items() if value != defaults.get(key, value)}
    rows: list[dict[str, Cell]] = [{"setting": key, "value": _text(value)} for key, value in changed.items()]
    return Table("settings", "Settings that differ from the defaults", rows)


def outcome_table(runs: Mapping[str, pd.DataFrame]) -> Table:
    rows = [
        {"run": name} | row if len(runs) > 1 else row for name, metrics in runs.items() for row in _changes(metrics)
    ]
    note = "Held-out scores are step 0's and the latest. The rest are means over the first and last tenth of the steps."
    return Table("outcome", "How it came out", rows, note)


def headline_table(evaluations: Sequence[Scores]) -> Table:
    """Each benchmark's mean over all its languages."""
    rows: list[dict[str, Cell]] = [
        {"benchmark": name, "decoding": sampling_name(scores.record["settings"])}
        | {measure: accuracy(scores.strata(name, "all", measure)) for measure in MEASURES}
        for scores in evaluations
        for name in scores.weights
    ]
    note = f"Of {evaluations[0].record['model']}, over all languages, with 95% intervals."
    return Table("headline", "Benchmark accuracy (%)", rows, note)


def evaluation_facts(folder: Path, scores: Scores) -> Facts:
    record = scores.record
    settings = record["settings"]
    responses = scores.responses
    sizes = responses.groupby("benchmark", sort=False)[["problem", "question_language"]].nunique()
    decoding = sampling_name(settings)
    if limit := settings.get("eval.max_new_tokens"):
        decoding += f", up to {limit:,} tokens"
    return {
        "Model": record["model"] + (f", at {record['endpoint']}" if "endpoint" in record else ""),
        "Questions": "; ".join(
            f"{name}: {count:,} problems × {codes} languages" for name, count, codes in sizes.itertuples()
        ),
        "Decoding": decoding,
        "Responses": f"{len(responses):,}, in {folder}",
    }


def _changes(metrics: pd.DataFrame) -> Iterator[dict[str, Cell]]:
    for measure in MEASURES:
        if len(scores := metrics.get(f"validation/{measure}", pd.Series()).dropna()):
            ends: dict[str, Cell] = {"start": Estimate(scores.loc[0]) if 0 in scores.index else None}
            ends["end"] = Estimate(scores.iloc[-1]) if scores.index[-1] else None
            yield {"measure": f"held-out {measure} accuracy (%)", **ends}
    steps = metrics[metrics.index > 0]
    tenth = max(1, len(steps) // 10)
    means = {"start": steps.iloc[:tenth].mean().dropna(), "end": steps.iloc[-tenth:].mean().dropna()}
    numbers = {"reward": "reward"} if "sampler_gap" in metrics or "loss" not in metrics else {"loss": "loss"}
    for key, title in (numbers | _RATES | {"response_length": "response length"}).items():
        kind = Estimate if key in _RATES else round if key == "response_length" else float
        if ends := {end: kind(theirs[key]) for end, theirs in means.items() if key in theirs}:
            yield {"measure": title, **ends}


def _text(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
