"""Megatron's `torch_dist` checkpoint format, written and read a box at a time.

Megatron's own reader and writer need a process group, hold a rank's whole state in memory, and gather the optimizer's
state to make it reshardable. Here each rank writes the boxes that it holds, and a reader maps only those it needs.
"""

import io
import json
import math
import mmap
import pickle
import struct
import zipfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from xxhash import xxh3_64_hexdigest

from megatron_polygrpo.base.errors import Damaged, require
from megatron_polygrpo.base.files import read_json
from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.models.manifest import read_sound_manifest, write_manifest
from megatron_polygrpo.models.pieces import Box, Piece
from megatron_polygrpo.models.weight_map import Weight, trained_weights

CHECKSUMS = "checksums.json"  # of each stored box's values


class Stored(NamedTuple):
    """Where a box was written."""

    box: Box
    dtype: torch.dtype
    where: _StorageInfo
    checksum: str


def moment_name(moment: str, weight: Weight) -> str:
    return f"optimizer.state.{moment}.{weight.name}"


def write_boxes(path: Path, boxes: Iterable[tuple[Box, Tensor]]) -> list[Stored]:
    """Each tensor is contiguous and in host memory."""
    stored = []
    torch.serialization.set_crc32_options(False)  # no reader checks it, and it costs as much as the writing
    with path.open("wb") as file:
        for box, tensor in boxes:
            start = file.tell()
            # torch.save writes all of a view's storage, so the same bytes get a storage of their own.
            alone = torch.from_numpy(tensor.view(-1).view(torch.uint8).numpy()).view(tensor.dtype).view(box.shape)
            checksum = _hasher().submit(tensor_checksum, alone)
            try:
                torch.save(alone, file)
            except RuntimeError as error:  # torch hides the file's own error behind one about its position
                raise error.__context__ or error from None
            stored.append(
                Stored(box, tensor.dtype, _StorageInfo(path.name, start, file.tell() - start), checksum.result())
            )
    return stored


def write_index(folder: Path, stored: Iterable[Stored], manifest: dict[str, Any]) -> None:
    tensors: dict[str, Any] = {}
    places = {}
    checksums = {}
    for box, dtype, where, checksum in stored:
        size = torch.Size(start + length for start, length in zip(box.offset, box.shape, strict=True))
        entry = tensors.setdefault(box.name, dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), size, []))
        entry.size = torch.Size(map(max, entry.size, size, strict=True))
        entry.chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape)))
        places[dcp.MetadataIndex(box.name, box.offset)] = where
        checksums[f"{where.relative_path}:{where.offset}"] = checksum
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(tensors, storage_data=places)))
    torch.save({}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))
    (folder / CHECKSUMS).write_text(json.dumps(checksums))
    write_manifest(folder, manifest)


def tensor_checksum(tensor: Tensor) -> str:
    return xxh3_64_hexdigest(tensor.view(-1).view(torch.uint8).numpy().data)


@cache
def _hasher() -> ThreadPoolExecutor:
    """Checksums are taken beside the copying, and so cost it almost no time."""
    return ThreadPoolExecutor(1, "checksum")


