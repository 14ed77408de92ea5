"""Keeps the learner's ranks in step. Rank 0, the driver, also talks to the samplers and writes the run's folder."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist

from megatron_polygrpo.base.errors import RunError, Stopped, UserError

# Ranks wait here for whole sampling phases. Dead ranks and hung samplers are noticed by other means.
PATIENCE = timedelta(days=1)
# NCCL's own ten minutes do not cover the slowest node loading 72B while the others wait.
COLLECTIVE_TIMEOUT = timedelta(hours=2)
SHARED = "Raised on every rank."


def join_ranks(device: str) -> None:
    """Joins the group that torchrun's variables describe."""
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT)


class Ranks:
    """Runs an action and shares its outcome, so that every rank returns the same value or raises the same error."""

    def __init__(self) -> None:
        self.group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=PATIENCE))
        self.is_driver = dist.get_rank() == 0
        self.resources = ExitStack()

    def on_rank_0[T](self, action: Callable[..., T], *args: Any) -> T:
        """Every rank calls it. Only rank 0's arguments count."""
        outcome = [_attempt(partial(action, *args)) if self.is_driver else None]
        if dist.get_world_size() > 1:
            dist.broadcast_object_list(outcome, group_src=0, group=self.group)
        return _unwrap(outcome[0])

    def each[T](self, action: Callable[[], T]) -> list[T]:
        outcomes: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(outcomes, _attempt(action), group=self.group)
        return [_unwrap(outcome) for outcome in outcomes]

    def make_on_rank_0[T](self, make: Callable[..., T], *args: Any) -> T:
        """An object for use through `on_rank_0`, which is closed with this one. Other ranks get None."""
        made: list[Any] = []
        self.on_rank_0(lambda: made.append(make(*args)))
        if made and hasattr(made[0], "close"):
            self.resources.callback(made[0].close)
        return cast(T, made[0] if made else None)

    def close(self) -> None:
        self.resources.close()


def _attempt(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except (RunError, UserError, Stopped, OSError) as error:
        return error


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise shared(outcome)
    return outcome


def shared(error: Exception) -> Exception:
    """Marks an error that every rank raises, so that only rank 0 reports it."""
    error.add_note(SHARED)
    return error


def is_shared(error: Exception) -> bool:
    """Then the driver has it too, and reports it."""
    return SHARED in getattr(error, "__notes__", ())
