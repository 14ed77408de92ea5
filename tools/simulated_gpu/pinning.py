"""Pinned host memory, and the rule that the host may not read a non-blocking copy before it synchronises."""

from typing import Any

import torch
from torch import Tensor

from simulated_gpu.memory import HOST, Block, block_of, dense_block

ALREADY_REGISTERED, NOT_REGISTERED, INVALID_VALUE = 712, 713, 1

_registered: dict[int, int] = {}  # the start and the end of each range
_synchronisations = 0


def synchronize(*_: Any, **__: Any) -> None:
    global _synchronisations
    _synchronisations += 1


def copied_to_host(target: Tensor, non_blocking: bool) -> None:
    if non_blocking and is_pinned(target):
        dense_block(target).arrives_after = _synchronisations
    else:
        synchronize()


def check_arrived(block: Block) -> None:
    if block.arrives_after == _synchronisations:
        raise RuntimeError("The host used the target of a non-blocking copy from the GPU without synchronising.")


def is_pinned(tensor: Tensor) -> bool:
    block = block_of(tensor)
    if block is None or block.device != HOST:
        return False
    address = tensor.untyped_storage().data_ptr()  # torch asks about the storage, not about the view
    return block.pinned or any(start <= address < end for start, end in _registered.items())


class Runtime:
    """What torch.cuda.cudart() returns."""

    cudaError = torch._C._cudart.cudaError

    def cudaHostRegister(self, address: int, size: int, flags: int) -> Any:
        if not address or not size:
            return self.cudaError(INVALID_VALUE)
        if any(start < address + size and address < end for start, end in _registered.items()):
            return self.cudaError(ALREADY_REGISTERED)
        _registered[address] = address + size
        return self.cudaError.success

    def cudaHostUnregister(self, address: int) -> Any:
        return self.cudaError.success if _registered.pop(address, None) else self.cudaError(NOT_REGISTERED)

    def cudaGetErrorString(self, error: Any) -> str:
        return torch._C._cudart.cudaGetErrorString(error)
