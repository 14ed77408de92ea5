"""Which classes make a decoder layer: Transformer Engine's on a GPU, and plain twins on a CPU."""

import copy
from functools import partial
from typing import Any, cast

import torch
from megatron.core import parallel_state
from megatron.core.extensions import transformer_engine as te
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import RowParallelLinear
from megatron.core.transformer import TransformerConfig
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
from megatron_polygrpo.models.architecture import Architecture, Attention
from megatron_polygrpo.models.rope import Rope

CAUSAL = (-1, 0)


class FlashAttention(torch.nn.Module):
    """torch's own fused kernel, for cards on which cuDNN's refuses packed sequences. It needs no compiling."""

    def __init__(self, config: TransformerConfig, softmax_scale: float, **_: Any) -> None:
        super().__init__()
        self.options: dict[str, Any] = {
            "scale": softmax_scale,
            "window_size": config.window_size or CAUSAL,
            "enable_gqa": True,
        }

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackedSeqParams, **__: Any
    ) -> Tensor:
        """Inputs and output are [tokens, heads, head size]."""
        ends, longest = packed_seq_params.cu_seqlens_q, packed_seq_params.max_seqlen_q
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # so that a newer card tests the same kernel
            output = varlen.varlen_attn(query, key, value, ends, ends, longest, longest, **self.options)
        return cast(Tensor, output)


def stack_spec(arch: Architecture, on_gpu: bool, qk_norm: bool) -> ModuleSpec:
    layers: list[Any] = [Norm, NormLinear, RowParallelLinear, PackedAttention]
    if on_gpu:
        fused = te.TEDotProductAttention if torch.cuda.get_device_capability() >= HOPPER else FlashAttention
        layers = [te.TENorm, te.TELayerNormColumnParallelLinear, te.TERowParallelLinear, fused]
    norm, norm_linear, linear, kernel = layers
    core_attention = partial(_core_attention, kernel, arch)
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


def _attention_of(arch: Architecture, layer_number: int) -> Attention:
    """Megatron counts from 1, and counts the MLPs too."""
    return arch.attention[(layer_number - 1) // 2]


def _core_attention(kernel: Any, arch: Architecture, config: TransformerConfig, **options: Any) -> Any:
    attention = _attention_of(arch, options["layer_number"])
    config = copy.copy(config)
    config.window_size = (attention.window - 1, 0) if attention.window else None
    # The fused RoPE has no magnitude. It would multiply the queries and the keys, and so the scores twice.
    options["softmax_scale"] = attention.scale * attention.rope.magnitude**2
    return kernel(config=config, **options)


def add_family_layers(model: HybridModel, arch: Architecture, on_gpu: bool) -> None:
    """What Megatron's spec has no place for: a RoPE for each layer, norms after the blocks, an embedding's scale."""
    ropes = {rope: _rotary_embedding(rope, arch, on_gpu) for rope, _, _ in set(arch.attention)}
    for block in list(model.modules()):
        if isinstance(block, SharedPrefixAttention):
            block.rope = ropes[_attention_of(arch, block.layer_number).rope]
        if arch.family.has_post_norms and isinstance(block, SharedPrefixAttention | MLP):
            norm = te.TENorm if on_gpu else Norm
            block.post_norm = norm(config=model.config, hidden_size=arch.hidden, eps=arch.norm_epsilon)
            block.register_forward_hook(lambda block, _, output: (block.post_norm(output[0]), output[1]))
    if arch.family.scales_embedding and model.pre_process:
        model.embedding.register_forward_hook(lambda _, __, output: output * arch.hidden**0.5)


def _rotary_embedding(rope: Rope, arch: Architecture, on_gpu: bool) -> RotaryEmbedding:
    group = parallel_state.get_context_parallel_group()
    embedding = RotaryEmbedding(
        arch.head_dim, 1.0, rotary_base=rope.base, use_cpu_initialization=not on_gpu, cp_group=group
    )
    if rope.scaling:
        from transformers import ROPE_INIT_FUNCTIONS, LlamaConfig  # seconds that most models' ranks can do without

        shape = {"head_dim": arch.head_dim, "max_position_embeddings": arch.max_positions}
        config = LlamaConfig.from_dict(shape | {"rope_parameters": rope.hf_parameters})
        with torch.device("cpu"):
            frequencies, _ = ROPE_INIT_FUNCTIONS[rope.kind](config)
        embedding.inv_freq = frequencies.to(embedding.inv_freq.device)
    return embedding
