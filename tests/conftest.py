import gc
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import settings

from tests.gpu.cards import gpus
from tests.sglang_envs import unavailable

gc.set_threshold(50_000)  # as the command does
# The tests' own process never uses a GPU, and Megatron would choose these on being imported.
sys.modules.update(dict.fromkeys(["transformer_engine", "apex"]))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# The models are tiny, and idle threads would spin on the cores that other ranks need.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """A real GPU has room for one test at a time."""
    return 0 if shutil.which("nvidia-smi") else 2


def pytest_collection_modifyitems(items):
    """The files that take minutes go first, so that no worker is left with one at the end."""
    longest = (
        "test_sglang",
        "test_slurm",
        "test_parity",
        "test_resume",
        "test_protocol",
        "test_benchmarks",
        "test_mishaps",
        "test_study",
    )
    items.sort(key=lambda item: longest.index(item.path.stem) if item.path.stem in longest else len(longest))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Skips a test whose GPUs are missing before its fixtures build anything large."""
    if marker := item.get_closest_marker("gpu"):
        with gpus(*marker.args, **marker.kwargs):
            pass


@pytest.fixture(autouse=True)
def simulated(request):
    """Gives a test the GPUs that its `gpu` marker names, with the arguments of `gpus`. Whether they are simulated."""
    marker = request.node.get_closest_marker("gpu")
    with gpus(*marker.args, **marker.kwargs) if marker else nullcontext(False) as is_simulated:
        yield is_simulated


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The config of a task that a tiny Qwen2 can learn. The model is beside it, in model/."""
    from tests import tiny

    folder = tmp_path_factory.mktemp("toy")
    return tiny.make_task(folder, tiny.make_model(folder / "model", tied=True))


@pytest.fixture(scope="module")
def slurm():
    """A real Slurm cluster of two nodes on loopback."""
    if not shutil.which("slurmctld") or os.geteuid():
        unavailable("needs root and Debian's slurmctld, slurmd, slurm-client and munge")
    command = [Path(__file__).parent / "launch" / "with-cluster", "sh", "-c", 'echo "$SLURM_CONF"; read -r line']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster:
        conf = cluster.stdout.readline().strip()
        assert conf, "the cluster did not come up"
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_CONF", conf)
            yield
