"""Group advantages, and how much each group counts."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import replace

from megatron_polygrpo.base.records import Group, Sample, are_equal
from megatron_polygrpo.base.seeds import derive_seed
from megatron_polygrpo.config.settings import Config


def group_advantages(rewards: Sequence[float], scaled: bool = True) -> list[float]:
    """Each reward less the mean; `scaled`, over the sample standard deviation."""
    if are_equal(rewards):  # dividing by the spread would blow up their rounding
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    spread = math.sqrt(statistics.fmean((reward - mean) ** 2 for reward in rewards) * len(rewards) / (len(rewards) - 1))
    return [(reward - mean) / (spread if scaled else 1) for reward in rewards]


def kl_weight(index: int, groups: int, keep: float, seed: int, step: int) -> float:
    """The KL term is taken on a share of a step's groups, and weighted up, which leaves its mean unchanged.

    They are evenly spaced from a random start, so every step has its share, and at least one.
    """
    keep = max(keep, 1 / groups)
    start = random.Random(derive_seed("tied", seed, step)).random()
    is_kept = math.floor(start + (index + 1) * keep) > math.floor(start + index * keep)
    return 1 / keep if is_kept else 0.0


def group_samples(config: Config, group: Group, step: int) -> list[Sample]:
    """As the learner takes them."""
    train = config.train
    kl = kl_weight(group.index, train.questions_per_step, config.kl_share, config.run.seed, step)
    # Without a policy gradient, the KL term is all of a group's loss.
    weight = 1.0 if group.has_gradient else kl
    kl_scale = kl if group.has_gradient else 1.0
    samples = []
    for response, advantage in zip(group.responses, group.advantages, strict=True):
        done = response.completion
        constraint = response.prompt.constraint
        masked = config.method.mask_truncated and done.truncated
        sample = Sample(
            prompt=response.prompt.tokens,
            response=done.tokens,
            logprobs=done.logprobs,
            advantage=advantage,
            weight=0.0 if masked else weight,
            group=group.index,
            kl_scale=kl_scale,
            masked=masked,
            stale=done.stale,
            mask_states=constraint.states(done.tokens) if constraint else None,
        )
        samples.append(sample)
    return samples


def fill_with_untied(groups: Sequence[Group], wanted: int) -> list[Group]:
    """Dynamic sampling: the first mixed groups, numbered anew. Untied and then tied ones make up any shortfall."""
    chosen = sorted(groups, key=lambda group: (not group.is_mixed, group.tied, group.index))[:wanted]
    return [replace(group, index=index) for index, group in enumerate(chosen)]
