"""Users' own functions: loading them, calling them, and checking what they return."""

import importlib
import inspect
import math
import numbers
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megatron_polygrpo.base.errors import RunError, UserError, require
from megatron_polygrpo.base.read_only import read_only
from megatron_polygrpo.base.records import Group, Problem
from megatron_polygrpo.distributed.processes import in_background
from megatron_polygrpo.distributed.waiting import wait_for_any
from megatron_polygrpo.grading.custom_fingerprint import custom_fingerprint

# For each setting that names functions: what messages call one, and its arguments.
KINDS = {
    "reward.custom": ("custom reward", ("problem", "response")),
    "reward.group": ("group reward", ("problem", "responses")),
    "method.advantages": ("advantage function", ("groups",)),
}


class Hook:
    """One function that a setting names. It gets read-only records, and a limit on its time."""

    def __init__(self, setting: str, entry: str, seconds: float) -> None:
        self.entry = entry
        self.seconds = seconds
        self.name, self.function = _load(setting, entry)
        self.title = f"The {KINDS[setting][0]} {self.name}"

    def __call__(self, where: str, *arguments: Any) -> Any:
        """`where` completes a message, as " on train.csv line 2" does."""
        call = in_background(partial(self.function, *map(read_only, arguments)))
        if not wait_for_any([call], self.seconds):
            raise RunError(f"{self.title} has not returned{where} in reward.timeout_seconds={self.seconds:g}.")
        try:
            return call.result()
        except (Exception, SystemExit) as error:
            raise RunError(f"{self.title} raised {type(error).__name__}{where}: {error}") from error

    def number(self, value: Any, where: str) -> float:
        try:
            number = float(value) if isinstance(value, numbers.Real | np.bool_) else math.nan
        except OverflowError:
            raise RunError(f"{self.title} returned too large a number{where}.") from None
        if not math.isfinite(number):
            raise RunError(f"{self.title} returned {value!r:.80}{where}. It must return a finite number.")
        return number

    def items(self, value: Any, count: int, of: str, where: str) -> Sequence[Any]:
        """A list, tuple, array or tensor, with an item for each of `count` things."""
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, Sequence) or isinstance(value, str | bytes):
            raise RunError(f"{self.title} returned {value!r:.80}{where}. It must return a list, for {count} {of}.")
        if len(value) != count:
            raise RunError(f"{self.title} returned a list of {len(value)}{where}, and there are {count} {of}.")
        return value

    def for_each_response(self, value: Any, count: int, where: str) -> list[float]:
        return [self.number(item, where) for item in self.items(value, count, "responses", where)]


def on(problem: Problem) -> str:
    return f" on {problem.place}" if problem.place else ""


def fingerprint(hooks: Sequence[Hook]) -> str:
    return custom_fingerprint({hook.entry: hook.function for hook in hooks})


def check_question_languages(hooks: Sequence[Hook], problems: Sequence[Problem]) -> None:
    for hook in (hook for hook in hooks if getattr(hook.function, "needs_question_language", False)):
        for problem in problems:
            require(
                problem.language is not None,
                f"{hook.title} needs the question's language, and {problem.place} has none. "
                "Add a language column to the data.",
            )


def with_advantages(hook: Hook, groups: Sequence[Group]) -> list[Group]:
    """A step's groups, with the advantages that `method.advantages` gives them."""
    given = hook.items(hook("", list(groups)), len(groups), "groups", "")
    return [
        replace(group, advantages=hook.for_each_response(theirs, len(group.responses), on(group.problem)))
        for group, theirs in zip(groups, given, strict=True)
    ]


def _load(setting: str, entry: str) -> tuple[str, Callable[..., Any]]:
    source, _, name = entry.strip().rpartition(":")
    if not source or not name:
        raise UserError(f"{setting}: write {entry!r} as module:function or file.py:function.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        if source.endswith(".py"):
            names = runpy.run_path(str(Path(source).expanduser()))
        else:
            names = vars(importlib.import_module(source))
    except Exception as error:
        raise UserError(f"{setting}: {source} did not load: {type(error).__name__}: {error}") from error
    if not callable(names.get(name)):
        raise UserError(f"{setting}: {source} has no function called {name}.")
    arguments = KINDS[setting][1]
    try:
        inspect.signature(names[name]).bind(*arguments)
    except TypeError, ValueError:
        count = "two arguments" if arguments[1:] else "one argument"
        raise UserError(f"{setting}: {name} must take {count}, as in {name}({', '.join(arguments)}).") from None
    return name, names[name]
