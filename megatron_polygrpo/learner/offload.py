"""Moves tensors between the GPU and host memory."""

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_polygrpo.base.errors import RunError
from megatron_polygrpo.config.cards import GIB

ALIGNMENT = 256


class HostCopy:
    """A lasting, pinned home for some tensors. Copies to fresh pageable memory are about ten times slower."""

    def __init__(self, tensors: Sequence[Tensor], constant: bool) -> None:
        """`constant` tensors are copied out only once."""
        self.tensors, self.constant, self.filled, self.device = tensors, constant, False, tensors[0].device
        sizes = [math.ceil(tensor.nbytes / ALIGNMENT) * ALIGNMENT for tensor in tensors]
        buffer = _pinned(sum(sizes))
        self.homes = [
            part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for tensor, part in zip(tensors, buffer.split(sizes), strict=True)
        ]
        weakref.finalize(self, _unpin, buffer).atexit = False  # type: ignore[misc]

    def offload(self) -> None:
        """The tensors stay readable, on the host."""
        if not (self.constant and self.filled):
            for tensor, home in zip(self.tensors, self.homes, strict=True):
                home.copy_(tensor.detach(), non_blocking=True)
            self.filled = True
        torch.cuda.synchronize()
        for tensor, home in zip(self.tensors, self.homes, strict=True):
            tensor.data = home

    def restore(self) -> None:
        for tensor, home in zip(self.tensors, self.homes, strict=True):
            tensor.data = home.to(self.device, non_blocking=True)


def _pinned(size: int) -> Tensor:
    """torch's own pinned allocator rounds up to a power of two, which would waste tens of GiB a node."""
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
    if int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, 0)):
        raise RunError(f"{size / GIB:.1f} GiB of host memory could not be pinned. Use rollout.placement=separate.")
    return buffer


def _unpin(buffer: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())


def release_gpu_memory() -> None:
    """Hands back to the driver what torch has cached, and the exported blocks that servers have finished with."""
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
