"""The embedded sampler's attention. Transformers' own cache shares nothing, and is copied at every token.

Keys and values are [layer, 2, row, key head, token, head_dim].
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_polygrpo.base.prefix_tree import PrefixTree, common_length

TILE_TOKENS = 128  # a tile's tokens are compared with all that any of them sees, so small tiles waste less
SHARING_TOKENS = 512  # a shared prefix takes an attention call of its own, which costs as much as reading this many


class Prefill:
    """Attention for one stretch of a tree's tokens. It writes their keys and values to `held`, a single row."""

    def __init__(self, tree: PrefixTree, held: Tensor, start: int, stop: int) -> None:
        self.tree = tree
        self.held = held
        self.span = slice(start, stop)
        self.tiles: dict[int | None, list[tuple[Tensor, Tensor]]] = {}  # by window: each tile's keys and bias

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        held = self.held[layer]
        held[0, :, :, self.span], held[1, :, :, self.span] = key, value
        if window not in self.tiles:
            starts = range(self.span.start, self.span.stop, TILE_TOKENS)
            self.tiles[window] = [self._tile(start, window) for start in starts]
        outputs = []
        for queries, (keys, bias) in zip(query.split(TILE_TOKENS, 2), self.tiles[window], strict=True):
            seen = held.index_select(3, keys)
            outputs.append(
                F.scaled_dot_product_attention(queries, seen[0], seen[1], bias, scale=scale, enable_gqa=True)
            )
        return torch.cat(outputs, 2).transpose(1, 2)

    def _tile(self, start: int, window: int | None) -> tuple[Tensor, Tensor]:
        stop = min(start + TILE_TOKENS, self.span.stop)
        keys, visible = self.tree.visible(start, stop)
        if window:
            visible &= self.tree.positions[start:stop, None] - self.tree.positions[keys] < window
            keys, visible = keys[visible.any(0)], visible[:, visible.any(0)]
        return torch.as_tensor(keys, device=self.held.device), _bias(visible, self.held).contiguous()


class SharedPrefixes:
    """Prefixes that are held once, and that several responses attend to."""

    def __init__(self, held: Tensor, prefixes: list[np.ndarray], owners: np.ndarray) -> None:
        """`prefixes` are places in `held`, and `owners` says which of them each response has."""
        self.cache, self.bias = _gather(held, prefixes, room=0)
        self.assign(owners)

    def assign(self, owners: np.ndarray) -> None:
        """Seats the responses by prefix, in equal numbers, and drops the prefixes that none has any more."""
        used, self.owners = np.unique(owners, return_inverse=True)
        if len(used) < self.cache.shape[2]:
            self.cache, self.bias = self.cache[:, :, used.tolist()], self.bias[used.tolist()]
            padding = int((self.bias == 0).flatten(0, 2).any(0).int().argmax())
            self.cache, self.bias = self.cache[..., padding:, :], self.bias[..., padding:]
        members = [np.flatnonzero(self.owners == owner) for owner in range(len(used))]
        seats = np.concatenate([np.resize(rows, max(map(len, members))) for rows in members])
        self.seats = torch.from_numpy(seats)  # the response in each; spare seats repeat some
        self.seat_of = torch.from_numpy(np.unique(seats, return_index=True)[1])

    def attend(self, layer: int, query: Tensor, scale: float) -> list[Tensor]:
        keys, values = self.cache[layer]
        seated = query.index_select(0, self.seats).view(len(keys), -1, *query.shape[2:])
        parts = _attend_in_part(seated, keys, values, self.bias, scale)
        return [part.reshape(-1, *query.shape[1:3], part.shape[3]).index_select(0, self.seat_of) for part in parts]


