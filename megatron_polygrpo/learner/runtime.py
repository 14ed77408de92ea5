"""Readies the process for Megatron. Call `prepare` before importing any module that imports it."""

import ctypes
import logging
import os
import warnings
from importlib import metadata
from pathlib import Path

import torch

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.config.cards import precision_problem
from megatron_polygrpo.config.settings import TrainConfig
from megatron_polygrpo.learner import cpu

# By the start of a package's name: the variable by which Transformer Engine finds it, and its folder.
CUDA_PACKAGES = {
    "nvidia-cudnn-cu": ("CUDNN_HOME", "nvidia/cudnn"),
    "nvidia-cuda-nvrtc": ("NVRTC_HOME", "nvidia/cu13"),
    "nvidia-curand": ("CURAND_HOME", "nvidia/cu13"),
}


def prepare(device: str, train: TrainConfig) -> None:
    warnings.filterwarnings("ignore", module=r"megatron\..*|transformer_engine\..*")
    warnings.filterwarnings("ignore", category=SyntaxWarning, module=r".*/(megatron|transformer_engine)/")
    warnings.filterwarnings("ignore", message=".*was called without `pg_collection`")
    for noisy in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    if device == "cpu":
        cpu.install()
        return
    if problem := precision_problem(train, torch.cuda.get_device_name(), torch.cuda.get_device_capability()):
        raise UserError(problem)
    for backend in ("FLASH", "FUSED", "UNFUSED"):  # Megatron sets these itself, and refuses an image's own values
        os.environ.pop(f"NVTE_{backend}_ATTN", None)
    load_transformer_engine()


def load_cuda_libraries() -> None:
    """Makes Transformer Engine use the libraries that came with torch, whatever toolkit the machine has.

    It would take the system's first. With two cuDNNs it loses its fused attention, and with a toolkit it does not load
    the parts of torch's cuDNN.
    """
    for package in metadata.distributions():
        for prefix, (variable, folder) in CUDA_PACKAGES.items():
            if package.name.startswith(prefix):
                os.environ[variable] = str(package.locate_file(folder))
        if package.name.startswith("nvidia-cudnn-cu"):
            for part in sorted(Path(os.environ["CUDNN_HOME"]).glob("lib/libcudnn*.so.9")):
                ctypes.CDLL(part, ctypes.RTLD_GLOBAL)


def load_transformer_engine() -> None:
    try:
        load_cuda_libraries()
        import transformer_engine.pytorch  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        raise UserError(
            f"Training on a GPU needs Transformer Engine, which did not load: {error}. "
            "Put `tools/env --gpu` before the command to install it, or set run.device=cpu."
        ) from None
