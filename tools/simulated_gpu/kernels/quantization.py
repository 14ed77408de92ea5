"""FP8 with one scale for a tensor, or one for each block of 128, in the layouts that Transformer Engine expects."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from simulated_gpu.cards import CARD
from simulated_gpu.kernels.launch import kernel, require
from simulated_gpu.kernels.types import torch_dtype
from simulated_gpu.memory import place, thread

__all__ = [
    "bgrad_quantize",
    "create_empty_quantized_tensor",
    "dequantize",
    "fp8_transpose",
    "quantize",
    "swap_first_dims",
]

BLOCK = 128


def is_blockwise(tensor: Any) -> bool:
    return hasattr(tensor, "_is_2D_scaled")


def _assemble(quantizer: Any, parts: dict[str, Tensor], shape: Any, dtype: torch.dtype) -> Any:
    metadata = quantizer.create_metadata(shape, dtype=dtype)
    return metadata["cls"].__tensor_unflatten__(parts, metadata, shape, None)


@kernel
def create_empty_quantized_tensor(
    quantizer: Any, shape: list[int], dtype: torch.dtype, device: Any, pin_memory: bool
) -> Any:
    return _assemble(quantizer, quantizer.alloc_tensors(shape, device="cpu"), shape, dtype)


def _scale(amax: Tensor, quantizer: Any) -> Tensor:
    amax = amax.clamp(min=quantizer.amax_epsilon)
    scale = (torch.finfo(torch_dtype(quantizer.dtype)).max / amax).clamp(max=torch.finfo(torch.float32).max)
    if quantizer.force_pow_2_scales:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)  # drops the mantissa
    return torch.where((amax > 0) & amax.isfinite(), scale, 1.0)


def _encode(scaled: Tensor, quantizer: Any) -> Tensor:
    dtype = torch_dtype(quantizer.dtype)
    return scaled.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).view(torch.uint8)


@functools.cache
def _values(dtype: torch.dtype) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()


def _decode(data: Tensor, dtype: int) -> Tensor:
    """By table, which is several times faster than torch's cast."""
    return _values(torch_dtype(dtype)).index_select(0, data.reshape(-1).int()).view(data.shape)


def _tensorwise_parts(tensor: Tensor, quantizer: Any) -> dict[str, Tensor]:
    values = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    amax = torch.stack(values.aminmax()).abs().amax(0, keepdim=True) if values.numel() else torch.zeros(1)
    if quantizer.with_amax_reduction:
        place([amax], thread.current_gpu)
        dist.all_reduce(amax, dist.ReduceOp.MAX, quantizer._canonicalized_amax_reduction_group())
    scale = _scale(amax, quantizer)
    data = _encode(values.mul_(scale), quantizer)
    parts = {"_scale_inv": 1 / scale}
    if quantizer.rowwise_usage:
        parts["_data"] = data
    if quantizer.columnwise_usage:
        parts["_transpose"] = _transposed(data)
    return parts


