"""The text of a job's sbatch script. Whatever a user typed is quoted, except `cluster.setup`, which is shell."""

import glob
import math
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.config.cards import GIB
from megatron_polygrpo.config.reading import as_overrides
from megatron_polygrpo.config.settings import ClusterConfig, Config
from megatron_polygrpo.distributed.processes import POLYGRPO
from megatron_polygrpo.planning.plan import Plan

BODY = Path(__file__).with_name("job.sh")
MEMORY_MARGIN = 1.3
LONGEST_LEAD = 65535  # Slurm's limit
# A container's own folders are read-only or do not last, and a requeued job would compile its kernels again.
KERNEL_CACHES = (
    *("FLASHINFER_WORKSPACE_BASE", "SGLANG_CACHE_DIR", "SGLANG_DG_CACHE_DIR", "TVM_FFI_CACHE_DIR"),
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"),
)
FOLLOW_A_COPY = """\
# In a copy of the run's folder, this script trains the copy.
script=$(scontrol show job "$SLURM_JOB_ID" 2>/dev/null | sed -n 's/^ *Command=//p' | head -1)
beside=${script%/*}/$from_script
if [[ $script && -f $beside/run.json && ! $beside -ef $run ]]; then
  run=$(cd "$beside" && pwd)
  settings+=("run.dir=$run")
  copy=$run:$run
fi"""
# The job's own logic depends on these.
OURS = ("nodes", "ntasks", "ntasks-per-node", "signal", "array", "no-requeue", "wrap")


def script(
    configs: Sequence[Config],
    plans: Sequence[Plan],
    name: str,
    afterwards: Sequence[str] = (),
    command: Sequence[str] = ("train",),
    folder: Path | None = None,
) -> str:
    """Several configs make an array, sized for the most demanding. `folder` is where the script will be saved."""
    from huggingface_hub import constants

    cluster, lead = configs[0].cluster, min(LONGEST_LEAD, max(plan.lead_seconds for plan in plans))
    require(
        time_limit_seconds(cluster.time) > lead + 60,
        f"cluster.time={cluster.time} leaves no time to train: the job stops {lead} s early in order to save.",
    )
    runs = [
        [
            f"run={shlex.quote(str(Path(config.run.dir).absolute()))}",
            f"from_script={shlex.quote(os.path.relpath(config.run.dir, folder or config.run.dir))}",
            "settings=(\n  defaults" + "".join(f"\n  {shlex.quote(line)}" for line in as_overrides(config)) + "\n)",
        ]
        for config in configs
    ]
    if len(runs) > 1:
        cases = (line for number, run in enumerate(runs) for line in (f"{number})", *run, ";;"))
        runs = [["case $SLURM_ARRAY_TASK_ID in", *cases, "esac"]]
    caches = {"HF_HOME": constants.HF_HOME, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    caches["HF_DATASETS_CACHE"] = os.environ.get("HF_DATASETS_CACHE") or f"{constants.HF_HOME}/datasets"
    if cluster.container:
        kernels = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "polygrpo"
        caches |= dict.fromkeys(KERNEL_CACHES, str(kernels))
    lines = [
        "#!/usr/bin/env bash",
        *(f"#SBATCH {option}" for option in _options(configs, plans, name, lead)),
        "",
        f"cd {shlex.quote(str(Path.cwd()))} || exit",
        *cluster.setup,
        "# Submitting fetched the model and the data, so the nodes need no internet.",
        f"export HF_HUB_OFFLINE=1 {' '.join(f'{key}={shlex.quote(path)}' for key, path in caches.items())}",
        f"mkdir -p {shlex.join(dict.fromkeys(caches.values()))}",
        *runs[0],
        FOLLOW_A_COPY,
        f"command=({shlex.join(command)})",
        f"polygrpo=({_command(configs, list(caches.values()))})",
        f"afterwards=({shlex.join(afterwards)})",
        f"save_seconds={lead - 20}",
        "",
    ]
    return "\n".join(lines) + "\n" + BODY.read_text()


def log_name(configs: Sequence[Config]) -> str:
    return "slurm-%A_%a.log" if len(configs) > 1 else "slurm-%j.log"


def time_limit_seconds(text: str) -> int:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text, re.ASCII)
    require(bool(match), f"cluster.time={text} is not a time such as 04:00:00 or 1-12.")
    assert match
    fields = [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(field * unit for field, unit in zip(fields, units, strict=False))


def _options(configs: Sequence[Config], plans: Sequence[Plan], name: str, lead: int) -> list[str]:
    cluster, per_node = configs[0].cluster, max(plan.per_node for plan in plans)
    for key in ("account", "partition", "gpu_type"):
        value = getattr(cluster, key)
        require(not value or bool(re.fullmatch(r"[\w.,@+-]+", value)), f"cluster.{key}={value!r} is not a Slurm name.")
    for directive in cluster.directives:
        require(
            directive.startswith("--") and directive.isprintable(),
            f"cluster.directives: write {directive!r} as one long option on one line, such as --qos=high.",
        )
        require(re.split("[= ]", directive[2:])[0] not in OURS, f"cluster.directives: the plan decides {directive}.")
    gpus = ":".join(filter(None, ["gpu", cluster.gpu_type, str(per_node)]))
    throttle = f"%{cluster.array_limit}" if cluster.array_limit else ""
    options = {
        "job-name": re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII),
        "account": cluster.account,
        "partition": cluster.partition,
        "time": cluster.time,
        "array": f"0-{len(configs) - 1}{throttle}" if len(configs) > 1 else None,
        "nodes": max(plan.nodes for plan in plans),
        "ntasks-per-node": 1,
        "gres": gpus if _uses_gpus(configs) else None,
        "cpus-per-task": cluster.cpus_per_slot * per_node,
        "mem": f"{_memory_gib(cluster, max(plan.host for plan in plans))}G",
        "signal": f"B:USR1@{lead}",
        "output": log_name(configs),
        "open-mode": "append",
    }
    return [*(f"--{key}={value}" for key, value in options.items() if value), "--requeue", *cluster.directives]