class DecodingCache:
    """Attention for each response's next token, over the batch's prefix, its group's, and a row of its own."""

    def __init__(self, held: Tensor, groups: Sequence[Sequence[np.ndarray]], room: int, window: float) -> None:
        """`groups` has each prompt's places in `held`, `room` is for the tokens to come, and `window` is the least."""
        self.shared: list[SharedPrefixes] = []
        rest = [places for group in groups for places in group]
        slides = max(map(len, rest)) + room > window  # then each response sees another part of a prefix
        for sizes in () if slides else ([len(rest)], [len(group) for group in groups]):
            owners = np.repeat(np.arange(len(sizes)), sizes)
            members = [rest[end - size : end] for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
            prefixes = [rows[0][: common_length(rows)] for rows in members]
            saved = sum(len(prefix) * (size - 1) for prefix, size in zip(prefixes, sizes, strict=True))
            if held.device.type == "cpu" and saved >= SHARING_TOKENS:  # a GPU waits on launches, not on memory
                self.shared.append(SharedPrefixes(held, prefixes, owners))
                rest = [places[len(prefixes[owner]) :] for places, owner in zip(rest, owners, strict=True)]
        self.cache, self.bias = _gather(held, rest, room)
        self.lengths = np.array([len(places) for places in rest])
        self.start, self.stop = 0, int(self.lengths.max())  # the columns in use; the next token's is `stop`
        self.first_new = self.stop

    def keep(self, rows: list[int]) -> None:
        """Row n becomes what row `rows[n]` was. A row may only move to one that is not kept."""
        for target, source in enumerate(rows):
            if target != source:
                columns = slice(self.start, self.stop)
                self.cache[:, :, target, :, columns] = self.cache[:, :, source, :, columns]
        self.cache, self.bias, self.lengths = self.cache[:, :, : len(rows)], self.bias[rows], self.lengths[rows]
        self.start = self.first_new - int(self.lengths.max())
        for prefixes in self.shared:
            prefixes.assign(prefixes.owners[rows])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        self.stop += layer == 0
        columns = slice(max(self.start, self.stop - window) if window else self.start, self.stop)
        keys, values = self.cache[layer, :, :, :, columns]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        bias, shape = self.bias[..., columns], (len(key), 1, -1, key.shape[3])
        # The query heads that share a key head stand in for a sequence, so the keys need no repeating.
        query = query.reshape(*key.shape[:2], -1, key.shape[3])
        if not self.shared:
            return F.scaled_dot_product_attention(query, keys, values, bias, scale=scale).reshape(shape)
        query = query.transpose(1, 2).contiguous()
        output, mass = _attend_in_part(query, keys, values, bias, scale)
        for prefixes in self.shared:
            part, its_mass = prefixes.attend(layer, query, scale)
            mass = torch.logaddexp(mass, its_mass)
            output = output.float().lerp(part.float(), (its_mass - mass).exp())
        return output.to(query.dtype).transpose(1, 2).reshape(shape)


def _attend_in_part(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp by which parts are merged, which torch's public function does not return.

    The query and both results are [row, query, key head, value].
    """
    attend = torch._scaled_dot_product_flash_attention_for_cpu
    output, mass = attend(query.transpose(1, 2), keys, values, attn_mask=bias, scale=scale)
    return output.transpose(1, 2), mass.transpose(1, 2).unsqueeze(3)


def _gather(held: Tensor, rows: list[np.ndarray], room: int) -> tuple[Tensor, Tensor]:
    """A cache of these places with its bias. Rows are padded in front, so `room` is written before it is ever read."""
    width = max(map(len, rows))
    cache = held.new_empty(*held.shape[:2], len(rows), held.shape[3], width + room, held.shape[5])
    visible = np.ones((len(rows), 1, 1, width + room), bool)
    for row, places in enumerate(rows):
        padding = width - len(places)
        cache[:, :, row, :, :padding], visible[row, ..., :padding] = 0, False
        cache[:, :, row, :, padding:width] = held[:, :, 0].index_select(3, torch.as_tensor(places, device=held.device))
    return cache, _bias(visible, held)


def _bias(visible: np.ndarray, like: Tensor) -> Tensor:
    """Finite, so that an empty prefix gets no weight and no NaN."""
    return torch.as_tensor(np.where(visible, 0.0, -1e30), dtype=like.dtype, device=like.device)