def _tiles(matrix: Tensor, square: bool) -> Tensor:
    """(tiles down, a tile's height, tiles across, its width), padded with zeros."""
    height = BLOCK if square else 1
    padded = F.pad(matrix, (0, -matrix.shape[1] % BLOCK, 0, -matrix.shape[0] % height))
    return padded.reshape(len(padded) // height, height, -1, BLOCK)


def _untiled(tiles: Tensor, shape: torch.Size) -> Tensor:
    return tiles.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def _blockwise_parts(tensor: Tensor, quantizer: Any) -> dict[str, Tensor]:
    require(CARD.major >= 9, "blockwise FP8 needs compute capability 9.0")
    square, rows = quantizer.block_scaling_dim == 2, tensor.reshape(-1, tensor.shape[-1]).float()
    parts = quantizer.alloc_tensors(tensor.shape, device="cpu")
    for usage, matrix in (("rowwise", rows), ("columnwise", rows.T)):
        if (data := parts.get(f"_{usage}_data")) is not None:
            tiles = _tiles(matrix, square)
            scale = _scale(tiles.abs().amax((1, 3), keepdim=True), quantizer)
            data.view(matrix.shape).copy_(_untiled(_encode(tiles * scale, quantizer), matrix.shape))
            inverse = 1 / scale[:, 0, :, 0] if square else 1 / scale[:, 0, :, 0].T
            parts[f"_{usage}_scale_inv"].zero_()[:, : inverse.shape[1]] = inverse
    return parts


def quantized(tensor: Tensor, quantizer: Any, out: Any = None) -> Any:
    if quantizer is None:
        return tensor if out is None else out.copy_(tensor)
    recipes = {"Float8CurrentScalingQuantizer": _tensorwise_parts, "Float8BlockQuantizer": _blockwise_parts}
    if type(quantizer).__name__ not in recipes:
        raise NotImplementedError(f"The simulated GPU has no stand-in for {type(quantizer).__name__}.")
    parts = recipes[type(quantizer).__name__](tensor, quantizer)
    if out is None:
        return _assemble(quantizer, parts, tensor.shape, tensor.dtype)
    for name, _ in out._INNER_TENSORS:
        old, new = getattr(out, name), parts.get(name)
        setattr(out, name, new if old is None or new is None else old.copy_(new.view(old.shape)))
    if not is_blockwise(out):
        out._transpose_invalid = out._transpose is None
    return out


def stored_matrix(tensor: Any, rowwise: bool) -> Tensor:
    """The values of one of an FP8 tensor's two copies. The columnwise one is the transpose."""
    if is_blockwise(tensor):
        usage = "rowwise" if rowwise else "columnwise"
        data, inverse = getattr(tensor, f"_{usage}_data"), getattr(tensor, f"_{usage}_scale_inv")
    else:
        transpose = None if tensor._transpose_invalid else tensor._transpose
        data, inverse = tensor._data if rowwise else transpose, tensor._scale_inv
    require(data is not None and data.numel(), f"an FP8 tensor lacks its {'row' if rowwise else 'column'}wise copy")
    require(data.is_contiguous(), "FP8 data is not contiguous")
    matrix = _decode(data.view(-1, data.shape[-1]) if rowwise else data.view(len(data), -1), tensor._fp8_dtype)
    if not is_blockwise(tensor):
        return matrix.mul_(inverse)
    tiles = _tiles(matrix, tensor._is_2D_scaled)
    inverse = inverse if tensor._is_2D_scaled else inverse.T
    return _untiled(tiles * inverse[: tiles.shape[0], None, : tiles.shape[2], None], matrix.shape)


@kernel
def quantize(tensor: Tensor, quantizer: Any, output: Any = None, noop: Tensor | None = None) -> Any:
    return output if noop is not None and noop.item() else quantized(tensor, quantizer, output)


@kernel
def dequantize(tensor: Any, dtype: int, /) -> Tensor:
    return stored_matrix(tensor, rowwise=True).to(torch_dtype(dtype)).reshape(tensor.size())


@kernel
def bgrad_quantize(grad: Tensor, quantizer: Any, /) -> list[Any]:
    return [grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32).to(grad.dtype), quantized(grad, quantizer)]


def _transposed(data: Tensor) -> Tensor:
    return data.reshape(-1, data.shape[-1]).T.contiguous().view(data.shape[-1], *data.shape[:-1])


@kernel
def fp8_transpose(data: Tensor, dtype: int, /, *, out: Tensor | None) -> Tensor:
    return _transposed(data) if out is None else out.copy_(_transposed(data).view(out.shape))


@kernel
def swap_first_dims(tensor: Tensor, *, out: Tensor | None) -> Tensor:
    swapped = tensor.transpose(0, 1).clone(memory_format=torch.contiguous_format)
    return swapped if out is None else out.copy_(swapped.view(out.shape))
