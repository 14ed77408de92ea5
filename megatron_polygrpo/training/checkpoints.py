"""When a run is saved, and which of its checkpoints stay."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from megatron_polygrpo.base.errors import RunError, Stopped
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.distributed.ranks import Ranks, shared
from megatron_polygrpo.learner.state import LearnerState
from megatron_polygrpo.training.inputs import Start
from megatron_polygrpo.training.resuming import AFTER_DIVERGING
from megatron_polygrpo.training.saving import Saver

log = logging.getLogger(__name__)

BLOWN_UP = 4  # times the norm that the weights began with. Fine-tuning moves it by less than a hundredth.


class Checkpoints:
    """Saves the run when it is due, and when it ends. The schedule and all randomness follow from step and seed."""

    def __init__(self, state: LearnerState, start: Start, ranks: Ranks) -> None:
        self.state = state
        self.ranks = ranks
        self.config = state.learner.config
        self.saver = Saver(
            RunFolder(self.config.run.dir), start.model.arch, start.side_files, self.config.checkpoint.keep
        )
        train = self.config.train
        self.constants: dict[str, Any] = {"dtype": train.dtype}
        if train.lora_rank:
            base = {"base": start.model.name, "revision": start.model.revision}
            self.constants["lora"] = {
                "rank": train.lora_rank,
                "alpha": train.lora_alpha,
                **base,
                "base_fingerprint": start.fingerprint,
                "base_checksum": start.checksum,
            }
        self.steps = start.steps
        self.unsaved: dict[str, Any] | None = None  # the manifest of the last whole step, until that is saved
        self.norm_at_start = state.norm()
        self.last_saved = 0
        self.finite = True

    def is_due(self, step: int) -> bool:
        return step % self.config.checkpoint.every == 0 or step == self.steps

    def save_if_due(self, step: int, prompt_state: dict[str, Any], finite: bool) -> None:
        """Is called after every step. A `finite` gradient shows that the weights before the step were healthy."""
        self.unsaved = {"step": step, "updates": self.state.learner.optimizer.updates, "seed": self.config.run.seed}
        self.unsaved |= self.constants | {"prompt_source": prompt_state}
        self.finite = finite
        if any(self.ranks.each(lambda: self.saver.failed)):
            self.saver.wait()
        if finite:
            self.saver.prune(healthy_until=step - 1)
        if finite and self.is_due(step):
            self._save()

    @contextmanager
    def saving_at_exit(self) -> Iterator[None]:
        """Saves the last whole step, unless the block ends in a way that may have left the ranks out of step."""
        with closing(self.saver):
            try:
                yield
            except Stopped, RunError:
                self._finish(save=self.finite)
                raise
            if not self._finish(save=True):
                raise shared(RunError(f"The weights have blown up, and were not saved. {AFTER_DIVERGING}"))

    def _save(self) -> None:
        if self.unsaved and all(self.ranks.each(lambda: self.state.norm() < BLOWN_UP * self.norm_at_start)):
            manifest = self.unsaved
            self.unsaved = None
            self.saver.save(self.state.optimizer_pieces(copies=False), manifest)
            self.last_saved = manifest["step"]

    def _finish(self, save: bool) -> bool:
        """Whether the last step is saved."""
        if save:
            self._save()
        self.saver.wait()
        if self.finite:  # no later step will vouch for the last checkpoint, so its norm has to do
            self.saver.prune(healthy_until=self.last_saved)
        return self.unsaved is None
