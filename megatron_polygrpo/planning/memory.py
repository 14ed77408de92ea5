"""Memory and disk, from the model's shape alone. Weights, gradients and optimizer are exact; the rest is estimated."""

import math
from functools import cache
from typing import NamedTuple

from megatron_polygrpo.config.cards import GIB
from megatron_polygrpo.config.resolve import colocated, concurrency, replicas, starts_servers
from megatron_polygrpo.config.settings import Config, RolloutConfig, TrainConfig
from megatron_polygrpo.learner.limits import HEAD_CHUNK_TOKENS, MAX_REPEATS
from megatron_polygrpo.models.architecture import Architecture, prompt_limit, stage_layers
from megatron_polygrpo.models.weight_map import stage_weights

# CUDA's context, NCCL's buffers and fragmentation; a server also keeps its CUDA graphs and activations.
LEARNER_OVERHEAD, SAMPLER_OVERHEAD = 4 * GIB, 6 * GIB
SMALL_BUCKET_MIB = 512
LARGEST_BUCKET = 4 * GIB  # beyond this a request's own cost is nothing, and two buckets no longer overlap
USUAL_PROMPT_LIMIT = 512  # for sizing a cache; the limit itself is reached by few prompts, if any
CHECKPOINT_BYTES_PER_PARAMETER = 12  # fp32 master weights and two moments


class LearnerMemory(NamedTuple):
    """Bytes on one rank."""

    weights: int
    gradients: int
    optimizer: int
    reference: int
    activations: int
    overhead: int


class SamplerMemory(NamedTuple):
    """Bytes on one rank of a server."""

    weights: int
    kv_cache: int
    overhead: int


@cache
def parameters(
    arch: Architecture, stages: tuple[range, ...] = (), stage: int = 0, tp: int = 1, lora_rank: int = 0
) -> int:
    """On one rank; by default, of the whole model."""
    weights = stage_weights(arch, list(stages) or [range(arch.layers)], stage, lora_rank)
    return sum(math.prod(weight.shard_shape(tp)) for weight in weights.values())


def layer_parameters(arch: Architecture) -> int:
    return (parameters(arch) - arch.vocab * arch.hidden * (1 if arch.tied else 2)) // arch.layers


def trained_parameters(config: Config, arch: Architecture) -> int:
    return parameters(arch, lora_rank=config.train.lora_rank) - parameters(arch) or parameters(arch)


def itemsize(train: TrainConfig) -> int:
    return 4 if train.precision == "fp32" else 2


def context_tokens(config: Config, arch: Architecture) -> int:
    return prompt_limit(config, arch) + config.rollout.max_new_tokens


