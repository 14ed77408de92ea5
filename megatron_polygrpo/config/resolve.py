"""What each `auto` means on a given machine."""

import math
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.config.settings import Config, RolloutConfig

BUNDLED_SGLANG = Path(sys.prefix, "sglang", "bin", "python")  # where `tools/env --gpu` installs it


def resolve_auto(config: Config, device: str) -> None:
    """Replaces each `auto` by what it means on this kind of device."""
    train, rollout, on_gpu = config.train, config.rollout, device == "cuda"
    config.run.device = device
    if train.precision == "auto":
        train.precision = "bf16" if on_gpu else "fp32"
    if rollout.backend == "auto":
        is_installed = find_spec("sglang") or (on_gpu and BUNDLED_SGLANG.exists())
        rollout.backend = "sglang" if rollout.urls or rollout.python or is_installed else "embedded"
    if rollout.placement == "auto":
        rollout.placement = "shared" if on_gpu and not rollout.urls else "separate"
    if rollout.transport == "auto":
        rollout.transport = "ipc" if colocated(config) else "group"

    require(
        on_gpu or train.precision != "fp8",
        "train.precision=fp8 needs a GPU, and this run is on a CPU. Use bf16 or fp32.",
    )
    require(not on_gpu or train.precision != "fp32", "On a GPU there is no fused attention in fp32. Use bf16 or fp8.")
    shares = colocated(config)
    require(not (shares and rollout.max_staleness), "rollout.max_staleness=1 needs rollout.placement=separate.")
    require(
        rollout.transport != "ipc" or shares or not config.needs_sampler,
        "rollout.transport=ipc needs SGLang with rollout.placement=shared.",
    )
    require(
        not shares or replicas(config) * rollout.tp <= config.parallel.ranks,
        f"rollout.replicas x rollout.tp = {replicas(config) * rollout.tp} exceeds the {config.parallel.ranks} GPUs "
        "that the learner shares. Use rollout.placement=separate.",
    )


def count_gpus(config: Config) -> int:
    """Those on this machine that the run may use."""
    import torch

    gpus = torch.cuda.device_count() if config.run.device != "cpu" and torch.cuda.is_available() else 0
    require(
        bool(gpus) or config.run.device != "cuda",
        "run.device=cuda, but torch sees no GPU here. Use a GPU node, `polygrpo submit`, or run.device=cpu.",
    )
    return gpus


def gpu_bytes(device: str) -> int:
    """The memory of one of this machine's GPUs, or 0 in a run on the CPU."""
    import torch

    return torch.cuda.get_device_properties(0).total_memory if device == "cuda" else 0


def check_sglang(config: Config) -> None:
    """Refuses an SGLang that cannot be found, and makes `rollout.python` absolute."""
    if starts_servers(config) and (python := config.rollout.python):
        found = shutil.which(os.path.expanduser(python))  # noqa: PTH111 (Path would turn ./python into the one on PATH)
        require(bool(found), f"rollout.python={python} is not a program.")
        config.rollout.python = str(Path(str(found)).absolute())
    elif starts_servers(config):
        require(
            BUNDLED_SGLANG.exists() or bool(find_spec("sglang")),
            "SGLang is not installed here. Put `tools/env --gpu` before the command, or set rollout.python.",
        )


def sglang_python(rollout: RolloutConfig) -> str:
    """The default is never stored, so a run can move to another installation or into a container."""
    return rollout.python or (str(BUNDLED_SGLANG) if BUNDLED_SGLANG.exists() else sys.executable)


def starts_servers(config: Config) -> bool:
    return config.rollout.backend == "sglang" and not config.rollout.urls and config.needs_sampler


def colocated(config: Config) -> bool:
    """Whether the servers and the learner take turns on the same GPUs."""
    return starts_servers(config) and config.rollout.placement == "shared"


def concurrency(config: Config) -> int:
    """The responses that one sampler writes at once. On a GPU that is its share of a step, if its cache has room."""
    rollout = config.rollout
    if rollout.backend != "sglang" or not (config.run.device == "cuda" or rollout.urls):
        return rollout.concurrency or 64
    # Replicas get equal work and not equal numbers, so a share may be a little over.
    share = 64 * math.ceil(1.1 * config.responses_per_step / replicas(config) / 64)
    # An evaluation fills 640 however small a step is. Beyond 1,280 the logits outgrow a server's spare memory.
    return rollout.concurrency or min(max(share, 640), 1280)


def replicas(config: Config) -> int:
    """The samplers that a run uses, whether it starts them or attaches to them."""
    rollout = config.rollout
    if not starts_servers(config):
        return len(rollout.urls) or 1
    fills = colocated(config) and config.run.device == "cuda"
    return rollout.replicas or (max(1, config.parallel.ranks // rollout.tp) if fills else 1)
