"""Where a run keeps each thing. docs/checkpoints.md says what they hold."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import read_json

FORMAT = 3  # of checkpoints and run folders. Format 1 has no checksums, and 2 has none of a model or an export.
STAMP = "trained.json"  # in an export: the step that it is from, and the fingerprint and checksum of its weights


def read_manifest(path: Path) -> dict[str, Any]:
    """A run's or a checkpoint's record, in a format that this version can read."""
    manifest = read_json(path)
    require(
        manifest.get("format") in range(1, FORMAT + 1),
        f"{path} has format {manifest.get('format')}, and this version reads 1 to {FORMAT}. Upgrade megatron-polygrpo.",
    )
    return manifest


def step_name(step: int) -> str:
    return f"step-{step:06}"


def step_of(path: Path) -> int:
    return int(path.stem.partition("step-")[2].partition("-")[0])


def _stamped_step(folder: Path) -> int:
    return read_json(folder / STAMP)["step"] if (folder / STAMP).exists() else 0


def _by_step(folder: Path, prefix: str) -> list[Path]:
    found = [path for path in folder.glob(f"{prefix}-*") if re.fullmatch(rf"{prefix}-\d+", path.name)]
    return sorted(filter(Path.is_dir, found), key=step_of)


class RunFolder:
    """The paths in a run's folder, which need not exist yet."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.record = self.path / "run.json"
        self.config = self.path / "config.yaml"
        self.lock = self.path / ".lock"
        self.attempt = self.path / ".attempt.json"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.rollouts = self.path / "rollouts"
        self.periodic = self.path / "periodic"
        self.validation = self.path / "validation"
        self.checkpoint_root = self.path / "checkpoints"
        self.export = self.path / "hf"
        self.adapter = self.path / "adapter"
        self.adapter_base = self.path / "adapter-base"  # for PEFT, where the adapters were trained on a checkpoint
        self.logs = self.path / "logs"
        self.published = self.path / "publish"
        self.wandb = self.path / "wandb"
        self.best = self.checkpoint_root / "best"
        self.superseded = self.path / "superseded"
        self.live = self.path / "live"  # addresses and keys of running processes
        self.masks = self.live / "masks.npz"  # for the servers

    @property
    def is_run(self) -> bool:
        return self.record.exists()

    @property
    def has_trained(self) -> bool:
        return bool(
            self.checkpoints() or self.export.exists() or (self.metrics.exists() and self.metrics.stat().st_size)
        )

    def read_record(self) -> dict[str, Any]:
        """What run.json says, if the run has trained at all. Before that, nothing binds the next command."""
        return read_manifest(self.record) if self.is_run and self.has_trained else {}

    def checkpoints(self) -> list[Path]:
        """Oldest first. A checkpoint gets its name only when it is whole."""
        return _by_step(self.checkpoint_root, "step")

    def exported_step(self) -> int:
        """That of `hf/`, or 0."""
        return _stamped_step(self.export)

    def exports(self) -> list[Path]:
        """`hf/` and the earlier final models, where there are any."""
        return [path for path in (self.export, *_by_step(self.path, "hf-step")) if path.exists()]

    def evaluations(self, kind: str) -> list[Path]:
        """The folders of `eval`, `think`, `periodic` or `validation`, oldest first."""
        return _by_step(self.path / kind, "step")

    def after(self, step: int) -> list[Path]:
        """All that later steps have left, but their metrics. What a result could be taken from comes first."""
        made = [path for kind in ("eval", "think", "periodic", "validation") for path in self.evaluations(kind)]
        made += [*_by_step(self.path, "hf-step"), *reversed(self.checkpoints()), *self.rollout_files().values()]
        made += [  # evaluations with other sampling than the run's own
            path
            for kind in ("eval", "think")
            for path in self.path.glob(f"{kind}/step-*")
            if re.match(r"step-\d+-", path.name)
        ]
        exports = [path for path in (self.export, self.adapter) if _stamped_step(path) > step]
        return exports + [path for path in made if step_of(path) > step]

    def set_aside(self, paths: Sequence[Path]) -> Path:
        """Moves things that no longer belong to the run into a new folder, and returns that."""
        number = 1 + max((int(path.name) for path in self.superseded.glob("*") if path.name.isdecimal()), default=0)
        folder = self.superseded / f"{number:03}"
        folder.mkdir(parents=True)
        for path in paths:
            target = folder / path.absolute().relative_to(self.path.absolute())
            target.parent.mkdir(exist_ok=True)
            shutil.move(path, target)  # checkpoints/ may be a link to another disk
        return folder

    def earlier_export(self, step: int) -> Path:
        """Where the final model goes when its run is continued."""
        return self.path / f"hf-{step_name(step)}"

    def rollout_file(self, step: int) -> Path:
        return self.rollouts / f"{step_name(step)}.jsonl"

    def rollout_files(self) -> dict[int, Path]:
        return {step_of(path): path for path in sorted(self.rollouts.glob("step-[0-9]*.jsonl"))}

    def heartbeat(self, rank: int) -> Path:
        return self.live / f"rank-{rank}.json"

    def sampler_address(self, replica: int) -> Path:
        return self.live / f"sampler-{replica}.json"

    def sampler_order(self, replica: int) -> Path:
        return self.live / f"replace-{replica}"

    def sampler_log(self, replica: int) -> Path:
        return self.logs / f"sampler-{replica}.log"
