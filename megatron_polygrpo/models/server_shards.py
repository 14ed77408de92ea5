"""What each rank of an SGLang server holds of a weight, and which of the learner's ranks has each part of that."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from megatron_polygrpo.models.architecture import Architecture
from megatron_polygrpo.models.weight_map import Weight

VOCAB_MULTIPLE = 64  # SGLang pads the vocabulary to this


class Part(NamedTuple):
    """A run of a Hugging Face tensor's rows (or columns) in a server rank's parameter."""

    source: str
    length: int
    in_source: int
    in_server: int


class ServerShard(NamedTuple):
    """One server rank's parameter. What no part covers is padding."""

    name: str
    shape: tuple[int, ...]
    parts: tuple[Part, ...]


class Transfer(NamedTuple):
    """A run of rows (or columns) that a learner's rank and a server's both hold."""

    length: int
    in_learner: int
    in_server: int


def server_shard(weight: Weight, arch: Architecture, rank: int, tp: int) -> ServerShard:
    """A server fuses the same tensors as Megatron does, but lays its slices of them end to end."""
    parts = []
    length = 0
    for source, shape in weight.sources.items():
        size = shape[weight.axis]
        if weight.split is None or (weight.layer is None and not arch.family.sglang_splits_embedding):
            share, start = size, 0
        elif weight.layer is None:  # the vocabulary
            padded = math.ceil(size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE
            share = padded // tp if padded % tp == 0 else math.ceil(size / (VOCAB_MULTIPLE * tp)) * VOCAB_MULTIPLE
            start = rank * share
        elif ".linear_qkv." in weight.name and size < arch.head_dim * tp:  # several ranks copy each KV head
            share = arch.head_dim
            start = rank * arch.kv_heads // tp * share
        else:
            share = size // tp
            start = rank * share
        if start < size:
            parts.append(Part(source, min(share, size - start), start, length))
        length += share
    return ServerShard(arch.family.sglang_name(next(iter(weight.sources))), weight.resized(length), tuple(parts))


def transfers(weight: Weight, shard: ServerShard, learner_rank: int, learner_tp: int) -> Iterator[Transfer]:
    """What one of the learner's tensor-parallel ranks holds of a server's shard."""
    for segment in weight.segments(learner_rank, learner_tp):
        for part in shard.parts:
            low = max(segment.in_source, part.in_source)
            high = min(segment.in_source + segment.length, part.in_source + part.length)
            if segment.source == part.source and low < high:
                in_learner = segment.in_shard + low - segment.in_source
                yield Transfer(high - low, in_learner, part.in_server + low - part.in_source)
