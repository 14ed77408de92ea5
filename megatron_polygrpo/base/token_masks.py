"""Which tokens a constrained response may use next. The samplers, the learner and the reference all ask this.

A token may hold part of a character or of a marker, so the answer depends on what came before: it is an automaton over
bytes. SGLang's servers load this file by path, in their own Python, so it needs nothing but NumPy.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

FREE = 0  # the state of an unconstrained response, which it never leaves
FORBIDDEN = -1
# No probability is left at this logit. Minus infinity would make the entropy NaN.
MASKED_LOGIT = -30_000.0
ROWS_AT_ONCE = 256  # bounds the memory that a mask takes beside the logits


class Constraint(NamedTuple):
    """What binds a response. It stays true as the response's first tokens are added to its prompt."""

    masks: TokenMasks
    state: int  # before the token at `start`
    start: int  # the length of the prompt

    def states(self, response: np.ndarray) -> np.ndarray:
        """The state in which each token of a whole response was chosen."""
        states = [self.state]
        for token in response[:-1].tolist():
            states.append(self.masks.after(states[-1], [token]))
        return np.array(states, np.int32)


def mask_state(constraint: Constraint | None, tokens: np.ndarray) -> int:
    """`tokens` are the prompt and the response so far."""
    return constraint.masks.after(constraint.state, tokens[constraint.start :].tolist()) if constraint else FREE


class TokenMasks:
    """An automaton over bytes, and a vocabulary. A state's mask is worked out when it is first needed."""

    def __init__(
        self, moves: np.ndarray, may_stop: np.ndarray, text: np.ndarray, bounds: np.ndarray, stop_ids: np.ndarray
    ) -> None:
        """`moves` is [states, 256] and `may_stop` [states]. Token n's bytes are `text[bounds[n] : bounds[n + 1]]`."""
        self.moves = moves
        self.may_stop = may_stop
        self.text = text
        self.bounds = bounds
        self.stop_ids = stop_ids
        self._next: dict[tuple[int, int], int] = {}
        self._blocked: dict[tuple[int, int, int, Any], Tensor] = {}

    def __reduce__(self) -> tuple:
        return TokenMasks, self._arrays()

    def save(self, path: Path) -> None:
        np.savez(path, *self._arrays())

    @classmethod
    def load(cls, path: Path) -> TokenMasks:
        with np.load(path) as saved:
            return cls(*saved.values())

    def after(self, state: int, tokens: Iterable[int]) -> int:
        for token in tokens if state != FREE else ():
            if (state, token) not in self._next:
                self._next[state, token] = self._walk(state, token)
            state = self._next[state, token]
        return state

    def allowed(self, state: int) -> np.ndarray:
        """For each token of the vocabulary. One with no text, such as a control token, is allowed only to stop."""
        lengths = np.diff(self.bounds)
        allowed = np.full(len(lengths), state == FREE)
        tokens = np.flatnonzero(lengths)
        states = np.full(len(tokens), state)
        depth = 0
        while len(tokens):
            states = self.moves[states, self.text[self.bounds[tokens] + depth]]
            depth += 1
            is_alive = states != FORBIDDEN
            is_done = lengths[tokens] == depth
            allowed[tokens[is_alive & is_done]] = True
            tokens = tokens[is_alive & ~is_done]
            states = states[is_alive & ~is_done]
        allowed[self.stop_ids] = self.may_stop[state]
        return allowed

    def apply(self, logits: Tensor, states: Sequence[int], first: int = 0) -> None:
        """Masks [rows, tokens] in place, each row by its state. Its columns are the vocabulary from `first` on."""
        import torch

        for start in range(0, len(states), ROWS_AT_ONCE):
            some = states[start : start + ROWS_AT_ONCE]
            if any(state != FREE for state in some):
                blocked = torch.stack([self._blocked_row(state, first, logits) for state in some])
                logits[start : start + ROWS_AT_ONCE].masked_fill_(blocked, MASKED_LOGIT)

    def _blocked_row(self, state: int, first: int, logits: Tensor) -> Tensor:
        import torch

        width = logits.shape[1]
        key = (state, first, width, logits.device)
        if key not in self._blocked:
            allowed = self.allowed(state)[first : first + width]
            blocked = ~np.pad(allowed, (0, width - len(allowed)))
            self._blocked[key] = torch.from_numpy(blocked).to(logits.device)
        return self._blocked[key]

    def _walk(self, state: int, token: int) -> int:
        """A forbidden token, which only a vocabulary with no way on can give, leaves the state as it is."""
        reached = state
        for byte in self.text[self.bounds[token] : self.bounds[token + 1]]:
            if (reached := int(self.moves[reached, byte])) == FORBIDDEN:
                return state
        return reached

    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.moves, self.may_stop, self.text, self.bounds, self.stop_ids
