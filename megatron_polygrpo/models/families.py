"""One spec for each model family. Shapes, conversion, the learner's layers, weight sync and FLOPs follow from it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

SGLANG_FUSED = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj")
SGLANG_FUSED |= dict.fromkeys(["gate_proj", "up_proj"], "gate_up_proj")


class LayerWeight(NamedTuple):
    """One of Megatron's parameters in a decoder layer."""

    name: str
    sources: dict[str, tuple[str, ...]]  # the Hugging Face tensors fused into it; each size names an Architecture field
    split: int | None = None  # the axis that tensor parallelism cuts
    by_query_group: bool = False  # the sources are interleaved, and not laid end to end


@dataclass(frozen=True)
class Family:
    """All that differs between the model types that `config.json` can name."""

    hf_class: str
    layer: tuple[LayerWeight, ...]
    megatron_options: dict[str, Any] = field(default_factory=dict)  # for its TransformerConfig
    refused: dict[str, Any] = field(default_factory=dict)  # keys of config.json that must be off, and their defaults
    head_dim: int | None = None  # where config.json has none, and it is not the width over the heads
    sglang_fused: dict[str, str] = field(default_factory=SGLANG_FUSED.copy)

    def sglang_name(self, name: str) -> str:
        """Of the parameter that a Hugging Face tensor becomes, or becomes part of."""
        return ".".join(self.sglang_fused.get(part, part) for part in name.split("."))


_QKV = {"self_attn.q_proj": "query_width", "self_attn.k_proj": "key_width", "self_attn.v_proj": "key_width"}
QKV = (
    LayerWeight("self_attention.linear_qkv.layer_norm_weight", {"input_layernorm.weight": ("hidden",)}),
    LayerWeight("self_attention.linear_qkv.weight", {f"{n}.weight": (w, "hidden") for n, w in _QKV.items()}, 0, True),
)
QKV_BIAS = LayerWeight("self_attention.linear_qkv.bias", {f"{n}.bias": (w,) for n, w in _QKV.items()}, 0, True)
QK_NORMS = [
    LayerWeight(f"self_attention.{n}_layernorm.weight", {f"self_attn.{n}_norm.weight": ("head_dim",)}) for n in "qk"
]
PROJECTION = LayerWeight("self_attention.linear_proj.weight", {"self_attn.o_proj.weight": ("hidden", "query_width")}, 1)
MLP = (
    LayerWeight("mlp.linear_fc1.layer_norm_weight", {"post_attention_layernorm.weight": ("hidden",)}),
    LayerWeight("mlp.linear_fc1.weight", {f"mlp.{n}_proj.weight": ("ffn", "hidden") for n in ("gate", "up")}, 0),
    LayerWeight("mlp.linear_fc2.weight", {"mlp.down_proj.weight": ("hidden", "ffn")}, 1),
)

FAMILIES = {
    "qwen2": Family("Qwen2ForCausalLM", (*QKV, QKV_BIAS, PROJECTION, *MLP), {"add_qkv_bias": True}),
    "llama": Family("LlamaForCausalLM", (*QKV, PROJECTION, *MLP), refused={"attention_bias": False, "mlp_bias": False}),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        (*QKV, *QK_NORMS, PROJECTION, *MLP),
        {"qk_layernorm": True},
        {"attention_bias": False},
        head_dim=128,
    ),
    "mistral": Family("MistralForCausalLM", (*QKV, PROJECTION, *MLP), refused={"sliding_window": 4096}),
}
