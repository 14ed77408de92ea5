"""What SGLang's environment holds, found without importing torch there."""

import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

SGLANG_VERSION = "1.0.1"
_LIST_PACKAGES = """
import json
from importlib import metadata
found = reversed(list(metadata.distributions()))
print(json.dumps({d.name.replace("_", "-"): [d.version, str(d.locate_file(""))] for d in found if d.name}))
"""


class SglangInstall(NamedTuple):
    """Each is None where that package is not installed."""

    version: str | None
    torch: str | None
    nccl: str | None
    cuda_libraries: Path | None  # the folder of libcudart


@cache
def inspect_sglang(python: str) -> SglangInstall:
    try:
        command = [python, "-P", "-c", _LIST_PACKAGES]
        packages = json.loads(subprocess.run(command, capture_output=True, timeout=120).stdout)
    except OSError, ValueError, subprocess.TimeoutExpired:
        packages = {}
    versions = {name: version for name, (version, _) in packages.items()}
    nccl = next((version for name, version in versions.items() if name.startswith("nvidia-nccl-cu")), None)
    runtimes = (Path(site) for name, (_, site) in packages.items() if name.startswith("nvidia-cuda-runtime"))
    libraries = next((path.parent for site in runtimes for path in site.glob("nvidia/*/lib/libcudart.so*")), None)
    return SglangInstall(versions.get("sglang"), versions.get("torch"), nccl, libraries)


def nvcc_problem() -> str | None:
    """Looks where FlashInfer does, which compiles a server's kernels as it starts."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    if any(map(shutil.which, places)):
        return None
    return (
        f"SGLang compiles kernels as it starts, and there is no {places[0]} here. Load CUDA 13's toolkit, as with "
        "`module load cuda` in cluster.setup, or set CUDA_HOME."
    )
