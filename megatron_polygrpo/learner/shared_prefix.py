"""Attention for micro-batches that hold each shared prefix once.

Norms, projections, the MLP and the head work on distinct rows. Only RoPE and attention see whole sequences: rows are
repeated after the QKV projection, and the repeats are dropped before the output projection. It is exact.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor


@dataclass
class SharedRows(PackedSeqParams):
    """Megatron's description of the whole sequences, with a `MicroBatch`'s two indices."""

    repeat: Tensor | None = None
    first: Tensor | None = None


class SharedPrefixAttention(SelfAttention):
    """The indices ride on the call's own argument, so recomputation and pipelining find the right ones."""

    rope: RotaryEmbedding

    def forward(self, *inputs: Any, packed_seq_params: SharedRows, **options: Any) -> Any:
        rows = packed_seq_params
        options["rotary_pos_emb"] = self.rope(rows.max_seqlen_q, packed_seq=True)
        with ExitStack() as hooks:
            if rows.repeat is not None:
                repeat = self.linear_qkv.register_forward_hook(
                    lambda _, __, out: (_Repeat.apply(out[0], rows.repeat), out[1])
                )
                drop = self.linear_proj.register_forward_pre_hook(lambda _, given: given[0].index_select(0, rows.first))
                hooks.enter_context(repeat)
                hooks.enter_context(drop)
            return super().forward(*inputs, packed_seq_params=rows, **options)


class _Repeat(torch.autograd.Function):
    """index_select, but a row's gradients add up in fp32: the system turn's has a term from every sequence."""

    @staticmethod
    def forward(context: Any, rows: Tensor, index: Tensor) -> Tensor:
        context.shape, context.index = rows.shape, index
        return rows.index_select(0, index)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(context.shape, dtype=torch.float32).index_add_(0, context.index, grad.float())
        return total.to(grad.dtype), None
