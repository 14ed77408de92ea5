"""Reads a config from recipes, files and `key=value` overrides, and writes one back."""

import difflib
import json
import os
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.checks import SWITCHES, check_config, check_effects, check_typed_effects
from megatron_polygrpo.config.interpolation import expand, first_line, literal, with_shell_variables
from megatron_polygrpo.config.migration import REMOVED, upgraded, upgraded_record
from megatron_polygrpo.config.other_trainers import equivalent
from megatron_polygrpo.config.recipes import RECIPES, recipe_names
from megatron_polygrpo.config.settings import Config, TrainConfig, nested, setting_values, settings

TYPES = {key: spec.type for key, spec, _ in settings(Config())}
SCHEMALESS = "eval.request"  # no schema types its values, so YAML does
MAX_FILE_BYTES = 1 << 20
MAX_FILES = 100
OWN_DATA = "for_its_own_data"  # in a file: sections that are dropped when a later config names other data

OmegaConf.register_resolver("shipped", lambda name: str(RECIPES / name), replace=True)


class _AsTyped(yaml.SafeLoader):
    """Leaves scalars for the schema to convert. YAML reads 12:00:00 as 43200, 0123 as 83 and Norwegian as False."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _WithExponents(yaml.SafeLoader):
    """Reads 1e-5 as a number, as JSON does."""


_WithExponents.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+\.?\d*[eE][-+]?\d+$"), "-0123456789")


class _ForData(NamedTuple):
    """Settings that hold only while `data.train` is `train`."""

    train: Any
    settings: dict[str, Any]


def load_config(name: str, extras: Sequence[str] = (), began_with: dict[str, Any] | None = None) -> Config:
    """`extras` are further configs and `key=value` overrides, and a later one wins. `began_with` is a study's."""
    given = _assignments([name, *extras])
    config = _apply(Config(), given)
    folder = Path(config.run.dir or default_folder(name)).expanduser()
    config.run.dir = str(folder)
    require(bool(config.model.path), "model.path is not set. Give a Hugging Face folder or id.")
    require(bool(config.data.train), "data.train is not set. Give a file of questions and answers.")
    check_config(config)
    began_with = upgraded_record(began_with or RunFolder(folder).read_record().get("settings", {}))
    check_effects(config, began_with)
    typed = {extra.partition("=")[0] for extra in extras}
    check_typed_effects(config, [key for key, _ in given], typed, began_with)
    return config


def default_folder(name: str) -> str:
    return f"runs/{Path(name).name.removesuffix('.yaml')}"


def apply_overrides(config: Config, overrides: Sequence[str]) -> Config:
    return _apply(config, _assignments(overrides))


def dump_config(values: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(literal(nested(values)))


def as_overrides(config: Config) -> list[str]:
    """What a job is told: every setting that is not at its default, but for those that only shape the job."""
    defaults = setting_values(Config())
    values = setting_values(config)
    keys = [key for key in values if values[key] != defaults[key] and not key.startswith("cluster.")]
    # The later of two settings wins, so those that overrule others go last.
    keys.sort(key=lambda key: key in SWITCHES or key == "train.steps")
    return [f"{key}={as_text(values[key])}" for key in keys]


def as_text(value: Any) -> str:
    """As an override gives it."""
    if isinstance(value, str | os.PathLike):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=_plain)


def words_of(given: Mapping[str, Any]) -> list[str]:
    """A config as a dict, with sections or with dotted keys, as the configs and overrides that it stands for."""
    tree = {
        key: dict(value) if key not in TYPES and isinstance(value, Mapping) else value for key, value in given.items()
    }
    parents = tree.pop("extends", [])
    words = [str(parent) for parent in (parents if isinstance(parents, list | tuple) else [parents])]
    for key, value in _in_order("The dict", _flatten(tree)).items():
        require(key in TYPES, f"{key} is not a setting. {REMOVED.get(key) or _hint(key, value)}")
        is_single = TYPES[key] == list[str] and isinstance(value, str | os.PathLike)
        try:
            words.append(f"{key}={as_text([value] if is_single else value)}")
        except (TypeError, ValueError) as error:
            raise UserError(f"{key}: {error}") from None
    return words


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be a setting. Name a function as file.py:function.")


@cache
def _blank_tree() -> bytes:
    """Building it takes most of the time of reading a config, and a sweep reads hundreds."""
    return pickle.dumps(OmegaConf.structured(Config))


def _apply(config: Config, given: Sequence[tuple[str, Any]]) -> Config:
    tree = pickle.loads(_blank_tree())
    defaults = setting_values(Config())
    for key, value in setting_values(config).items():
        if value != defaults[key]:
            _assign(tree, key, literal(value))
    for key, value in given:
        _assign(tree, key, value)
    lengths = [key for key, value in given if key in ("train.steps", "train.epochs") and value is not None]
    if lengths[-1:] == ["train.epochs"]:
        tree.train.steps = None
    try:
        expand(tree)
        config = cast(Config, OmegaConf.to_object(tree))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from None
    if config.train.steps is not None:
        config.train.epochs = TrainConfig.epochs
    return config


