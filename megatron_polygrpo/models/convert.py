"""Conversion between Hugging Face folders and Megatron checkpoints, in one process and a tensor at a time."""

import logging
import math
import mmap
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.files import lock, read_json, staged_folder, write_json
from megatron_polygrpo.base.run_folder import STAMP
from megatron_polygrpo.models.checkpoint_format import Checkpoint, tensor_checksum, write_boxes, write_index
from megatron_polygrpo.models.hf_folder import HfFolder, plan_shards, write_shard
from megatron_polygrpo.models.locate import Model, read_side_files, write_side_files
from megatron_polygrpo.models.lora import Merged
from megatron_polygrpo.models.manifest import read_sound_manifest
from megatron_polygrpo.models.pieces import Box, layout
from megatron_polygrpo.models.sources import fingerprint, hf_tensor, joined_checksum, models_read, open_weights
from megatron_polygrpo.models.weight_map import weight_map

log = logging.getLogger(__name__)


def to_megatron(model: Model, out: Path, overwrite: bool = False) -> None:
    require(not model.is_checkpoint, f"{model.folder} is a Megatron checkpoint already. Did you mean to-hf?")
    source = open_weights(model)

    def boxes() -> Iterator[tuple[Box, Tensor]]:
        for weight in weight_map(model.arch):
            whole = {name: hf_tensor(source, weight, name) for name in weight.sources}
            for piece in layout(weight):
                tensor = _paged_in(whole[piece.hf.name][piece.hf.slices])
                yield piece.megatron, tensor
                bar.update(tensor.nbytes)

    with _output(model, source, out, overwrite) as (folder, bar):
        write_side_files(folder, read_side_files(model))
        write_index(folder, write_boxes(folder / "__0_0.distcp", boxes()), {})


def to_hf(model: Model, out: Path, overwrite: bool = False) -> None:
    """Also merges a PEFT adapter, and takes the text model out of one with a vision tower."""
    require(not model.is_plain, f"{model.folder} is not a Megatron checkpoint or a run's folder.")
    source = open_weights(model)
    manifest = read_sound_manifest(model.folder) if model.is_checkpoint else {}
    weights = {name: weight for weight in weight_map(model.arch) for name in weight.sources}

    is_trained = "dtype" in manifest
    checksums: dict[str, str] = {}

    def read(name: str) -> Tensor:
        tensor = _paged_in(hf_tensor(source, weights[name], name))
        if is_trained:
            checksums[name] = tensor_checksum(tensor)
        return tensor

    with _output(model, source, out, overwrite) as (folder, bar):
        listing = [(name, weight.sources[name], source.dtype(weight)) for name, weight in weights.items()]
        for path, names in plan_shards(listing, folder).items():
            write_shard(path, {name: read(name) for name in names})
            bar.update(min(path.stat().st_size, bar.total - bar.n))
        source.verify()
        write_side_files(folder, read_side_files(model))
        if is_trained:
            _stamp(folder, model, manifest, joined_checksum(checksums))


def _stamp(folder: Path, checkpoint: Model, manifest: dict[str, Any], checksum: str) -> None:
    """Says in a training checkpoint's export which weights it holds, and in which dtype."""
    write_json(folder / STAMP, {"step": manifest["step"], "fingerprint": fingerprint(checkpoint), "checksum": checksum})
    config = read_json(folder / "config.json") | {"dtype": manifest["dtype"]}
    if "torch_dtype" in config:  # its name before Transformers 5
        config["torch_dtype"] = config["dtype"]
    write_json(folder / "config.json", config)


def _paged_in(tensor: Tensor) -> Tensor:
    """Touches each page of a mapped tensor. A write that has to fault them in takes twice as long."""
    tensor.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].max()
    return tensor


@contextmanager
def _output(
    model: Model, source: HfFolder | Checkpoint | Merged, out: Path, overwrite: bool
) -> Iterator[tuple[Path, tqdm]]:
    out = out.expanduser().resolve()
    for each in models_read(model):
        require(not each.folder.resolve().is_relative_to(out), f"{out} holds the source. Give another output folder.")
    size = sum(math.prod(weight.shape) * source.dtype(weight).itemsize for weight in weight_map(model.arch))
    with _claimed(out):
        if out.is_file() or any(out.glob("*")):
            require(overwrite, f"{out} exists. Give another folder, or --overwrite to replace it.")
            require((out / "config.json").exists(), f"{out} is not a model's folder, so it will not be replaced.")
        with staged_folder(out) as folder:
            free = shutil.disk_usage(folder).free
            require(size < free, f"{out} needs {size / 2**30:.1f} GiB, and its disk has {free / 2**30:.1f} GiB free.")
            with tqdm(desc=out.name, total=size, unit="B", unit_scale=True, unit_divisor=1024, disable=None) as bar:
                if bar.disable:
                    log.info("Writing %.1f GiB to %s.", size / 2**30, out)
                yield folder, bar


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    path = out.with_name(f".{out.name}.lock")
    with lock(path, f"Another conversion is writing {out}."):
        try:
            yield
        finally:
            path.unlink()
