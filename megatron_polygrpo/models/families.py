"""One entry for each family. The learner, LoRA, the samplers, conversion, plans and self-tests follow from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

HfConfig = dict[str, Any]  # a config.json
FULL, SLIDING = "full_attention", "sliding_attention"  # Transformers' `layer_types`
SGLANG_FUSED = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj")
SGLANG_FUSED |= dict.fromkeys(["gate_proj", "up_proj"], "gate_up_proj")


class LayerWeight(NamedTuple):
    """One of Megatron's parameters in a decoder layer."""

    name: str
    sources: dict[str, tuple[str, ...]]  # the Hugging Face tensors fused into it; each size names an Architecture field
    split: int | None = None  # the axis that tensor parallelism cuts
    by_query_group: bool = False  # the sources are interleaved, and not laid end to end


def _no_windows(hf: HfConfig, layers: int) -> list[str]:
    return [FULL] * layers


def _one_rope(hf: HfConfig, layer_type: str) -> HfConfig:
    """Transformers 5 moved rope_theta and rope_scaling into rope_parameters."""
    return {"rope_theta": hf["rope_theta"], **(hf.get("rope_scaling") or hf.get("rope_parameters") or {})}


@dataclass(frozen=True)
class Family:
    """All that differs between the model types that `config.json` can name."""

    hf_class: str
    layer: tuple[LayerWeight, ...]
    defaults: HfConfig  # what Transformers takes for a key that config.json leaves out
    required: HfConfig  # keys that are implemented at one value only, which is their default
    megatron_options: dict[str, Any] = field(default_factory=dict)  # for its TransformerConfig
    activation: str = "silu"  # of the MLP's gate
    zero_centred_norms: bool = False  # a norm multiplies by 1 + its weight
    scales_embedding: bool = False  # by the root of the width
    score_divisor: str | None = None  # attention's scores are divided by the root of this key, or of the head's size
    layer_types: Callable[[HfConfig, int], list[str]] = _no_windows
    rope: Callable[[HfConfig, str], HfConfig] = _one_rope  # the `rope_parameters` of a type of layer
    with_vision: str | None = None  # the model type that holds this one beside a vision tower
    sglang_fused: dict[str, str] = field(default_factory=SGLANG_FUSED.copy)
    sglang_module: str | None = None  # in sglang.srt.models, where it is not named after the model type
    sglang_splits_embedding: bool = True  # between tensor-parallel ranks

    @property
    def has_post_norms(self) -> bool:
        """On the outputs of attention and of the MLP, before they join the residual."""
        return any(".post_norm." in weight.name for weight in self.layer)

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
MLP_NORM = LayerWeight("mlp.linear_fc1.layer_norm_weight", {"post_attention_layernorm.weight": ("hidden",)})
MLP = (
    LayerWeight("mlp.linear_fc1.weight", {f"mlp.{n}_proj.weight": ("ffn", "hidden") for n in ("gate", "up")}, 0),
    LayerWeight("mlp.linear_fc2.weight", {"mlp.down_proj.weight": ("hidden", "ffn")}, 1),
)
GEMMA_NORMS = (
    LayerWeight("self_attention.post_norm.weight", {"post_attention_layernorm.weight": ("hidden",)}),
    LayerWeight("mlp.linear_fc1.layer_norm_weight", {"pre_feedforward_layernorm.weight": ("hidden",)}),
    LayerWeight("mlp.post_norm.weight", {"post_feedforward_layernorm.weight": ("hidden",)}),
)

LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}
MISTRAL_DEFAULTS = LLAMA_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
QWEN_DEFAULTS = LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
GEMMA_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}


def _mistral_layers(hf: HfConfig, layers: int) -> list[str]:
    return [SLIDING if hf["sliding_window"] else FULL] * layers


def _qwen_layers(hf: HfConfig, layers: int) -> list[str]:
    if not (hf.get("use_sliding_window") and hf["sliding_window"]):
        return _no_windows(hf, layers)
    return hf.get("layer_types") or [SLIDING if layer >= hf["max_window_layers"] else FULL for layer in range(layers)]


def _gemma_layers(hf: HfConfig, layers: int) -> list[str]:
    pattern = hf["sliding_window_pattern"]
    return hf.get("layer_types") or [SLIDING if (layer + 1) % pattern else FULL for layer in range(layers)]


def _gemma_rope(hf: HfConfig, layer_type: str) -> HfConfig:
    given = (hf.get("rope_parameters") or {}).get(layer_type) or {}
    if layer_type == SLIDING:
        return {"rope_theta": hf["rope_local_base_freq"], **given}
    return {"rope_theta": hf["rope_theta"], **given, **(hf.get("rope_scaling") or {})}


FAMILIES = {
    "qwen2": Family(
        "Qwen2ForCausalLM",
        (*QKV, QKV_BIAS, PROJECTION, MLP_NORM, *MLP),
        QWEN_DEFAULTS,
        required={"hidden_act": "silu"},
        megatron_options={"add_qkv_bias": True},
        layer_types=_qwen_layers,
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        (*QKV, *QK_NORMS, PROJECTION, MLP_NORM, *MLP),
        QWEN_DEFAULTS | {"head_dim": 128},
        required={"hidden_act": "silu", "attention_bias": False},
        megatron_options={"qk_layernorm": True},
        layer_types=_qwen_layers,
    ),
    "llama": Family(
        "LlamaForCausalLM",
        (*QKV, PROJECTION, MLP_NORM, *MLP),
        LLAMA_DEFAULTS,
        required={"hidden_act": "silu", "attention_bias": False, "mlp_bias": False},
    ),
    "mistral": Family(
        "MistralForCausalLM",
        (*QKV, PROJECTION, MLP_NORM, *MLP),
        MISTRAL_DEFAULTS,
        required={"hidden_act": "silu", "layer_types": None},  # with them, Transformers reads it as another family
        layer_types=_mistral_layers,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        (*QKV, *QK_NORMS, PROJECTION, *GEMMA_NORMS, *MLP),
        GEMMA_DEFAULTS,
        required={
            "hidden_activation": "gelu_pytorch_tanh",
            "tie_word_embeddings": True,  # SGLang's Gemma ignores an output layer of its own
            "attention_bias": False,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
            "use_bidirectional_attention": False,
        },
        megatron_options={"qk_layernorm": True},
        activation="gelu_tanh",
        zero_centred_norms=True,
        scales_embedding=True,
        score_divisor="query_pre_attn_scalar",
        layer_types=_gemma_layers,
        rope=_gemma_rope,
        with_vision="gemma3",
        sglang_module="gemma3_causal",
        sglang_splits_embedding=False,
    ),
}
