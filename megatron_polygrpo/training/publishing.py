"""Sends the learner's weights a bucket at a time, and holds the samplers to what was sent.

SGLang reports success for tensors that it ignores, and one step's change hides under BF16's noise in log-probs. Its
checksums differ by device and sharding, so we compare changes and not values: a sampler's checksum must change exactly
where what we sent it did.
"""

import math
from collections import Counter
from functools import partial
from itertools import zip_longest

from torch import Tensor

from megatron_polygrpo.base.errors import RunError
from megatron_polygrpo.distributed.ranks import Ranks
from megatron_polygrpo.learner.shard_exchange import ShardExchange
from megatron_polygrpo.learner.state import LearnerState
from megatron_polygrpo.models.checksum import checksum
from megatron_polygrpo.models.pieces import buckets
from megatron_polygrpo.models.weight_map import Weight, home_stage, weight_map
from megatron_polygrpo.rollout.sampler import Bucket, Sampler
from megatron_polygrpo.rollout.transports import share_tensors

Place = tuple[int | None, str]  # a server rank, counted over all replicas, or None for every one; and a tensor's name


class CheckedSender:
    """Rank 0's half of publishing."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.sent: dict[Place, int] = {}  # our checksum of each tensor as last sent
        self.changed: set[Place] = set()  # what the next commit must show as changed, by the sampler's names
        self.held: list[list[dict[str, str]]] = []  # the sampler's checksums after the last commit

    def send(self, bucket: Bucket, checksums: dict[Place, int], version: str) -> None:
        for (rank, name), value in checksums.items():
            if self.sent.get((rank, name)) != value:
                self.changed.add((rank, self.sampler.tensor_name(name)))
        self.sent |= checksums
        self.sampler.send(bucket, version)

    def commit(self, version: str, check: bool) -> None:
        changed, self.changed = self.changed, set()
        self.sampler.commit(version)
        before, self.held = self.held, self.sampler.checksums()
        if not check:
            return
        names = dict.fromkeys(self.sampler.tensor_name(name) for _, name in self.sent)
        for replica, (old, new) in enumerate(zip(before, self.held, strict=True)):
            for name in names:
                if name not in new[0]:
                    raise RunError(f"Sampler {replica} has no tensor {name}. Is it serving another model?")
                seen = [was[name] != now[name] for was, now in zip(old, new, strict=True)]
                expected = [(replica * len(new) + rank, name) in changed for rank in range(len(new))]
                if (None, name) in changed:  # a whole tensor's change need not reach every rank's part of it
                    seen, expected = [any(seen)], [True]
                if seen != expected:
                    is_missing = any(wanted and not found for wanted, found in zip(expected, seen, strict=True))
                    what = "did not arrive" if is_missing else "changed, though not by this run"
                    raise RunError(f"Publishing {version} to sampler {replica} failed: {name} {what}.")


class ShardPublisher:
    """On shared GPUs, each rank hands the server rank beside it that rank's own parameters."""

    def __init__(
        self, state: LearnerState, sender: CheckedSender, ranks: Ranks, bucket_bytes: int, server_tp: int, servers: int
    ) -> None:
        self.sender = sender
        self.ranks = ranks
        self.exchange = ShardExchange(state, server_tp, servers * server_tp)
        weights = {weight.name: weight for weight in _stages_in_turn(state)}
        sizes = {name: self.exchange.shard_bytes(weight) for name, weight in weights.items()}
        self.buckets = [[weights[name] for name in names] for names in buckets(sizes, bucket_bytes)]
        self.crossing = [self.exchange.crosses_ranks(bucket) for bucket in self.buckets]

    def publish(self, version: str, check: bool) -> int:
        """Returns the most bytes that any rank sent to others, or received."""
        exchange = self.exchange
        exchange.sent_bytes = exchange.received_bytes = 0
        travelling: list[dict[str, Tensor]] = []  # a bucket is kept alive until the next has been sent
        for weights, crosses_ranks in zip(self.buckets, self.crossing, strict=True):
            travelling.append(exchange.bucket(weights, crosses_ranks))
            handles, checksums = zip(*self.ranks.each(partial(_export, travelling[-1])), strict=True)
            places = {(rank, name): value for rank, each in enumerate(checksums) for name, value in each.items()}
            self.ranks.on_rank_0(CheckedSender.send, self.sender, list(handles), places, version)
            del travelling[:-1]
        self.ranks.on_rank_0(CheckedSender.commit, self.sender, version, check)
        return max(self.ranks.each(lambda: max(exchange.sent_bytes, exchange.received_bytes)))


def _stages_in_turn(state: LearnerState) -> list[Weight]:
    """So that every stage has a part in each bucket, and none sends a whole one to all the others."""
    by_stage: list[list[Weight]] = [[] for _ in state.stages]
    for weight in weight_map(state.learner.arch):
        by_stage[home_stage(weight, state.stages)].append(weight)
    return [weight for turn in zip_longest(*by_stage) for weight in turn if weight]


def _export(tensors: dict[str, Tensor]) -> tuple[str, dict[str, int]]:
    """The checksums come first: reading them waits for the copies that fill the bucket."""
    checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
    return share_tensors(tensors), checksums


class TensorPublisher:
    """Gathers whole Hugging Face tensors on rank 0, for samplers that cut them up themselves.

    SGLang fuses Q, K and V, and gate and up, under one checksum each. So their parts travel in separate waves, with a
    check after each.
    """

    def __init__(self, state: LearnerState, sender: CheckedSender, ranks: Ranks, bucket_bytes: int) -> None:
        self.state = state
        self.sender = sender
        self.ranks = ranks
        fused_names = ranks.on_rank_0(lambda: {name: sender.sampler.tensor_name(name) for name in state.weights})
        waves: dict[int, dict[str, int]] = {}
        parts: Counter[str] = Counter()
        for name, fused in fused_names.items():
            size = math.prod(state.weights[name].sources[name]) * state.dtype.itemsize
            waves.setdefault(parts[fused], {})[name] = size
            parts[fused] += 1
        self.waves = [buckets(sizes, bucket_bytes) for sizes in waves.values()]
        self.is_broadcast = state.learner.config.rollout.backend == "sglang"

    def publish(self, version: str, check: bool) -> int:
        """Returns the most bytes that any rank received from others, or that rank 0 sent to servers."""
        self.state.gathered_bytes = sent = 0
        for wave in self.waves:
            travelling: dict[str, Tensor] = {}  # kept alive while the next bucket is gathered
            for names in wave:
                tensors = {name: self.state.gather(name) for name in names if self.state.in_first_replica}
                self.ranks.on_rank_0(self._send, tensors, version)
                travelling = tensors
                sent += sum(tensor.nbytes for tensor in travelling.values())
            self.ranks.on_rank_0(CheckedSender.commit, self.sender, version, check)
        return max(self.ranks.each(lambda: max(self.state.gathered_bytes, sent * self.is_broadcast)))

    def _send(self, tensors: dict[str, Tensor], version: str) -> None:
        self.sender.send(tensors, {(None, name): checksum(tensor) for name, tensor in tensors.items()}, version)
