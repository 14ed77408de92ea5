"""The environment that `tools/test` installs SGLang in."""

import os
from pathlib import Path

import pytest


def unavailable(reason):
    """CI installs everything, so there a skip would hide a fault."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def sglang_python():
    python = Path(__file__).parents[1] / ".venv-cpu-sglang" / "bin" / "python"
    if not python.exists():
        unavailable("SGLang is not installed; tools/test installs it")
    return str(python)
