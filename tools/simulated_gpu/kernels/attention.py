"""cuDNN's fused attention, for packed sequences."""

import sys
from collections import namedtuple
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from simulated_gpu.cards import CARD
from simulated_gpu.kernels.launch import kernel, require, takes
from simulated_gpu.kernels.types import DType
from simulated_gpu.packed_attention import PackedAttention

__all__ = ["NVTE_Fused_Attn_Backend", "fused_attn_bwd", "fused_attn_fwd", "get_fused_attn_backend"]

# The extension's positional arguments.
Forward = namedtuple(
    "Forward",
    "longest longest_key training scale dropout zero_fill layout output_format scale_format bias_type mask softmax "
    "window bottom_right offsets key_offsets query key value dtype padded_offsets padded_key_offsets key_pages "
    "value_pages score_quantizer output_quantizer bias softmax_offset generator draws return_max_logit cuda_graph",
)
Backward = namedtuple(
    "Backward",
    "longest longest_key scale dropout zero_fill layout output_format grad_format grad_layout scale_format "
    "grad_scale_format bias_type mask softmax window bottom_right deterministic offsets key_offsets query key value "
    "output grad dtype saved padded_offsets padded_key_offsets score_quantizer score_grad_quantizer grad_quantizer "
    "cuda_graph",
)


class NVTE_Fused_Attn_Backend(IntEnum):
    NVTE_No_Backend = -1
    NVTE_F16_arbitrary_seqlen = 1
    NVTE_FP8 = 2


def _extension() -> Any:
    return sys.modules["transformer_engine_torch"]


def _refusal(wanted: Any) -> str:
    heads = (wanted.head_dim_qk, wanted.head_dim_v)
    if int(wanted.qkv_dtype) not in (DType.kBFloat16, DType.kFloat16):
        return "fused attention takes BF16 or FP16"
    if wanted.o_format == _extension().NVTE_QKV_Format.NVTE_THD and CARD.major < 9:
        return "packed (THD) input needs compute capability 9.0"
    if any(size % 8 for size in heads) or max(heads) > (256 if CARD.major >= 9 else 128):
        return "the head size is too large, or is not a multiple of 8"
    return ""


def get_fused_attn_backend(wanted: Any, /) -> tuple[NVTE_Fused_Attn_Backend, str]:
    refusal, backends = _refusal(wanted), NVTE_Fused_Attn_Backend
    return backends.NVTE_No_Backend if refusal else backends.NVTE_F16_arbitrary_seqlen, refusal


def _attention(call: Forward | Backward) -> PackedAttention:
    extension = _extension()
    masks = extension.NVTE_Mask_Type
    gaps = call.padded_offsets is not None and not torch.equal(call.padded_offsets, call.offsets)
    plain = (extension.NVTE_Bias_Type.NVTE_NO_BIAS, extension.NVTE_Softmax_Type.NVTE_VANILLA_SOFTMAX, 0)
    if call.query.dim() != 3 or gaps or (call.bias_type, call.softmax, call.dropout) != plain:
        raise NotImplementedError("Attention's stand-in takes packed sequences with no gaps, bias, sink or dropout.")
    require(CARD.major >= 9, "packed (THD) input needs compute capability 9.0")
    causal = call.mask in (masks.NVTE_PADDING_CAUSAL_MASK, masks.NVTE_PADDING_CAUSAL_BOTTOM_RIGHT_MASK)
    require(causal or call.mask == masks.NVTE_PADDING_MASK, "packed input needs a padding mask")
    lengths = (call.offsets, call.key_offsets, call.longest, call.longest_key)
    window = (call.window[0], 0 if causal else call.window[1])
    return PackedAttention(call.query, call.key, call.value, *lengths, call.scale, window)


@kernel
@takes(Forward._fields)
def fused_attn_fwd(*args: Any) -> list[Tensor]:
    output, normaliser = _attention(Forward(*args)).forward()
    random_state = torch.zeros(2, dtype=torch.int64)
    return [output, normaliser[..., None], random_state]


@kernel
@takes(Backward._fields)
def fused_attn_bwd(*args: Any) -> list[Tensor | None]:
    call = Backward(*args)
    return [*_attention(call).backward(call.grad, call.output, call.saved[0][..., 0]), None, None]
