"""Checks of this machine's stack. Each says what it found and, where that is a problem, how to mend it."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from ctypes.util import find_library
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock
from packaging.requirements import Requirement

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.hub import is_on_hub
from megatron_polygrpo.config.cards import precision_problem
from megatron_polygrpo.config.resolve import sglang_python
from megatron_polygrpo.config.settings import Config, TrainConfig
from megatron_polygrpo.launch.preflight import stored_bytes
from megatron_polygrpo.learner.runtime import load_transformer_engine
from megatron_polygrpo.models.locate import find_architecture, shipped_shape
from megatron_polygrpo.planning.plan import for_cluster, make_plan
from megatron_polygrpo.rollout.sglang_install import SGLANG_VERSION, inspect_sglang, nvcc_problem

INFINIBAND = Path("/sys/class/infiniband")
VERBS_DRIVERS = Path("/etc/libibverbs.d")


class Finding(NamedTuple):
    """One line of the doctor's output."""

    level: str  # ok; note, where something optional is missing; or problem
    subject: str
    text: str


def examine(config: Config) -> Iterator[Finding]:
    """What GPUs need is a problem where the config asks for them, or leaves it open and this machine has them."""
    device, rollout = config.run.device, config.rollout
    on_gpu = device == "cuda" or (device == "auto" and torch.cuda.is_available())
    serves = not rollout.urls and (rollout.backend == "sglang" or (rollout.backend == "auto" and on_gpu))
    yield from _versions()
    yield from _gpus(config.train, on_gpu)
    yield _transformer_engine(on_gpu)
    yield _apex()
    yield _sglang(sglang_python(rollout), needed=serves or bool(rollout.python))
    if on_gpu and serves:
        problem = nvcc_problem()
        yield Finding("problem", "nvcc", problem) if problem else Finding("ok", "nvcc", "Found.")
    if on_gpu and any(INFINIBAND.glob("*")):
        yield _infiniband()
    yield _slurm()
    yield _disk(Path(config.run.dir or "runs").expanduser(), _planned_disk(config))


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Finding]:
    for needed in map(Requirement, metadata.requires("megatron-polygrpo") or []):
        found = installed_version(needed.name)
        if needed.marker:  # an extra
            continue
        if not found or not needed.specifier.contains(found, prereleases=True):
            yield Finding("problem", needed.name, f"{found or 'Not installed'}. Run: pip install '{needed}'")
        elif needed.name in ("torch", "megatron-core", "transformers"):
            yield Finding("ok", needed.name, found)


def _gpus(train: TrainConfig, needed: bool) -> Iterator[Finding]:
    if not torch.cuda.is_available():
        if shutil.which("nvidia-smi") and "GPU 0" in _output(["nvidia-smi", "-L"]):
            remedy = "Check CUDA_VISIBLE_DEVICES, and install a torch whose CUDA the driver supports."
            yield Finding("problem", "GPUs", f"nvidia-smi lists a GPU, but torch sees none. {remedy}")
        else:
            remedy = "To check a compute node: srun --gres=gpu:1 polygrpo doctor"
            yield Finding("problem" if needed else "note", "GPUs", f"None here. {remedy}")
        return
    card = torch.cuda.get_device_properties(0)
    found = f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 2**30:.0f} GiB"
    problem = precision_problem(train, card.name, (card.major, card.minor))
    yield (
        Finding("problem" if needed else "note", "GPUs", f"{found}. {problem}")
        if problem
        else Finding("ok", "GPUs", found)
    )
    no_fp8 = precision_problem(replace(train, precision="fp8"), card.name, (card.major, card.minor))
    yield Finding("note", "FP8", no_fp8) if no_fp8 else Finding("ok", "FP8", "The card has it.")


