"""Builds a run's learner, from the model or from a checkpoint."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from megatron_polygrpo.base.errors import Damaged
from megatron_polygrpo.config.settings import Config
from megatron_polygrpo.distributed.ranks import Ranks, shared
from megatron_polygrpo.learner.learner import Learner
from megatron_polygrpo.learner.state import LearnerState
from megatron_polygrpo.models.checkpoint_format import Checkpoint
from megatron_polygrpo.models.lora import FreshAdapters
from megatron_polygrpo.models.manifest import read_sound_manifest
from megatron_polygrpo.models.sources import open_weights
from megatron_polygrpo.training.inputs import Start

log = logging.getLogger(__name__)


def restore_learner(config: Config, start: Start, ranks: Ranks) -> tuple[LearnerState, dict[str, Any]]:
    """With the manifest of the checkpoint that it was filled from. Damage shows only as each rank reads its share."""
    original = open_weights(start.model)
    arch = start.model.arch
    state = LearnerState(Learner(config, arch, original, start.steps, start.masks))

    def load(path: Path) -> None:
        checkpoint = Checkpoint(path, arch)
        state.load(checkpoint, checkpoint.manifest["updates"])

    for path in start.checkpoints:
        try:
            ranks.each(partial(load, path))
        except Damaged as error:
            log.warning("%s Going back to the checkpoint before it.", error)
        else:
            return state, read_sound_manifest(path)
    if start.checkpoints:
        folder = start.checkpoints[0].parent
        raise shared(
            Damaged(f"Every checkpoint in {folder} is damaged. Restore one, or move them away to start again.")
        )
    rank = config.train.lora_rank
    ranks.each(partial(state.load, FreshAdapters(arch, rank, config.run.seed) if rank else original))
    return state, {"step": 0}
