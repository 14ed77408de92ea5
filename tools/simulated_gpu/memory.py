"""Which device each storage is meant to be on, and how many bytes each device holds."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from simulated_gpu.cards import CARD, visible_gpus

HOST = -1  # a device is a GPU's index, or this
GRANULE = 512  # torch's allocator rounds every block up to it


class ThreadState(threading.local):
    current_gpu = 0  # as in CUDA, a new thread does not inherit it
    # Where a storage that C++ made unseen belongs: the host, or during a backward pass the loss's device.
    unseen_device = HOST


@dataclass
class Usage:
    allocated: int = 0
    reserved: int = 0
    peak_allocated: int = 0
    peak_reserved: int = 0


thread = ThreadState()
usage: dict[int, Usage] = defaultdict(Usage)


class Block:
    """Kept as an attribute of a storage, so it dies when the last tensor on that storage does."""

    size = counted = 0
    pinned = False
    emptied = False  # resized to nothing under its tensors
    arrives_after = -1  # a non-blocking copy is filling it until there have been more synchronisations than this

    def __init__(self, device: int, size: int, counts: bool = True) -> None:
        self.device, self.usage = device, usage[device] if counts and device != HOST else None
        self.resize(size)

    def resize(self, size: int) -> None:
        if used := self.usage:
            counted = (size + GRANULE - 1) // GRANULE * GRANULE
            if used.allocated + counted - self.counted > CARD.total_memory:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / 2**30:.2f} GiB.")
            used.allocated += counted - self.counted
            self.counted = counted
            if used.allocated > used.peak_allocated or used.allocated > used.reserved:
                used.peak_allocated = max(used.peak_allocated, used.allocated)
                used.reserved = max(used.reserved, used.allocated)
                used.peak_reserved = max(used.peak_reserved, used.reserved)
        self.emptied, self.size = size == 0 and self.size > 0, size

    def __del__(self) -> None:
        if self.usage:
            self.usage.allocated -= self.counted


def block_of(tensor: Tensor, device: int | None = None) -> Block | None:
    """A storage that has no block yet is put on `device`. Call it where torch functions are not intercepted."""
    try:
        storage = tensor.untyped_storage()
    except NotImplementedError:  # sparse
        return None
    block = storage.__dict__.get("block")
    if block is None:
        if not tensor.is_cpu:  # meta
            return None
        if hasattr(tensor, "_INNER_TENSORS"):  # Transformer Engine's FP8 tensors only wrap others
            block = storage.block = Block(thread.current_gpu, 0, counts=False)
            place(tensors_in([tensor]), block.device)
        else:
            block = storage.block = Block(thread.unseen_device if device is None else device, storage.nbytes())
    return block


def dense_block(tensor: Tensor, device: int | None = None) -> Block:
    """As `block_of`, for a tensor that must have memory."""
    block = block_of(tensor, device)
    assert block is not None, "a sparse or meta tensor"
    return block


def device_of(tensor: Tensor) -> int:
    block = block_of(tensor)
    return HOST if block is None else block.device


def place(tensors: Iterable[Tensor], device: int) -> None:
    for tensor in tensors:
        block_of(tensor, device)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The plain tensors among these values, in their lists, and inside their FP8 tensors."""
    found = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif inner := getattr(type(value), "_INNER_TENSORS", None):
            found += tensors_in(getattr(value, name) for name, _ in inner)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def parse_device(device: Any) -> int:
    if not isinstance(device, int):
        device = torch.device(device)
        if device.type != "cuda":
            return HOST
        if device.index is None:
            return thread.current_gpu
        device = device.index
    if not 0 <= device < len(visible_gpus()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device


def torch_device(device: int) -> torch.device:
    return torch.device("cpu") if device == HOST else torch.device("cuda", device)


def resize_storage(storage: UntypedStorage, size: int) -> UntypedStorage:
    torch._C.StorageBase.resize_(storage, size)
    if block := storage.__dict__.get("block"):
        block.resize(size)
    return storage