def _assignments(overrides: Sequence[str]) -> list[tuple[str, Any]]:
    given: list[tuple[str, Any]] = []
    for override in overrides:
        if "=" in override and (override.partition("=")[0] in TYPES or not os.path.isfile(override)):  # noqa: PTH113
            given.append(_read_override(override))
        else:
            given += _read_file(_find(override, Path()), chain=(), sizes=[])
    data = dict(given).get("data.train")
    holding: list[tuple[str, Any]] = []
    for key, value in given:
        if not isinstance(value, _ForData):
            holding.append((key, value))
        elif data in (value.train, [value.train]):
            holding += value.settings.items()
    return holding


def _find(name: str, beside: Path) -> Path:
    for path in (beside / Path(name).expanduser(), RECIPES / f"{name}.yaml"):
        if path.is_file():
            return path
    require(name not in TYPES, f"{name} has no value. Write {name}=VALUE, with no spaces.")
    require(f"variants/{name}" not in recipe_names(), f"{name} is not a file or a recipe. Write variants/{name}.")
    raise UserError(f"{name} is not a file, a recipe or a key=value. The recipes are: {', '.join(recipe_names())}.")


def _read_file(path: Path, chain: tuple[Path, ...], sizes: list[int]) -> Iterator[tuple[str, Any]]:
    """`chain` holds the files that extend this one, and `sizes` grows with every file that is read."""
    require(path.resolve() not in chain, f"{path} extends itself.")
    sizes.append(path.stat().st_size)
    require(sizes[-1] <= MAX_FILE_BYTES, f"{path} is over 1 MiB, too large for a config.")
    require(
        len(sizes) <= MAX_FILES and sum(sizes) <= 2 * MAX_FILE_BYTES,
        f"{(*chain, path)[0]} extends over {MAX_FILES} files or 2 MiB, counting each as often as it is named.",
    )
    tree = _read_yaml(path)
    parents = tree.pop("extends", [])
    for parent in parents if isinstance(parents, list) else [parents]:
        yield from _read_file(_find(str(parent), path.parent), (*chain, path.resolve()), sizes)
    run = RunFolder(path.parent)
    is_stored = run.is_run and path == run.config
    conditional = tree.pop(OWN_DATA, None)
    always = _in_order(path, (upgraded_record if is_stored else upgraded)(_flatten(tree)))
    yield from always.items()
    if conditional is not None:
        is_sound = "data.train" in always and isinstance(conditional, dict)
        require(is_sound, f"{path}: {OWN_DATA} must hold sections, and the file must set data.train.")
        yield OWN_DATA, _ForData(always["data.train"], _in_order(path, _flatten(conditional)))
    if is_stored:
        yield "run.dir", literal(str(run.path))  # the folder may have been copied or moved since it was written


def _read_yaml(path: Path) -> dict[Any, Any]:
    text = ""
    try:
        text = path.read_text(encoding="utf-8")
        typed = OmegaConf.to_container(OmegaConf.load(path))  # refuses a repeated key, and aliases that multiply
        tree = yaml.load(text, _AsTyped) or {}
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, OSError) as error:
        hint = "\nIndent with spaces, not tabs." if "\n\t" in text else ""
        raise UserError(f"{path} cannot be read as a config: {error}{hint}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as `train:`, not a list.")
    if SCHEMALESS in (values := _flatten(cast(dict, typed))):
        section, name = SCHEMALESS.split(".")
        tree.pop(SCHEMALESS, None)
        tree[section] = (tree.get(section) or {}) | {name: values[SCHEMALESS]}
    return tree


def _in_order(path: Path | str, values: dict[str, Any]) -> dict[str, Any]:
    """Within one file no setting is later than another, so two that overrule each other cannot both be meant."""
    if values.get("train.steps") is None:
        return values
    require(
        str(values.get("train.epochs", TrainConfig.epochs)) == str(TrainConfig.epochs),
        f"{path} sets both train.steps and train.epochs. Remove one of them.",
    )
    return {key: value for key, value in values.items() if key != "train.epochs"}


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
        return key, literal(text)
    try:
        if key == SCHEMALESS:
            return key, literal(yaml.load(text, _WithExponents))
        return key, None if text == "null" else literal(yaml.load(text, yaml.BaseLoader))  # as typed, like a file
    except yaml.YAMLError, RecursionError, ValueError:
        raise UserError(f"{key}: {text!r} cannot be read. Write a list as [a,b].") from None


def _assign(tree: DictConfig, key: str, value: Any) -> None:
    require(key not in REMOVED, f"{key} is no longer a setting. {REMOVED.get(key)}")
    if key not in TYPES:
        raise UserError(f"{key} is not a setting. {_hint(key, value)}")
    if TYPES[key] == list[str] and isinstance(value, str):
        value = [value]
    if key == "cluster.setup" and isinstance(value, list):
        value = [with_shell_variables(line) if isinstance(line, str) else line for line in value]
    try:
        OmegaConf.update(tree, key, value, merge=False)
    except (OmegaConfBaseException, ValueError) as error:
        require(value is not None, f"{key} cannot be empty or null. Give it a value, or leave it out.")
        raise UserError(f"{key}: {first_line(error)}") from None


def _hint(key: str, value: Any) -> str:
    """For a key that is not a setting."""
    ours = [full for full in TYPES if full.endswith(f".{key}")]
    if answer := equivalent(key, value, shortened=not ours):
        return answer
    close = ours or difflib.get_close_matches(key, TYPES, n=1)
    return f"Did you mean {' or '.join(close)}?" if close else "docs/configuration.md lists them."
