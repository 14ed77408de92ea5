"""A model's weights, in either form."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.hub import is_on_hub
from megatron_polygrpo.base.run_folder import RunFolder
from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.models.checkpoint_format import Checkpoint, tensor_checksum
from megatron_polygrpo.models.hf_folder import HfFolder
from megatron_polygrpo.models.locate import Model, locate_model
from megatron_polygrpo.models.lora import CheckpointAdapters, Merged, PeftAdapters
from megatron_polygrpo.models.pieces import Box, layout, pieces, read_tensor
from megatron_polygrpo.models.weight_map import Weight, weight_map

SAMPLED_ROWS = 8
READERS = 4  # one stream does not fill a shared file system's bandwidth


def open_weights(model: Model, sampling: bool = False) -> HfFolder | Checkpoint | Merged:
    """Checks names, shapes and file sizes, and a LoRA base's content. `sampling` is as for a `Checkpoint`."""
    if model.base:
        under = open_weights(model.base, sampling)
        return Merged(PeftAdapters(model.folder, model.arch, under), under, model.base)
    if not model.is_checkpoint:
        return HfFolder(model.folder, model.arch)
    checkpoint = Checkpoint(model.folder, model.arch, sampling)
    if "lora" not in checkpoint.manifest:
        return checkpoint
    lora = checkpoint.manifest["lora"]
    base = _base_of(model, lora)
    if not sampling and "base_checksum" in lora:
        require(
            weights_checksum(base) == lora["base_checksum"],
            f"{model.folder} holds only adapters, and the weights in {base.folder} have changed since they were "
            "trained on them. Put the original back.",
        )
    return Merged(CheckpointAdapters(checkpoint), open_weights(base, sampling), base, model.stochastic)


def models_read(model: Model) -> list[Model]:
    """Itself and the models under its adapters, the nearest first. The last is a whole model."""
    models, source = [model], open_weights(model, sampling=True)
    while isinstance(source, Merged):
        models.append(source.base_model)
        source = source.base
    return models


def _base_of(model: Model, lora: dict[str, Any]) -> Model:
    """Where it was when the adapters were saved, or where their run was last told that it is."""
    record = RunFolder(model.folder.parent.parent).read_record()
    for name in (lora["base"], *filter(None, [record.get("settings", {}).get("model.path")])):
        is_there = Path(name).expanduser().is_dir() or is_on_hub(name)
        if is_there and (base := as_fingerprinted(locate_model(name, lora["revision"]), lora["base_fingerprint"])):
            return base
    raise UserError(
        f"{model.folder} holds only adapters, and the model that they were trained on is no longer at {lora['base']}. "
        "Put it back, or run the training command again with its new model.path."
    )


def as_fingerprinted(model: Model, expected: str) -> Model | None:
    """The model that a run began from, if this is it. Format 2 merged a LoRA checkpoint by another rounding."""
    readings = (model, model._replace(stochastic=False)) if model.is_checkpoint else (model,)
    return next((each for each in readings if fingerprint(each, as_stored=True) == expected), None)


def fingerprint(model: Model, as_stored: bool = False) -> str:
    """Of the shape, every vector, and rows spread over every matrix: any fine-tuning shows, and 72B takes seconds.

    A checkpoint's is that of its export, unless `as_stored` asks for that of its fp32 master weights.
    """
    source = open_weights(model, sampling=True)
    digest = hashlib.sha256(repr([float(number) for number in _numbers(model.arch)]).encode())
    for weight in weight_map(model.arch):
        *rows, width = weight.shape
        for row in sorted({n * (rows[0] - 1) // (SAMPLED_ROWS - 1) for n in range(SAMPLED_ROWS)}) if rows else [0]:
            values = torch.empty(width)
            for piece in pieces(weight, values, start=row * width):
                source.fill(piece)
            if not as_stored:
                values = values.to(source.dtype(weight)).float()
            digest.update(values.numpy().tobytes())
    return digest.hexdigest()


def weights_checksum(model: Model) -> str:
    """Of every value, so it reads the whole model. A checkpoint's is that of its export."""
    source = open_weights(model)
    weights = {name: weight for weight in weight_map(model.arch) for name in weight.sources}
    with ThreadPoolExecutor(READERS if isinstance(source, HfFolder) else 1) as readers:
        found = list(readers.map(lambda name: tensor_checksum(hf_tensor(source, weights[name], name)), weights))
    source.verify()
    return joined_checksum(dict(zip(weights, found, strict=True)))


def joined_checksum(by_tensor: dict[str, str]) -> str:
    return xxh3_64_hexdigest(repr(sorted(by_tensor.items())).encode())


def hf_tensor(source: HfFolder | Checkpoint | Merged, weight: Weight, name: str) -> Tensor:
    """Whole, in the model's dtype, and with no copy where it was stored so."""
    if isinstance(source, HfFolder):
        shape = weight.sources[name]
        return source.read(Box(name, (0,) * len(shape), shape))
    first, *others = (piece for piece in layout(weight) if piece.hf.name == name)
    stored = source.whole_chunk(first.megatron) if isinstance(source, Checkpoint) and not others else None
    if stored is None:
        return read_tensor(source, weight, name, source.dtype(weight))
    return stored.to(source.dtype(weight))


def _numbers(arch: Architecture) -> list[float]:
    """What decides the model's output beside its weights. Stored fingerprints depend on their order."""
    numbers = [arch.heads, arch.kv_heads, arch.vocab, arch.norm_epsilon]
    for rope in dict.fromkeys(attention.rope for attention in arch.attention):
        numbers += [rope.base, *rope.scaling]
    for rope, scale, window in arch.attention:
        if (rope.magnitude, scale, window) != (1, arch.head_dim**-0.5, None):
            numbers += [round(rope.magnitude, 9), round(scale, 9), window or 0]
    return numbers
