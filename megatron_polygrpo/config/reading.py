"""Reads a config from recipes, files and `key=value` overrides, and writes one back."""

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.checks import check_config, check_effects
from megatron_polygrpo.config.settings import PAPER_DETECTOR, Config, settings

RECIPES = Path(str(resources.files("megatron_polygrpo.conf")))
TYPES = {key: spec.type for key, spec, _ in settings(Config())}
MAX_FILE_BYTES = 1 << 20
OWN_DATA = "for_its_own_data"  # in a file: sections that are dropped when a later config names other data

OmegaConf.register_resolver("shipped", lambda name: str(RECIPES / name), replace=True)


class _AsTyped(yaml.SafeLoader):
    """Leaves scalars for the schema to convert. YAML reads 12:00:00 as 43200, 0123 as 83 and Norwegian as False."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _ForData(NamedTuple):
    """Settings that hold only while `data.train` is `train`."""

    train: Any
    settings: dict[str, Any]


def load_config(name: str, extras: Sequence[str] = (), began_with: dict[str, Any] | None = None) -> Config:
    """`extras` are further configs and `key=value` overrides, and a later one wins. `began_with` is a study's."""
    config = apply_overrides(Config(), [name, *extras])
    folder = Path(config.run.dir or f"runs/{Path(name).name.removesuffix('.yaml')}").expanduser()
    if began_with := began_with or RunFolder(folder).read_record().get("settings"):
        config = apply_overrides(defaults_of_run(began_with), [name, *extras])
        if config.data.version == 1:
            _keep_first_recipes(config, began_with, extras)
    config.run.dir = str(folder)
    require(bool(config.model.path), "model.path is not set. Give a Hugging Face folder or id.")
    require(bool(config.data.train), "data.train is not set. Give a file of questions and answers.")
    check_config(config)
    if not began_with:
        check_effects(config)
    return config


def defaults_of_run(began_with: dict[str, Any]) -> Config:
    """Today's defaults, but for those that have changed, or have been added, since a run began."""
    config = Config()
    for key, spec, _ in settings(config):
        former = spec.metadata["formerly"]
        if former is not dataclasses.MISSING and began_with.get(key, former) == former:
            setattr(getattr(config, key.partition(".")[0]), spec.name, former)
    return config


def _keep_first_recipes(config: Config, began_with: dict[str, Any], extras: Sequence[str]) -> None:
    """The recipes of 0.1.0 cut any data to 18,140 problems, and named no detector."""
    if config.data.limit is None and began_with.get("data.limit") == 18140 and "data.limit=null" not in extras:
        config.data.limit = 18140
    if config.reward.detector == PAPER_DETECTOR and not began_with.get("reward.detector"):
        config.reward.detector = None


def apply_overrides(config: Config, overrides: Sequence[str]) -> Config:
    tree = OmegaConf.structured(Config)
    for key, _, value in settings(config):
        _assign(tree, key, _literal(value))
    for key, value in _assignments(overrides):
        _assign(tree, key, value)
    try:
        return cast(Config, OmegaConf.to_object(tree))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {_first_line(error)}") from None


def dump_config(config: Config) -> str:
    return OmegaConf.to_yaml(_literal(dataclasses.asdict(config)))


def as_overrides(config: Config) -> list[str]:
    """What a job is told: every setting that is not at its default, but for those that only shape the job."""
    defaults = {key: value for key, _, value in settings(Config())}
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, _, value in settings(config)
        if value != defaults[key] and not key.startswith("cluster.")
    ]


def recipe_names() -> list[str]:
    return sorted(str(path.relative_to(RECIPES)).removesuffix(".yaml") for path in RECIPES.rglob("*.yaml"))


def _assignments(overrides: Sequence[str]) -> Iterator[tuple[str, Any]]:
    given: list[tuple[str, Any]] = []
    for override in overrides:
        is_setting = "=" in override and (override.partition("=")[0] in TYPES or not os.path.isfile(override))  # noqa: PTH113
        given += [_read_override(override)] if is_setting else _read_file(_find(override, Path()))
    data = dict(given).get("data.train")
    for key, value in given:
        if not isinstance(value, _ForData):
            yield key, value
        elif data in (value.train, [value.train]):
            yield from value.settings.items()


