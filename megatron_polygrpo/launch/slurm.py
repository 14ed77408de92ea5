"""Checks runs on the login node, and hands them to Slurm."""

import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from megatron_polygrpo.base.attempt import note_submission, read_attempt
from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.files import read_json, write_text
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.resolve import check_sglang
from megatron_polygrpo.config.settings import Config, storable_settings
from megatron_polygrpo.launch.queue import find_jobs
from megatron_polygrpo.launch.sbatch import log_name, script
from megatron_polygrpo.models.locate import find_architecture, locate_model
from megatron_polygrpo.planning.plan import Plan, for_cluster, make_plan
from megatron_polygrpo.training.run_record import claim, write_record


def submit_runs(
    configs: Sequence[Config],
    folder: Path,
    afterwards: Sequence[str] = (),
    dry_run: bool = False,
    command: Sequence[str] = ("train",),
    when_clear: Callable[[], None] = lambda: None,
) -> str:
    """Returns the job's id; or, in a dry run, its script. A finished run is passed to `polygrpo *afterwards`.

    `when_clear` is called before anything is written, once it is known that no earlier job has these runs.
    """
    configs = [for_cluster(config) for config in configs]
    models = {repr(config.model): config.model for config in configs}
    architectures = {name: find_architecture(model) for name, model in models.items()}  # each may ask the Hub
    plans = [make_plan(config, architectures[repr(config.model)]) for config in configs]
    for config, plan in zip(configs, plans, strict=True):
        which = f"{config.run.dir}: " if len(configs) > 1 else ""
        require(not plan.problems, f"{which}{' '.join(plan.problems)} `polygrpo plan` says what would fit.")
    text = job_script(configs, plans, folder, afterwards, command)
    if dry_run:
        return text

    from megatron_polygrpo.launch.preflight import machine_problems

    runs = [RunFolder(config.run.dir) for config in configs]
    problems = machine_problems(configs[0], folder, sum(plan.disk for plan in plans))
    require(not problems, " ".join(problems))
    _refuse_queued(runs, folder)
    when_clear()
    lengths = _prepare(configs)
    write_text(folder / "job.sbatch", job_script(configs, plans, folder, afterwards, command))
    # Slurm expands % in the whole path of the log, the working directory included.
    output = f"--output={str(folder.absolute()).replace('%', '%%')}/{log_name(configs)}"
    result = subprocess.run(["sbatch", "--parsable", output, "job.sbatch"], cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"Slurm refused {folder / 'job.sbatch'}: {result.stderr.strip()}")
    job = result.stdout.strip().partition(";")[0]
    for number, (run, steps) in enumerate(zip(runs, lengths, strict=True)):
        task = f"{job}_{number}" if len(runs) > 1 else job
        note_submission(run, task, folder.absolute() / f"slurm-{task}.log", steps)
    return job


def job_script(
    configs: Sequence[Config],
    plans: Sequence[Plan],
    folder: Path,
    afterwards: Sequence[str] = (),
    command: Sequence[str] = ("train",),
) -> str:
    """Refuses cluster settings that Slurm could not take."""
    require("\\" not in str(folder.absolute()), f"Slurm cannot write a log in {folder}, whose path has a backslash.")
    return script(configs, plans, folder.absolute().name, afterwards, command, folder)


def _refuse_queued(runs: Sequence[RunFolder], folder: Path) -> None:
    """A second job for a run would wait its turn, and then fail on the first one's lock."""
    names = {job for run in runs if (job := read_attempt(run).get("job"))}
    for name, job in (find_jobs(names) or {}).items():
        require(
            name not in names or job.is_ending,
            f"Job {name} is still in the queue for {folder}. `polygrpo status {folder}` shows it, and "
            f"`scancel {name.partition('_')[0]}` stops it.",
        )


def _prepare(configs: Sequence[Config]) -> list[int]:
    """Fetches and checks each run's inputs, and returns its steps. New runs with the same inputs share the work."""
    from megatron_polygrpo.models.sources import models_read
    from megatron_polygrpo.training.inputs import prepare_inputs  # imports torch, which a dry run is spared

    checked: dict[str, tuple[dict, int]] = {}
    lengths = []
    for config in configs:
        if not (config.cluster.container or config.cluster.setup):
            check_sglang(config)
        run = RunFolder(config.run.dir)
        inputs = str(run.path) if run.has_trained else _inputs_of(config)
        with claim(run.path):
            if inputs in checked:
                write_record(config, checked[inputs][0], finished_at=None)
            else:
                steps = prepare_inputs(config).start.steps
                record = read_json(run.record)
                checked[inputs] = {key: record[key] for key in ("revision", "fingerprints")}, steps
        record, steps = checked[inputs]
        config.model.revision = record["revision"]
        if config.cluster.container:  # the job reads the models under an adapter too
            model = locate_model(config.model.path, config.model.revision)
            config.cluster.mounts += [str(base.folder) for base in models_read(model)[1:]]
        lengths.append(steps)
    return lengths


def _inputs_of(config: Config) -> str:
    """Of a rate or a weight, the checks depend only on whether it is 0."""
    values = storable_settings(config) | {"run.dir": None, "run.seed": None}
    return repr([bool(value) if isinstance(value, float) else value for value in values.values()])
