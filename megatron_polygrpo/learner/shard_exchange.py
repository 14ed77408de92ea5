"""Gives each rank the parameters of the server rank on its own GPU, and nothing more."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_polygrpo.learner.state import LearnerState
from megatron_polygrpo.models.server_shards import ServerShard, Transfer, server_shard, transfers
from megatron_polygrpo.models.weight_map import Weight, home_stage

ALIGNMENT = 8  # elements, so that each tensor in a bucket can be read in whole words


class ShardExchange:
    """A data-parallel replica holds the whole model, so its ranks need only each other."""

    def __init__(self, state: LearnerState, server_tp: int, serving_ranks: int) -> None:
        """The first `serving_ranks` of the run's ranks share their GPU with a server."""
        self.state = state
        self.server_tp = server_tp
        self.group = parallel_state.get_model_parallel_group()
        self.me = self.group.rank()  # the group counts through each stage's tensor-parallel ranks in turn
        members = dist.get_process_group_ranks(self.group)
        self.server_ranks = {peer: rank % server_tp for peer, rank in enumerate(members) if rank < serving_ranks}
        self.sent_bytes = 0
        self.received_bytes = 0

    def shard_bytes(self, weight: Weight) -> int:
        """The same on every server rank."""
        return math.prod(self._shard(weight, 0).shape) * self.state.dtype.itemsize

    def crosses_ranks(self, weights: Sequence[Weight]) -> bool:
        """The same on all of the replica's ranks."""
        routes = ((weight, to) for weight in weights for to in self.server_ranks)
        return any(holder != to for weight, to in routes for holder, _ in self._route(weight, to))

    @torch.no_grad()
    def bucket(self, weights: Sequence[Weight], crosses_ranks: bool) -> dict[str, Tensor]:
        """This rank's server's tensors, in one buffer. All of the replica's ranks must call this."""
        shards = self._allocate(weights) if self.me in self.server_ranks else {}
        outgoing: list[list[Tensor]] = [[] for _ in range(self.group.size())]
        incoming: list[list[Tensor]] = [[] for _ in range(self.group.size())]
        for weight in weights:
            is_here = home_stage(weight, self.state.stages) == self.state.stage
            mine = self.state.published_shard(weight) if is_here else None
            for to in self.server_ranks if crosses_ranks else self.server_ranks.keys() & {self.me}:
                for holder, (length, in_learner, in_server) in self._route(weight, to):
                    if holder == self.me and mine is not None:
                        outgoing[to].append(mine.narrow(weight.axis, in_learner, length))
                    if to == self.me:
                        incoming[holder].append(shards[weight.name].narrow(weight.axis, in_server, length))
            while incoming[self.me]:  # at once, so that a merged shard need not be kept
                incoming[self.me].pop().copy_(outgoing[self.me].pop())
        if crosses_ranks:
            self._swap(outgoing, incoming)
        return {self._shard(weight, 0).name: shards[weight.name] for weight in weights if shards}

    def _shard(self, weight: Weight, server_rank: int) -> ServerShard:
        return server_shard(weight, self.state.learner.arch, server_rank, self.server_tp)

    def _route(self, weight: Weight, to: int) -> Iterator[tuple[int, Transfer]]:
        """The parts of the shard that a peer needs, each with the peer that holds it."""
        tp = self.state.tp
        shard = self._shard(weight, self.server_ranks[to])
        first = home_stage(weight, self.state.stages) * tp
        for tp_rank in [to % tp] if weight.split is None else range(tp):
            for transfer in transfers(weight, shard, tp_rank, tp):
                yield first + tp_rank, transfer

    def _allocate(self, weights: Sequence[Weight]) -> dict[str, Tensor]:
        shards = [self._shard(weight, self.server_ranks[self.me]) for weight in weights]
        sizes = [math.ceil(math.prod(shard.shape) / ALIGNMENT) * ALIGNMENT for shard in shards]
        buffer = self.state.shareable_buffer(sum(sizes))
        tensors = {}
        for weight, shard, room in zip(weights, shards, buffer.split(sizes), strict=True):
            tensors[weight.name] = room[: math.prod(shard.shape)].view(shard.shape)
            if weight.layer is None:  # the vocabulary's padding
                tensors[weight.name][sum(part.length for part in shard.parts) :].zero_()
        return tensors

    def _swap(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
        """Each list has one entry for each peer."""
        sent, received = (self.state.new_buffer(sum(map(_elements, side))) for side in (outgoing, incoming))
        for view, place in _laid_out(outgoing, sent):
            place.copy_(view)
        dist.all_to_all_single(received, sent, [*map(_elements, incoming)], [*map(_elements, outgoing)], self.group)
        for view, place in _laid_out(incoming, received):
            view.copy_(place)
        self.sent_bytes += sent.nbytes
        self.received_bytes += received.nbytes


def _elements(views: list[Tensor]) -> int:
    return sum(view.numel() for view in views)


def _laid_out(by_peer: list[list[Tensor]], flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each view, with its place in the flat buffer."""
    start = 0
    for views in by_peer:
        for view in views:
            yield view, flat[start : start + view.numel()].view(view.shape)
            start += view.numel()
