"""Seconds spent in each phase of a step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Each `lap` gives the seconds since the last, by phase."""

    def __init__(self, *phases: str) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float, dict.fromkeys(phases, 0.0))
        self.current = "other"
        self.since = time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A phase inside another stops the outer one's clock."""
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def lap(self) -> dict[str, float]:
        self._switch(self.current)
        lap = {f"seconds/{name}": seconds for name, seconds in self.seconds.items()}
        self.seconds = defaultdict(float, dict.fromkeys(self.seconds, 0.0))
        return {"seconds/step": sum(lap.values()), **lap}

    def _switch(self, name: str) -> str:
        now = time.perf_counter()
        before = self.current
        self.seconds[before] += now - self.since
        self.current = name
        self.since = now
        return before
