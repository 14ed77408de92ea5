"""NCCL groups that run on gloo, and still refuse what NCCL refuses."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from simulated_gpu.memory import HOST, dense_block, tensors_in

POINT_TO_POINT = ("send", "recv")
# NCCL looks only at the sizes of these ones' tensors, and gloo at their shapes.
FLAT = (
    *("all_gather_single", "all_gather_single_coalesced", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("_allgather_base", "_reduce_scatter_base", "allgather_into_tensor_coalesced", "reduce_scatter_tensor_coalesced"),
)
OTHERS = (
    *("allreduce", "allreduce_coalesced", "broadcast", "allgather", "reduce", "reduce_scatter", "gather", "scatter"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
)
COLLECTIVES = (*POINT_TO_POINT, *FLAT, *OTHERS)
# Any other method of a group that takes tensors is a collective that nothing here checks.
TAKES_TENSORS = re.compile(r"\w+\(self: .*\bTensor\b")

_coalescing: dict[dist.ProcessGroup, Any] = {}


class Works(list):
    def wait(self) -> bool:
        while self:
            self.pop(0).wait()
        return True


def is_nccl(group: Any) -> bool:
    return isinstance(group, ProcessGroupNCCL) or c10d._world.pg_map.get(group, [None])[0] == "nccl"


def _check(name: str, args: tuple) -> None:
    for tensor in tensors_in(args):
        block = dense_block(tensor)
        if block.device == HOST:
            raise RuntimeError(f"{name}: No backend type associated with device type cpu (this is an NCCL group)")
        if block.emptied:
            raise RuntimeError(f"{name}: illegal memory access; the tensor's storage was freed")
    # Lists of lists are staged through a buffer, and may be strided.
    direct = [item for arg in args for item in (arg if isinstance(arg, list) else [arg]) if isinstance(item, Tensor)]
    if not all(tensor.is_contiguous() for tensor in direct):
        raise ValueError(f"{name}: Tensors must be contiguous")


def _flat(value: Any) -> Any:
    if isinstance(value, list):
        return [_flat(item) for item in value]
    return value.detach().view(-1) if isinstance(value, Tensor) else value


def _checked(name: str, collective: Callable[..., Any]) -> Callable[..., Any]:
    def run(group: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if is_nccl(group):
                _check(name, args)
                args = tuple(map(_flat, args)) if name in FLAT else args
            work = collective(group, *args, **kwargs)
        if group in _coalescing:
            _coalescing[group].append(work)
        return work

    return run


def _refused(name: str, collective: Callable[..., Any]) -> Callable[..., Any]:
    def run(group: Any, *args: Any, **kwargs: Any) -> Any:
        if is_nccl(group):
            raise NotImplementedError(f"The simulated GPU does not know the collective {name}.")
        return collective(group, *args, **kwargs)

    return run


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """For those who make a group by hand."""

    Options = dist.ProcessGroupNCCL.Options
    NCCLConfig = dist.ProcessGroupNCCL.NCCLConfig

    def __init__(self, store: dist.Store, rank: int, size: int, options: Any = None) -> None:
        timeout: Any = getattr(options, "_timeout", options) or c10d.default_pg_nccl_timeout
        super().__init__(store, rank, size, timeout)


def make_groups_on_gloo() -> None:
    create = c10d._new_process_group_helper

    @functools.wraps(create)
    def create_on_gloo(*args: Any, **kwargs: Any) -> Any:
        options = inspect.signature(create).bind(*args, **kwargs).arguments
        if "nccl" not in options["backend"]:
            return create(**options)
        # With CUDA first, the ranks meet under the same keys in the store as NCCL's would.
        on_gloo: dict[str, Any] = {
            "backend": dist.Backend("cuda:gloo,cpu:gloo"),
            "backend_options": None,
            "device_id": None,
        }
        group, store = create(**options | on_gloo)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = (options["backend"], store)
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        return group, store

    c10d._new_process_group_helper = create_on_gloo


def install() -> None:
    make_groups_on_gloo()
    for owner in (dist.ProcessGroup, ProcessGroupNCCL):
        for name, method in inspect.getmembers(owner, callable):
            if name in COLLECTIVES:
                setattr(owner, name, _checked(name, method))
            elif TAKES_TENSORS.search(method.__doc__ or ""):
                setattr(owner, name, _refused(name, method))
    dist.ProcessGroupNCCL = ProcessGroupNCCL  # type: ignore[misc]
    barrier = dist.ProcessGroup.barrier

    def barrier_on_host(group: dist.ProcessGroup, opts: Any = None) -> Any:
        on_host = c10d.BarrierOptions()
        on_host.device = torch.device("cpu")
        return barrier(group, on_host)

    dist.ProcessGroup.barrier = barrier_on_host
    dist.ProcessGroup._start_coalescing = lambda group, device: _coalescing.update({group: Works()})
    dist.ProcessGroup._end_coalescing = lambda group, device: _coalescing.pop(group)
    c10d._get_object_coll_device = lambda group=None: "cuda" if is_nccl(group or dist.group.WORLD) else "cpu"
