"""torch.cuda for the pretend GPUs. Work is done as it is queued, so streams and events have nothing to order."""

import time
import uuid
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from simulated_gpu import pinning
from simulated_gpu.cards import CARD, visible_gpus
from simulated_gpu.memory import Usage, parse_device, thread, torch_device, usage


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _index(device: Any) -> int:
    return parse_device("cuda" if device is None else device)


def _usage(device: Any = None) -> Usage:
    return usage[_index(device)]


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.recorded_at = 0.0

    def record(self, stream: Any = None) -> None:
        self.recorded_at = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end.recorded_at - self.recorded_at)

    def query(self) -> bool:
        pinning.synchronize()
        return True

    synchronize, wait = pinning.synchronize, _nothing


class Stream(nullcontext):
    cuda_stream = 0

    def __init__(self, device: Any = None, *_: Any, **__: Any) -> None:
        super().__init__(self)
        self.device = torch_device(_index(device))

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    query, synchronize, wait_stream, wait_event = Event.query, pinning.synchronize, _nothing, _nothing


def set_device(device: Any) -> None:
    if not isinstance(device, int) or device >= 0:
        thread.current_gpu = parse_device(device)


def exchange_device(device: int) -> int:
    previous = thread.current_gpu
    set_device(device)
    return previous if device >= 0 else -1


def get_device_properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(**CARD._asdict(), uuid=uuid.UUID(int=int(visible_gpus()[_index(device)])))


def reset_peak_memory_stats(device: Any = None) -> None:
    used = _usage(device)
    used.peak_allocated, used.peak_reserved = used.allocated, used.reserved


def empty_cache() -> None:
    for used in usage.values():
        if used.reserved > used.allocated:
            pinning.synchronize()  # cudaFree does
        used.reserved = used.allocated


def memory_stats(device: Any = None) -> dict[str, int]:
    used = _usage(device)
    return {
        "allocated_bytes.all.current": used.allocated,
        "allocated_bytes.all.peak": used.peak_allocated,
        "reserved_bytes.all.current": used.reserved,
        "reserved_bytes.all.peak": used.peak_reserved,
    }


def install() -> None:
    streams = [Stream(index) for index in range(len(visible_gpus()))]
    replacements = {
        "is_available": lambda: bool(visible_gpus()),
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: len(visible_gpus()),
        "current_device": lambda: thread.current_gpu,
        "set_device": set_device,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "get_device_properties": get_device_properties,
        "_lazy_init": _nothing,
        "_lazy_call": lambda call, **_: call(),
        "default_generators": tuple(torch.Generator() for _ in streams),
        "Stream": Stream,
        "Event": Event,
        "current_stream": lambda device=None: streams[_index(device)],
        "default_stream": lambda device=None: streams[_index(device)],
        "stream": lambda stream: nullcontext(),
        "set_stream": _nothing,
        "synchronize": pinning.synchronize,
        "cudart": pinning.Runtime,
        "memory_stats": memory_stats,  # memory_allocated, memory_reserved and their peaks read it
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "empty_cache": empty_cache,
        "mem_get_info": lambda device=None: (CARD.total_memory - _usage(device).reserved, CARD.total_memory),
    }
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
        vars(module).update({name: value for name, value in replacements.items() if hasattr(module, name)})
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _nothing
    torch.accelerator.current_stream = replacements["current_stream"]
    torch.accelerator.current_device_index = replacements["current_device"]
    torch.accelerator.synchronize = pinning.synchronize
