"""Plans a study: arms that differ in method, prompt or reward, each trained with the same seeds."""

import copy
import json
import re
import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import read_json, write_json
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.config.checks import check_effects
from megatron_polygrpo.config.migration import upgraded_record
from megatron_polygrpo.config.reading import apply_overrides, default_folder, load_config
from megatron_polygrpo.config.recipes import RECIPES
from megatron_polygrpo.config.settings import Config, Fixed, fixed_settings, settings
from megatron_polygrpo.evaluation.folder import Row, current_evaluation, is_finished, refuse_changes

STUDY = "study.json"
BASE = "base"
AS_GIVEN = "polygrpo"
VARIED = ("method.", "prompt.", "reward.")
# A sweep over these changes which problems fit and are used, and so how many steps an epoch has.
DECIDE_DATA = (
    "data.",
    "model.",
    "prompt.",
    "method.languages",
    "method.constrained",
    "method.objective",
    "rollout.max_",
)
DECIDE_STEPS = ("train.epochs", "train.questions_per_step")
OF_EVALUATION = fixed_settings(Config(), Fixed.EVALUATION).keys()


type Planned = dict[tuple[str, int], Config]  # by arm and seed


class Study:
    """What study.json says. Any number of a study's runs may be finished. A sweep is a study with a grid."""

    def __init__(self, folder: Path, record: Row | None = None) -> None:
        self.folder = folder
        self.record = record or read_json(folder / STUDY)
        self.arms: list[str] = list(self.record["arms"])
        self.seeds: list[int] = self.record["seeds"]
        self.swept = list(self.point(self.arms[0]))
        self.kind = "sweep" if self.swept else "study"

    def point(self, arm: str) -> dict[str, str]:
        """The arm's value of each swept setting."""
        return self.record.get("grid", {}).get(arm, {})

    def label(self, arm: str) -> str:
        """For rows and legends. No two arms have the same."""
        return self._labels[arm]

    @cached_property
    def _labels(self) -> dict[str, str]:
        names = [key.partition(".")[2] for key in self.swept]
        names = names if len(set(names)) == len(names) else self.swept
        labels = {
            arm: " ".join(
                f"{name}={_shortened(text)}" for name, text in zip(names, self.point(arm).values(), strict=True)
            )
            for arm in self.arms
        }
        return labels if self.swept and len(set(labels.values())) == len(labels) else {arm: arm for arm in self.arms}

    def may_differ(self, key: str) -> bool:
        """Whether the arms are meant to differ in a setting, or in what a run's fingerprint covers."""
        if not self.swept:
            return key.startswith(VARIED)
        varied = self.record["varied"]
        follows = {"model.path": ("model.",), "data.": DECIDE_DATA, "train.steps": (*DECIDE_DATA, *DECIDE_STEPS)}
        follows["prompt.template"] = ("prompt.style",)
        causes = tuple(cause for start, causes in follows.items() if key.startswith(start) for cause in causes)
        return key in varied or any(other.startswith(causes) for other in varied)

    @property
    def has_base(self) -> bool:
        """Not if the arms start from different models, or would each ask the starting model in their own way."""
        return not any(key.startswith("model.") or key in OF_EVALUATION for key in self.record.get("varied", ()))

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
        """Whether this run's job evaluates the starting model. In a sweep any may, since the first could diverge."""
        return self._lacks_base() and (bool(self.swept) or run == self.run(*self.runs()[0]).path)

    def unfinished(self) -> list[tuple[str, int]]:
        """One run also has the starting model to evaluate."""
        runs = self.runs()
        evaluated = [run for run in runs if self.evaluation(*run)]
        done = set(evaluated)
        if self._lacks_base():
            done -= set(evaluated[:1] if self.swept else runs[:1])
        return [run for run in runs if run not in done]

    def has_a_finished_arm(self) -> bool:
        return len({arm for arm, _ in self.unfinished()}) < len(self.arms)

    def save(self) -> None:
        """Arms and seeds may be added to a study that has begun, but nothing that was matched may change."""
        if earlier := earlier_settings(self.folder):
            begun = Study(self.folder)
            require(
                set(begun.swept) == set(self.swept),
                f"{self.folder} holds a {begun.kind}{' over ' * bool(begun.swept)}{' and '.join(begun.swept)}. "
                "Set another run.dir.",
            )
            before = {arm: upgraded_record(old) for arm, old in earlier.items()}
            for arm in before.keys() & self.arms:
                remedy = f"Put it back to continue the {self.kind} in {self.folder}, or set another run.dir."
                refuse_changes(before[arm], self.record["settings"][arm], remedy)
            varied = self.record.get("varied")
            shared = {
                key: old
                for key, old in next(iter(before.values())).items()
                if not (key in varied if varied else key.startswith(VARIED))
            }
            refuse_changes(shared, self.record["settings"][self.arms[0]], "New arms must match the earlier ones.")
            self.record["settings"] = before | self.record["settings"]
        write_json(self.folder / STUDY, self.record)

    def _lacks_base(self) -> bool:
        return self.has_base and not is_finished(self.folder / BASE)


def plan_study(name: str, extras: Sequence[str], arms: Sequence[str], seeds: int) -> tuple[Study, Planned]:
    require(seeds >= 2, "A study needs at least 2 seeds to tell a method from luck.")
    require(len(arms) >= 2, "A study needs at least 2 arms.")
    folder = study_folder(name, extras, "study")
    begun = earlier_settings(folder)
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
        is_new = re.fullmatch(r"\w[\w.-]*", label) and label not in (*configs, BASE, "tables", "plots")
        require(bool(is_new), f"The arm {arm} needs a name of its own, in letters, digits, dots and dashes.")
        _check_matched(arm, config, given)
        twin = next((other for other in configs if configs[other] == config), None)
        require(not twin, f"The arms {twin} and {label} have the same settings.")
        configs[label] = config
    return plan_runs(folder, configs, seeds, {})


def study_folder(name: str, extras: Sequence[str], kind: str) -> Path:
    named = apply_overrides(Config(), [name, *extras]).run.dir
    return Path(named or f"{default_folder(name)}-{kind}").expanduser()


def earlier_settings(folder: Path) -> dict[str, Row]:
    """Each arm's, once any run has trained."""
    return read_json(folder / STUDY)["settings"] if _has_begun(folder) else {}


def plan_runs(folder: Path, arms: dict[str, Config], seeds: int, record: Row) -> tuple[Study, Planned]:
    """`record` is what study.json holds beside the arms, the seeds and the settings."""
    first = next(iter(arms.values())).run.seed
    matched = {arm: fixed_settings(config, Fixed.STUDY) for arm, config in arms.items()}
    study = Study(
        folder, {"arms": list(arms), "seeds": list(range(first, first + seeds)), "settings": matched} | record
    )
    planned = {(arm, seed): copy.deepcopy(arms[arm]) for arm, seed in study.runs()}
    for (arm, seed), config in planned.items():
        config.run.seed = seed
        config.run.dir = str(study.run(arm, seed).path)
    return study, planned


def _shortened(text: str) -> str:
    """Both ends, since paths differ at the end and prompts anywhere."""
    text = " ".join(text.split())
    return text if len(text) <= 40 else f"{text[:12]}...{text[-25:]}"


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