def _transformer_engine(needed: bool) -> Finding:
    subject, found = "Transformer Engine", installed_version("transformer-engine")
    if not found and not needed:
        return Finding("note", subject, "Not installed. GPUs need it, and `tools/env --gpu` installs it.")
    try:
        load_transformer_engine()
    except UserError as error:
        return Finding("problem" if needed else "note", subject, str(error))
    return Finding("ok", subject, str(found))


def _apex() -> Finding:
    if find_spec("fused_weight_gradient_mlp_cuda"):
        return Finding("ok", "apex", "NVIDIA's, with its CUDA extensions.")
    spec = find_spec("apex")
    if spec is None:
        return Finding(
            "note", "apex", "Not installed, and not needed. Do not pip install apex: that is another project."
        )
    if any((Path(folder) / "multi_tensor_apply").is_dir() for folder in spec.submodule_search_locations or []):
        return Finding("note", "apex", "NVIDIA's, built without CUDA extensions. Rebuild it with APEX_CUDA_EXT=1.")
    return Finding("problem", "apex", "This is PyPI's apex, an unrelated web toolkit. Run: pip uninstall apex")


def _sglang(python: str, needed: bool) -> Finding:
    found = inspect_sglang(os.path.expanduser(python)).version  # noqa: PTH111
    remedy = "Put `tools/env --gpu` before the command, or set rollout.python."
    if not found:
        return Finding("problem" if needed else "note", "SGLang", f"Not installed for {python}. {remedy}")
    if found.partition("+")[0] != SGLANG_VERSION:
        return Finding("problem", "SGLang", f"{found} is not supported; {SGLANG_VERSION} is. {remedy}")
    return Finding("ok", "SGLang", found)


def _infiniband() -> Finding:
    if find_library("ibverbs") and any(VERBS_DRIVERS.glob("*.driver")):
        return Finding("ok", "InfiniBand", "Its libraries are installed.")
    remedy = "Install rdma-core and ibverbs-providers."
    return Finding("problem", "InfiniBand", f"The node has it but not its libraries, so NCCL would use TCP. {remedy}")


def _slurm() -> Finding:
    if not all(map(shutil.which, ("sbatch", "srun", "scontrol", "scancel"))):
        return Finding("note", "Slurm", "Its commands are not on PATH. `submit` needs them; `train` does not.")
    if partitions := _output(["sinfo", "--noheader", "--format=%P"]).split():
        return Finding("ok", "Slurm", f"{_output(['sbatch', '--version'])}; partitions: {', '.join(partitions)}")
    return Finding("note", "Slurm", "sinfo gets no answer, so `submit` will fail here. Try a login node.")


def _planned_disk(config: Config) -> int | None:
    """What the run has yet to write. None where the model's shape is not known without a download."""
    path = config.model.path
    if not path or (is_on_hub(path) and not shipped_shape(path)):
        return None
    config = replace(config, train=replace(config.train, precision="auto"))  # `_gpus` judges the precision
    plan = make_plan(for_cluster(config), find_architecture(config.model))
    return plan.disk - (stored_bytes(Path(config.run.dir).expanduser()) if config.run.dir else 0)


def _disk(folder: Path, needed: int | None) -> Finding:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    try:
        with tempfile.TemporaryDirectory(dir=nearest) as trial, FileLock(Path(trial) / "lock", timeout=2):
            free = shutil.disk_usage(trial).free
    except (OSError, NotImplementedError) as error:
        return Finding("problem", "Disk", f"Files in {nearest} cannot be written and locked: {error}. Set run.dir.")
    found = f"{free / 2**30:,.0f} GiB free in {nearest}."
    if needed is None:
        return Finding("ok", "Disk", f"{found} Name a config to compare that with what its run needs.")
    if needed > free:
        return Finding("problem", "Disk", f"{found} The run needs {needed / 2**30:,.0f} more. Set another run.dir.")
    return Finding("ok", "Disk", f"{found} The run needs {max(0, needed) / 2**30:,.0f}.")


def _output(command: list[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except OSError, subprocess.SubprocessError:
        return ""
