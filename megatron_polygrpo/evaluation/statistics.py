"""95% intervals and tests. The unit is the problem, or the seed: never a translation or a sample."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy  # it loads scipy.stats, which takes a second, only on first use

_SWAPS_ENUMERATED = 13  # the test is exact where no more problems than this have changed
_FEWEST_TO_TELL = 6  # with five changed problems, p is at least 2 / 2**5
# Each benchmark's weight in a figure, and one score for each of its problems. The weights sum to 1.
Strata = Sequence[tuple[float, np.ndarray]]


class Estimate(NamedTuple):
    """Shares, which tables show in percent."""

    value: float
    low: float = math.nan
    high: float = math.nan


def weighted_mean(strata: Strata) -> float:
    return float(sum(weight * scores.mean() for weight, scores in strata))


def accuracy(strata: Strata) -> Estimate:
    """Jeffreys' interval. Scores that are means count as the number of single answers that would vary as much.

    A bootstrap would give no width at 0% and too little near it, which is where small models and hard levels are.
    """
    mean = min(weighted_mean(strata), 1.0)
    count = _problems(strata)
    variance = sum(weight**2 * scores.var() / len(scores) for weight, scores in strata)
    are_single_answers = len(strata) == 1 and np.isin(strata[0][1], (0, 1)).all()
    if variance > 1e-15 and not are_single_answers:
        # The variance is itself estimated.
        widening = (scipy.stats.t.ppf(0.975, count - 1) / scipy.stats.norm.ppf(0.975)) ** 2 * count / (count - 1)
        count = mean * (1 - mean) / variance / widening
    low, high = scipy.stats.beta.interval(0.95, mean * count + 0.5, (1 - mean) * count + 0.5)
    return Estimate(mean, min(float(low), mean), max(float(high), mean))


def difference(strata: Strata) -> tuple[Estimate, float]:
    """The mean of each problem's paired difference, and its two-sided p from swapping the models on whole problems.

    The interval holds the differences that the same test does not reject, so it leaves out 0 just when p < 0.05.
    """
    mean = weighted_mean(strata)
    swapped = _swapped_means(strata)
    lows, highs = (np.sort(np.nan_to_num(swapped, nan=bound)) for bound in (-1, 1))
    tail = int(0.025 * len(swapped))
    # Swapping knows only the changes that it saw, and a sample of this size can miss this share of problems.
    # Those may not have changed or, where too few changed to tell anything, may have gone either way.
    unseen = 1 - 0.025 ** (1 / _problems(strata))
    changed = sum(np.count_nonzero(scores) for _, scores in strata)
    missed = unseen if changed < _FEWEST_TO_TELL else 0
    low = min(lows[tail], mean * (1 - unseen) - missed)
    high = max(highs[-1 - tail], mean * (1 - unseen) + missed)
    p = 2 * min(np.mean(lows <= 0), np.mean(highs >= 0), 0.5)
    return Estimate(mean, float(low), float(high)), float(p)


def across_seeds(values: np.ndarray, least: float = 0.0) -> Estimate:
    """Student's interval, cut to what is possible: `least` to 1. Seeds that all agree give it no width to go by."""
    if np.ptp(values) < 1e-12:
        return Estimate(float(values.mean()))
    low, high = np.clip(scipy.stats.ttest_1samp(values, 0).confidence_interval(), least, 1)
    return Estimate(float(values.mean()), float(low), float(high))


def seed_p_value(differences: np.ndarray) -> float:
    """The paired t-test's; or the sign test's, where equal differences leave t undefined."""
    if np.ptp(differences) < 1e-12:
        return 1.0 if abs(differences[0]) < 1e-12 else 2 / 2 ** len(differences)
    return float(scipy.stats.ttest_1samp(differences, 0).pvalue)


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


def pass_at(k: int, right: np.ndarray, tried: int) -> np.ndarray:
    """The chance that k of the `tried` responses, drawn without replacement, hold a right one."""
    return np.array([1 - math.comb(tried - count, k) / math.comb(tried, k) for count in range(tried + 1)])[right]


def _problems(strata: Strata) -> float:
    return 1 / sum(weight**2 / len(scores) for weight, scores in strata)


@lru_cache(maxsize=1)  # every language and model of a benchmark needs the same, and drawing them is most of a test
def _random_swaps(problems: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2, size=(2**_SWAPS_ENUMERATED, problems), dtype=bool)


def _swapped_means(strata: Strata) -> np.ndarray:
    """For each way of swapping, the mean difference of the problems swapped; NaN where none is.

    The test's one-sided p for a difference d is the share of these that are at most d.
    """
    changes = np.concatenate([scores for _, scores in strata])
    weights = np.concatenate([np.full(len(scores), weight / len(scores)) for weight, scores in strata])
    ways = np.arange(2**_SWAPS_ENUMERATED)
    swaps = _random_swaps(len(changes)).copy()
    for bit, problem in enumerate(np.flatnonzero(changes)[:_SWAPS_ENUMERATED]):
        swaps[:, problem] = (ways >> bit) & 1
    swaps[0] = False  # what was observed
    with np.errstate(invalid="ignore"):  # einsum makes no copy of the swaps as floats; rounding keeps ties
        return (np.einsum("wp,p", swaps, weights * changes) / np.einsum("wp,p", swaps, weights)).round(12)
