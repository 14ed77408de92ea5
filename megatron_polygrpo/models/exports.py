"""Whether an export still holds the weights that its stamp names. Anyone may have written to its folder since."""

from pathlib import Path

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.files import read_json
from megatron_polygrpo.base.run_folder import STAMP
from megatron_polygrpo.models.architecture import read_architecture
from megatron_polygrpo.models.locate import Model, provenance, same_weights
from megatron_polygrpo.models.sources import fingerprint, weights_checksum


def is_intact(export: Path) -> bool:
    """As far as its stamp can tell: format 2 has only a fingerprint, and format 1 not even that."""
    try:
        stamp = read_json(export / STAMP)
        model = Model(export, read_architecture(export))
        found = fingerprint(model)
        if stamp.get("fingerprint", found) != found:
            return False
        return "checksum" not in stamp or weights_checksum(model) == stamp["checksum"]
    except UserError:
        return False


def is_export_of(export: Path, checkpoint: Model) -> bool:
    """Where the records cannot vouch for that, the two are compared in full."""
    if not (is_intact(export) and same_weights(export, checkpoint.folder)):
        return False
    if "checksum" in read_json(export / STAMP) and "fingerprint" in provenance(checkpoint.folder):
        return True
    return weights_checksum(Model(export, checkpoint.arch)) == weights_checksum(checkpoint)
