"""CUDA IPC through shared memory, with torch's rule for how long an exported block lives.

Each pickled tensor is a ticket. The block stays allocated until its owner has dropped it, a consumer has opened and
released every ticket, and the owner has collected it: by `ipc_collect`, or by dropping another exported block.
"""

import functools
import os
import tempfile
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from simulated_gpu.memory import HOST, Block, device_of

RELEASED = b"\1"

_limbo: list["Export"] = []


class Export:
    def __init__(self, storage: UntypedStorage) -> None:
        self.block = storage.block  # so it stays counted
        self.memory = os.dup(storage._share_fd_cpu_()[0])
        with tempfile.TemporaryFile() as file:
            self.receipts = os.dup(file.fileno())  # a byte for each ticket
        self.tickets = 0

    def is_released(self) -> bool:
        return os.pread(self.receipts, self.tickets, 0) == RELEASED * self.tickets

    def close(self) -> None:
        os.close(self.memory)
        os.close(self.receipts)


class Ownership:
    """An attribute of the exported storage, which dies with it."""

    def __init__(self, export: Export) -> None:
        self.export = export

    def __del__(self) -> None:
        with suppress(AttributeError, TypeError):  # at exit, the module may have gone first
            _limbo.append(self.export)
            collect()


class Loan:
    """An attribute of the consumer's storage, which dies with it."""

    def __init__(self, receipts: str, ticket: int) -> None:
        self.receipts, self.ticket = open(receipts, "r+b", buffering=0), ticket  # noqa: SIM115, PTH123

    def __del__(self) -> None:
        with self.receipts:
            self.receipts.seek(self.ticket)
            self.receipts.write(RELEASED)


def collect() -> None:
    for export in [export for export in _limbo if export.is_released()]:
        _limbo.remove(export)
        export.close()


def _path(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def export_tensor(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        device, storage = device_of(tensor), tensor.untyped_storage()
        if device == HOST or (tensor.requires_grad and not tensor.is_leaf):  # torch refuses the latter
            return reductions.reduce_tensor(tensor)
        handle, receipts, ticket = None, None, 0
        if storage.nbytes():
            if not hasattr(storage, "ownership"):
                storage.ownership = Ownership(Export(storage))
            export = storage.ownership.export
            handle, receipts, ticket = _path(export.memory), _path(export.receipts), export.tickets
            export.tickets += 1
        # In torch's order, since SGLang rewrites the device by its position.
        layout = (type(tensor), tensor.size(), tensor.stride(), tensor.storage_offset(), torch.TypedStorage)
        memory = (tensor.dtype, device, handle, storage.nbytes(), 0, tensor.requires_grad)
        return open_tensor, (*layout, *memory, receipts, ticket, None, False)


@functools.wraps(reductions.rebuild_cuda_tensor)  # pickled by torch's name, which SGLang's unpickler allows
def open_tensor(*arguments: Any) -> Tensor:
    kind, shape, stride, offset, _, dtype, device, handle, size, _, requires_grad, receipts, ticket, *_ = arguments
    with torch._C.DisableTorchFunction():
        storage = UntypedStorage(0)
        if handle is not None:
            if handle.startswith(_path(0).removesuffix("0")):
                raise RuntimeError("CUDA error: invalid device context (a process cannot open its own IPC handle)")
            storage = UntypedStorage.from_file(handle, True, size)
            storage.loan = Loan(receipts, ticket)
        storage.block = Block(device, size, counts=False)
        tensor = torch.empty(0, dtype=dtype).set_(storage, offset, shape, stride)
        return kind(tensor, requires_grad) if kind is torch.nn.Parameter else tensor.requires_grad_(requires_grad)


def accept_handles() -> None:
    reductions.rebuild_cuda_tensor = open_tensor


def install() -> None:
    accept_handles()
    for kind in (Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, export_tensor)
    torch.cuda.ipc_collect = collect
