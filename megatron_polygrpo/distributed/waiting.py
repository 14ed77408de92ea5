"""Waiting that a stop signal can end."""

import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait

from megatron_polygrpo.distributed.signals import check_stop

POLL_SECONDS = 0.2


def wait_until(
    condition: Callable[[], object], seconds: float = math.inf, pause: Callable[[float], object] = time.sleep
) -> bool:
    """Whether the condition came true in time. `pause` may return early when there is news."""
    deadline = time.monotonic() + seconds
    while not condition():
        check_stop()
        if time.monotonic() > deadline:
            return False
        pause(POLL_SECONDS)
    return True


def wait_for_any[T](futures: Collection[Future[T]], seconds: float = math.inf) -> set[Future[T]]:
    """Those that are done, once one is or the time is up."""
    wait_until(lambda: any(map(Future.done, futures)), seconds, lambda most: wait(futures, most, FIRST_COMPLETED))
    return set(filter(Future.done, futures))
