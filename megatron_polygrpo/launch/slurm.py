"""Checks runs on the login node, and hands them to Slurm."""

import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.files import write_text
from megatron_polygrpo.config.resolve import check_sglang
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed.waiting import wait_until
from megatron_polygrpo.launch.sbatch import log_name, script
from megatron_polygrpo.models.locate import find_architecture
from megatron_polygrpo.planning.plan import for_cluster, make_plan
from megatron_polygrpo.training.run_record import claim


def submit_runs(
    configs: Sequence[Config],
    folder: Path,
    afterwards: Sequence[str] = (),
    dry_run: bool = False,
    command: Sequence[str] = ("train",),
) -> str:
    """Returns the job's id; or, in a dry run, its script. A finished run is passed to `polygrpo *afterwards`."""
    configs = [for_cluster(config) for config in configs]
    plans = [make_plan(config, find_architecture(config.model)) for config in configs]
    for plan in plans:
        require(not plan.problems, f"{' '.join(plan.problems)} `polygrpo plan --gpus N` proposes a layout that fits.")
    require("\\" not in str(folder.absolute()), f"Slurm cannot write a log in {folder}, whose path has a backslash.")
    text = script(configs, plans, folder.absolute().name, afterwards, command, folder)
    if dry_run:
        return text
    require(bool(shutil.which("sbatch")), "There is no sbatch here. Submit from a login node, or use `polygrpo train`.")

    from megatron_polygrpo.training.inputs import prepare_inputs  # imports torch, which a dry run is spared

    for config in configs:
        if not (config.cluster.container or config.cluster.setup):  # else only the job can tell
            check_sglang(config)
        with claim(Path(config.run.dir)):
            config.model.revision = prepare_inputs(config).start.model.revision
    needed = sum(plan.disk for plan in plans) - stored_bytes(folder)
    free = shutil.disk_usage(folder).free
    require(needed < free, f"The run needs {needed / 2**30:.0f} GiB more in {folder}, which has {free / 2**30:.0f}.")
    write_text(folder / "job.sbatch", script(configs, plans, folder.absolute().name, afterwards, command, folder))
    # Slurm expands % in the whole path of the log, the working directory included.
    output = f"--output={str(folder.absolute()).replace('%', '%%')}/{log_name(configs)}"
    result = subprocess.run(["sbatch", "--parsable", output, "job.sbatch"], cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"Slurm refused {folder / 'job.sbatch'}: {result.stderr.strip()}")
    return result.stdout.strip().partition(";")[0]


def stored_bytes(folder: Path) -> int:
    """Of the checkpoints in a run or a study, which later ones replace."""
    return sum(path.stat().st_size for path in folder.rglob("*.distcp"))


def wait_for_job(job: str) -> None:
    """Until it has left the queue."""

    def has_left() -> bool:
        listed = subprocess.run(["squeue", "--noheader", f"--jobs={job}"], capture_output=True, text=True)
        return "Invalid job id" in listed.stderr or not (listed.returncode or listed.stdout)

    wait_until(has_left, pause=lambda _: time.sleep(3))  # a cluster's scheduler is shared
