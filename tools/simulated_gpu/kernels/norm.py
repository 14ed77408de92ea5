"""RMSNorm over the last axis of a matrix."""

from typing import Any

from torch import Tensor

from simulated_gpu.kernels.launch import kernel, require, require_contiguous
from simulated_gpu.kernels.quantization import quantized
from simulated_gpu.kernels.types import torch_dtype

__all__ = ["rmsnorm_bwd", "rmsnorm_fwd"]


@kernel
def rmsnorm_fwd(
    inputs: Tensor, weight: Tensor, eps: float, out: Any, quantizer: Any, dtype: int, margin: int, zero_centred: bool, /
) -> tuple[Any, None, Tensor]:
    require_contiguous(inputs, weight)
    require(weight.shape == inputs.shape[-1:], "the norm's weight does not match its input")
    values = inputs.float()
    inverse_rms = (values.square().mean(-1, keepdim=True) + eps).rsqrt()
    output = (values * inverse_rms * (weight.float() + zero_centred)).to(torch_dtype(dtype))
    return quantized(output, quantizer, out), None, inverse_rms.view(-1)


@kernel
def rmsnorm_bwd(
    grad: Tensor, inputs: Tensor, inverse_rms: Tensor, weight: Tensor, margin: int, zero_centred: bool
) -> tuple[Tensor, Tensor]:
    require(grad.numel() == inputs.numel(), "the norm's gradient does not match its input")
    inverse_rms, upstream = inverse_rms.view(-1, 1), grad.reshape(-1, len(weight)).float()
    normed, scaled = inputs.reshape(upstream.shape) * inverse_rms, upstream * (weight.float() + zero_centred)
    input_grad = inverse_rms * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    return input_grad.to(inputs.dtype).view(inputs.shape), (upstream * normed).sum(0).to(weight.dtype)
