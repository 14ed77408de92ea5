"""Cuts a rank's shard, or the flat stretch of it that one optimizer holds, into boxes of the whole parameter."""

from collections.abc import Iterator
from operator import sub
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_polygrpo.models.weight_map import Weight


class Box(NamedTuple):
    """A rectangle of a named tensor."""

    name: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))

    def intersection(self, other: Box) -> Box | None:
        starts = tuple(map(max, self.offset, other.offset, strict=True))
        ends = [min(mine.stop, theirs.stop) for mine, theirs in zip(self.slices, other.slices, strict=True)]
        shape = tuple(map(sub, ends, starts, strict=True))
        return Box(self.name, starts, shape) if min(shape) > 0 else None

    def within(self, outer: Box) -> tuple[slice, ...]:
        """Where it lies in a tensor that holds just `outer`."""
        return self._replace(offset=tuple(map(sub, self.offset, outer.offset, strict=True))).slices


class Piece(NamedTuple):
    """Some of a rank's values, and where they lie in Megatron's tensor and in Hugging Face's."""

    view: Tensor  # into the rank's own memory
    megatron: Box
    hf: Box


class WeightSource(Protocol):
    """A Hugging Face folder or a checkpoint."""

    def fill(self, piece: Piece) -> None: ...

    def verify(self) -> None:
        """Raises if anything that was filled came from a damaged file."""


def pieces(weight: Weight, values: Tensor, rank: int = 0, tp: int = 1, start: int = 0) -> Iterator[Piece]:
    """`values` are the shard's elements from `start` on, in row-major order."""
    axis = weight.axis
    for corner, block in _rectangles(values.detach().view(-1), start, weight.shard_shape(tp)):
        for segment in weight.segments(rank, tp):
            low = max(corner[axis], segment.in_shard)
            high = min(corner[axis] + block.shape[axis], segment.in_shard + segment.length)
            if low < high:
                view = block.narrow(axis, low - corner[axis], high - low)
                megatron, hf = (
                    Box(name, (*corner[:axis], base + low - segment.in_shard, *corner[axis + 1 :]), tuple(view.shape))
                    for name, base in ((weight.name, segment.in_whole), (segment.source, segment.in_source))
                )
                yield Piece(view, megatron, hf)


def layout(weight: Weight) -> Iterator[Piece]:
    """The boxes of a whole weight, with no memory behind them."""
    return pieces(weight, torch.empty(weight.shape, device="meta"))


def read_tensor(source: WeightSource, weight: Weight, name: str, dtype: torch.dtype) -> Tensor:
    """One of a weight's Hugging Face tensors, whole."""
    tensor = torch.empty(weight.sources[name], dtype=dtype)
    for piece in layout(weight):
        if piece.hf.name == name:
            source.fill(piece._replace(view=tensor[piece.hf.slices]))
    return tensor


def _rectangles(flat: Tensor, start: int, shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """A flat stretch of a matrix is the end of a row, some whole rows and the start of another."""
    if len(shape) == 1:
        yield (start,), flat
        return
    width = shape[1]
    while len(flat):
        row, column = divmod(start, width)
        rows, columns = (
            (1, min(width - column, len(flat))) if column or len(flat) < width else (len(flat) // width, width)
        )
        yield (row, column), flat[: rows * columns].view(rows, columns)
        flat, start = flat[rows * columns :], start + rows * columns


def buckets(sizes: dict[str, int], limit: int) -> list[list[str]]:
    """The names in order, cut into runs of at most `limit` bytes or of one tensor."""
    runs: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            runs.append([])
            room = limit
        runs[-1].append(name)
        room -= size
    return runs
