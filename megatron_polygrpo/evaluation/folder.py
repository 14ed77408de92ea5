"""An evaluation's folder: evaluation.json says what was asked, and responses.jsonl holds what came back."""

import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import lock, read_json
from megatron_polygrpo.base.run_folder import RunFolder, step_name, step_of
from megatron_polygrpo.config.settings import EvalConfig
from megatron_polygrpo.models.locate import newest_model, provenance

RECORD = "evaluation.json"
RESPONSES = "responses.jsonl"
LENS = "lens.json"
FINGERPRINT = "The model's fingerprint"
Row = dict[str, Any]


def claim_output(folder: Path, record: str) -> AbstractContextManager:
    """Holds a folder that is empty, or has a `record` file from an earlier attempt."""
    folder.mkdir(parents=True, exist_ok=True)
    is_ours = (folder / record).exists() or all(path.name.startswith(".") for path in folder.iterdir())
    require(is_ours, f"{folder} holds other files, and no {record}. Choose another folder.")
    return lock(folder / ".lock", f"Another command is writing to {folder}.")


def refuse_changes(before: Row, now: Row, remedy: str) -> None:
    for key, old in before.items():
        require(now.get(key) == old, f"{key} was {old!r:.200}, and is now {now.get(key)!r:.200}. {remedy}")


def is_finished(folder: Path) -> bool:
    return (folder / RECORD).exists() and read_json(folder / RECORD)["finished"]


def recorded_fingerprint(folder: Path) -> str | None:
    return read_json(folder / RECORD)["identity"].get(FINGERPRINT) if (folder / RECORD).exists() else None


def sampling_name(settings: Row) -> str:
    """`greedy`, or such as t0.7-p0.95-n4, from an evaluation's settings."""
    if not settings.get("eval.temperature"):
        return "greedy"
    letters = {"t": "temperature", "p": "top_p", "k": "top_k", "n": "samples"}
    values = {letter: (settings.get(f"eval.{name}"), getattr(EvalConfig, name)) for letter, name in letters.items()}
    return "-".join(f"{letter}{value:g}" for letter, (value, usual) in values.items() if value not in (None, usual))


def recorded_sampling(folder: Path) -> str:
    return sampling_name(read_json(folder / RECORD)["settings"])


def folder_for_sampling(plain: Path, wanted: EvalConfig, usual: EvalConfig) -> Path:
    """`plain` is for the usual way of sampling, unless another is there already. Each other way goes beside it."""
    ours, theirs = (sampling_name({f"eval.{k}": value for k, value in vars(way).items()}) for way in (wanted, usual))
    named = plain.with_name(f"{plain.name}-{ours}")
    if (plain / RECORD).exists():
        theirs = recorded_sampling(plain)
    return plain if ours == theirs else named


def folder_in_runs(kind: str, name: str, limits: EvalConfig) -> Path:
    """For a model that is no part of a run."""
    return folder_for_sampling(Path("runs") / "-".join([kind, *re.findall(r"[\w.]+", name)[-8:]]), limits, EvalConfig())


def newest_finished(run: Path, kind: str) -> list[Path]:
    """Of the last step that has any: one for each way of sampling."""
    finished = sorted(filter(is_finished, (run / kind).glob("step-[0-9]*")))
    return [folder for folder in finished if step_of(folder) == max(map(step_of, finished))]


def current_evaluations(run: RunFolder) -> list[Path]:
    """Each finished `eval` of the run's newest model. One that was sampled as the run's config says comes first."""
    if not (run.checkpoints() or run.exported_step()):
        return []
    newest = newest_model(run)
    model = provenance(newest)
    plain = run.path / "eval" / step_name(model.get("step") or step_of(newest))
    finished = filter(is_finished, [plain, *sorted(plain.parent.glob(f"{plain.name}-*"))])
    return [folder for folder in finished if model.get("fingerprint") in (None, recorded_fingerprint(folder))]


def current_evaluation(run: RunFolder) -> Path | None:
    """The one that was sampled as the run's config says, if it is finished."""
    return next((folder for folder in current_evaluations(run) if folder.name == step_name(step_of(folder))), None)


def read_evaluation(folder: Path) -> Row:
    require((folder / RECORD).exists(), f"{folder} is not an evaluation's folder. `polygrpo eval` makes one.")
    require(is_finished(folder), f"The evaluation in {folder} is not finished. The command that began it resumes it.")
    return read_json(folder / RECORD)