def kv_bytes_per_token(config: Config, arch: Architecture) -> int:
    return 2 * arch.layers * max(1, arch.kv_heads // config.rollout.tp) * arch.head_dim * itemsize(config.train)


def learner_memory(config: Config, arch: Architecture, stage: int) -> LearnerMemory:
    parallel, size = config.parallel, itemsize(config.train)
    stages = tuple(stage_layers(arch, parallel))
    count = parameters(arch, stages, stage, parallel.tp)
    adapters = parameters(arch, stages, stage, parallel.tp, config.train.lora_rank) - count
    trained = adapters or count
    return LearnerMemory(
        weights=size * (count + adapters),
        gradients=4 * trained,
        optimizer=(8 if size == 4 else 12) * trained // parallel.dp,  # in fp32 the weights are their own masters
        reference=size * count if config.method.beta and not adapters else 0,
        activations=_activations(config, arch, stage, len(stages[stage])),
        overhead=LEARNER_OVERHEAD if config.run.device == "cuda" else 0,
    )


def worst_stage(config: Config, arch: Architecture) -> LearnerMemory:
    return max((learner_memory(config, arch, stage) for stage in range(config.parallel.pp)), key=sum)


def _activations(config: Config, arch: Architecture, stage: int, layers: int) -> int:
    train, tp, size = config.train, config.parallel.tp, itemsize(config.train)
    tokens = max(train.micro_batch_tokens, context_tokens(config, arch))  # a long sequence is never split
    queries, keys = arch.query_width, arch.key_width
    # Kept for the backward pass: each norm's input and output; the output projection's input; the gate and up
    # projections, and their product. And for each of attention's rows: Q and K after RoPE, V, and its output.
    attention = 2 * queries + 2 * keys
    rows = max(MAX_REPEATS * train.micro_batch_tokens, tokens)
    norms = 6 if arch.family.has_post_norms else 4
    layer = size * (tokens * (norms * arch.hidden + queries + 3 * arch.ffn) + rows * attention) // tp
    in_flight = config.parallel.pp - stage
    if train.recompute:
        kept = in_flight * layers * tokens * size * arch.hidden // tp + layer
    else:
        # In FP8 a step keeps the layers' weights quantised, both ways round.
        quantised = 2 * layers * layer_parameters(arch) // tp if train.precision == "fp8" else 0
        kept = in_flight * layers * layer + quantised
    working = layer + 3 * tokens * size * arch.hidden
    if stage in (0, config.parallel.pp - 1):  # the head's chunk, or an embedding's dense gradient
        working += (
            arch.vocab_rows(tp)
            * size
            * 2
            * max(HEAD_CHUNK_TOKENS[config.run.device], 0 if train.lora_rank else arch.hidden)
        )
    return kept + working


def sampler_memory(config: Config, arch: Architecture, gpu_bytes: int) -> SamplerMemory:
    if not starts_servers(config) or config.run.device == "cpu":
        if config.rollout.urls:
            return SamplerMemory(0, 0, 0)
        cached = concurrency(config) * context_tokens(config, arch)
        return SamplerMemory(itemsize(config.train) * parameters(arch), cached * kv_bytes_per_token(config, arch), 0)
    weights = sampler_weights(config, arch)
    return SamplerMemory(
        weights, int(sampler_fraction(config, arch, gpu_bytes) * gpu_bytes) - weights, SAMPLER_OVERHEAD
    )


def offloaded(config: Config, arch: Architecture, gpu_bytes: int) -> tuple[str, ...]:
    """The parts of `LearnerMemory` that go to the host while a server samples: no more than its cache needs."""
    if not colocated(config) or config.run.device == "cpu":
        return ()
    at_once = min(concurrency(config), math.ceil(config.responses_per_step / replicas(config)))
    tokens = at_once * (min(USUAL_PROMPT_LIMIT, prompt_limit(config, arch)) + config.rollout.max_new_tokens)
    wanted = sampler_weights(config, arch) + tokens * kv_bytes_per_token(config, arch)
    if fraction := config.rollout.memory_fraction:
        wanted = int(fraction * gpu_bytes)
    # The reference goes first: it never changes, so it only ever travels back.
    for parts in ((), ("reference",)):
        if _resident(config, arch, parts) + wanted + SAMPLER_OVERHEAD <= gpu_bytes:
            return parts
    return ("reference", "optimizer")


def sampler_weights(config: Config, arch: Architecture) -> int:
    """On one rank of a server."""
    whole = unsplit_bytes(config, arch)
    return (itemsize(config.train) * parameters(arch) - whole) // config.rollout.tp + whole


def unsplit_bytes(config: Config, arch: Architecture) -> int:
    """Of an embedding that every rank of a server holds whole."""
    return 0 if arch.family.sglang_splits_embedding else arch.vocab * arch.hidden * itemsize(config.train)


def resident_while_sampling(config: Config, arch: Architecture, gpu_bytes: int) -> int:
    """What a server's GPU holds beside the server."""
    return _resident(config, arch, offloaded(config, arch, gpu_bytes))


def _resident(config: Config, arch: Architecture, on_host: tuple[str, ...]) -> int:
    """A sleeping learner, with the largest bucket of weights, its flat copy and the next."""
    bucket = _least_bucket(config, arch)
    if not colocated(config):
        return 2 * bucket
    stays = {"weights", "reference", "optimizer"}.difference(on_host)
    stages = (learner_memory(config, arch, stage) for stage in range(config.parallel.pp))
    return max(sum(getattr(stage, part) for part in stays) for stage in stages) + LEARNER_OVERHEAD + 3 * bucket


def _least_bucket(config: Config, arch: Architecture) -> int:
    """A bucket holds at least one tensor, and the embedding is the largest."""
    largest = arch.vocab * arch.hidden * itemsize(config.train)
    share = largest // config.rollout.tp if config.rollout.transport == "ipc" else largest
    return max(_default_bucket(config.rollout), share, unsplit_bytes(config, arch))


def _default_bucket(rollout: RolloutConfig) -> int:
    return (rollout.bucket_mib or SMALL_BUCKET_MIB) << 20


def bucket_bytes(config: Config, arch: Architecture, gpu_bytes: int) -> int:
    """How much of the weights travels in one request: as much as both sides have room for while they publish."""
    if config.rollout.bucket_mib or config.run.device == "cpu" or not starts_servers(config):
        return _default_bucket(config.rollout)
    sampler = sampler_memory(config, arch, gpu_bytes)
    if colocated(config):  # in the sleeping server's cache: this bucket, the one before, and what goes to and fro
        room = (sampler.kv_cache + 3 * _least_bucket(config, arch)) // 4
    else:  # the learner has the bucket, its flat copy and the one before; a server has two beside its cache
        learner = worst_stage(config, arch)
        room = min((gpu_bytes - sum(learner) + learner.activations) // 3, (gpu_bytes - sum(sampler)) // 2)
    return max(_default_bucket(config.rollout), min(room, LARGEST_BUCKET))


def sampler_fraction(config: Config, arch: Architecture, gpu_bytes: int) -> float:
    """The share of a GPU that a server may take for its weights and cache."""
    free = gpu_bytes - resident_while_sampling(config, arch, gpu_bytes) - SAMPLER_OVERHEAD
    return config.rollout.memory_fraction or max(0.05, min(0.85, math.floor(100 * free / gpu_bytes) / 100))
