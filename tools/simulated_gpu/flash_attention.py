"""The FlashAttention kernels under torch.nn.attention.varlen, whose own Python runs unchanged."""

from typing import Any

import torch
from torch import Tensor

from simulated_gpu.kernels.launch import kernel, require
from simulated_gpu.packed_attention import PackedAttention

_library = torch.library.Library("aten", "IMPL")


def _attention(
    inputs: tuple,
    dropout: float,
    causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> PackedAttention:
    query, key, value, offsets, *_ = inputs
    if dropout or offsets is None:
        raise NotImplementedError("FlashAttention's stand-in takes only packed sequences, with no dropout.")
    require(key.shape == value.shape and key.shape[-1] == query.shape[-1], "the heads must have one size")
    left, right = (-1 if size is None else size for size in (window_size_left, window_size_right))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    arguments: list[Any] = [*inputs, scale, (left, 0 if causal else right)]
    return PackedAttention(*arguments)


@kernel
def forward(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    *inputs, dropout, causal, _debug_mask = args
    output, normaliser = _attention(tuple(inputs), dropout, causal, **options).forward()
    random_state = torch.zeros(2, dtype=torch.uint64)
    return output, normaliser.T.contiguous(), random_state, torch.zeros((), dtype=torch.uint64), output.new_empty(0)


@kernel
def backward(grad: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    query, key, value, output, normaliser, *lengths, dropout, causal, _random_state, _unused = args
    attention = _attention((query, key, value, *lengths), dropout, causal, **options)
    return tuple(attention.backward(grad, output, normaliser.T))


def install() -> None:
    _library.impl("_flash_attention_forward", forward, "CPU")
    _library.impl("_flash_attention_backward", backward, "CPU")
