"""Which classes make a decoder layer: Transformer Engine's on a GPU, and plain twins on a CPU."""

from functools import partial
from typing import Any, cast

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import RowParallelLinear
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

from megatron_polygrpo.config.cards import HOPPER
from megatron_polygrpo.learner.cpu_layers import Norm, NormLinear, PackedAttention
from megatron_polygrpo.learner.shared_prefix import SharedPrefixAttention

CAUSAL = (-1, 0)


class FlashAttention(torch.nn.Module):
    """torch's own fused kernel, for cards on which cuDNN's refuses packed sequences. It needs no compiling."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackedSeqParams, **__: Any
    ) -> Tensor:
        """Inputs and output are [tokens, heads, head size]."""
        ends, longest = packed_seq_params.cu_seqlens_q, packed_seq_params.max_seqlen_q
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # so that a newer card tests the same kernel
            output = varlen.varlen_attn(
                query, key, value, ends, ends, longest, longest, window_size=CAUSAL, enable_gqa=True
            )
        return cast(Tensor, output)


def stack_spec(on_gpu: bool, qk_norm: bool) -> ModuleSpec:
    layers: list[Any] = [Norm, NormLinear, RowParallelLinear, PackedAttention]
    if on_gpu:
        fused = te.TEDotProductAttention if torch.cuda.get_device_capability() >= HOPPER else FlashAttention
        layers = [te.TENorm, te.TELayerNormColumnParallelLinear, te.TERowParallelLinear, fused]
    norm, norm_linear, linear, core_attention = layers
    head_norms = {"q_layernorm": norm, "k_layernorm": norm} if qk_norm else {}
    attention = ModuleSpec(
        SharedPrefixAttention,
        params={"attn_mask_type": AttnMaskType.causal},
        submodules=SelfAttentionSubmodules(
            linear_qkv=norm_linear, core_attention=core_attention, linear_proj=linear, **head_norms
        ),
    )
    mlp = partial(MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=norm_linear, linear_fc2=linear))
    attention_layer = TransformerLayerSubmodules(self_attention=attention, self_attn_bda=get_bias_dropout_add)
    mlp_layer = TransformerLayerSubmodules(mlp=mlp, mlp_bda=get_bias_dropout_add)
    return ModuleSpec(
        HybridStack,
        submodules=HybridStackSubmodules(
            attention_layer=ModuleSpec(TransformerLayer, submodules=attention_layer),
            mlp_layer=ModuleSpec(MLPLayer, submodules=mlp_layer),
            final_norm=norm,
        ),
    )
