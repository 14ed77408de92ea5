"""The learner's tensors as the outside sees them: pieces for a checkpoint, whole tensors for a sampler."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_polygrpo.learner.learner import Learner
from megatron_polygrpo.learner.model import load_weights
from megatron_polygrpo.learner.offload import HostCopy
from megatron_polygrpo.models.architecture import stage_layers
from megatron_polygrpo.models.checkpoint_format import moment_name
from megatron_polygrpo.models.pieces import Piece, WeightSource, pieces
from megatron_polygrpo.models.weight_map import Weight, home_stage, weight_map


class LearnerState:
    """Reads the learner's tensors, and moves them off the GPU and back."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.asleep = False
        self.host_copies: list[HostCopy] | None = None  # made at the first sleep
        self.gathered_bytes = 0  # that `gather` has had from other ranks
        self.dtype: torch.dtype = getattr(torch, learner.config.train.dtype)
        self.tp = learner.config.parallel.tp
        self.tp_rank = parallel_state.get_tensor_model_parallel_rank()
        self.stage = parallel_state.get_pipeline_model_parallel_rank()
        self.stages = stage_layers(learner.arch, learner.config.parallel)
        self.weights = {source: weight for weight in weight_map(learner.arch) for source in weight.sources}
        self.parameters = {weight.name: parameter for weight, parameter in learner.parameters}
        modules = learner.model.modules()
        self.adapters = {module.weight: module.lora for module in modules if hasattr(module, "lora")}

    def optimizer_pieces(self, copies: bool, moments: bool = True) -> Iterator[Piece]:
        """Master weights and moments. Without `copies`, what several ranks hold comes from one of them."""
        for weight, parameter in self.learner.parameters:
            is_copy = home_stage(weight, self.stages) != self.stage or (weight.split is None and self.tp_rank > 0)
            if is_copy and not copies:
                continue
            for moment, values, start in self.learner.optimizer.state(parameter):
                if moment is None or moments:
                    name = moment_name(moment, weight) if moment else weight.name
                    for piece in pieces(weight, values, self.tp_rank, self.tp, start):
                        yield piece._replace(megatron=piece.megatron._replace(name=name))

    @torch.no_grad()
    def published_shard(self, weight: Weight) -> Tensor:
        """This rank's shard of one of its stage's weights, with any adapter merged."""
        shard = self.parameters[weight.name]
        return self.adapters[shard].merged(shard) if shard in self.adapters else shard.detach()

    def new_buffer(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.learner.device)

    def shareable_buffer(self, size: int) -> Tensor:
        """One that another process can map."""
        if self.learner.device.type == "cuda":
            return self.new_buffer(size)
        torch.multiprocessing.set_sharing_strategy("file_system")  # the default needs a common parent
        storage = torch.UntypedStorage._new_shared(size * self.dtype.itemsize)  # share_memory_ would copy it
        return self.new_buffer(0).set_(storage)

    @torch.no_grad()
    def gather(self, source: str) -> Tensor:
        """A whole Hugging Face tensor, with any adapter merged. All of a data-parallel replica must call this."""
        weight = self.weights[source]
        stage, axis = home_stage(weight, self.stages), weight.axis
        if stage == self.stage:
            shard = self.published_shard(weight)
            mine = [p.view for p in pieces(weight, shard, self.tp_rank, self.tp) if p.hf.name == source]
            whole = torch.cat(mine, axis) if len(mine) > 1 else mine[0]
            self.gathered_bytes -= whole.nbytes
            if weight.split is not None and self.tp > 1:
                length = weight.sources[source][axis]
                shards = [self.new_buffer(*weight.resized(math.ceil(length / self.tp))) for _ in range(self.tp)]
                shards[self.tp_rank].narrow(axis, 0, whole.shape[axis]).copy_(whole)
                dist.all_gather(shards, shards[self.tp_rank], group=parallel_state.get_tensor_model_parallel_group())
                whole = torch.cat(shards, axis).narrow(axis, 0, length)
        else:
            whole = self.new_buffer(*weight.sources[source])
        if len(self.stages) > 1:
            dist.broadcast(whole, group=parallel_state.get_pipeline_model_parallel_group(), group_src=stage)
        self.gathered_bytes += whole.nbytes
        return whole

    def norm(self) -> float:
        """Of this rank's weights."""
        return float(torch.stack(torch._foreach_norm([p.data for p in self.parameters.values()])).float().norm())

    @torch.no_grad()
    def load(self, source: WeightSource, updates: int | None = None) -> None:
        """The trained weights; and with a number of `updates`, the optimizer's state. It makes no collective call."""
        learner = self.learner
        load_weights([pair for pair in learner.parameters if pair[1].requires_grad], source)
        # The master weights take the source's own precision, which may be more than the model's.
        for piece in self.optimizer_pieces(copies=True, moments=updates is not None):
            source.fill(piece)
        source.verify()
        learner.optimizer.set_updates(updates or 0)

    def sleep(self, offloaded: Collection[str] = ()) -> None:
        """Frees the gradients, and moves the named parts to the host. It can still publish and be saved."""
        if self.host_copies is None:
            self.host_copies = list(self._make_host_copies(offloaded))
        if not self.asleep:
            self.asleep = True
            for host_copy in self.host_copies:
                host_copy.offload()
            self.learner.ddp.offload_grad_buffers()

    def wake(self) -> None:
        if self.asleep:
            self.asleep = False
            for host_copy in self.host_copies or []:
                host_copy.restore()
            self.learner.ddp.restore_grad_buffers()

    def _make_host_copies(self, parts: Collection[str]) -> Iterator[HostCopy]:
        if "reference" in parts and self.learner.reference is not None:
            yield HostCopy(list(self.learner.reference.parameters()), constant=True)
        if "optimizer" in parts and (tensors := self.learner.optimizer.tensors()):
            yield HostCopy(tensors, constant=False)

    @property
    def in_first_replica(self) -> bool:
        return parallel_state.get_data_parallel_rank() == 0

    @contextmanager
    def negated(self) -> Iterator[None]:
        """Negation changes every tensor, needs no copy, and undoes itself exactly."""
        tensors = [parameter.data for parameter in self.parameters.values()]
        torch._foreach_neg_(tensors)
        try:
            yield
        finally:
            torch._foreach_neg_(tensors)
