"""Plain PyTorch twins of Transformer Engine's layers, with the same parameter names."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerConfig
from torch import Tensor


def _norm_weight(config: TransformerConfig, size: int) -> torch.nn.Parameter:
    weight = torch.nn.Parameter(torch.empty(size, dtype=config.params_dtype))
    weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]  # sums its gradient over ranks
    return weight


def rms_norm(hidden: Tensor, weight: Tensor, config: TransformerConfig) -> Tensor:
    if config.layernorm_zero_centered_gamma:  # in BF16, 1 + weight would lose the weight's last bits
        return F.rms_norm(hidden.float(), weight.shape, 1 + weight.float(), config.layernorm_epsilon).to(hidden.dtype)
    return F.rms_norm(hidden, weight.shape, weight, config.layernorm_epsilon)


class Norm(torch.nn.Module):
    """RMSNorm that allows sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, **_: Any) -> None:
        super().__init__()
        self.config = config
        self.weight = _norm_weight(config, hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.config)


class NormLinear(ColumnParallelLinear):
    """RMSNorm and then a projection, as TE's LayerNormLinear."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layer_norm_weight = _norm_weight(self.config, self.config.hidden_size)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        return super().forward(rms_norm(hidden, self.layer_norm_weight, self.config))


class PackedAttention(torch.nn.Module):
    """Causal attention within each packed sequence. Inputs are [tokens, heads, head size]."""

    def __init__(self, config: TransformerConfig, softmax_scale: float, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale
        self.reach = config.window_size[0] if config.window_size else None  # how far back a token sees

    def forward(self, *inputs: Tensor, packed_seq_params: PackedSeqParams, **_: Any) -> Tensor:
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()
        queries, keys, values = (part.transpose(0, 1)[None].split(lengths, dim=2) for part in inputs[:3])
        return torch.cat([self._attend(*sequence) for sequence in zip(queries, keys, values, strict=True)])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        length, mask = query.shape[2], None
        if self.reach is not None and length > self.reach + 1:
            mask = query.new_ones(length, length, dtype=torch.bool).tril().triu(-self.reach)
        output = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=self.scale, enable_gqa=True
        )
        return output[0].transpose(0, 1)
