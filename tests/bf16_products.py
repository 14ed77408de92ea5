"""On a CPU with no BF16 instructions, torch's product of two BF16 matrices is up to fifty times slower than fp32's.

This stands in for that kernel. Like a GPU's, it sums in fp32 and rounds once.
"""

import warnings

import torch

_LIBRARY = torch.library.Library("aten", "IMPL")


def _mm(left, right):
    if left.dtype == right.dtype == torch.bfloat16:
        return _mm(left.float(), right.float()).bfloat16()
    return torch.mm(left, right, out=left.new_empty(0))  # another overload, which is still torch's own


def install():
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        with warnings.catch_warnings(action="ignore"):
            _LIBRARY.impl("mm", _mm, "CPU")
