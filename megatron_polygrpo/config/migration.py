"""Brings the settings that earlier releases stored up to date. Nothing else knows what they called things."""

from typing import Any

from megatron_polygrpo.base.languages import OWN_LANGUAGE, language_code
from megatron_polygrpo.config.settings import PRIVATE

# Each with what to do instead.
REMOVED = {
    "data.version": "Leave it out. A stored run continues with `polygrpo train RUN/config.yaml`.",
    "prompt.version": "Leave it out. To ask for a language and not for its variety, write `pt` for `pt-BR`.",
    "train.thin_reference": "train.tied_keep=1 takes the KL term on every group.",
}


def upgraded(given: dict[str, Any]) -> dict[str, Any]:
    """A config file's settings without the removed ones, and with those that now have their effect."""
    values = {key: value for key, value in given.items() if key not in REMOVED}
    if str(given.get("train.thin_reference")).lower() in ("false", "no", "off") and "train.tied_keep" in given:
        values["train.tied_keep"] = 1.0
    if str(given.get("prompt.version")) == "1" and isinstance(languages := given.get("method.languages"), list):
        values["method.languages"] = [_without_variety(name) for name in languages]
    if "data.version" in given and given.get("train.steps"):  # a stored config, whose steps overruled its epochs
        values["train.epochs"] = 1
    return values


def upgraded_record(stored: dict[str, Any]) -> dict[str, Any]:
    """As `upgraded`, for all that a run, a study or an evaluation recorded."""
    if "prompt.template" in stored and "prompt.style" not in stored:  # 0.1.0 had no other way than these
        stored = {"data.version": 1, "prompt.version": 1, "train.thin_reference": False} | stored
    return {key: value for key, value in upgraded(stored).items() if key not in PRIVATE}


def _without_variety(name: str) -> str:
    return name if name == OWN_LANGUAGE else language_code(name)
