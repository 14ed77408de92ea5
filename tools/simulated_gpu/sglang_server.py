"""An SGLang server that is asked for a GPU runs on the CPU instead, and keeps the GPU's rules for sleeping."""

import argparse
import functools
import importlib.machinery
import os
import sys
from types import ModuleType
from typing import Any

from simulated_gpu.cards import visible_gpus
from simulated_gpu.imports import after_import

MEMORY_SAVER = "SIMULATED_GPU_MEMORY_SAVER"  # tells the server's workers that it was asked for


def is_this_process() -> bool:
    return os.environ.get("SGLANG_USE_CPU_ENGINE") == "1" or _is_launcher()


def _is_launcher() -> bool:
    return any(argument.split("=")[0] == "--model-path" for argument in sys.argv)


@functools.cache
def move_to_cpu() -> None:
    if _is_launcher():
        _translate_arguments()
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", TORCHDYNAMO_DISABLE="1")
    sys.modules["sgl_kernel"] = _absent_kernels()
    after_import("torch", _adapt_torch)
    after_import("sglang.srt.configs.update_config", _shard_as_on_a_gpu)
    if MEMORY_SAVER in os.environ:
        after_import("sglang.srt.model_executor.model_runner", _refuse_work_while_asleep)


def _translate_arguments() -> None:
    """The GPU's flags stay on the line, so that SGLang still parses them, and the CPU's follow to override them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tp-size", "--tp", type=int, default=1)
    parser.add_argument("--base-gpu-id", type=int, default=0)
    parser.add_argument("--context-length", type=int, default=4096)
    asked, _ = parser.parse_known_args()
    if asked.device == "cpu":
        return
    if asked.base_gpu_id + asked.tp_size > len(visible_gpus()):
        _fail("CUDA error: invalid device ordinal")
    if "--enable-memory-saver" in sys.argv:
        allocator = "".join(os.environ.get(name, "") for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
        if "expandable_segments:True" in allocator:
            _fail("TorchMemorySaver is disabled for the current process because expandable_segments is not supported")
        sys.argv.remove("--enable-memory-saver")
        os.environ[MEMORY_SAVER] = "1"
    sys.argv += ["--device=cpu", "--base-gpu-id=0", "--attention-backend=torch_native", "--sampling-backend=pytorch"]
    sys.argv += ["--mem-fraction-static=0.5", f"--max-total-tokens={max(2 * asked.context_length, 32768)}"]
    sys.argv += ["--disable-overlap-schedule", "--sleep-on-idle"]
    if asked.tp_size > 1:  # else it wants a NUMA node for each rank, and tries the NCCL that comes with torch
        cores = ",".join(map(str, os.sched_getaffinity(0)))
        os.environ.update(SGLANG_CPU_OMP_THREADS_BIND="|".join([cores] * asked.tp_size), SGLANG_NCCL_SO_PATH=os.devnull)


def _fail(message: str) -> None:
    print(f"RuntimeError: {message}", file=sys.stderr, flush=True)
    os._exit(1)  # Python reports an exception in sitecustomize and carries on


def _absent_kernels() -> ModuleType:
    """SGLang imports its CPU kernels, which need Intel's AMX, and calls them only where there is AMX."""

    def find(name: str) -> Any:
        if not name.endswith("_cpu"):
            raise AttributeError(name)

        def absent(*_: Any, **__: Any) -> None:
            raise NotImplementedError(f"The simulated GPU has no stand-in for sgl_kernel.{name}.")

        return absent

    kernels = ModuleType("sgl_kernel")
    kernels.__spec__ = importlib.machinery.ModuleSpec("sgl_kernel", None, is_package=True)
    kernels.__path__, kernels.__getattr__ = [], find
    return kernels


def _adapt_torch() -> None:
    import torch

    from simulated_gpu import ipc, nccl

    torch.get_device_module = lambda device=None: torch.cpu
    ipc.accept_handles()
    nccl.make_groups_on_gloo()


def _shard_as_on_a_gpu() -> None:
    sys.modules["sglang.srt.configs.update_config"].adjust_config_with_unaligned_cpu_tp = lambda config, *_: config


def _refuse_work_while_asleep() -> None:
    from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterNoop as Saver

    runner = sys.modules["sglang.srt.model_executor.model_runner"].ModelRunner
    forward = runner.forward
    released: set[str] = set()

    @functools.wraps(forward)
    def forward_if_awake(*args: Any, **kwargs: Any) -> Any:
        if released:
            raise RuntimeError(f"CUDA error: illegal memory access; the server has released {sorted(released)}")
        return forward(*args, **kwargs)

    Saver.pause = lambda _, tag: released.add(tag)
    Saver.resume = lambda _, tag: released.discard(tag)
    runner.forward = forward_if_awake
