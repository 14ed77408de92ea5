"""Sees every torch call: puts its results on a device, and refuses inputs from two, as CUDA does."""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simulated_gpu import pinning
from simulated_gpu.matmul import PRODUCTS
from simulated_gpu.memory import (
    HOST,
    block_of,
    dense_block,
    device_of,
    parse_device,
    place,
    resize_storage,
    tensors_in,
    thread,
    torch_device,
)

# These read no values and make no storage.
UNCHECKED_METHODS = """
    size dim numel nelement stride element_size is_contiguous is_floating_point is_complex storage_offset data_ptr
    __len__ __hash__ requires_grad_ register_hook _has_compatible_shallow_copy_type _is_view
"""
UNCHECKED_ATTRIBUTES = "shape dtype ndim requires_grad grad_fn is_leaf layout is_meta is_sparse nbytes itemsize"
# A view shares its storage, and with it a device.
VIEWS = """
    view view_as transpose t permute squeeze unsqueeze expand expand_as narrow split chunk unbind detach select
    untyped_storage storage _typed_storage set_
"""

Handler = Callable[..., Any]  # given the torch function, and then its arguments
HANDLERS: dict[Any, Handler | None] = {}


class Placement(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        handler = HANDLERS.get(function, compute)
        if handler is None:
            return function(*args, **kwargs) if kwargs else function(*args)
        return handler(function, *args, **kwargs) if kwargs else handler(function, *args)


def compute(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs or "pin_memory" in kwargs:
        return create(function, *args, **kwargs)
    device = common_device(function, (*args, *kwargs.values()) if kwargs else args)
    if device != HOST and function in PRODUCTS:
        return adopt(PRODUCTS[function](function, *args, **kwargs), device)
    return adopt(function(*args, **kwargs), device)


def common_device(function: Any, values: Iterable[Any], device: int | None = None) -> int:
    """Where the tensors among these are. A host scalar may join those on a GPU."""
    found = _scan(function, values, device)
    return HOST if found is None else found


def _scan(function: Any, values: Iterable[Any], device: int | None) -> int | None:
    for value in values:
        if isinstance(value, Tensor):
            block = block_of(value)
            if block is None:
                continue
            if block.emptied and value.numel():
                raise RuntimeError(f"{function.__name__}: illegal memory access; the tensor's storage was freed")
            if block.device == HOST:
                pinning.check_arrived(block)
            if block.device != device and (block.device != HOST or value.dim()):
                if device is not None:
                    raise RuntimeError(
                        f"{function.__name__}: Expected all tensors to be on the same device, but found at least two "
                        f"devices, {torch_device(device)} and {torch_device(block.device)}!"
                    )
                device = block.device
        elif type(value) in (list, tuple):
            device = _scan(function, value, device)
    return device


def adopt(result: Any, device: int) -> Any:
    if isinstance(result, Tensor):
        block = block_of(result, device)
        if block is not None and block.usage and block.size != (size := result.untyped_storage().nbytes()):
            block.resize(size)  # by `resize_` or `out=`
    elif isinstance(result, (list, tuple)):
        for item in result:
            adopt(item, device)
    return result


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


@handles(*torch.utils._device._device_constructors())
def construct(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("device") is None:  # torch.set_default_device's mode lies below this one
        kwargs["device"] = torch.utils._device.CURRENT_DEVICE
    return create(function, *args, **kwargs)


def create(function: Any, /, *args: Any, device: Any = None, pin_memory: bool | None = False, **kwargs: Any) -> Any:
    source = args[0] if args and isinstance(args[0], Tensor) else kwargs.get("out")
    if device is None:
        target = HOST if source is None else device_of(source)
    else:
        target = parse_device(device)
        kwargs["device"] = device if target == HOST else "cpu"
    if pin_memory and target != HOST:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    result = function(*args, **kwargs)
    if function in (torch.as_tensor, torch.asarray):  # these share memory where they can
        shared = device_of(result) if isinstance(args[0], Tensor) and result is args[0] else HOST
        result = result if shared == target else result.clone()
    adopt(result, target)
    if pin_memory:
        dense_block(result).pinned = True
    return result


def view(function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    block_of(tensor)
    return function(tensor, *args, **kwargs)


@handles(Tensor.__getitem__, Tensor.__setitem__)
def index(function: Any, tensor: Tensor, indices: Any, /, *value: Any) -> Any:
    """The host may index a GPU's tensor, but not the reverse."""
    device = device_of(tensor)
    by_tensor = [item for item in tensors_in([indices]) if item.dim()]
    if any(device_of(item) not in (HOST, device) for item in by_tensor):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
    if by_tensor:
        common_device(function, (tensor, *value))
    elif value and isinstance(value[0], Tensor):
        _check_copy(function, tensor, value[0], non_blocking=False)
    return adopt(function(tensor, indices, *value), device)


@handles(Tensor.copy_)
def copy(function: Any, target: Tensor, source: Any, /, non_blocking: bool = False) -> Tensor:
    if isinstance(source, Tensor):
        _check_copy(function, target, source, non_blocking)
    return function(target, source)


@handles(torch._foreach_copy_)
def copy_each(function: Any, targets: list, sources: list, /, non_blocking: bool = False) -> Any:
    for target, source in zip(targets, sources, strict=True):
        _check_copy(function, target, source, non_blocking)
    return function(targets, sources)


def _check_copy(function: Any, target: Tensor, source: Tensor, non_blocking: bool) -> None:
    ends = (target, source)
    on_gpu = [tensor for tensor in ends if device_of(tensor) != HOST]
    for tensor in on_gpu or ends:  # a GPU's copies follow each other in order, so they need no synchronising
        common_device(function, [tensor])
    if on_gpu and device_of(target) == HOST:
        pinning.copied_to_host(target, non_blocking)


def move(tensor: Tensor, device: int, non_blocking: bool = False, copy: bool = False, **options: Any) -> Tensor:
    origin = device_of(tensor)
    if origin != HOST:
        common_device(Tensor.to, [tensor])
    result = adopt(tensor.to(copy=copy or device != origin, **options), device)
    if device == HOST != origin:
        dense_block(result).pinned = non_blocking
        pinning.copied_to_host(result, non_blocking)
    return result


@handles(Tensor.to)
def to(function: Any, tensor: Tensor, /, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if tensor.is_meta or (device is not None and device.type == "meta"):
        return function(tensor, *args, copy=copy, **kwargs)
    if args and isinstance(args[0], Tensor):
        target = device_of(args[0])
    else:
        target = device_of(tensor) if device is None else parse_device(device)
    return move(tensor, target, non_blocking, copy, dtype=dtype, memory_format=memory_format or torch.preserve_format)


@handles(Tensor.cuda)
def cuda(_: Any, tensor: Tensor, /, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    return move(tensor, parse_device("cuda" if device is None else device), non_blocking, **options)


@handles(Tensor.cpu)
def cpu(_: Any, tensor: Tensor, /, **options: Any) -> Tensor:
    return move(tensor, HOST, **options)


@handles(Tensor.type_as)
def type_as(_: Any, tensor: Tensor, other: Tensor, /) -> Tensor:
    return move(tensor, device_of(other), dtype=other.dtype)


@handles(Tensor.type)
def type_of(function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    result = compute(function, tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and device_of(tensor) != HOST else result


@handles(Tensor.pin_memory)
def pin(_: Any, tensor: Tensor, /) -> Tensor:
    if device_of(tensor) != HOST:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if not pinning.is_pinned(tensor):
        tensor = tensor.clone()
        dense_block(tensor, HOST).pinned = True
    return tensor


@handles(Tensor.numpy, Tensor.__array__)
def to_numpy(function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if device_of(tensor) != HOST and not kwargs.get("force"):
        raise TypeError(f"can't convert {torch_device(device_of(tensor))} device type tensor to numpy.")
    return compute(function, tensor, *args, **kwargs)


@handles(Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__, torch.equal)
def read(function: Any, /, *args: Any) -> Any:
    if common_device(function, args) != HOST:
        pinning.synchronize()
    return function(*args)


@handles(inspect.getattr_static(Tensor, "grad").__get__)
def gradient(getter: Any, tensor: Tensor, /) -> Tensor | None:
    return adopt(getter(tensor), device_of(tensor))


@handles(inspect.getattr_static(Tensor, "grad").__set__)
def set_gradient(setter: Any, tensor: Tensor, grad: Tensor | None, /) -> None:
    if grad is not None and device_of(grad) != device_of(tensor):
        raise RuntimeError("attempting to assign a gradient on one device to a tensor on another")
    setter(tensor, grad)


def _answer(on_gpu: Callable[[int], Any]) -> Handler:
    def handler(function: Any, tensor: Tensor, /) -> Any:
        device = device_of(tensor)
        return function(tensor) if device == HOST else on_gpu(device)

    return handler


HANDLERS |= {getattr(Tensor, name, None) or getattr(torch, name): None for name in UNCHECKED_METHODS.split()}
HANDLERS |= {getattr(Tensor, name).__get__: None for name in UNCHECKED_ATTRIBUTES.split()}
HANDLERS |= {getattr(Tensor, name): view for name in VIEWS.split()}
HANDLERS |= {
    torch._C._set_grad_enabled: None,
    Tensor.requires_grad.__set__: None,
    Tensor.data.__set__: None,
    Tensor.data.__get__: view,
    Tensor.device.__get__: _answer(functools.cache(torch_device)),
    Tensor.is_cuda.__get__: _answer(lambda _: True),
    Tensor.is_cpu.__get__: _answer(lambda _: False),
    Tensor.get_device: _answer(lambda device: device),
    Tensor.is_pinned: lambda _, tensor: pinning.is_pinned(tensor),
    Tensor.record_stream: lambda *_: None,
}


def _run_backward(run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
    """The mode is off while it calls `backward`, and the gradients that the engine makes pass it by."""
    with torch._C.DisableTorchFunction():
        device = max(map(device_of, tensors_in(roots)), default=thread.unseen_device)
    outer, thread.unseen_device = thread.unseen_device, device
    try:
        with Placement():
            gradients = run(roots, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            place(tensors_in([gradients]), device)
        return gradients
    finally:
        thread.unseen_device = outer


def install() -> None:
    run_thread = threading.Thread._bootstrap_inner

    def run_thread_placed(self: threading.Thread) -> None:
        with Placement():  # modes are per thread
            run_thread(self)

    threading.Thread._bootstrap_inner = run_thread_placed
    torch.autograd._engine_run_backward = functools.partial(_run_backward, torch.autograd._engine_run_backward)
    torch.UntypedStorage.resize_ = resize_storage
    warnings.filterwarnings("ignore", "TypedStorage", module=__name__)  # the caller's own filter would miss it here
    Placement().__enter__()
