"""Repeats work that a lost sampler cut short."""

import logging
from collections.abc import Callable

from megatron_polygrpo.base.errors import RunError, SamplerLost
from megatron_polygrpo.distributed.signals import check_stop

log = logging.getLogger(__name__)


class Recovery:
    """Counts the losses since the last progress, and gives up after `most` of them."""

    def __init__(
        self, most: int, repair: Callable[[], None], agree: Callable[[Callable], object] = lambda f: f()
    ) -> None:
        """`repair` replaces what was lost. Among ranks, `agree` runs an action on one and shares its outcome."""
        self.most = most
        self.repair = repair
        self.agree = agree
        self.losses = 0
        self.is_repaired = True

    def run[T](self, action: Callable[[], T]) -> T:
        while True:
            try:
                if not self.is_repaired:
                    self.repair()
                    self.is_repaired = True
                return action()
            except SamplerLost as error:
                self.is_repaired = False
                self.losses += 1
                self.agree(lambda error=error: self._note(error))

    def note_progress(self) -> None:
        self.losses = 0

    def _note(self, error: SamplerLost) -> None:
        check_stop()  # the signal that stops a job reaches its servers too
        if self.losses > self.most:
            raise RunError(f"{error} Giving up after rollout.max_restarts={self.most}.")
        log.warning("%s Recovering, attempt %d of %d.", error, self.losses, self.most)
