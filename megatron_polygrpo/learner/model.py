"""Builds this rank's share of the model as a Megatron HybridModel, and fills it."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from megatron_polygrpo.config.settings import Config, ParallelConfig, TrainConfig
from megatron_polygrpo.learner.fp8 import keep_quantised_weights
from megatron_polygrpo.learner.layers import add_family_layers, stack_spec
from megatron_polygrpo.learner.lora import add_adapters
from megatron_polygrpo.models.architecture import Architecture, stage_layers
from megatron_polygrpo.models.pieces import WeightSource, pieces
from megatron_polygrpo.models.weight_map import Weight, stage_weights

# Megatron's fused gates are chosen by these functions, and its fused GELU is the tanh form.
FUSED_ACTIVATIONS = {"silu": F.silu, "gelu_tanh": F.gelu}
PLAIN_ACTIVATIONS = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


def transformer_config(
    arch: Architecture, train: TrainConfig, parallel: ParallelConfig, on_gpu: bool
) -> TransformerConfig:
    dtype = getattr(torch, train.dtype)
    # A HybridModel counts attention and MLP as a layer each, so two make the unit that is recomputed.
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
    fp8 = {"fp8": "e4m3" if train.fp8_recipe == "blockwise" else "hybrid", "fp8_recipe": train.fp8_recipe}
    return TransformerConfig(
        num_layers=2 * arch.layers,
        is_hybrid_model=True,
        hidden_size=arch.hidden,
        ffn_hidden_size=arch.ffn,
        num_attention_heads=arch.heads,
        num_query_groups=arch.kv_heads,
        kv_channels=arch.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=arch.norm_epsilon,
        layernorm_zero_centered_gamma=arch.family.zero_centred_norms,
        gated_linear_unit=True,
        activation_func=(FUSED_ACTIVATIONS if on_gpu else PLAIN_ACTIVATIONS)[arch.family.activation],
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=parallel.tp,
        sequence_parallel=parallel.tp > 1,
        pipeline_model_parallel_size=parallel.pp,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, even with no experts
        calculate_per_token_loss=True,  # so Megatron sums losses and scales nothing
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        use_cpu_initialization=not on_gpu,
        transformer_impl="transformer_engine" if on_gpu else "local",
        # `fused` switches the other kernels off, so Transformer Engine fails where it would have fallen back.
        attention_backend=AttnBackend.fused if on_gpu else AttnBackend.auto,
        apply_rope_fusion=on_gpu,
        bias_activation_fusion=on_gpu,
        gradient_accumulation_fusion=on_gpu
        and not train.lora_rank
        and find_spec("fused_weight_gradient_mlp_cuda") is not None,
        disable_parameter_transpose_cache=train.recompute,  # then memory matters more than quantising once
        batch_p2p_sync=False,
        **arch.family.megatron_options,
        **(recompute if train.recompute else {}),
        **(fp8 if train.precision == "fp8" else {}),
    )


def build_model(config: Config, arch: Architecture) -> HybridModel:
    tp = config.parallel.tp
    on_gpu = config.run.device == "cuda"
    settings = transformer_config(arch, config.train, config.parallel, on_gpu)
    model = HybridModel(
        config=settings,
        hybrid_stack_spec=stack_spec(arch, on_gpu, settings.qk_layernorm),
        vocab_size=arch.vocab_rows(tp) * tp,
        max_sequence_length=arch.max_positions,
        hybrid_layer_pattern="|".join("*-" * len(layers) for layers in stage_layers(arch, config.parallel)),
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=arch.tied,
        position_embedding_type="none",  # each layer has its own RoPE
    )
    add_family_layers(model, arch, on_gpu)
    for module in model.modules():
        # Transformer Engine's layers need no apex for this. Only the output layer does, and the head replaces it.
        if hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = not config.train.lora_rank
    if config.train.precision == "fp8":
        keep_quantised_weights(model)
    if model.pre_process:
        # Then a lookup adds its rows' gradients where they belong. The head does the same, so tying needs no more.
        lookup = model.embedding.word_embeddings
        lookup.config = copy.copy(settings)
        lookup.config.gradient_accumulation_fusion = True
        lookup.weight.zero_out_wgrad = False
    if config.train.lora_rank:
        stage = parallel_state.get_pipeline_model_parallel_rank()
        add_adapters(model, stage_weights(arch, stage_layers(arch, config.parallel), stage), config.train, settings)
    return model


def mapped_parameters(
    model: HybridModel, config: Config, arch: Architecture
) -> Iterator[tuple[Weight, torch.nn.Parameter]]:
    stage = parallel_state.get_pipeline_model_parallel_rank()
    weights = stage_weights(arch, stage_layers(arch, config.parallel), stage, config.train.lora_rank)
    parameters = dict(model.named_parameters())
    expected = {name: weight.shard_shape(config.parallel.tp) for name, weight in weights.items()}
    if difference := expected.items() ^ {name: tuple(p.shape) for name, p in parameters.items()}.items():
        raise RuntimeError(f"Megatron's parameters differ from the weight map: {sorted(difference)}")
    return ((weight, parameters[name]) for name, weight in weights.items())


@torch.no_grad()
def load_weights(parameters: Iterable[tuple[Weight, torch.nn.Parameter]], source: WeightSource) -> None:
    group = parallel_state.get_tensor_model_parallel_group()
    for weight, parameter in parameters:
        parameter.zero_()  # vocabulary padding
        for piece in pieces(weight, parameter, group.rank(), group.size()):
            source.fill(piece)
    source.verify()
