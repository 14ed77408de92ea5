"""Saves a run's checkpoints in the background. Training waits only for the copy to host memory."""

import logging
import shutil
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_polygrpo.base.errors import RunError, UserError
from megatron_polygrpo.base.files import partial_path, remove_folder, sync, sync_tree
from megatron_polygrpo.base.progress import note_saved_work
from megatron_polygrpo.base.run_folder import RunFolder, step_name, step_of
from megatron_polygrpo.distributed.ranks import Ranks
from megatron_polygrpo.evaluation.validation import best_checkpoints, link_best
from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.models.checkpoint_format import write_boxes, write_index
from megatron_polygrpo.models.locate import Model, write_side_files
from megatron_polygrpo.models.manifest import write_manifest
from megatron_polygrpo.models.pieces import Box, Piece
from megatron_polygrpo.models.sources import fingerprint
from megatron_polygrpo.training.export import retire_export

log = logging.getLogger(__name__)


class Saver:
    """Each rank writes its own share, and rank 0 names the checkpoint once all have."""

    def __init__(self, run: RunFolder, arch: Architecture, side_files: dict[Path, bytes], keep: int) -> None:
        self.run = run
        self.arch = arch
        self.side_files = side_files
        self.keep = keep
        self.ranks = Ranks()  # a group of its own, since it works beside the training's collectives
        self.writer = ThreadPoolExecutor(1, "checkpoint")
        self.pending: Future[None] | None = None

    def save(self, pieces: Iterable[Piece], manifest: dict[str, Any]) -> None:
        self.wait()
        copies = [(p.megatron, p.view.to("cpu", copy=True, memory_format=torch.contiguous_format)) for p in pieces]
        self.pending = self.writer.submit(self._write, copies, manifest)

    def prune(self, healthy_until: int) -> None:
        """Keeps the newest `keep`, the newest that is known to be healthy, and the best. It waits for any save."""

        def remove_old() -> None:
            checkpoints = self.run.checkpoints()
            healthy = [path for path in checkpoints if step_of(path) <= healthy_until]
            link_best(self.run)
            best = best_checkpoints(self.run)
            for old in checkpoints[: -self.keep]:
                if old in healthy[:-1] and old not in best:
                    remove_folder(old)

        if self.ranks.is_driver:
            self.writer.submit(remove_old).add_done_callback(_warn_of_failure)

    def close(self) -> None:
        self.writer.shutdown()

    @property
    def failed(self) -> bool:
        return self.pending is not None and self.pending.done() and self.pending.exception() is not None

    def wait(self) -> None:
        pending = self.pending
        self.pending = None
        if pending:
            pending.result()

    def _write(self, copies: list[tuple[Box, Tensor]], manifest: dict[str, Any]) -> None:
        target = self.run.checkpoint_root / step_name(manifest["step"])
        staged = partial_path(target)

        def write_share() -> list:
            staged.mkdir(parents=True, exist_ok=True)
            path = staged / f"__{dist.get_rank()}_0.distcp"
            stored = write_boxes(path, copies)
            sync(path)
            return stored

        def commit() -> None:
            write_side_files(staged, self.side_files)
            write_index(staged, (box for share in shares for box in share), manifest)
            with suppress(UserError):  # a LoRA run's base may have been moved, which must not cost it a checkpoint
                write_manifest(staged, manifest | {"fingerprint": fingerprint(Model(staged, self.arch))})
            sync_tree(staged)
            staged.rename(target)
            sync(target.parent)
            note_saved_work()
            retire_export(self.run, manifest["step"])

        def give_up(error: OSError) -> None:
            shutil.rmtree(staged, ignore_errors=True)
            raise RunError(
                f"The checkpoint of step {manifest['step']} could not be saved in {target.parent}: {error}. "
                "Earlier checkpoints are intact; make room and run the same command again."
            )

        try:
            shares = self.ranks.each(write_share)
            self.ranks.on_rank_0(commit)
        except OSError as error:
            self.ranks.on_rank_0(partial(give_up, error))
        finally:
            copies.clear()


def _warn_of_failure(pruning: Future[None]) -> None:
    if error := pruning.exception():
        log.warning("An old checkpoint could not be removed: %s", error)
