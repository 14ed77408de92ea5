"""The guard against a learner and a sampler that do not compute the same model."""

import math

from megatron_polygrpo.base.errors import RunError
from megatron_polygrpo.config.settings import TrainConfig
from megatron_polygrpo.distributed.ranks import shared

# The mean absolute difference in log-prob that rounding can explain, at temperature 1. docs/gpu.md has what is usual.
EXPLAINED = {"fp32": 0.005, "bf16": 0.12, "fp8": 0.5}


def gap_limit(train: TrainConfig, temperature: float) -> float:
    # Cooling magnifies an error in a logit, but leaves fewer tokens in any doubt.
    return train.max_sampler_gap or EXPLAINED[train.precision] / math.sqrt(min(1.0, temperature))


def check_gap(gap: float, train: TrainConfig, temperature: float) -> None:
    """Every rank calls it with the same gap. One that is not finite is a divergence, which the optimizer reports."""
    limit = gap_limit(train, temperature)
    if math.isfinite(gap) and gap > limit:
        raise shared(
            RunError(
                f"The learner's and the sampler's log-probs of the same tokens differ by {gap:.3g} on average, and "
                f"{train.precision} explains at most {limit:.3g}, so the gradient would be wrong. The weights "
                "were not updated. Run `polygrpo selftest` on this config; if it passes, use a higher precision or "
                "raise train.max_sampler_gap."
            )
        )
