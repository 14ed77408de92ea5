"""Finds the folder that a model's name stands for. Imports no torch."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.files import read_json
from megatron_polygrpo.base.hub import is_on_hub
from megatron_polygrpo.base.run_folder import STAMP, RunFolder, step_of
from megatron_polygrpo.config.recipes import RECIPES
from megatron_polygrpo.config.settings import ModelConfig
from megatron_polygrpo.models.architecture import Architecture, read_architecture
from megatron_polygrpo.models.manifest import MANIFEST, read_sound_manifest
from megatron_polygrpo.models.peft_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_adapter, read_adapter_config

TOKENIZER_FILES = (
    *("tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    "additional_chat_templates/*",
)
# config.json is last, since it makes a folder look like a model.
CONFIG_FILES = ("LICENSE*", "NOTICE*", "generation_config.json", "config.json")
SIDE_FILES = (*TOKENIZER_FILES, *CONFIG_FILES)  # all that a model needs beside its weights
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


class Model(NamedTuple):
    """A Hugging Face folder, a PEFT adapter or a checkpoint, on this machine."""

    folder: Path
    arch: Architecture
    revision: str | None = None  # the commit, for a model from the Hub
    stochastic: bool = True  # how adapters are merged, where it is a LoRA checkpoint; see `lora.Merged`
    base: Model | None = None  # what a PEFT adapter is added to
    hub_id: str | None = None

    @property
    def name(self) -> str:
        return self.hub_id or str(self.folder)

    @property
    def is_checkpoint(self) -> bool:
        return (self.folder / MANIFEST).exists()

    @property
    def is_plain(self) -> bool:
        """Whether Transformers and SGLang load its folder as the very model that is trained."""
        return not (self.is_checkpoint or self.base or self.arch.has_vision_tower)

    @property
    def config_folder(self) -> Path:
        return (self.base or self).folder

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter may bring its own."""
        return self.folder if (self.folder / "tokenizer_config.json").exists() else self.config_folder


def locate_model(name: str, revision: str | None = None, weights: bool = True) -> Model:
    """`name` is a Hugging Face or PEFT folder or id, a checkpoint, or a run's folder for its newest model."""
    folder = _config_folder(name, revision)
    base = _adapters_base(folder, weights) if is_adapter(folder) else None
    arch = base.arch if base else read_architecture(folder)  # refuses what it cannot train before fetching any weights
    if not is_on_hub(name):
        return Model(folder, arch, base=base)
    if weights:
        folder = _download(name, folder.name, [*SIDE_FILES, *([ADAPTER_WEIGHTS] if base else WEIGHT_FILES)])
    return Model(folder, arch, folder.name, base=base, hub_id=name)


def _config_folder(name: str, revision: str | None) -> Path:
    if is_on_hub(name):
        return _download(name, revision, ["config.json", ADAPTER_CONFIG], quiet=True)
    folder = Path(name).expanduser().absolute()
    require(folder.exists(), f"The model {name} is not a folder or a Hub id.")
    require(folder.is_dir(), f"The model {name} is a file. Give the folder that holds config.json.")
    if (run := RunFolder(folder)).is_run:
        folder = newest_model(run)
    if (folder / MANIFEST).exists():
        read_sound_manifest(folder)
    return folder


def _adapters_base(folder: Path, weights: bool) -> Model:
    require(
        not any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES),
        f"{folder} holds both a whole model and an adapter, which may or may not be merged into it. Move one out.",
    )
    config = read_adapter_config(folder)
    name, revision = config["base_model_name_or_path"], config.get("revision")
    try:
        require(not is_adapter(_config_folder(name, revision)), f"{name} is an adapter too.")
        return locate_model(name, revision, weights)
    except UserError as error:
        raise UserError(
            f"{folder} is an adapter for the base_model_name_or_path in its {ADAPTER_CONFIG}. {error}"
        ) from None


def newest_model(run: RunFolder) -> Path:
    """The newest checkpoint; or the export, where the checkpoints of its step and later ones are gone."""
    checkpoints = run.checkpoints()
    if run.exported_step() > max(map(step_of, checkpoints), default=0):
        return run.export
    require(bool(checkpoints), f"The run in {run.path} has no checkpoint yet.")
    return checkpoints[-1]


def provenance(folder: Path) -> dict[str, Any]:
    """The `step` and `fingerprint` that a run's checkpoint or export records. Format 1 recorded only the step."""
    record = next((read_json(folder / name) for name in (MANIFEST, STAMP) if (folder / name).exists()), {})
    # Format 2 merged BF16 adapters by another rounding, so its fingerprint is not that of the model that they give now.
    is_outdated = "lora" in record and record.get("format") == 2 and record.get("dtype") == "bfloat16"
    return {key: record[key] for key in (("step",) if is_outdated else ("step", "fingerprint")) if key in record}


def same_weights(first: Path, second: Path) -> bool:
    """By what they record. `exports.is_export_of` looks at the weights themselves."""
    ours = provenance(first)
    theirs = provenance(second)
    return bool(ours and theirs) and all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys())


def shipped_shape(name: str) -> Path | None:
    """The folder of a recipe's model's config.json, which comes with the package."""
    folder = RECIPES / "shapes" / name
    return folder if is_on_hub(name) and folder.is_dir() else None


def find_architecture(model: ModelConfig) -> Architecture:
    """For planning. A recipe's model needs no network."""
    if not model.revision and (folder := shipped_shape(model.path)):
        return read_architecture(folder)
    return locate_model(model.path, model.revision, weights=False).arch


def read_side_files(model: Model) -> dict[Path, bytes]:
    """Those of the text model alone."""
    files = read_tokenizer_files(model) | _read_files(model.config_folder, CONFIG_FILES)
    if model.arch.has_vision_tower:
        files[Path("config.json")] = json.dumps(model.arch.config, indent=2).encode()
    return files


def read_tokenizer_files(model: Model) -> dict[Path, bytes]:
    return _read_files(model.tokenizer_folder, TOKENIZER_FILES)


def _read_files(folder: Path, patterns: tuple[str, ...]) -> dict[Path, bytes]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def write_side_files(folder: Path, files: dict[Path, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _download(name: str, revision: str | None, patterns: list[str], quiet: bool = False) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if not quiet and sys.stderr.isatty() else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its licence on the Hub, then run `hf auth login`.") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The model {name} is not a folder here, and the Hub did not give it: {reason}\n"
            "Check the name. A private model needs `hf auth login`, and a machine with no internet needs a folder."
        ) from None
