"""The environment that `tools/test` installs SGLang in."""

import os
import shlex
from pathlib import Path

import pytest


def unavailable(reason):
    """CI installs everything, so there a skip would hide a fault."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def gpu_sglang_settings(simulated):
    """A real card gets the SGLang of `tools/env --gpu`. POLYGRPO_TEST_SETTINGS adds overrides, such as another one."""
    ours = [f"rollout.python={sglang_python()}"] if simulated else []
    return [*ours, *shlex.split(os.environ.get("POLYGRPO_TEST_SETTINGS", ""))]


def sglang_python():
    python = Path(__file__).parents[1] / ".venv-cpu-sglang" / "bin" / "python"
    if not python.exists():
        unavailable("SGLang is not installed; tools/test installs it")
    return str(python)
