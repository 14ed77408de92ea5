"""What a config must satisfy, as far as can be told without the model or the data."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence, Set
from pathlib import Path
from typing import Any

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.languages import OWN_LANGUAGE
from megatron_polygrpo.config.prompt_checks import check_asks_for_language, check_languages, check_prompt
from megatron_polygrpo.config.settings import Config, MethodConfig, PromptConfig, setting_values, settings

BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}
_OF_OWN_SERVERS = ("rollout.replicas", "rollout.tp", "rollout.memory_fraction", "rollout.server_args")
# Settings that can leave others idle: when they do, and which.
SWITCHES: dict[str, tuple[Callable[[Any], bool], tuple[str, ...]]] = {
    "model.path": (lambda path: Path(path).expanduser().is_dir(), ("model.revision",)),
    "method.constrained": (operator.not_, ("method.languages", "prompt.instruction", "reward.language")),
    "method.beta": (operator.not_, ("train.tied_keep",)),
    "rollout.backend": (lambda name: name == "embedded", (*_OF_OWN_SERVERS, "rollout.python")),
    "rollout.urls": (bool, _OF_OWN_SERVERS),
    "cluster.container": (operator.not_, ("cluster.runtime", "cluster.mounts")),
}


def check_config(config: Config) -> None:
    for key, spec, value in settings(config):
        if value is not None:
            _check_value(key, spec, value)
    _check_method(config.method, config.prompt)
    check_languages("eval.high_resource", config.eval.high_resource)
    train = config.train
    rollout = config.rollout
    require(
        train.questions_per_step % train.updates_per_step == 0,
        f"train.updates_per_step={train.updates_per_step} must divide "
        f"train.questions_per_step={train.questions_per_step}.",
    )
    require(not (rollout.urls and rollout.backend == "embedded"), "rollout.urls needs rollout.backend=sglang.")
    require(not (rollout.urls and rollout.transport == "ipc"), "rollout.urls needs rollout.transport=group or folder.")
    require(
        not (rollout.carry_over and config.method.max_refills),
        "rollout.carry_over learns every group, and method.max_refills drops some. Set one of them to 0.",
    )
    require(
        not (rollout.urls and config.method.script_constrained),
        "method.script_constrained needs the servers that the run starts itself, which hold its masks. "
        "Unset rollout.urls.",
    )
    is_cut = config.eval.top_p < 1 or config.eval.top_k
    require(not is_cut or config.eval.temperature > 0, "eval.top_p and eval.top_k need eval.temperature above 0.")
    for key in config.run.allow_changes:
        require(
            is_mendable(key),
            f"run.allow_changes: only reward settings and data.train may change, "
            f"as may method.advantages, and not {key}.",
        )
    for url in rollout.urls:
        require(url.startswith(("http://", "https://")), f"rollout.urls: write {url} as http://HOST:PORT.")
        require("@" not in url, "rollout.urls must hold no password. Put the key in POLYGRPO_SGLANG_KEY.")
    for argument in rollout.server_args:
        require("api-key" not in argument, "rollout.server_args must hold no key. Each server gets a fresh one.")


def is_mendable(key: str) -> bool:
    """Whether a run may go on with a change to it, once told to."""
    return key.startswith("reward.") or key in ("method.advantages", "data.train", "data.response_column")


def _check_value(key: str, spec: dataclasses.Field, value: Any) -> None:
    if choices := spec.metadata["choices"]:
        require(value in choices, f"{key}={value} must be one of: {', '.join(choices)}.")
    require(not isinstance(value, float) or math.isfinite(value), f"{key}={value} must be a finite number.")
    if spec.type in (list[str], list[int]):
        require(not any(isinstance(item, list | dict) for item in value), f"{key} must be a flat list.")
    for name, holds in BOUNDS.items():
        if (bound := spec.metadata[name]) is not None:
            require(holds(value, bound), f"{key}={value} must be {name.replace('_', ' ')} {bound}.")


def _check_method(method: MethodConfig, prompt: PromptConfig) -> None:
    least = 1 if method.is_supervised else 2
    require(method.group_size >= least, f"method.free + method.constrained must be at least {least}.")
    if method.is_supervised:
        _check_supervised(method, prompt)
    check_prompt(prompt)
    require(
        not method.adaptive
        or (0 < method.constrained < len(method.languages) and OWN_LANGUAGE not in method.languages),
        "method.adaptive needs a choice: more method.languages than method.constrained, and `question` not among them.",
    )
    if not method.constrained:
        return
    require(bool(method.languages), "method.languages is empty, but method.constrained is not 0.")
    check_asks_for_language(prompt)
    check_languages("method.languages", [name for name in method.languages if name != OWN_LANGUAGE])


def _check_supervised(method: MethodConfig, prompt: PromptConfig) -> None:
    require(
        not method.constrained or method.languages == [OWN_LANGUAGE],
        "method.objective=sft has one response to a question, so it cannot ask for other languages. "
        "Use variants/sft, or set method.languages=[question].",
    )
    idle: dict[str, Any] = {"method.advantages": method.advantages, "method.max_refills": method.max_refills}
    idle |= {"method.script_constrained": method.script_constrained, "prompt.prefix": prompt.prefix}
    for key, value in idle.items():
        require(not value, f"{key} has no effect with method.objective=sft, which samples nothing. Unset it.")


def check_effects(config: Config, began_with: dict[str, Any] | None = None) -> None:
    """Refuses what would seem to change the results and could not. A run that has begun with it may go on."""
    method = config.method
    train = config.train
    began_with = began_with or {}
    changed = _changed(config, began_with)
    for key in ("method.objective", "method.clip", "method.clip_high"):
        require(
            train.updates_per_step > 1 or changed.get(key) in (None, "sft"),
            f"{key}={changed.get(key)} has no effect at one update a step, where every ratio is 1. "
            "Set train.updates_per_step to 2 or more.",
        )
    require(
        not (config.prompt.style == "r1" and config.prompt.thinking is False and config.reward.format)
        or began_with.get("prompt.thinking") is False,
        "With prompt.thinking=off, no response can earn the format reward of prompt.style=r1. "
        "Set prompt.style=paper, or reward.format=0.",
    )
    needs = {
        "train.fp8_recipe": (train.precision == "fp8", "train.precision=fp8"),
        "train.lora_alpha": (train.lora_rank > 0, "train.lora_rank"),
        "train.final_lr_share": (train.schedule != "constant", "a train.schedule"),
        "reward.overlong_share": (config.reward.overlong > 0, "reward.overlong"),
        "method.script_constrained": (method.constrained, "method.constrained"),
        "method.language_floor": (method.adaptive, "method.adaptive=true"),
        "method.max_refills": (
            config.reward.accuracy or config.reward.custom or config.reward.group,
            "reward.accuracy or reward.custom",
        ),
        "data.validation_limit": (config.data.validation, "data.validation"),
    }
    for key, (is_met, needed) in needs.items():
        require(bool(is_met) or key not in changed, f"{key}={changed.get(key)} has no effect without {needed}.")


def check_typed_effects(config: Config, order: Sequence[str], typed: Set[str], began_with: dict[str, Any]) -> None:
    """Refuses an override that an earlier setting leaves idle. A file serves many runs, and a later switch wins."""
    values = setting_values(config)
    changed = _changed(config, began_with)
    places = {key: place for place, key in enumerate(order)}
    for switch, (is_off, keys) in SWITCHES.items():
        for key in keys if is_off(values[switch]) else ():
            is_idle = key in typed and key in changed and places[key] > places.get(switch, -1)
            require(not is_idle, f"{key} has no effect with {switch}={values[switch]}. Leave it out, or change that.")


def _changed(config: Config, began_with: dict[str, Any]) -> dict[str, Any]:
    """The settings that are neither at their default nor as the run began."""
    defaults = setting_values(Config())
    values = setting_values(config)
    return {key: value for key, value in values.items() if value not in (defaults[key], began_with.get(key))}
