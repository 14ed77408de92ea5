import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_polygrpo.base.records import Sample
from megatron_polygrpo.config.settings import MethodConfig
from megatron_polygrpo.learner.limits import MAX_REPEATS
from megatron_polygrpo.learner.packing import balance, fill_padding, pack, plan_micro_batches


@given(st.lists(st.integers(1, 300), max_size=60), st.integers(1, 100), st.integers(1, 5))
def test_every_item_is_packed_once_under_the_budget(lengths, budget, multiple):
    budget *= 4
    bins = balance(lengths, budget, multiple)
    fill_padding(bins, lengths, alignment=4)
    assert sorted(index for members in bins for index in members) == list(range(len(lengths)))
    assert bins and len(bins) % multiple == 0
    assert all(len(members) <= 1 or sum(lengths[index] for index in members) <= budget for members in bins)


# With two token values, prefixes are shared by chance, within groups and across them.
TOKENS = st.lists(st.integers(1, 2), min_size=1, max_size=9).map(np.array)
SAMPLES = st.lists(
    st.builds(lambda p, r, group: Sample(p, r, np.zeros(len(r)), group=group), TOKENS, TOKENS, st.integers(0, 3)),
    max_size=12,
)


def packed(samples, members, alignment):
    return pack(samples, members, alignment, MethodConfig(), torch.device("cpu"))


@given(SAMPLES, st.sampled_from([1, 2, 16, 128]))
def test_each_distinct_prefix_has_one_row_and_predicts_what_follows_it(samples, alignment):
    batch = packed(samples, list(range(len(samples))), alignment)
    rows = torch.arange(len(batch.tokens)) if batch.repeat is None else batch.repeat
    prefixes = {}
    for index, sequence in zip(batch.members, rows.split(batch.boundaries.diff().tolist()), strict=False):
        tokens = [*samples[index].prompt, *samples[index].response[:-1]]
        assert batch.tokens[sequence].tolist() == tokens
        for length, row in enumerate(sequence.tolist(), 1):
            assert prefixes.setdefault(row, tokens[:length]) == tokens[:length]
    assert len(set(map(tuple, prefixes.values()))) == len(prefixes) >= len(batch.tokens) - alignment
    assert len(batch.tokens) % alignment == 0 and batch.boundaries[-1] == len(rows) > 0
    assert batch.first is None or torch.equal(rows[batch.first], torch.arange(len(batch.tokens)))
    scored = [
        [*prefixes[row], target] for row, target in zip(batch.positions.tolist(), batch.targets.tolist(), strict=True)
    ]
    chosen = (samples[index] for index in batch.members)
    assert scored == [[*s.prompt, *s.response[: n + 1]] for s in chosen for n in range(len(s.response))]
    assert abs(batch.loss_inputs.weights.sum() - len(samples)) < 1e-5


@given(SAMPLES, st.integers(1, 12), st.integers(1, 3))
def test_micro_batches_keep_to_the_budget_in_rows_and_in_attention(samples, budget, multiple):
    bins = plan_micro_batches(samples, 4 * budget, multiple, alignment=1)
    assert sorted(index for members in bins for index in members) == list(range(len(samples)))
    assert bins and len(bins) % multiple == 0
    for batch in (packed(samples, members, 1) for members in bins if len(members) > 1):
        assert len(batch.tokens) <= 4 * budget and batch.boundaries[-1] <= MAX_REPEATS * 4 * budget


def test_a_real_step_is_balanced_has_little_padding_and_holds_each_question_once():
    rng, samples, distinct = np.random.default_rng(0), [], 0
    for group in range(144):
        prompt = np.concatenate([np.arange(50), rng.integers(99, 9999, rng.integers(50, 171))])
        lengths = np.minimum(rng.lognormal(np.log(270), 0.6, 5), 1024).astype(int)
        samples += [Sample(prompt, rng.integers(9999, size=n), np.zeros(n), group=group) for n in lengths]
        distinct += len(prompt) - 50 + sum(lengths - 1)
    for budget, dp, alignment in [(8192, 8, 16), (4096, 4, 32), (4096, 2, 128), (8192, 8, 128)]:
        bins = plan_micro_batches(samples, budget, dp, alignment)
        loads = np.array([len(packed(samples, members, alignment).tokens) for members in bins])
        assert (loads.sum() - 50 * len(bins)) / distinct < 1.025 and loads.max() <= budget
        per_rank = [loads[rank::dp].sum() for rank in range(dp)]
        assert max(per_rank) / np.mean(per_rank) < 1.04
