"""Reads and writes Hugging Face's sharded safetensors, touching only the bytes asked for."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.files import read_json
from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.models.pieces import Box, Piece, buckets
from megatron_polygrpo.models.weight_map import Weight, weight_map

INDEX = "model.safetensors.index.json"
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
SHARD_BYTES = 512 << 20
VISION_TOWER = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


def text_name(name: str) -> str | None:
    """What a tensor of a model with a vision tower is called in the text model alone. None if it is the tower's."""
    if VISION_TOWER.match(name):
        return None
    return name.removeprefix("language_model.").replace("model.language_model.", "model.")


class HfFolder:
    """A model's safetensors, checked against its config."""

    def __init__(self, folder: Path, arch: Architecture) -> None:
        self.files: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        self.dtypes: dict[str, torch.dtype] = {}
        shapes = {name: shape for weight in weight_map(arch) for name, shape in weight.sources.items()}
        allowed = {"lm_head.weight": (arch.vocab, arch.hidden), **shapes}
        for path, stored, shape, dtype in _list_tensors(folder):
            name = text_name(stored) if arch.has_vision_tower else stored
            if not name or name.endswith("rotary_emb.inv_freq"):  # older Llamas saved it; it follows from the config
                continue
            require(dtype in DTYPES, f"{path}: {name} is {dtype}, so the model is quantised. Use its original.")
            require(name in allowed, f"{path} holds {name}, which the model in config.json does not have.")
            require(shape == allowed[name], f"{path}: {name} has shape {shape}; config.json says {allowed[name]}.")
            self.files[name] = (path, stored)
            self.dtypes[name] = DTYPES[dtype]
        for name in shapes:
            require(name in self.files, f"The weights in {folder} lack {name}.")
        if arch.tied and "lm_head.weight" in self.files:
            ends = (Box(name, (0, 0), (arch.vocab, arch.hidden)) for name in ("lm_head.weight", next(iter(shapes))))
            require(
                torch.equal(*map(self.read, ends)),
                f"{folder}: tie_word_embeddings is true, but lm_head.weight differs from the embedding. Set it false.",
            )

    def dtype(self, weight: Weight) -> torch.dtype:
        dtypes = {self.dtypes[source] for source in weight.sources}
        require(len(dtypes) == 1, f"{', '.join(weight.sources)} differ in dtype, and Megatron fuses them.")
        return dtypes.pop()

    def read(self, box: Box) -> Tensor:
        # The file is mapped anew each time: pages stay resident for as long as a mapping lives.
        path, name = self.files[box.name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)[box.slices]

    def fill(self, piece: Piece) -> None:
        piece.view.copy_(self.read(piece.hf))

    def verify(self) -> None:
        """Safetensors have no checksums."""


def _list_tensors(folder: Path) -> Iterator[tuple[Path, str, tuple[int, ...], str]]:
    names = ["model.safetensors"]
    if not (folder / names[0]).exists():
        remedy = " Save it again as safetensors." if any(folder.glob("*.bin")) else ""
        require((folder / INDEX).exists(), f"{folder} has neither {names[0]} nor {INDEX}.{remedy}")
        names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    for path in (folder / name for name in names):
        require(path.exists(), f"The shard {path} is missing. Download the model again.")
        try:
            with safe_open(path, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.offset_keys()}
                yield from ((path, name, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items())
        except SafetensorError as error:
            raise UserError(f"{path} is truncated or damaged ({error}). Download it again.") from None


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def plan_shards(tensors: Iterable[tuple[str, tuple[int, ...], torch.dtype]], folder: Path) -> dict[Path, list[str]]:
    """Writes the index, and returns the tensors that each file is to hold."""
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape, dtype in tensors}
    groups = buckets(sizes, SHARD_BYTES)
    shards = {folder / f"model-{n:05}-of-{len(groups):05}.safetensors": names for n, names in enumerate(groups, 1)}
    files = {name: path.name for path, names in shards.items() for name in names}
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
    return shards
