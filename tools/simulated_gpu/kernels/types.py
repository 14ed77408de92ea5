"""The extension's enumerations and version numbers."""

from enum import IntEnum
from types import SimpleNamespace
from typing import Any

import torch

__all__ = ["DType", "FP8BwdTensors", "FP8FwdTensors", "FP8TensorMeta", "get_cublasLt_version", "get_cudnn_version"]


def _enumeration(name: str, members: str | list[str]) -> Any:
    return IntEnum(name, members, start=0)


DType = _enumeration(
    "DType", "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3"
)
FP8FwdTensors = _enumeration("FP8FwdTensors", [f"GEMM{n}_{x}" for n in "123" for x in ("INPUT", "WEIGHT", "OUTPUT")])
FP8BwdTensors = _enumeration("FP8BwdTensors", [f"GRAD_{x}{n}" for n in "123" for x in ("OUTPUT", "INPUT")])
FP8TensorMeta = SimpleNamespace

_TORCH_DTYPES = {
    DType.kFloat32: torch.float32,
    DType.kFloat16: torch.float16,
    DType.kBFloat16: torch.bfloat16,
    DType.kFloat8E4M3: torch.float8_e4m3fn,
    DType.kFloat8E5M2: torch.float8_e5m2,
}


def torch_dtype(dtype: int) -> torch.dtype:
    return _TORCH_DTYPES[DType(int(dtype))]


def get_cudnn_version() -> int:
    return 91900  # what torch 2.11 ships


def get_cublasLt_version() -> int:
    return 130200  # the oldest that Transformer Engine 2.21's wheel loads with
