"""Lets SGLang run on any CPU, with torch's own kernels. It loads only where no GPU is used."""

import gc
import importlib.machinery
import multiprocessing
import os
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn


class AbsentKernels(types.ModuleType):
    """Stands in for sgl_kernel, whose CPU build needs Intel's AMX. Its kernels import, and fail if called."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if not name.endswith("_cpu"):
            raise AttributeError(name)

        def absent(*_: Any, **__: Any) -> NoReturn:
            raise NotImplementedError(f"sgl_kernel.{name} is not available on this CPU")

        return absent


def install() -> None:
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    # SGLang spawns its workers for CUDA's sake, and each then imports everything again.
    set_start_method = multiprocessing.set_start_method
    multiprocessing.set_start_method = lambda method, force=False: set_start_method("fork", force)
    gc.set_threshold(50_000)  # as in our own processes, it shortens the imports

    kernels = AbsentKernels("sgl_kernel")
    kernels.__spec__, kernels.__path__ = importlib.machinery.ModuleSpec("sgl_kernel", None, is_package=True), []
    sys.modules["sgl_kernel"] = kernels

    import torch
    from sglang.srt.configs import update_config

    # A CUDA build names CUDA even where there is none.
    torch.get_device_module = lambda device=None: torch.cpu  # type: ignore[assignment]
    # It would pad the model for the absent kernels. Unpadded, each rank holds what it would on a GPU.
    update_config.adjust_config_with_unaligned_cpu_tp = lambda model_config, *_: model_config
