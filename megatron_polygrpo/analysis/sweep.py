"""Plans a sweep: a study whose arms are the points of a grid over any settings."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Sequence

from megatron_polygrpo.analysis.study import Planned, Study, earlier_settings, plan_runs, study_folder
from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.config.checks import check_effects
from megatron_polygrpo.config.reading import TYPES, apply_overrides, as_text, load_config
from megatron_polygrpo.config.settings import Config, setting_values

MAX_RUNS = 1000  # the largest job array that Slurm takes by default
QUESTIONS = ("eval.benchmarks", "eval.languages", "eval.limit")
PIECE = re.compile(r'\\,|, |"(?:[^"\\]|\\.)*+"|.', re.DOTALL)


def plan_sweep(name: str, extras: Sequence[str], seeds: int) -> tuple[Study, Planned]:
    """An override with several values, as in `train.lr=1e-6,3e-6`, is an axis of the grid."""
    choices = [_choices(word) for word in extras]
    keys = [words[0].partition("=")[0] for words in choices]
    swept = [key for key, words in zip(keys, choices, strict=True) if len(words) > 1]
    require(bool(swept), "There is nothing to sweep. Give a setting several values, as in train.lr=1e-6,3e-6.")
    for key in swept:
        require(keys.count(key) == 1, f"{key} is given twice. Give all its values at once, with commas.")
        require(key != "run.dir", "run.dir cannot be swept. It is the sweep's folder, which holds every run.")
        require(key != "run.seed", "To sweep run.seed, give the first seed in it, and their number in --seeds.")
    require(seeds >= 1, "--seeds must be at least 1.")
    count = seeds * math.prod(map(len, choices))
    require(
        count <= MAX_RUNS, f"The sweep has {count:,} runs, and the limit is {MAX_RUNS:,}. Give fewer values or seeds."
    )

    points = list(itertools.product(*choices))
    folder = study_folder(name, points[0], "sweep")
    earlier = earlier_settings(folder)
    configs: dict[str, Config] = {}
    grid: dict[str, dict[str, str]] = {}
    for words in points:
        typed = [word for key, word in zip(keys, words, strict=True) if key in swept]
        try:
            config = load_config(name, words, next(iter(earlier.values()), None))
            values = setting_values(config)
            point = {key: as_text(values[key]) for key in swept}
            arm = _folder_name(point)
            check_effects(config, earlier.get(arm))  # another point's settings excuse nothing
        except UserError as error:
            raise UserError(f"At {' '.join(typed)}: {error}") from None
        require(
            arm not in configs,
            f"{' '.join(typed)} has the same settings as another point. Remove a repeated value, and put a swept "
            "setting after any config or setting that overrules it.",
        )
        configs[arm] = config
        grid[arm] = point
    varied = _varied(list(configs.values()))
    return plan_runs(folder, configs, seeds, {"grid": grid, "varied": sorted({*swept, *varied})})


def split_values(text: str, is_prose: bool = False) -> list[str]:
    """At each comma outside brackets. `\\,` is a comma in a value; in prose, so is one before a space."""
    values = [""]
    depth = 0
    for piece in PIECE.findall(text):
        if not depth and (piece == "," or (piece == ", " and not is_prose)):
            values.append("")
            continue
        depth = max(0, depth + (piece in ("[", "{")) - (piece in ("]", "}")))
        values[-1] += "," if piece == "\\," else piece
    return values


def _choices(word: str) -> list[str]:
    """The overrides that a word stands for."""
    key, equals, text = word.partition("=")
    if not equals or (key not in TYPES and os.path.isfile(word)):  # noqa: PTH113
        return [word]
    if key not in TYPES:
        apply_overrides(Config(), [word])  # says what was meant
    if key.startswith("cluster."):  # one job array has one shape, and Slurm's own lists have commas
        return [word]
    values = split_values(text, is_prose=key.startswith("prompt."))
    require(len(values) == 1 or all(values), f"{word} has an empty value. Remove a comma, or write null to unset it.")
    return [f"{key}={value}" for value in values]


def _folder_name(point: dict[str, str]) -> str:
    """It depends on the values alone, so a point keeps its folder when the grid grows or is given in another order."""
    name = "_".join(f"{key}-{value}" for key, value in sorted(point.items()))
    if len(name) <= 120 and all(re.fullmatch(r"[a-z0-9.+-]+", value) for value in point.values()):
        return name
    digest = hashlib.sha256(ascii(sorted(point.items())).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_.]+', '-', name)[:110].rstrip('-')}-{digest}"


def _varied(configs: Sequence[Config]) -> set[str]:
    """The settings that differ, which interpolations and `for_its_own_data` can make more than those swept."""
    first, *others = map(setting_values, configs)
    varied = {key for values in others for key in first if values[key] != first[key]} - {"run.dir"}
    for key in sorted(varied):
        require(
            key not in QUESTIONS,
            f"The sweep's runs would differ in {key}, and one table needs the same questions for all. "
            "Give it one value, after the swept settings.",
        )
        require(not key.startswith("cluster."), f"The sweep's runs would differ in {key}, but they are one job array.")
    return varied
