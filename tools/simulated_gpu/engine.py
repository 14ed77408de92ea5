"""Lets Transformer Engine's own Python load, with the stand-ins in place of its compiled extension."""

import os
import sys
from types import ModuleType
from typing import Any

from simulated_gpu.imports import after_import, before_import

EXTENSION = "transformer_engine_torch"


class Unwritten(type):
    """Any name that has no stand-in. It serves as an enumeration or in an annotation, and is an error to call."""

    def __getattr__(cls, name: str) -> int:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))
        return getattr(cls, name)

    def __call__(cls, *_: Any, **__: Any) -> None:
        raise NotImplementedError(f"The simulated GPU has no stand-in for {EXTENSION}.{cls.__name__}.")


def _unwritten(name: str) -> Unwritten:
    if name.startswith("__"):
        raise AttributeError(name)
    return vars(sys.modules[EXTENSION]).setdefault(name, Unwritten(name, (), {}))


def _provide_extension() -> None:
    from simulated_gpu.kernels import attention, gemm, norm, optimizer, quantization, rope, types

    extension = sys.modules[EXTENSION] = ModuleType(EXTENSION)
    for part in (attention, gemm, norm, optimizer, quantization, rope, types):
        vars(extension).update({name: getattr(part, name) for name in part.__all__})
    extension.__getattr__ = _unwritten
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # then it loads no library


def _skip_loading() -> None:
    del os.environ["NVTE_PROJECT_BUILDING"]
    sys.modules["transformer_engine.common"].load_framework_extension = lambda framework: None


def _complete_star_import() -> None:
    sys.modules["transformer_engine.pytorch.cpp_extensions"].__getattr__ = _unwritten


def _skip_triton() -> None:
    sys.modules["megatron.core.fusions.fused_bias_swiglu"].HAVE_TRITON = False  # it has the same sums in torch


def _skip_embedding_kernel() -> None:
    sys.modules["megatron.core.fusions.fused_embedding_wgrad"].HAVE_TRITON = False


def install() -> None:
    before_import("transformer_engine.common", _provide_extension)
    after_import("transformer_engine.common", _skip_loading)
    after_import("transformer_engine.pytorch.cpp_extensions", _complete_star_import)
    after_import("megatron.core.fusions.fused_bias_swiglu", _skip_triton)
    after_import("megatron.core.fusions.fused_embedding_wgrad", _skip_embedding_kernel)