def _uses_gpus(configs: Sequence[Config]) -> bool:
    return any(config.run.device == "cuda" for config in configs)


def _memory_gib(cluster: ClusterConfig, planned: int) -> int:
    """Slurm kills a job that passes its request, and the plan is an estimate."""
    wanted = math.ceil(MEMORY_MARGIN * planned / GIB)
    return min(wanted, cluster.node_memory_gib or wanted)


def _command(configs: Sequence[Config], caches: list[str]) -> str:
    cluster = configs[0].cluster
    if not cluster.container:
        return shlex.join(POLYGRPO)
    folders = {Path.cwd(), *(Path(name).expanduser().absolute() for name in [*caches, *cluster.mounts])}
    for config in configs:
        rewards = [entry.rpartition(":")[0] for entry in config.hooks]
        benchmarks = [entry.partition("=")[2] for entry in config.eval.benchmarks]
        data = [*config.data.train, config.data.validation or "", *benchmarks]
        named = [config.model.path, *data, *rewards, config.reward.detector or ""]
        folders |= {Path(config.run.dir).absolute(), *(folder for name in named for folder in _folders_of(name))}
    folders |= {folder.resolve() for folder in folders}  # a link dangles unless its target is mounted too
    # A folder inside another is mounted with it.
    mounts = sorted(str(folder) for folder in folders if not folders & set(folder.parents))
    for mount in mounts:
        require(not {",", ":"} & set(mount), f"A container cannot mount {mount}, whose name has a comma or a colon.")
    pairs = shlex.quote(",".join(f"{mount}:{mount}" for mount in mounts)) + '"${copy:+,$copy}"'
    image, workdir = shlex.quote(cluster.container), shlex.quote(str(Path.cwd()))
    if cluster.runtime == "pyxis":
        options = f"--container-image={image} --container-mounts={pairs} --container-workdir={workdir}"
        return f"{options} --container-writable polygrpo"
    gpu = "--nv " if _uses_gpus(configs) else ""
    return f"apptainer exec {gpu}--bind {pairs} --pwd {workdir} {image} polygrpo"


def _folders_of(name: str) -> set[Path]:
    """The deepest folder on the way to a file or a glob, and those that its files link into, as a Hub snapshot's do."""
    path = Path(name).expanduser().absolute()
    folder = next(folder for folder in (path, *path.parents) if folder.is_dir())
    files = folder.glob("*") if name and path == folder else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    return {folder, *(file.resolve().parent for file in (path, *files) if file.is_symlink())}
