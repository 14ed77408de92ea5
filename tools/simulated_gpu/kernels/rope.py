"""Fused rotary embeddings. Inputs may be strided."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from simulated_gpu.kernels.launch import kernel, require, require_contiguous, takes

__all__ = ["fused_rope_backward", "fused_rope_forward"]


def _positions(tensor: Tensor, starts: Tensor | None, layout: int, offsets: Tensor | None) -> Tensor:
    """Of each token, shaped like the axes before the heads."""
    formats = sys.modules["transformer_engine_torch"].NVTE_QKV_Format
    if layout == formats.NVTE_THD:
        require(tensor.dim() == 3 and offsets is not None, "packed RoPE takes a 3-D tensor and offsets")
        assert offsets is not None
        require(offsets.dtype == torch.int32 and offsets[-1] == len(tensor), "the offsets must be int32, and cover it")
        first = offsets[:-1] if starts is None else offsets[:-1] - starts
        return torch.arange(len(tensor)) - first.repeat_interleave(offsets.diff())
    require(tensor.dim() == 4, "RoPE takes a 4-D tensor")
    sequence_first = layout == formats.NVTE_SBHD
    positions = torch.arange(tensor.shape[0 if sequence_first else 1])[:, None] + (0 if starts is None else starts)
    return positions if sequence_first else positions.T


def _rotate(
    direction: int,
    tensor: Tensor,
    frequencies: Tensor,
    starts: Tensor | None,
    layout: int,
    interleaved: bool,
    offsets: Tensor | None,
    context_ranks: int,
    context_rank: int,
) -> Tensor:
    if context_ranks > 1:
        raise NotImplementedError("RoPE's stand-in has no context parallelism.")
    require_contiguous(frequencies)
    require(frequencies.dtype == torch.float32 and frequencies.shape[1:3] == (1, 1), "angles must be (s, 1, 1, d) fp32")
    positions, width = _positions(tensor, starts, layout, offsets), frequencies.shape[3]
    require(width <= tensor.shape[-1] and positions.max() < len(frequencies), "the angles do not cover the input")
    angles, values = direction * frequencies[positions, 0], tensor[..., :width].float()
    if interleaved:
        turned = torch.stack([-values[..., 1::2], values[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-values[..., width // 2 :], values[..., : width // 2]], -1)
    return torch.cat([(values * angles.cos() + turned * angles.sin()).to(tensor.dtype), tensor[..., width:]], -1)


ROTATION = list(inspect.signature(_rotate).parameters)[1:]


@kernel
@takes(ROTATION)
def fused_rope_forward(*args: Any) -> Tensor:
    return _rotate(1, *args)


@kernel
@takes(ROTATION)
def fused_rope_backward(*args: Any) -> Tensor:
    return _rotate(-1, *args)
