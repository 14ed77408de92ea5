"""Claims a run's folder, and decides whether a command may continue the run that is in it."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_polygrpo.base.attempt import holding
from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import write_json, write_text
from megatron_polygrpo.base.run_folder import FORMAT, RunFolder
from megatron_polygrpo.config.checks import is_mendable
from megatron_polygrpo.config.migration import upgraded_record
from megatron_polygrpo.config.reading import dump_config
from megatron_polygrpo.config.settings import Config, Fixed, fixed_settings, storable_settings
from megatron_polygrpo.grading.custom_fingerprint import format_2_fingerprints
from megatron_polygrpo.models.architecture import check_layout
from megatron_polygrpo.models.locate import Model, locate_model
from megatron_polygrpo.training.history import settings_of_step

log = logging.getLogger(__name__)

Record = dict[str, Any]  # run.json


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Locks a run's folder, and clears what a killed run left half done."""
    run = RunFolder(folder)
    with holding(run):
        check_folder(run)
        for leftover in (run.live, *run.checkpoint_root.glob(".step-*"), *folder.glob(".hf.*/")):
            shutil.rmtree(leftover, ignore_errors=True)
        yield


def check_folder(run: RunFolder) -> None:
    """Refuses a folder in which a run would overwrite something else."""
    written = (run.config, run.metrics, run.tensorboard, run.rollouts, run.checkpoint_root, run.export)
    for path in (*written, run.adapter, run.adapter_base, run.validation, run.periodic, run.live, run.published):
        require(run.is_run or not path.exists(), f"{run.path} holds {path.name} but is not a run. Set another run.dir.")


def find_model(config: Config, weights: bool) -> Model:
    """At the revision that the run began with, unless another is asked for."""
    record = RunFolder(config.run.dir).read_record()
    same_name = record.get("settings", {}).get("model.path") == config.model.path
    model = locate_model(
        config.model.path, config.model.revision or (record["revision"] if same_name else None), weights
    )
    check_layout(config, model.arch)
    return model


def read_upgraded_record(run: RunFolder, custom_rewards: Sequence[str], reward_fingerprint: str) -> Record:
    """Empty before the run has trained. A setting that is newer than the run was at its default."""
    record = run.read_record()
    if not record:
        return record
    record["settings"] = storable_settings(Config()) | upgraded_record(record["settings"])
    record.setdefault("history", [{"from_step": 1, "settings": record["settings"]}])
    if record["format"] == 2 and record["fingerprints"]["reward.custom"] in format_2_fingerprints(custom_rewards):
        record["fingerprints"]["reward.custom"] = reward_fingerprint
    return record


def allowed_changes(config: Config, record: Record, fingerprints: dict[str, str]) -> list[str]:
    """Refuses any other that would corrupt the run. `fingerprints` are of content, so a model or a file may move."""
    if not record:
        return []
    now = storable_settings(config)
    contents = record["fingerprints"]
    fixed = {*fixed_settings(config, Fixed.RUN), *(fingerprints.keys() - contents.keys())}  # with no content, by name
    breaches = {
        key: f"{key} was {old!r} when this run began, and is now {now[key]!r}."
        for key, old in record["settings"].items()
        if key in fixed and not _is_same(old, now[key])
    }
    for key in contents:
        if contents[key] != fingerprints.get(key):
            breaches[key] = f"{key} has other content than when this run began."
    for key, breach in breaches.items():
        require(key in config.run.allow_changes, f"{breach} {_remedy(RunFolder(config.run.dir), key, record)}")
    return list(breaches.values())


def refuse_relabelling(config: Config, record: Record, done: int, changes: Sequence[str]) -> None:
    """For a run with no step left. It would seem to have been trained with settings that it never used."""
    used = record["settings"] | settings_of_step(record["history"], done)
    unused = [
        f"{key} was {used[key]!r} in its last step, and is now {value!r}."
        for key, value in fixed_settings(config, Fixed.STUDY).items()
        if _is_of_steps(key) and value != used[key]
    ]
    require(
        not (unused or changes),
        f"The run in {config.run.dir} has trained all its {done} steps, so no change can take effect: "
        f"{' '.join([*unused, *changes])} Set another run.dir for a new run, or raise train.steps to go on.",
    )


def write_record(config: Config, record: Record, finished_at: int | None) -> None:
    """A finished run takes note of where things now are, and keeps the settings of its last step."""
    run = RunFolder(config.run.dir)
    values = storable_settings(config)
    if finished_at:
        used = settings_of_step(record["history"], finished_at)
        values |= {key: used[key] for key in values.keys() & used.keys() if _is_of_steps(key)}
    for key, old in record.get("settings", {}).items():
        if values.get(key, old) != old:
            log.info("%s changes from %r to %r.", key, old, values[key])
    values["run.allow_changes"] = []  # it holds for one command
    write_json(run.record, record | {"format": FORMAT, "settings": values})
    write_text(run.config, dump_config(values))
    for folder in (run.logs, run.rollouts, run.checkpoint_root):
        folder.mkdir(exist_ok=True)
    run.live.mkdir(mode=0o700, exist_ok=True)


def _is_of_steps(key: str) -> bool:
    """Whether it says how a step is trained, and may differ from one step to another."""
    return key.startswith(("train.", "parallel.", "rollout.")) and key not in ("train.steps", "train.epochs")


def _is_same(old: Any, new: Any) -> bool:
    """Texts by language lose nothing with their `default`, since a language that needed it is refused."""
    return old == new or (isinstance(old, dict) and {key: old[key] for key in old if key != "default"} == new)


def _remedy(run: RunFolder, key: str, record: Record) -> str:
    remedy = (
        f"Put it back, or set another run.dir. `polygrpo train {run.config}` continues with the run's own settings."
    )
    if key in ("data.train", "data.validation") and record["format"] < FORMAT:
        remedy += (
            " If the files are unchanged, this release reads them otherwise than the one that began the run: it leaves "
            "out test files, rows that contradict each other and unsure gold answers, and it reads more layouts. "
            f"`polygrpo data {run.config}` shows the reading."
        )
    if is_mendable(key):
        remedy += f" To go on with the change, add run.allow_changes={key}."
    return remedy
