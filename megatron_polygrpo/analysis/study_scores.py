"""The scores of a study's or a sweep's finished runs."""

from collections.abc import Sequence

from megatron_polygrpo.analysis.study import Study
from megatron_polygrpo.base.errors import require
from megatron_polygrpo.evaluation.scores import Scores


def arm_scores(study: Study, arms: Sequence[str], base: Sequence[Scores]) -> dict[str, list[Scores]]:
    """One for each seed. All must have had the same questions, as must `base`, which may be empty."""
    scores = {}
    for arm in arms:
        folders = filter(None, (study.evaluation(arm, seed) for seed in study.seeds))
        scores[arm] = [Scores(folder, regrade=True) for folder in folders]
    first, *others = [*base, *(each for seeds in scores.values() for each in seeds)]
    for other in others:
        require(
            other.record["questions"] == first.record["questions"],
            f"{other.folder} has other questions than {first.folder}. Move it away, and resume the {study.kind}.",
        )
    return scores
