"""The benchmarks' questions. Row n of every language is a translation of one problem."""

import glob
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.languages import language_code
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.config.settings import DataConfig, EvalConfig
from megatron_polygrpo.data.problems import read_sources
from megatron_polygrpo.data.sources import FOR_TESTING, local_files
from megatron_polygrpo.data.translations import STRAY_ERRORS, has_words, wording
from megatron_polygrpo.grading.comparison import is_gold

LEVELS = ("low", "medium", "high", "top")
_POLYMATH = "ar bn de en es fr id it ja ko ms pt ru sw te th vi zh"
_AFRIMGSM = "amh eng ewe fra hau ibo kin lin lug orm sna sot swa twi vai wol xho yor zul"
# Each benchmark's name on the Hub, and its languages as they are spelled there.
HUB = {
    "mgsm": ("juletxara/mgsm:{}:test", "bn de en es fr ja ru sw te th zh"),
    "mgsm-rev2": ("lightonai/mgsm-rev2:{}:test", "bn de en es fr ja ru sw te th zh"),
    "afrimgsm": ("masakhane/afrimgsm:{}:test", _AFRIMGSM),
    "msvamp": ("Mathoctopus/MSVAMP:{}:test", "bn de en es fr ja ru sw th zh"),
    "math500": ("HuggingFaceH4/MATH-500::test", "en"),
    "xcsqa": ("INK-USC/xcsr:X-CSQA-{}:validation", "ar de en es fr hi it jap nl pl pt ru sw ur vi zh"),
    **{f"polymath-{level}": (f"Qwen/PolyMath:{{}}:{level}", _POLYMATH) for level in LEVELS},
}
# Where the questions are in a clone of a benchmark's repository, which holds other data too.
_IN_CLONE = {"mgsm-rev2": "**/*.tsv", "afrimgsm": "**/test.tsv", "mmath": "mmath/*.json"}
# Figures that weigh several benchmarks: PolyMath's own score, and the paper's mean.
COMBINED = {
    "polymath-weighted": {"polymath-low": 1, "polymath-medium": 2, "polymath-high": 4, "polymath-top": 8},
    "mean-of-4": {"mgsm": 1, "math500": 1, "polymath-medium": 1, "xcsqa": 1},
}


class Item(NamedTuple):
    """One benchmark problem in one language."""

    benchmark: str
    number: int  # shared by a problem's translations
    problem: Problem


def load_benchmarks(config: EvalConfig) -> list[Item]:
    require(bool(config.benchmarks), "eval.benchmarks is empty.")
    wanted = {language_code(name) for name in config.languages}
    found: defaultdict[str, dict[str, list[Problem]]] = defaultdict(dict)
    for entry in config.benchmarks:
        versions = [version for version in _read(entry, wanted) if not wanted or version[1] in wanted]
        require(bool(versions), f"eval.benchmarks: {entry} has no question of that level or in eval.languages.")
        for name, language, problems in versions:
            earlier = found[name].setdefault(language, problems)
            require(
                earlier is problems,
                f"{name} has two sets of questions in {language}: from {earlier[0].place} and {problems[0].place}. "
                "Name each file's language, as in de.jsonl, or pick the files with a glob.",
            )
    missing = wanted.difference(*found.values())
    require(not missing, f"eval.languages: no benchmark has a question in {', '.join(sorted(missing))}.")
    for name, translations in found.items():
        _check_parallel(name, list(translations.values()))
    return [
        Item(name, number, problem)
        for name, translations in found.items()
        for language in sorted(translations)
        for number, problem in enumerate(translations[language][: config.limit])
    ]


def overlap(items: Sequence[Item], training: Iterable[Problem]) -> dict[str, list[int]]:
    """Each benchmark's problems that a training question repeats, case, spacing and punctuation aside."""
    by_text = defaultdict(list)
    for item in items:
        by_text[wording(item.problem.question)].append(item)
    repeated: dict[str, set[int]] = {item.benchmark: set() for item in items}
    for problem in training:
        for item in by_text.get(wording(problem.question), ()):
            repeated[item.benchmark].add(item.number)
    return {name: sorted(numbers) for name, numbers in repeated.items()}


def _read(entry: str, wanted: set[str]) -> Iterator[tuple[str, str, list[Problem]]]:
    """The benchmark's name, a language, and the problems in it."""
    name, _, source = entry.partition("=")
    require(entry != "mmath", "eval.benchmarks: clone https://github.com/RUCAIBox/MMATH, and give mmath=FOLDER.")
    if source and name in _IN_CLONE and local_files(pattern := f"{glob.escape(source)}/{_IN_CLONE[name]}"):
        source = pattern
    require(
        entry in (*HUB, "polymath") or bool(source and re.fullmatch(r"[\w.-]+", name) and name not in COMBINED),
        f"eval.benchmarks: {entry} is not {', '.join(HUB)}, polymath for all its levels, or NAME=SOURCE.",
    )
    names = [f"polymath-{level}" for level in LEVELS] if name == "polymath" else [name]
    sources = [source] if source else [hub for each in names for hub in _hub_sources(each, wanted)]
    for reading in read_sources(DataConfig(train=sources), splits=FOR_TESTING) if sources else ():
        if names[0].startswith("polymath-"):
            levels = [word for word in re.split(r"[\W_]", reading.name) if word in LEVELS]
            require(bool(levels) or len(names) == 1, f"The name of {reading.name} holds none of the levels {LEVELS}.")
            name = f"polymath-{levels[-1]}" if levels else names[0]
        by_language = defaultdict(list)
        for problem in reading.problems if name in names else ():
            language = problem.language or ("en" if name == "math500" else "")
            require(bool(language), f"{problem.place} has no language. Add a language column, or name it as de.jsonl.")
            by_language[language].append(replace(problem, language=language))
        yield from ((name, language, problems) for language, problems in by_language.items())


def _hub_sources(name: str, wanted: set[str]) -> list[str]:
    pattern, languages = HUB[name]
    return [pattern.format(word) for word in languages.split() if not wanted or language_code(word) in wanted]


def _check_parallel(name: str, translations: list[list[Problem]]) -> None:
    """Intervals count a problem once, whatever its languages, so the rows must line up."""
    first, *others = translations
    remedy = "Every language must hold the same problems in the same order; give other problems their own NAME=SOURCE."
    for other in others:
        require(
            len(other) == len(first),
            f"{name} has {len(first)} questions in {first[0].language} and {len(other)} in {other[0].language}. "
            + remedy,
        )
        unlike = [row for row, (a, b) in enumerate(zip(first, other, strict=True)) if _answers_differ(a, b)]
        # A published translation has a few stray errors. Rows that are shifted or swapped differ side by side.
        in_a_row = [row for row, following in itertools.pairwise(unlike) if following == row + 1]
        if in_a_row or len(unlike) > max(1, len(first) * STRAY_ERRORS):
            row = (in_a_row or unlike)[0]
            raise UserError(
                f"{name}: {len(unlike)} answers differ by language, as at {first[row].place} and {other[row].place}. "
                + remedy
            )


def _answers_differ(first: Problem, other: Problem) -> bool:
    """As far as can be told: an answer with words in it may have been translated."""
    if first.answer == other.answer or any(map(has_words, (first.answer, other.answer))):
        return False
    languages = (str(first.language), str(other.language))
    return not (is_gold(other.answer, first.answer, languages) or is_gold(first.answer, other.answer, languages))
