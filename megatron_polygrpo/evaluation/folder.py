"""An evaluation's folder: evaluation.json says what was asked, and responses.jsonl holds what came back."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import lock, read_json
from megatron_polygrpo.base.run_folder import RunFolder, step_name, step_of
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


def newest_finished(run: Path, kind: str) -> Path | None:
    return next(filter(is_finished, reversed(RunFolder(run).evaluations(kind))), None)


def current_evaluation(run: RunFolder) -> Path | None:
    """The finished `eval` of the run's newest model, if there is one."""
    if not (run.checkpoints() or run.exported_step()):
        return None
    newest = newest_model(run)
    model = provenance(newest)
    folder = run.path / "eval" / step_name(model.get("step") or step_of(newest))
    if not is_finished(folder):
        return None
    return folder if model.get("fingerprint") in (None, recorded_fingerprint(folder)) else None


def read_evaluation(folder: Path) -> Row:
    require((folder / RECORD).exists(), f"{folder} is not an evaluation's folder. `polygrpo eval` makes one.")
    require(is_finished(folder), f"The evaluation in {folder} is not finished. The command that began it resumes it.")
    return read_json(folder / RECORD)
