"""A config.json means to us what it means to Transformers, or is refused by name."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import ROPE_INIT_FUNCTIONS, AutoConfig, AutoModelForCausalLM, LlamaConfig

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.launch.toy_task import WINDOW, toy_shape
from megatron_polygrpo.models.architecture import read_architecture
from megatron_polygrpo.models.families import FAMILIES
from megatron_polygrpo.models.locate import locate_model, shipped_shape
from megatron_polygrpo.models.weight_map import weight_map

SCALINGS = [
    {"type": "linear", "factor": 8.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "attn_factor": 0.878},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5, "beta_fast": 16},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.0, "rope_theta": 3e4},
]
WRITTEN = st.fixed_dictionaries(
    {"model_type": st.sampled_from(list(FAMILIES)), "num_hidden_layers": st.integers(1, 7)},
    optional={
        "hidden_size": st.just(2048),
        "num_key_value_heads": st.sampled_from([2, 8]),
        "head_dim": st.just(32),
        "rope_theta": st.just(5e5),
        "rope_local_base_freq": st.just(500.0),
        "rope_scaling": st.sampled_from([None, *SCALINGS]),
        "sliding_window": st.just(100),
        "use_sliding_window": st.booleans(),
        "max_window_layers": st.integers(0, 3),
        "sliding_window_pattern": st.integers(1, 3),
        "query_pre_attn_scalar": st.just(168),
        "tie_word_embeddings": st.just(True),
    },
)


def read(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_architecture(folder)


def check_against_transformers(arch, folder):
    config = AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    ours = {name: shape for weight in weight_map(arch) for name, shape in weight.sources.items()}
    assert ours == {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    assert (arch.max_positions, arch.norm_epsilon) == (config.max_position_embeddings, config.rms_norm_eps)
    rotary = type(model.model.rotary_emb)(config)
    for (rope, scale, window), layer in zip(arch.attention, model.model.layers, strict=True):
        theirs = layer.self_attn
        assert scale == theirs.scaling
        assert window == getattr(config if arch.model_type == "mistral" else theirs, "sliding_window", None) or (
            arch.model_type == "llama" and window is None
        )
        prefix = f"{theirs.layer_type}_" if arch.model_type == "gemma3_text" else ""
        frequencies = rope.base ** -(torch.arange(0, arch.head_dim, 2) / arch.head_dim)
        if rope.scaling:
            again = LlamaConfig(head_dim=arch.head_dim, rope_parameters=rope.hf_parameters)
            frequencies = ROPE_INIT_FUNCTIONS[rope.kind](again)[0]
        torch.testing.assert_close(frequencies, getattr(rotary, f"{prefix}inv_freq"), rtol=1e-5, atol=0)
        assert rope.magnitude == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"))


@given(WRITTEN)
def test_what_is_left_out_means_what_it_means_to_transformers(tmp_path_factory, written):
    folder = tmp_path_factory.mktemp("config")
    check_against_transformers(read(folder, copy.deepcopy(written)), folder)


@pytest.mark.parametrize(("name", "billions"), [("4b", 3.88), ("27b", 27.01)])
def test_gemmas_shapes_have_the_published_sizes_and_a_toy_has_both_kinds_of_layer(tmp_path, name, billions):
    folder = shipped_shape(f"google/gemma-3-{name}-it")
    arch = read_architecture(folder)
    check_against_transformers(arch, folder)
    assert sum(torch.Size(weight.shape).numel() for weight in weight_map(arch)) / 1e9 == pytest.approx(
        billions, abs=0.01
    )
    toy = read(tmp_path, toy_shape(arch, 2, 1))
    assert toy.attention == (arch.attention[0]._replace(window=WINDOW), arch.attention[5])


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4}}, "dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": "yarn"}, "not as Transformers has them"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"num_hidden_layers": 10**9}, "the limit is"),
        ({"model_type": "gemma2"}, "the architecture is gemma2"),
        ({"model_type": "qwen3_moe"}, "the architecture is qwen3_moe"),
        ({"model_type": "qwen3_5", "text_config": {}}, "the architecture is qwen3_5"),
        ({"architectures": ["Qwen2ForRewardModel"]}, "Qwen2ForRewardModel"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"model_type": "gemma3", "quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"model_type": "llama", "attention_bias": True}, "attention_bias"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "gemma3_text", "layer_types": ["chunked_attention"] * 26}, "layer_types"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}}, "use_bidirectional"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name_before_weights_are_fetched(tmp_path, monkeypatch, written, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2"} | written))
    fetched = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *_, allow_patterns, **__: fetched.extend(allow_patterns) or tmp_path
    )
    with pytest.raises(UserError, match=message):
        locate_model("someone/model")
    assert fetched and all(name.endswith("config.json") for name in fetched)
