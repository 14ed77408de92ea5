"""run.json's `history`: the settings with which each step was trained.

An entry holds a step, and the settings that differ from the entry before. Steps that are trained again get a later one.
"""

from typing import Any

from megatron_polygrpo.base.files import read_json, write_json
from megatron_polygrpo.base.run_folder import RunFolder

History = list[dict[str, Any]]


def settings_of_step(history: History, step: int) -> dict[str, Any]:
    """Of the last time that it was trained."""
    settings: dict[str, Any] = {}
    used: dict[str, Any] = {}
    for entry in history:
        settings = settings | entry["settings"]
        if entry["from_step"] <= step:
            used = settings
    return used


def note_settings(run: RunFolder, settings: dict[str, Any], step: int) -> None:
    """Is called once a command has trained its first step, so settings that trained nothing leave no trace."""
    record = read_json(run.record)
    history: History = record.get("history", [])
    last = {key: value for entry in history for key, value in entry["settings"].items()}
    changed = {key: value for key, value in settings.items() if key not in last or last[key] != value}
    if changed or step < history[-1]["from_step"]:
        write_json(run.record, record | {"history": [*history, {"from_step": step, "settings": changed}]})
