"""What every stand-in kernel shares."""

import functools
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

import torch

from simulated_gpu.memory import dense_block, place, tensors_in, thread, torch_device


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(f"Simulated kernel: {message}")


def require_contiguous(*tensors: torch.Tensor) -> None:
    """The real kernel is given only an address and a shape, and would read the wrong values."""
    require(all(tensor.is_contiguous() for tensor in tensors), "a tensor is not contiguous")


def takes(names: Sequence[str]) -> Callable[[Any], Any]:
    """Declares what a function's `*args` are, so that they can be checked against the real binding's."""

    def declare(function: Any) -> Any:
        function.__signature__ = Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in names])
        return function

    return declare


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its inputs must be on the current GPU, and its outputs are put there. Its temporaries are not counted."""

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            gpu = thread.current_gpu
            for tensor in tensors_in((*args, *kwargs.values())):
                block = dense_block(tensor)
                if tensor.numel() and (block.device != gpu or block.emptied):
                    problem = "whose storage was freed" if block.emptied else f"on {torch_device(block.device)}"
                    raise RuntimeError(f"Simulated kernel: {function.__name__} on cuda:{gpu} got a tensor {problem}")
            result = function(*args, **kwargs)
            place(tensors_in([result]), gpu)
            return result

    return launch