def _find(name: str, beside: Path) -> Path:
    for path in (beside / Path(name).expanduser(), RECIPES / f"{name}.yaml"):
        if path.is_file():
            return path
    require(name not in TYPES, f"{name} has no value. Write {name}=VALUE, with no spaces.")
    raise UserError(f"{name} is not a file, a recipe or a key=value. The recipes are: {', '.join(recipe_names())}.")


def _read_file(path: Path, chain: tuple[Path, ...] = ()) -> Iterator[tuple[str, Any]]:
    if path.resolve() in chain:
        raise UserError(f"{path} extends itself.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over 1 MiB, too large for a config.")
    text = ""
    try:
        text = path.read_text(encoding="utf-8")
        OmegaConf.load(path)  # refuses a repeated key, and aliases that multiply
        tree = yaml.load(text, _AsTyped) or {}
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, OSError) as error:
        hint = "\nIndent with spaces, not tabs." if "\n\t" in text else ""
        raise UserError(f"{path} cannot be read as a config: {error}{hint}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as `train:`, not a list.")
    parents = tree.pop("extends", [])
    for parent in parents if isinstance(parents, list) else [parents]:
        yield from _read_file(_find(str(parent), path.parent), (*chain, path.resolve()))
    conditional, always = tree.pop(OWN_DATA, None), _flatten(tree)
    yield from always.items()
    if conditional is not None:
        is_sound = "data.train" in always and isinstance(conditional, dict)
        require(is_sound, f"{path}: {OWN_DATA} must hold sections, and the file must set data.train.")
        yield OWN_DATA, _ForData(always["data.train"], _flatten(conditional))
    if (run := RunFolder(path.parent)).is_run and path == run.config:
        yield "run.dir", _literal(str(run.path))  # the folder may have been copied or moved since it was written


def _flatten(tree: dict[Any, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for section, values in tree.items():
        if isinstance(values, dict):
            flat |= {f"{section!s}.{key}": value for key, value in values.items()}
        elif values is not None or section not in vars(Config()):
            flat[str(section)] = values
    return flat


def _read_override(override: str) -> tuple[str, Any]:
    key, _, text = override.partition("=")
    is_text = TYPES.get(key) in (str, str | None) or (TYPES.get(key) == list[str] and not text.startswith("["))
    if TYPES.get(key) is Any:  # a text too may begin with a bracket or a slot
        is_text = not re.fullmatch(r"""\{\s*["']?[\w-]+["']?\s*:.*\}|\[\s*["'].*\]""", text, re.DOTALL)
    if is_text and text != "null":
        return key, _literal(text)
    try:
        return key, None if text == "null" else _literal(yaml.load(text, yaml.BaseLoader))  # as typed, like a file
    except yaml.YAMLError, RecursionError:
        raise UserError(f"{key}: {text!r} cannot be read. Write a list as [a,b].") from None


def _assign(tree: DictConfig, key: str, value: Any) -> None:
    if key not in TYPES:
        close = [full for full in TYPES if full.endswith(f".{key}")] or difflib.get_close_matches(key, TYPES, n=1)
        hint = f"Did you mean {' or '.join(close)}?" if close else "docs/configuration.md lists them."
        raise UserError(f"{key} is not a setting. {hint}")
    if TYPES[key] == list[str] and isinstance(value, str):
        value = [value]
    try:
        OmegaConf.update(tree, key, value, merge=False)
    except (OmegaConfBaseException, ValueError) as error:
        raise UserError(f"{key}: {_first_line(error)}") from None


def _literal(value: Any) -> Any:
    """Escapes `${`, which OmegaConf would expand, and the backslashes before it."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if isinstance(value, str):
        *heads, tail = value.split("${")
        return "".join(head + "\\" * (len(head) - len(head.rstrip("\\")) + 1) + "${" for head in heads) + tail
    return value


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
