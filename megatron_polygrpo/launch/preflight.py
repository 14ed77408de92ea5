"""What submitting would refuse, as far as can be told with no download, no torch and no change on disk."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.hub import is_on_hub
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.base.run_folder import RunFolder, step_of
from megatron_polygrpo.config.cards import GIB
from megatron_polygrpo.config.prompt_checks import languages_asked
from megatron_polygrpo.config.resolve import check_sglang
from megatron_polygrpo.config.settings import Config, DataConfig
from megatron_polygrpo.data.problems import load_problems
from megatron_polygrpo.data.sources import find_sources, local_files
from megatron_polygrpo.data.validation import split_problems, validation_share
from megatron_polygrpo.training.run_record import allowed_changes, check_folder, read_upgraded_record


def check_inputs(config: Config) -> int | None:
    """Returns the number of training problems, where they are on this machine."""
    run = RunFolder(config.run.dir)
    check_folder(run)
    require(not config.run.wandb or bool(find_spec("wandb")), "run.wandb needs its client. Run: pip install wandb")
    if config.rollout.python and not (config.cluster.container or config.cluster.setup):
        check_sglang(config)
    if record := read_upgraded_record(run, (), ""):
        allowed_changes(config, record, record["fingerprints"])  # the contents are taken to be as they were
        done = max(map(step_of, run.checkpoints()), default=run.exported_step())
        steps = config.train.steps or done
        require(done <= steps, f"train.steps={steps}, but the run in {run.path} is at step {done}.")
    problems = _local_problems(config.data, bool(config.hooks), config.method.is_supervised)
    _check_method(config, problems or [])
    if problems is None:
        return None
    wanted = config.train.questions_per_step
    require(
        len(problems) >= wanted,
        f"data.train has {len(problems)} usable problems, fewer than train.questions_per_step={wanted}.",
    )
    return len(problems)


def machine_problems(config: Config, folder: Path, disk: int) -> list[str]:
    """Why this machine cannot submit the run. `disk` is the bytes that the folder will come to hold."""
    problems = []
    if not shutil.which("sbatch"):
        problems.append("There is no sbatch here. Submit from a login node, or use `polygrpo train`.")
    try:
        if not (config.cluster.container or config.cluster.setup):  # else only the job can tell
            check_sglang(config)
    except UserError as error:
        problems.append(str(error))
    needed = disk - stored_bytes(folder)
    free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
    if needed >= free:
        problems.append(f"The run needs {needed / GIB:.0f} GiB more in {folder}, which has {free / GIB:.0f}.")
    return problems


def stored_bytes(folder: Path) -> int:
    """Of the checkpoints in a run or a study, which later ones replace."""
    return sum(path.stat().st_size for path in folder.rglob("*.distcp"))


def _is_hub_set(entry: str) -> bool:
    """Refuses a name that is neither a file's nor a set's. A source is fetched only once its rows are read."""
    return not local_files(entry) and bool(list(find_sources(entry, lambda *_: True)))


def _local_problems(data: DataConfig, keep_columns: bool, worked: bool) -> Sequence[Problem] | None:
    if data.validation and not validation_share(data) and _is_hub_set(data.validation):
        data = replace(data, validation=None)
    local = [entry for entry in data.train if not _is_hub_set(entry)]
    if not local:
        return None
    problems = load_problems(replace(data, train=local), keep_columns, worked)
    return split_problems(problems, data)[0] if local == data.train else None


def _check_method(config: Config, problems: Sequence[Problem]) -> None:
    from megatron_polygrpo.grading.custom import Hook, check_question_languages
    from megatron_polygrpo.grading.rewards import RewardFunction

    method = config.method
    reward = config.reward
    needs_download = is_on_hub((reward.detector or "").partition(":")[0])
    rewards = RewardFunction(replace(reward, detector=None) if needs_download else reward)
    advantages = [Hook("method.advantages", method.advantages, reward.timeout_seconds)] if method.advantages else []
    check_question_languages([*rewards.custom, *rewards.of_groups, *advantages], problems)
    languages = languages_asked(method, problems)
    if reward.language and not needs_download:
        rewards.check_languages(languages)
