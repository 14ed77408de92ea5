"""Trains a small random model in a config's layout, by the ordinary command, and then checks what that wrote."""

import logging
import math
import os
import platform
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import is_listed
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.reading import apply_overrides, as_overrides
from megatron_polygrpo.config.resolve import sglang_python
from megatron_polygrpo.config.settings import Config, TrainConfig
from megatron_polygrpo.distributed.processes import run_polygrpo
from megatron_polygrpo.distributed.signals import catch_stop_signals
from megatron_polygrpo.launch.doctor import installed_version
from megatron_polygrpo.launch.queue import wait_for_job
from megatron_polygrpo.launch.selftest_checks import check_run
from megatron_polygrpo.launch.slurm import submit_runs
from megatron_polygrpo.launch.toy_task import toy_settings, toy_shape
from megatron_polygrpo.models.locate import find_architecture
from megatron_polygrpo.rollout.sglang_install import inspect_sglang

log = logging.getLogger(__name__)

# The run stops before its last step, and is resumed for that one.
STEPS = 6
PASSED = "The self-test passed."


def prepare_selftest(given: Config) -> Config:
    """The config of a toy run in a new folder beside the run's, which is where all the nodes can reach."""
    require(not given.rollout.urls, "The self-test starts servers of its own, for its own model. Unset rollout.urls.")
    arch = find_architecture(given.model)
    beside = Path(given.run.dir).absolute().parent
    beside.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="selftest-", dir=beside))
    parallel, train = replace(given.parallel, stage_layers=[]), given.train
    config = Config(parallel=parallel, cluster=replace(given.cluster, time="00:45:00"))
    config.rollout = replace(given.rollout, concurrency=64, carry_over=0.0)
    config.train = TrainConfig(
        precision=train.precision, fp8_recipe=train.fp8_recipe, recompute=train.recompute, lora_rank=train.lora_rank
    )
    shape = toy_shape(arch, math.lcm(parallel.tp, given.rollout.tp), parallel.pp)
    settings = [
        *toy_settings(folder, shape, "lottery", parallel.dp, given.run.seed),
        f"run.device={given.run.device}",
        f"train.steps={STEPS}",
        # With nothing clipped or thinned, Adam's first moment holds the very gradient.
        "train.max_grad_norm=1e9",
        "train.tied_keep=1",
        "method.beta=1e-9",  # the reference runs, but the gradient that is checked has no KL term
        "checkpoint.every=1",
        f"checkpoint.keep={STEPS}",
    ]
    return apply_overrides(config, settings)


def run_selftest(config: Config) -> bool:
    """Every node of a job calls it. The first checks the run, and prints the findings."""
    run = RunFolder(config.run.dir)
    catch_stop_signals()
    for steps in (STEPS - 1, STEPS):
        command = ["train", "defaults", *as_overrides(config), f"train.steps={steps}"]
        if status := run_polygrpo(command):
            print(
                f"FAILED  {'Training':13}It ended with status {status}; see above, and {run.logs}.\n{versions(config)}"
            )
            return False
    if "POLYGRPO_NODES" in os.environ and os.environ["SLURM_NODEID"] != "0":
        return True
    checks = list(check_run(run))
    passed = not any(check.verdict == "FAILED" for check in checks)
    lines = [f"{check.verdict:8}{check.subject:13}{check.text}" for check in checks]
    print(*lines, versions(config), PASSED if passed else f"The self-test failed. Its run is in {run.path}.", sep="\n")
    return passed


def submit_selftest(config: Config) -> bool:
    """Waits for the job, and prints its log."""
    folder = Path(config.run.dir).parent
    config.cluster.mounts.append(str(folder))
    job = submit_runs([config], folder, command=["selftest", "--prepared"])
    path = folder / f"slurm-{job}.log"
    log.info("Waiting for job %s, whose log is %s. Ctrl-C leaves it running.", job, path)
    wait_for_job(job)
    output = path.read_text(errors="replace") if is_listed(path) else f"Job {job} left no log.\n"
    print(output, end="")
    return PASSED in output.splitlines()


def versions(config: Config) -> str:
    """For a bug report."""
    packages = ("megatron-polygrpo", "torch", "megatron-core", "transformer-engine", "transformers")
    found = {name: installed_version(name) for name in packages}
    found |= {"sglang": inspect_sglang(sglang_python(config.rollout)).version, "Python": platform.python_version()}
    if config.run.device != "cpu" and torch.cuda.is_available():
        found |= {"CUDA": torch.version.cuda, "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
        found |= {"on": f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"}
    return f"{'':8}{'Versions':13}" + ", ".join(f"{name} {version}" for name, version in found.items() if version)
