"""The final model, in the run's `hf/`, and a LoRA run's adapters in `adapter/`."""

import logging
import tempfile
from pathlib import Path

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.files import sync
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.models.convert import to_hf
from megatron_polygrpo.models.exports import is_export_of, is_intact
from megatron_polygrpo.models.locate import Model, locate_model, same_weights
from megatron_polygrpo.models.manifest import read_sound_manifest
from megatron_polygrpo.models.peft_config import ADAPTER_WEIGHTS
from megatron_polygrpo.models.peft_export import write_adapter
from megatron_polygrpo.models.sources import models_read

log = logging.getLogger(__name__)


def export(run: RunFolder) -> None:
    """Of the newest checkpoint. Whatever else is in its place is set aside."""
    model = locate_model(str(run.checkpoints()[-1]))
    if not _has_adapter(run, model):
        set_aside_export(run, run.adapter)
        root = models_read(model)[-1]
        if root.is_checkpoint:
            to_hf(root, run.adapter_base, overwrite=True)
        write_adapter(model, run.adapter, run.adapter_base)
    if not is_export_of(run.export, model):
        set_aside_export(run, run.export)
        to_hf(model, run.export)


def is_exported(run: RunFolder, checkpoint: Path) -> bool:
    try:
        model = locate_model(str(checkpoint))
        return is_export_of(run.export, model) and _has_adapter(run, model)
    except UserError:  # a damaged checkpoint says nothing against the export
        return is_intact(run.export)


def set_aside_export(run: RunFolder, folder: Path) -> None:
    if folder.exists():
        log.warning("%s does not hold the run's weights, and is set aside in %s.", folder, run.set_aside([folder]))


def retire_export(run: RunFolder, step: int) -> None:
    """Once the run has a checkpoint of a later `step`, `hf/` is no longer its model, and is kept under its own step."""
    if not 0 < run.exported_step() < step:
        return
    earlier = run.earlier_export(run.exported_step())
    if same_weights(run.adapter, run.export):
        run.adapter.rename(run.export / run.adapter.name)
    if earlier.exists():
        run.set_aside([earlier])
    run.export.rename(earlier)
    sync(run.path)


def _has_adapter(run: RunFolder, model: Model) -> bool:
    """Adapters are small, so they are written again and compared. A run that has none lacks none."""
    if "lora" not in read_sound_manifest(model.folder):
        return True
    saved = run.adapter / ADAPTER_WEIGHTS
    if not saved.is_file():
        return False
    with tempfile.TemporaryDirectory() as scratch:
        fresh = Path(scratch) / run.adapter.name
        write_adapter(model, fresh, run.adapter_base)
        return (fresh / ADAPTER_WEIGHTS).read_bytes() == saved.read_bytes()
