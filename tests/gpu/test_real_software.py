"""The libraries that the simulated GPU replaces, as far as they go without a card."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.cards import ROOT
from tests.sglang_envs import unavailable

PACKAGES = ROOT / ".venv-simulated-gpu" / "packages"
# The package's own __init__ would look for the binding, which takes a quarter of an hour to build.
LOAD_LIBRARY = """
import sys, types
from megatron_polygrpo.learner.runtime import load_cuda_libraries
load_cuda_libraries()
package = sys.modules["transformer_engine"] = types.ModuleType("transformer_engine")
package.__path__ = [sys.argv[1] + "/transformer_engine"]
package.__spec__ = __import__("importlib.machinery").machinery.PathFinder.find_spec("transformer_engine", sys.argv[1:])
import transformer_engine.common as common
assert common._TE_LIB_CTYPES.nvte_create_tensor
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libcudnn" in line}, sep="\\n")
"""


@pytest.mark.parametrize("toolkit", [False, True], ids=["no-toolkit", "whole-toolkit"])
def test_transformer_engines_library_loads_with_torchs_cudnn(tmp_path, toolkit):
    if not PACKAGES.exists():
        unavailable("Transformer Engine is not installed; tools/test installs it")
    site = Path(pytest.__file__).parents[1]
    if toolkit:
        (tmp_path / "lib64").mkdir()
        for library in (*site.glob("nvidia/cu13/lib/libnvrtc.so*"), *PACKAGES.glob("nvidia/cu13/lib/libcurand.so*")):
            (tmp_path / "lib64" / library.name).symlink_to(library)
    environment = os.environ | {"CUDA_HOME": str(tmp_path), "PYTHONPATH": str(PACKAGES)}
    result = subprocess.run(
        [sys.executable, "-c", LOAD_LIBRARY, PACKAGES], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "libcudnn_graph" in result.stdout
    assert {Path(path).parent for path in result.stdout.split()} == {(site / "nvidia/cudnn/lib").resolve()}


def test_the_heads_kernels_compile_for_an_a100_and_an_h100(tmp_path):
    command = [sys.executable, "-m", "tests.gpu.compile_head", "80", "90"]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    kernels = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT).splitlines()[-1])
    assert [(kernel["function"], kernel["target"]) for kernel in kernels] == [
        (function, target) for target in ("sm_80", "sm_90") for function in ("_moments", "_logit_grad")
    ]
    assert all(kernel["cubin_bytes"] > 1000 and kernel["vector_loads"] for kernel in kernels), kernels


SIGNATURES = """
import inspect, json, sys
from megatron_polygrpo.learner.runtime import load_transformer_engine
load_transformer_engine()
binding = {name: value for name, value in vars(sys.modules["transformer_engine_torch"]).items() if name[0] != "_"}
if sys.argv[1] == "real":
    found = {name: value.__doc__ for name, value in binding.items() if inspect.isbuiltin(value)}
else:
    found = {
        name: [[p.name, p.kind.name, p.default is not p.empty] for p in inspect.signature(value).parameters.values()]
        for name, value in binding.items() if inspect.isfunction(value)
    }
print(json.dumps(found))
"""


def real_parameters(doc):
    """From the line that pybind11 writes: each one's name, whether it is keyword-only, and whether it has a default."""
    listed = doc[doc.index("(") + 1 : doc.index(") -> ")]
    starts = list(re.finditer(r"(?:^|, )(\w+): ", listed))
    ends = [start.start() for start in starts[1:]] + [len(listed)] * bool(starts)
    return [
        (start[1], "*" in listed[: start.start()], " = " in listed[start.end() : end])
        for start, end in zip(starts, ends, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_each_stand_in_has_the_signature_of_the_real_binding():
    """It runs `tools/env --gpu`, which builds the binding."""

    def signatures(*launcher, kind):
        return json.loads(subprocess.check_output([*launcher, "python", "-c", SIGNATURES, kind]).splitlines()[-1])

    real = signatures(ROOT / "tools" / "env", "--gpu", kind="real")
    stand_ins = signatures(ROOT / "tools" / "simulate-gpu", kind="simulated")
    assert len(stand_ins) > 10 and not stand_ins.keys() - real.keys()
    differences = {}
    for name, parameters in stand_ins.items():
        theirs = real_parameters(real[name])
        fits = len(parameters) == len(theirs) and all(
            # A stand-in may refuse a keyword that the real one takes, since that fails aloud.
            (kind == "POSITIONAL_ONLY" or re.fullmatch(r"arg\d+", their_name) or our_name == their_name)
            and not kind.startswith("VAR")
            and (kind == "KEYWORD_ONLY", our_default) == (by_keyword, their_default)
            for (our_name, kind, our_default), (their_name, by_keyword, their_default) in zip(
                parameters, theirs, strict=False
            )
        )
        if not fits:
            differences[name] = (parameters, theirs)
    assert not differences
