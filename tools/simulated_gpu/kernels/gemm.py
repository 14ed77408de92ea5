"""cuBLASLt's product, in its terms: the output is op(B) times op(A), and A is usually the weight."""

from typing import Any

import torch
from torch import Tensor

from simulated_gpu.cards import CARD
from simulated_gpu.kernels.launch import kernel, require, require_contiguous
from simulated_gpu.kernels.quantization import is_blockwise, quantized, stored_matrix
from simulated_gpu.kernels.types import torch_dtype

__all__ = ["generic_gemm"]


def _is_fp8(operand: Any) -> bool:
    return hasattr(operand, "_fp8_dtype")


def _inner_last(operand: Any, rowwise: bool) -> Tensor:
    """The operand as a matrix whose second axis is the one summed over."""
    if _is_fp8(operand):
        return stored_matrix(operand, rowwise)
    require_contiguous(operand)
    matrix = operand.view(-1, operand.shape[-1]).float()
    return matrix if rowwise else matrix.T


def _check_fp8(a: Any, b: Any, m: int, n: int, k: int) -> None:
    require((CARD.major, CARD.minor) >= (8, 9), f"{CARD.name} has no FP8 GEMM")
    require(_is_fp8(a) and _is_fp8(b) and is_blockwise(a) == is_blockwise(b), "the operands' scaling modes differ")
    require({torch_dtype(a._fp8_dtype), torch_dtype(b._fp8_dtype)} != {torch.float8_e5m2}, "both operands are E5M2")
    require(k % 16 == 0, f"an FP8 GEMM's inner size must be a multiple of 16, and is {k}")
    require(m % 8 == 0, f"an FP8 GEMM's output width must be a multiple of 8, and is {m}")
    if is_blockwise(a):
        require(not (a._is_2D_scaled and b._is_2D_scaled), "only one operand may have square blocks")
        require(b._is_2D_scaled or n % 8 == 0, f"a blockwise GEMM's height must be a multiple of 8, and is {n}")


@kernel
def generic_gemm(
    a: Any,
    transpose_a: bool,
    b: Any,
    transpose_b: bool,
    out: Tensor | None,
    quantizer: Any,
    out_dtype: int | None,
    bias: Tensor | None,
    bias_dtype: int,
    gelu: bool,
    gelu_input: Tensor | None,
    grad: bool,
    workspace: Tensor,
    workspace_size: int,
    accumulate: bool,
    split_accumulator: bool,
    /,
    comm_overlap: Any = None,
    comm_type: Any = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
    alpha: float = 1.0,
    beta: float | None = None,
) -> tuple[Any, Tensor | None, None, None]:
    if gelu or comm_overlap is not None:
        raise NotImplementedError("The GEMM's stand-in fuses neither GELU nor communication.")
    right, left = _inner_last(a, transpose_a), _inner_last(b, not transpose_b)
    require(left.shape[1] == right.shape[1], f"invalid GEMM dimensions: {tuple(left.shape)}, {tuple(right.shape)}")
    if _is_fp8(a) or _is_fp8(b):
        _check_fp8(a, b, len(right), *left.shape)
        require(not grad or bias is None, "an FP8 GEMM cannot also give the bias's gradient")
    else:
        require(a.dtype == b.dtype, f"the operands are {a.dtype} and {b.dtype}")

    product = (left @ right.T).view(*([len(left)] if transpose_b else b.size()[:-1]), len(right))
    if alpha != 1:
        product *= alpha
    if bias is not None and not grad:
        product += bias
    dtype = torch_dtype(out_dtype) if out_dtype is not None else a.dtype if out is None else out.dtype
    bias_grad = left.sum(1).to(dtype) if grad and bias is not None else None
    if out is None:
        return quantized(product.to(dtype), quantizer), bias_grad, None, None
    require(out.shape == product.shape, f"the GEMM's output is {tuple(out.shape)}, not {tuple(product.shape)}")
    require(out.dtype == dtype, f"the GEMM's output is {out.dtype}, not {dtype}")
    if accumulate:
        product.add_(out, alpha=1 if beta is None else beta)
    out.data.copy_(product)  # a kernel writes unseen by autograd
    return out, bias_grad, None, None
