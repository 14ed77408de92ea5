"""Simulates benchmarks whose translations are correlated, and counts how often the 95% intervals hold the truth."""

import argparse
from collections import Counter

import numpy as np
from scipy import stats

from megatron_polygrpo.evaluation import statistics

SHARED = 0.7  # of the variance in how hard a question is, the part that its translations share
ALIKE = 0.6  # the correlation of two models on the rest
# Each benchmark's problems, languages and true accuracy.
CASES = {
    "MGSM, 11 languages, 75%": [(250, 11, 0.75)],
    "MGSM, one language, 75%": [(250, 1, 0.75)],
    "PolyMath level, 18 languages, 5%": [(125, 18, 0.05)],
    "50 problems, 11 languages, 30%": [(50, 11, 0.3)],
    "Mean of 4": [(250, 11, 0.75), (500, 1, 0.7), (125, 18, 0.25), (1000, 16, 0.55)],
}


def draw(rng: np.random.Generator, problems: int, languages: int, accuracies: list[float]) -> np.ndarray:
    """For each model, whether it is right on each problem in each language."""
    common = np.sqrt(SHARED) * rng.normal(size=(problems, 1))
    common = common + np.sqrt((1 - SHARED) * ALIKE) * rng.normal(size=(problems, languages))
    own = np.sqrt((1 - SHARED) * (1 - ALIKE)) * rng.normal(size=(len(accuracies), problems, languages))
    return (common + own < stats.norm.ppf(accuracies)[:, None, None]).astype(float)


def simulate(benchmarks: list[tuple[int, int, float]], trials: int, gain: float = 0.03) -> dict[str, float]:
    rng = np.random.default_rng(0)
    weight = 1 / len(benchmarks)
    hits: Counter[str] = Counter()
    truth = np.mean([share for *_, share in benchmarks])
    for _ in range(trials):
        draws = [draw(rng, rows, columns, [share, share + gain, share]) for rows, columns, share in benchmarks]
        by_problem = statistics.accuracy([(weight, base.mean(1)) for base, _, _ in draws])
        by_response = statistics.accuracy([(weight, base.ravel()) for base, _, _ in draws])
        change, _ = statistics.difference([(weight, (better - base).mean(1)) for base, better, _ in draws])
        _, p = statistics.difference([(weight, (equal - base).mean(1)) for base, _, equal in draws])
        hits["accuracy"] += bool(by_problem.low <= truth <= by_problem.high)
        hits["ignoring translations"] += bool(by_response.low <= truth <= by_response.high)
        hits["difference"] += change.low <= gain <= change.high
        hits["false alarms"] += p < 0.05
    return {name: count / trials for name, count in hits.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    for case, benchmarks in CASES.items():
        print(f"{case}: " + ", ".join(f"{name} {share:.1%}" for name, share in simulate(benchmarks, trials).items()))
