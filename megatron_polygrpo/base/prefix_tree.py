"""Sequences of tokens as one sequence in which each distinct prefix comes once."""

from collections.abc import Sequence

import numpy as np


def common_length(sequences: Sequence[np.ndarray]) -> int:
    """How many first tokens are the same in all."""
    first = sequences[0]
    length = min(map(len, sequences))
    for other in sequences[1:]:
        differing = np.flatnonzero(first[:length] != other[:length])
        length = int(differing[0]) if len(differing) else length
    return length


def prefix_order(tokens: np.ndarray) -> bytes:
    """A sort key that puts sequences with a common prefix side by side."""
    return tokens.astype(">u4").tobytes()


class PrefixTree:
    """The tokens are in depth-first order, so those that follow a token in some sequence lie together after it."""

    def __init__(self, sequences: Sequence[np.ndarray]) -> None:
        tokens, positions, ends = np.zeros((3, sum(map(len, sequences))), np.int64)
        self.places = [np.zeros(0, np.int64)] * len(sequences)  # where each sequence's tokens are
        size = 0
        before = None
        for index in sorted(range(len(sequences)), key=lambda index: prefix_order(sequences[index])):
            sequence = sequences[index]
            shared = 0 if before is None else common_length([sequences[before], sequence])
            new = np.arange(size, size + len(sequence) - shared)
            tokens[new] = sequence[shared:]
            positions[new] = np.arange(shared, len(sequence))
            self.places[index] = np.concatenate([self.places[before or 0][:shared], new])
            size += len(new)
            ends[self.places[index]] = size
            before = index
        self.tokens = tokens[:size]
        self.positions = positions[:size]
        self.ends = ends[:size]

    def visible(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The places that the tokens from `start` to `stop` attend to, and a mask [token, place] of who sees which."""
        keys = np.flatnonzero(self.ends[:stop] > start)
        queries = np.arange(start, stop)[:, None]
        return keys, (keys <= queries) & (queries < self.ends[keys])
