"""Starts an SGLang server whose key is on no command line.

It runs by path in SGLang's environment, which need not hold this package. SGLang's workers run the top level too.
"""

import os
import runpy
import sys
import types
from pathlib import Path

if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
    adapter = runpy.run_path(str(Path(__file__).with_name("sglang_cpu.py")))
    adapter["install"]()

if "POLYGRPO_MASKS" in os.environ:
    masks = sys.modules["polygrpo_masks"] = types.ModuleType("polygrpo_masks")
    vars(masks).update(Masked=runpy.run_path(str(Path(__file__).with_name("sglang_masks.py")))["Masked"])

if "POLYGRPO_MODEL" in os.environ:
    models = sys.modules["polygrpo_models"] = types.ModuleType("polygrpo_models")
    models.__path__ = [str(Path(__file__).with_name("sglang_models"))]
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = models.__name__

if __name__ == "__main__":
    key = os.environ.pop("POLYGRPO_SERVER_KEY")
    sys.argv += [f"--api-key={key}", f"--admin-api-key={key}"]
    runpy.run_module("sglang.launch_server", run_name="__main__")
