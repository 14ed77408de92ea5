"""Python imports this as it starts, since tools/simulate-gpu puts this folder on PYTHONPATH."""

import importlib.util
import os
import sys
from pathlib import Path

if "SIMULATED_GPUS" in os.environ:
    # By path, because the scripts beside the package should not become importable too.
    spec = importlib.util.spec_from_file_location("simulated_gpu", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    simulator = sys.modules["simulated_gpu"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(simulator)
    simulator.start()
