"""Whether evaluations, or a study's runs, are alike enough for their differences to be the models' or the methods'."""

from collections.abc import Collection, Sequence

from megatron_polygrpo.analysis.study import Study
from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.files import read_json, read_json_lines
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.migration import upgraded_record
from megatron_polygrpo.config.settings import Config, EvalConfig, Fixed, fixed_settings
from megatron_polygrpo.evaluation.folder import Row
from megatron_polygrpo.evaluation.scores import Scores
from megatron_polygrpo.evaluation.tables import Table

UNLIKE = "NOT alike in"


class Unlike(UserError):
    """What is to be compared differs in more than the model or the method."""


def prompt_differences(evaluations: Sequence[Scores]) -> list[str]:
    """A free response is given no instruction and no first words, so those do not count."""
    prompts = [scores.prompt for scores in evaluations]
    return _differences(
        [
            {f"prompt.{name}": getattr(prompt, name) for name in ("style", "system", "examples", "thinking")}
            | {"prompt.template": prompt.user_turn}
            for prompt in prompts
        ]
    )


def sampling_differences(evaluations: Sequence[Scores]) -> list[str]:
    records = [scores.record for scores in evaluations]
    return _differences([_sampling(each["settings"]) | {"eval.request": each.get("request", {})} for each in records])


def training_differences(study: Study, arms: Sequence[str]) -> list[str]:
    """An arm's seeds must agree in everything, and the arms in all but what a study varies."""
    trained = {arm: [_training(study.run(arm, seed)) for seed in study.seeds] for arm in arms}
    within = [key for seeds in trained.values() for key in _differences(seeds)]
    between = [key for key in _differences([seeds[0] for seeds in trained.values()]) if not study.may_differ(key)]
    return sorted({*within, *between})


def refuse_unlike(what: str, differences: Collection[str], remedy: str) -> None:
    if differences:
        raise Unlike(
            f"{what} differ in {', '.join(differences)}, which could explain a gain. {remedy} "
            "To compare them anyway, add --allow-unlike."
        )


def marked_unlike(tables: Sequence[Table], differences: Collection[str]) -> list[Table]:
    """In a column, since a note does not reach a CSV file or a paper."""
    if not differences:
        return list(tables)
    mark = {UNLIKE: ", ".join(differences)}
    return [table._replace(rows=[{**row, **mark} for row in table.rows]) for table in tables]


def _sampling(settings: Row) -> Row:
    names = ["max_new_tokens", "temperature", "samples"]
    if settings.get("eval.temperature"):
        names += ["top_p", "top_k"]
    return {f"eval.{name}": settings.get(f"eval.{name}", getattr(EvalConfig, name)) for name in names}


def _training(run: RunFolder) -> Row:
    """Every value that a setting has had. A model or a file counts by its content, since it may move."""
    record = read_json(run.record)
    history = [entry["settings"] for entry in record.get("history", ())] or [
        upgraded_record(record.get("settings", {}))
    ]
    values: Row = {}
    for key, default in fixed_settings(Config(), Fixed.STUDY).items():
        if not key.startswith(("eval.", "model.", "data.")) and key not in ("train.steps", "train.epochs"):
            had = [history[0].get(key, default), *(later[key] for later in history[1:] if key in later)]
            values[key] = set(map(repr, had))
    steps = sum(1 for _ in read_json_lines(run.metrics))
    return values | record["fingerprints"] | {"train.steps": steps}


def _differences(rows: Sequence[Row]) -> list[str]:
    """A key that an earlier release did not record is no difference."""
    keys = dict.fromkeys(key for row in rows for key in row)
    values = {key: [row[key] for row in rows if key in row] for key in keys}
    return [key for key, (first, *others) in values.items() if any(other != first for other in others)]
