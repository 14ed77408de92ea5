"""The kernels that work on lists of tensors: norms, scaling and Adam."""

import torch
from torch import Tensor

from simulated_gpu.kernels.launch import kernel, require, require_contiguous

__all__ = ["multi_tensor_adam", "multi_tensor_l2norm", "multi_tensor_scale", "multi_tensor_scale_tensor"]

ADAMW = 1


def _rows(lists: list[list[Tensor]]) -> list[tuple[Tensor, ...]]:
    require(lists and lists[0], "the list of tensors is empty")
    # The kernel is compiled for the first tensor's type, and reads the rest as that.
    require(all(tensor.dtype == tensors[0].dtype for tensors in lists for tensor in tensors), "a list mixes dtypes")
    rows = list(zip(*lists, strict=True))
    for row in rows:
        require_contiguous(*row)
        require(len({tensor.numel() for tensor in row}) == 1, "the lists' tensors differ in size")
    return [tuple(tensor.data.view(-1) for tensor in row) for row in rows]


@kernel
def multi_tensor_l2norm(
    chunk: int, overflow: Tensor, lists: list[list[Tensor]], per_tensor: bool | None
) -> tuple[Tensor, Tensor]:
    # torch's own norm loses digits on long tensors, and its sum does not.
    squares = torch.stack([tensor.float().square().sum() for (tensor,) in _rows(lists)])
    if not squares.isfinite().all():
        overflow.fill_(1)
    return squares.sum().sqrt().view(1), squares.sqrt() if per_tensor else torch.empty(0)


@kernel
def multi_tensor_scale(chunk: int, overflow: Tensor, lists: list[list[Tensor]], scale: float | Tensor) -> None:
    for source, target in _rows(lists):
        target.copy_(source.float() * scale)


multi_tensor_scale_tensor = multi_tensor_scale


@kernel
def multi_tensor_adam(
    chunk: int,
    overflow: Tensor,
    lists: list[list[Tensor]],
    rate: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    mode: int,
    bias_correction: int,
    decay: float,
) -> None:
    if len(lists) != 4:
        raise NotImplementedError("Adam's stand-in keeps no master weights of its own.")
    require(isinstance(step, int), "Adam's step must be an int")
    first, second = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1, 1)
    for grad, weight, mean, square in _rows(lists):
        require(mean.dtype == square.dtype == torch.float32, "Adam's moments must be fp32")
        grad = grad.float() if mode == ADAMW else grad.float() + decay * weight
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        update = (mean / first).div_((square / second).sqrt_().add_(eps))
        weight.sub_(update.add_(weight, alpha=decay) if mode == ADAMW else update, alpha=rate)
