"""Plans a study: arms that differ in method, prompt or reward, each trained with the same seeds."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import read_json, write_json
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.checks import check_effects
from megatron_polygrpo.config.migration import upgraded_record
from megatron_polygrpo.config.reading import RECIPES, apply_overrides, load_config
from megatron_polygrpo.config.settings import Config, Fixed, fixed_settings, settings
from megatron_polygrpo.evaluation.folder import Row, current_evaluation, is_finished, refuse_changes

STUDY = "study.json"
BASE = "base"
AS_GIVEN = "polygrpo"
VARIED = ("method.", "prompt.", "reward.")


class Study:
    """What study.json says. Any number of a study's runs may be finished."""

    def __init__(self, folder: Path, record: Row | None = None) -> None:
        self.folder = folder
        self.record = record or read_json(folder / STUDY)
        self.arms: list[str] = list(self.record["arms"])
        self.seeds: list[int] = self.record["seeds"]

    def run(self, arm: str, seed: int) -> RunFolder:
        return RunFolder(self.folder / arm / f"seed-{seed}")

    def runs(self) -> list[tuple[str, int]]:
        """Seed by seed, so that a study that is cut short still has pairs."""
        return [(arm, seed) for seed in self.seeds for arm in self.arms]

    def evaluation(self, arm: str, seed: int) -> Path | None:
        """Of the final model, once it is finished."""
        run = self.run(arm, seed)
        return current_evaluation(run) if run.export.exists() else None

    def base_is_due(self, run: Path) -> bool:
        """Whether this run's job evaluates the starting model. That is done once, however the arms are reordered."""
        return run == self.run(*self.runs()[0]).path and not is_finished(self.folder / BASE)

    def unfinished(self) -> list[tuple[str, int]]:
        """The first run also has the starting model to evaluate."""
        waiting = [] if is_finished(self.folder / BASE) else self.runs()[:1]
        return [run for run in self.runs() if run in waiting or not self.evaluation(*run)]

    def save(self) -> None:
        """Arms and seeds may be added to a study that has begun, but nothing that was matched may change."""
        if _has_begun(self.folder):
            before = {arm: upgraded_record(old) for arm, old in read_json(self.folder / STUDY)["settings"].items()}
            for arm in before.keys() & self.arms:
                remedy = f"Put it back to continue the study in {self.folder}, or set another run.dir."
                refuse_changes(before[arm], self.record["settings"][arm], remedy)
            shared = {key: old for key, old in next(iter(before.values())).items() if not key.startswith(VARIED)}
            refuse_changes(shared, self.record["settings"][self.arms[0]], "New arms must match the earlier ones.")
            self.record["settings"] = before | self.record["settings"]
        write_json(self.folder / STUDY, self.record)


def plan_study(
    name: str, extras: Sequence[str], arms: Sequence[str], seeds: int
) -> tuple[Study, dict[tuple[str, int], Config]]:
    require(seeds >= 2, "A study needs at least 2 seeds to tell a method from luck.")
    require(len(arms) >= 2, "A study needs at least 2 arms.")
    given = load_config(name, extras)
    is_named = apply_overrides(Config(), [name, *extras]).run.dir
    folder = Path(given.run.dir if is_named else f"{given.run.dir}-study")

    begun = read_json(folder / STUDY)["settings"] if _has_begun(folder) else {}
    began_with = next(iter(begun.values()), None)
    given = load_config(name, extras, began_with)

    configs: dict[str, Config] = {}
    for arm in arms:
        label = Path(arm).name.removesuffix(".yaml")
        # A variant may keep unlabelled rows, but every arm must train on the same questions.
        same_rows = f"data.unlabelled={given.data.unlabelled}"
        config = load_config(name, [*extras, *_arm_settings(arm), same_rows], began_with)
        if label not in begun:  # load_config spares a study that has begun, but this arm has not
            check_effects(config)
        is_new = re.fullmatch(r"\w[\w.-]*", label) and label not in (*configs, BASE, "tables")
        require(bool(is_new), f"The arm {arm} needs a name of its own, in letters, digits, dots and dashes.")
        _check_matched(arm, config, given)
        twin = next((other for other in configs if configs[other] == config), None)
        require(not twin, f"The arms {twin} and {label} have the same settings.")
        configs[label] = config

    record: Row = {"arms": list(configs), "seeds": list(range(given.run.seed, given.run.seed + seeds))}
    study = Study(
        folder, record | {"settings": {arm: fixed_settings(config, Fixed.STUDY) for arm, config in configs.items()}}
    )
    return study, {
        (arm, seed): apply_overrides(configs[arm], [f"run.seed={seed}", f"run.dir={study.run(arm, seed).path}"])
        for arm, seed in study.runs()
    }


def _has_begun(folder: Path) -> bool:
    return any(RunFolder(path).has_trained for path in folder.glob("*/seed-*"))


def _arm_settings(arm: str) -> list[str]:
    variants = sorted(path.stem for path in (RECIPES / "variants").glob("*.yaml"))
    if arm == AS_GIVEN:
        return []
    require(arm in variants or Path(arm).is_file(), f"The arm {arm} is not a file, {AS_GIVEN}, {', '.join(variants)}.")
    return [f"variants/{arm}" if arm in variants else arm]


def _check_matched(arm: str, config: Config, given: Config) -> None:
    pairs = zip(settings(config), settings(given), strict=True)
    unmatched = " ".join(
        shlex.quote(f"{key}={json.dumps(theirs)}")
        for (key, _, theirs), (_, _, ours) in pairs
        if theirs != ours and not key.startswith(VARIED)
    )
    require(
        not unmatched,
        f"The arm {arm} sets {unmatched}, but arms may differ only in method, prompt and reward. "
        f"To give every arm the same, add {unmatched} to the command, after the config.",
    )
    sizes = [each.method.group_size for each in (config, given)]
    require(
        sizes[0] == sizes[1] or config.method.is_supervised,
        f"The arm {arm} has {sizes[0]} responses to a question, and the config has {sizes[1]}. "
        "Give the arm as a file in which method.free and method.constrained add up to the same.",
    )
