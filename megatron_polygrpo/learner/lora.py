"""LoRA adapters beside the model's projections, sharded as those are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_polygrpo.config.settings import TrainConfig
from megatron_polygrpo.learner.cpu_layers import rms_norm
from megatron_polygrpo.models.lora import round_merged
from megatron_polygrpo.models.pieces import pieces
from megatron_polygrpo.models.weight_map import Weight, adapters_of


class Adapter(torch.nn.Module):
    """The pairs of all the projections that Megatron fuses into one, as one A and one B."""

    def __init__(
        self, linear: torch.nn.Module, weight: Weight, train: TrainConfig, settings: TransformerConfig
    ) -> None:
        super().__init__()
        self.weight_spec = weight
        self.tp = parallel_state.get_tensor_model_parallel_world_size()
        self.settings = settings
        self.enabled = True
        self.rank = train.lora_rank
        self.by_rows = weight.split == 0
        self.scale = train.lora_alpha / self.rank
        like = cast(Tensor, linear.weight)
        self.A, self.B = (_parameter(each, like, self.tp) for each in adapters_of(weight, self.rank))
        # [B's rows, sources, 1]: which of the fused projections each row belongs to.
        self.owner = like.new_zeros(len(self.B), len(weight.sources), 1, requires_grad=False)
        for segment in weight.segments(parallel_state.get_tensor_model_parallel_rank(), self.tp):
            rows = slice(segment.in_shard, segment.in_shard + segment.length) if self.by_rows else slice(None)
            self.owner[rows, list(weight.sources).index(segment.source)] = 1
        linear.register_forward_hook(self._add)

    def spread_b(self) -> Tensor:
        """[outputs, sources x rank], with zeros where a row meets another projection's A."""
        return (self.B[:, None] * self.owner).flatten(1)

    def merged(self, shard: Tensor) -> Tensor:
        """This rank's shard of the projection, with the adapter added."""
        exact = torch.addmm(shard.float(), self.spread_b().float(), self.A.float(), alpha=self.scale)
        for piece in pieces(self.weight_spec, exact, parallel_state.get_tensor_model_parallel_rank(), self.tp):
            piece.view.copy_(round_merged(piece.view, shard.dtype, piece.hf, self.weight_spec.sources[piece.hf.name]))
        return exact.to(shard.dtype)

    def _add(self, linear: Any, given: tuple[Tensor], output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        if not self.enabled:
            return output
        if self.by_rows:  # the norm is fused into these projections, which do not hand over its output
            low = F.linear(rms_norm(given[0], linear.layer_norm_weight, self.settings), self.A)
            low = tensor_parallel.gather_from_sequence_parallel_region(low) if self.tp > 1 else low
        else:
            low = F.linear(given[0], self.A)
            low = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low) if self.tp > 1 else low
        return output[0] + F.linear(low * self.scale, self.spread_b()), output[1]


def _parameter(weight: Weight, like: Tensor, tp: int) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(like.new_zeros(weight.shard_shape(tp)))
    tensor_parallel.set_tensor_model_parallel_attributes(parameter, weight.split is not None, weight.axis, 1)
    # A matrix that every rank holds sees only that rank's tokens, so Megatron must sum its gradient.
    parameter.sequence_parallel = weight.split is None and tp > 1  # type: ignore[attr-defined]
    return parameter


def add_adapters(
    model: torch.nn.Module, weights: dict[str, Weight], train: TrainConfig, settings: TransformerConfig
) -> None:
    """Freezes the model. `weights` are its parameters, by name."""
    model.requires_grad_(False)
    for name, weight in weights.items():
        if adapters_of(weight, train.lora_rank):
            linear = model.get_submodule(name.removesuffix(".weight"))
            linear.lora = Adapter(linear, weight, train, settings)
    if embedding := getattr(model, "embedding", None):
        # A recomputed layer passes no gradient to its adapters unless its input wants one.
        embedding.register_forward_hook(lambda _, __, output: output.detach().requires_grad_(torch.is_grad_enabled()))


@contextmanager
def adapters_off(model: torch.nn.Module) -> Iterator[None]:
    """The model is then the one that training began with."""
    adapters = [module for module in model.modules() if isinstance(module, Adapter)]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True
