"""Packs whole groups into micro-batches of nearly equal size, with each shared prefix in them once."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_polygrpo.algorithm.loss import LossInputs, token_weight
from megatron_polygrpo.base.prefix_tree import PrefixTree, common_length, prefix_order
from megatron_polygrpo.base.records import Sample
from megatron_polygrpo.base.token_masks import FREE
from megatron_polygrpo.config.settings import MethodConfig
from megatron_polygrpo.learner.limits import MAX_REPEATS

WORTH_SHARING = 1.02  # whole groups make bins less even, which a smaller saving would not repay


@dataclass
class MicroBatch:
    """Several samples, packed for one pass through the model."""

    members: list[int]  # the samples packed here
    tokens: Tensor  # [rows], one for each distinct prefix, and padding
    boundaries: Tensor  # [sequences + 1], of the whole sequences laid end to end; padding is a sequence of its own
    longest: int
    repeat: Tensor | None  # for each token of the whole sequences, its row; None where nothing is shared
    first: Tensor | None  # [rows], where in the whole sequences each row first stands
    # The rest have one entry for each response token.
    positions: Tensor  # the row that predicts it
    targets: Tensor
    member: Tensor  # an index into `members`
    response_share: Tensor  # 1 over its response's length
    fresh_share: Tensor  # 1 over the number of its tokens that the newest weights wrote; 0 for the others
    sample_weight: Tensor
    loss_inputs: LossInputs
    mask_states: list[int]  # empty where no response is constrained


def input_tokens(sample: Sample) -> np.ndarray:
    return np.concatenate([sample.prompt, sample.response[:-1]])


def plan_micro_batches(samples: Sequence[Sample], budget: int, multiple: int, alignment: int) -> list[list[int]]:
    """The samples' indices in bins, as `balance` makes them. `budget` counts rows, so a shared prefix once."""
    sequences = [input_tokens(sample) for sample in samples]
    # What every sequence begins with, such as the system turn, is in each bin once.
    common = common_length(sequences) if sequences else 0
    room = max(1, budget - common)

    def cost(run: list[int]) -> int:
        whole = sum(len(sequences[index]) for index in run)
        repeated = common + sum(common_length([sequences[a], sequences[b]]) for a, b in itertools.pairwise(run))
        return max(whole - repeated, math.ceil(whole * room / (MAX_REPEATS * budget)))

    def halved(run: list[int]) -> list[list[int]]:
        """A group stays whole unless it is too large, or is large and shares too little for that to pay."""
        head, tail = run[: len(run) // 2], run[len(run) // 2 :]
        if not head or (size := cost(run)) <= room / 4:
            return [run]
        pays = cost(head) + cost(tail) > WORTH_SHARING * size
        return [run] if size <= room and pays else halved(head) + halved(tail)

    order = sorted(range(len(samples)), key=lambda index: (samples[index].group, prefix_order(sequences[index])))
    groups = itertools.groupby(order, lambda index: samples[index].group)
    runs = [run for _, group in groups for run in halved(list(group))]
    costs = [cost(run) for run in runs]
    bins = balance(costs, room, multiple)
    fill_padding(bins, costs, alignment, common)
    return [[index for run in members for index in runs[run]] for members in bins]


def balance(lengths: Sequence[int], budget: int, multiple: int) -> list[list[int]]:
    """Indices in bins, whose count is a positive multiple of `multiple`. Only a lone item exceeds the budget."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    count = max(1, math.ceil(sum(min(length, budget) for length in lengths) / budget))
    while True:
        count = math.ceil(count / multiple) * multiple
        bins: list[list[int]] = [[] for _ in range(count)]
        loads = [(0, number) for number in range(count)]
        for index in longest_first:
            load, number = loads[0]
            if load and load + lengths[index] > budget:
                break
            bins[number].append(index)
            heapq.heapreplace(loads, (load + lengths[index], number))
        else:
            return bins
        count += max(1, count // 16)


def fill_padding(bins: list[list[int]], lengths: Sequence[int], alignment: int, common: int = 0) -> None:
    """Each bin swaps one item for a slightly longer one from the next, to use what would be padding."""
    for members, following in itertools.pairwise(bins):
        room = -(common + sum(lengths[index] for index in members)) % alignment
        swaps = ((lengths[b] - lengths[a], i, j) for i, a in enumerate(members) for j, b in enumerate(following))
        if room and (best := max((swap for swap in swaps if 0 < swap[0] <= room), default=None)):
            _, i, j = best
            members[i], following[j] = following[j], members[i]


def pack(
    samples: Sequence[Sample], members: list[int], alignment: int, method: MethodConfig, device: torch.device
) -> MicroBatch:
    """With no members it is all padding, which keeps a rank that has no work in step with the others."""
    members = sorted(members, key=lambda index: prefix_order(input_tokens(samples[index])))
    chosen = [samples[index] for index in members]
    tree = PrefixTree([input_tokens(sample) for sample in chosen])
    rows_of = list(tree.places)  # for each sequence, the row of each of its tokens
    count = len(tree.tokens)
    if padding := -count % alignment if chosen else alignment:
        rows_of.append(np.arange(count, count + padding))
    repeat = np.concatenate(rows_of)
    _, first = np.unique(repeat, return_index=True)
    lengths = [len(sample.response) for sample in chosen]
    shares = len(first) < len(repeat)

    def joined(arrays: list[np.ndarray], dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(np.concatenate(arrays or [np.empty(0)]), dtype=dtype, device=device)

    def per_token(values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
        return joined([np.repeat(values, lengths)], dtype)

    return MicroBatch(
        members=members,
        tokens=joined([tree.tokens, np.zeros(padding, np.int64)], torch.long),
        boundaries=joined([np.cumsum([0, *map(len, rows_of)])], torch.int32),
        longest=max(map(len, rows_of)),
        repeat=joined([repeat], torch.long) if shares else None,
        first=joined([first], torch.long) if shares else None,
        positions=joined([rows[-length:] for rows, length in zip(rows_of, lengths, strict=False)], torch.long),
        targets=joined([sample.response for sample in chosen], torch.long),
        member=per_token(range(len(chosen)), torch.long),
        response_share=per_token([1 / length for length in lengths]),
        fresh_share=joined([_fresh_share(sample) for sample in chosen], torch.float32),
        sample_weight=per_token([sample.weight for sample in chosen]),
        loss_inputs=LossInputs(
            advantages=per_token([sample.advantage for sample in chosen]),
            weights=per_token([token_weight(method, sample) for sample in chosen]),
            sampler_logprobs=joined([sample.logprobs for sample in chosen], torch.float32),
            kl_scale=per_token([sample.kl_scale for sample in chosen]),
        ),
        mask_states=_mask_states(chosen),
    )


def _mask_states(samples: Sequence[Sample]) -> list[int]:
    if all(sample.mask_states is None for sample in samples):
        return []
    each = (np.full(len(s.response), FREE) if s.mask_states is None else s.mask_states for s in samples)
    return np.concatenate(list(each)).tolist()


def _fresh_share(sample: Sample) -> np.ndarray:
    is_fresh = np.arange(len(sample.response)) >= sample.stale
    return is_fresh / max(1, is_fresh.sum())