class _IndexUnpickler(pickle.Unpickler):
    """Builds an index's plain records and nothing else, so that a stranger's checkpoint cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name) if module.split(".")[0] == "torch" and "." not in name else None
        records = (dcp.Metadata, dcp.MetadataIndex, dcp.TensorStorageMetadata, dcp.ChunkStorageMetadata)
        details = (dcp.TensorProperties, dcp._MEM_FORMAT_ENCODING, _StorageInfo, torch.serialization._get_layout)
        if isinstance(found, torch.dtype) or found in (*records, *details, torch.Size):
            return found
        raise pickle.UnpicklingError(f"it names {module}.{name}")


class _Archive(io.RawIOBase):
    """A mapping from `start` on. Shown what comes before, zipfile can take the last archive's end for this one's."""

    def __init__(self, data: mmap.mmap, start: int) -> None:
        self.bytes = memoryview(data)[start:]
        self.position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, len(self.bytes))[whence])
        return self.position

    def read(self, size: int = -1) -> bytes:
        content = bytes(self.bytes[self.position :][: size if size >= 0 else None])
        self.position += len(content)
        return content


class Checkpoint:
    """A checkpoint, opened for reading. Nothing that was read may be trusted before `verify` has returned."""

    def __init__(self, folder: Path, arch: Architecture, sampling: bool = False) -> None:
        """With `sampling`, boxes are not checked: the caller wants a few rows of each, and not their whole cost."""
        self.folder = folder
        self.manifest = read_sound_manifest(folder)
        self.unchecked = read_json(folder / CHECKSUMS) if "files" in self.manifest and not sampling else {}
        self.checks: list[tuple[Future[str], str, str]] = []  # the checksum found, the one written, and what of
        try:
            with (folder / ".metadata").open("rb") as file:
                index = _IndexUnpickler(file).load()
        except (FileNotFoundError, EOFError, pickle.UnpicklingError) as error:
            raise Damaged(f"{folder / '.metadata'} is missing or damaged: {error}") from None
        self.tensors = index.state_dict_metadata
        self.places = index.storage_data
        ends: dict[str, int] = {}
        for where in self.places.values():
            ends[where.relative_path] = max(ends.get(where.relative_path, 0), where.offset + where.length)
        for name, end in ends.items():
            if not (folder / name).is_file():
                raise Damaged(f"The shard {folder / name} is missing.")
            if (folder / name).stat().st_size < end:
                raise Damaged(f"{folder / name} is truncated: it needs {end} bytes.")
        for weight in trained_weights(arch, self.manifest.get("lora", {}).get("rank", 0)):
            require(
                weight.name in self.tensors and self.tensors[weight.name].size == weight.shape,
                f"{folder} has no {weight.name} of shape {weight.shape}, which its config.json calls for.",
            )

    def dtype(self, weight: Weight) -> torch.dtype:
        """The dtype that the model ran in. A training checkpoint stores only the fp32 master weights."""
        trained_in = self.manifest.get("dtype")
        return getattr(torch, trained_in) if trained_in else self.tensors[weight.name].properties.dtype

    def whole_chunk(self, box: Box) -> Tensor | None:
        """The box with no copy, if it was stored as one."""
        stored = (chunk for chunk in self.tensors[box.name].chunks if (chunk.offsets, chunk.sizes) == box[1:])
        return next((self._map(box.name, chunk) for chunk in stored), None)

    def fill(self, piece: Piece) -> None:
        """Copies into the piece from every stored chunk that overlaps it."""
        wanted = piece.megatron
        filled = 0
        for chunk in self.tensors[wanted.name].chunks:
            stored = Box(wanted.name, chunk.offsets, chunk.sizes)
            if common := wanted.intersection(stored):
                values = self._map(wanted.name, chunk)[common.within(stored)]
                piece.view[common.within(wanted)].copy_(values)
                filled += values.numel()
        require(filled == piece.view.numel(), f"{self.folder} holds only part of {wanted.name}.")

    def verify(self) -> None:
        """Of all that has been read."""
        for found, written, message in self.checks:
            if found.result() != written:
                raise Damaged(message)

    def _map(self, name: str, chunk: dcp.ChunkStorageMetadata) -> Tensor:
        """A chunk is a torch.save archive, with the tensor's bytes uncompressed inside it."""
        where = self.places[dcp.MetadataIndex(name, chunk.offsets)]
        path = self.folder / where.relative_path
        skipped = where.offset % mmap.ALLOCATIONGRANULARITY
        with path.open("rb") as file:
            data = mmap.mmap(
                file.fileno(), skipped + where.length, offset=where.offset - skipped, access=mmap.ACCESS_COPY
            )
        dtype = self.tensors[name].properties.dtype
        message = f"{path} is damaged where it holds {name}."
        try:
            members = zipfile.ZipFile(_Archive(data, skipped)).infolist()
            header = skipped + next(member.header_offset for member in members if member.filename.endswith("/data/0"))
            start = header + 30 + sum(struct.unpack_from("<HH", data, header + 26))  # past its name and extra field
            values = torch.frombuffer(data, dtype=dtype, count=math.prod(chunk.sizes), offset=start)
        except zipfile.BadZipFile, StopIteration, struct.error, ValueError, OverflowError, NotImplementedError:
            raise Damaged(message) from None
        if written := self.unchecked.pop(f"{where.relative_path}:{where.offset}", None):
            self.checks.append((_hasher().submit(tensor_checksum, values), written, message))
        return values.view(chunk.sizes)
