"""The embedded sampler's large fp32 projections on a CPU.

torch's own product repacks the weight in every call, and on AMD's cores uses only half their width. oneDNN's, on a
weight that is packed once, was two to three times as fast.
"""

import torch
from torch import Tensor

LEAST_ELEMENTS = 1 << 16  # below this the call costs more than it saves


class PackedLinear(torch.nn.Module):
    """Keeps the plain weight too, which is the one that is published to and checked."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self.packed: Tensor | None = None
        self.packed_version = -1

    def forward(self, hidden: Tensor) -> Tensor:
        if self.packed_version != self.weight._version:  # torch counts each write to a tensor
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight)
            self.packed_version = self.weight._version
        return torch.ops.mkldnn._linear_pointwise(hidden, self.packed, self.bias, "none", [], "")


def pack_large_projections(model: torch.nn.Module) -> None:
    for name, linear in list(model.named_modules()):
        if isinstance(linear, torch.nn.Linear) and torch.backends.mkldnn.is_available():
            weight = linear.weight
            if weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= LEAST_ELEMENTS:
                model.set_submodule(name, PackedLinear(linear))
