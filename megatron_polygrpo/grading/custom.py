"""Users' own reward functions: loading them and calling them."""

import importlib
import inspect
import math
import numbers
import runpy
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from megatron_polygrpo.base.errors import RunError, UserError
from megatron_polygrpo.base.records import Problem, Response
from megatron_polygrpo.distributed.processes import in_background
from megatron_polygrpo.distributed.waiting import wait_for_any

CustomReward = Callable[[Problem, Response], float]


def load_reward(entry: str) -> tuple[str, CustomReward]:
    source, _, name = entry.strip().rpartition(":")
    if not source or not name:
        raise UserError(f"reward.custom: write {entry!r} as module:function or file.py:function.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        if source.endswith(".py"):
            names = runpy.run_path(str(Path(source).expanduser()))
        else:
            names = vars(importlib.import_module(source))
    except Exception as error:
        raise UserError(f"reward.custom: {source} did not load: {type(error).__name__}: {error}") from error
    if not callable(names.get(name)):
        raise UserError(f"reward.custom: {source} has no function called {name}.")
    try:
        inspect.signature(names[name]).bind("problem", "response")
    except TypeError, ValueError:
        raise UserError(f"reward.custom: {name} must take two arguments, as in {name}(problem, response).") from None
    return name, names[name]


def call_reward(name: str, function: CustomReward, problem: Problem, response: Response, seconds: float) -> float:
    where = f" on {problem.place}" if problem.place else ""
    call = in_background(partial(function, problem, replace(response, rewards=dict(response.rewards))))
    if not wait_for_any([call], seconds):
        raise RunError(f"The custom reward {name} has not returned{where} in reward.timeout_seconds={seconds:g}.")
    try:
        value = call.result()
    except (Exception, SystemExit) as error:
        raise RunError(f"The custom reward {name} raised {type(error).__name__}{where}: {error}") from error
    if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
        raise RunError(f"The custom reward {name} returned {value!r:.80}{where}. It must return a finite number.")
    return float(value)
