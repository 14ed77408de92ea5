"""Problems that are held out of training."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

from megatron_polygrpo.base.errors import require
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.base.seeds import derive_seed
from megatron_polygrpo.config.settings import DataConfig
from megatron_polygrpo.data.problems import fingerprint, read_quietly, read_sources, select_problems, subset
from megatron_polygrpo.data.sources import FOR_VALIDATION
from megatron_polygrpo.data.translations import (
    Matches,
    Unmatched,
    answer_key,
    match_translations,
    may_be_translations,
    wording,
)

log = logging.getLogger(__name__)

_COMMON_ANSWER = 0.05  # an answer of this share of the rows is held out in proportion,
_LEEWAY = 1.1  # give or take this
_SHARE = re.compile(r"\d*\.\d+|\d+")


def validation_share(config: DataConfig) -> float | None:
    """None where `data.validation` names a source, or nothing."""
    if not (config.validation and _SHARE.fullmatch(config.validation)):
        return None
    share = float(config.validation)
    require(0 < share < 1, f"data.validation={config.validation} must be a share between 0 and 1, or a file.")
    return share


def split_problems(problems: Sequence[Problem], config: DataConfig) -> tuple[Sequence[Problem], Sequence[Problem]]:
    """Those to train on, and those held out. The split does not depend on the run's seed."""
    if not config.validation:
        return problems, []
    if (share := validation_share(config)) is not None:
        return _split_by_share(problems, share, config)
    source = replace(config, train=[config.validation], unlabelled=False, response_column=None)
    held_out = select_problems(read_sources(source, splits=FOR_VALIDATION), limit=None)
    return _without(problems, held_out, config), subset(held_out, config.validation_limit)


def validation_fingerprint(held_out: Sequence[Problem], config: DataConfig) -> str:
    """A file may move but not change, or the best checkpoint would be chosen by scores on different problems."""
    return str(validation_share(config) or fingerprint(held_out))


def _split_by_share(
    problems: Sequence[Problem], share: float, config: DataConfig
) -> tuple[list[Problem], list[Problem]]:
    """Only a row with an answer can be scored. Its unlabelled translations are neither scored nor trained on."""
    labelled = [row for row, problem in enumerate(problems) if problem.answer]
    require(bool(labelled), "data.validation needs answers, and data.train has none. Name a file that has them.")
    wanted = max(1, round(min(share * len(labelled), config.validation_limit or math.inf)))
    keys = _match(problems, config).keys
    held = _choose([keys[row] for row in labelled], [problems[row] for row in labelled], wanted)
    trained = [problem for problem, key in zip(problems, keys, strict=True) if key not in held]
    held_out = [problems[row] for row in labelled if keys[row] in held]
    require(bool(trained), "data.validation leaves nothing to train on. Give the held-out problems as a file.")
    require(
        len(held_out) >= wanted / 2,
        f"data.validation asks for {wanted} rows, and only {len(held_out)} can be parted from their translations. "
        "Give a problem's translations one id and name its column in data.id_column, or hold out a file.",
    )
    return trained, held_out


def _choose(keys: list[Hashable], problems: Sequence[Problem], wanted: int) -> set[Hashable]:
    """Problems in a fixed random order, passing over those whose answer has had its part."""
    sizes = Counter(keys)
    answer_of: dict[Hashable, str] = {}
    for key, problem in zip(keys, problems, strict=True):
        answer_of.setdefault(key, problem.answer)
    room: dict[str, float] = {
        answer: _LEEWAY * wanted * count / len(keys)
        for answer, count in Counter(answer_of[key] for key in keys).items()
        if count >= _COMMON_ANSWER * len(keys)
    }
    most = max(1.15 * wanted, min(sizes.values()))
    held = set()
    count = 0
    for key in sorted(sizes, key=lambda key: derive_seed("validation", repr(key))):
        if count >= wanted:
            break
        answer = answer_of[key]
        if count + sizes[key] <= most and room.get(answer, math.inf) > 0:
            held.add(key)
            count += sizes[key]
            room[answer] = room.get(answer, math.inf) - sizes[key]
    return held


def _without(problems: Sequence[Problem], held_out: Sequence[Problem], config: DataConfig) -> Sequence[Problem]:
    """Leaves out the held-out questions, and their translations."""
    held = {wording(problem.question) for problem in held_out}
    leaking = {row for row, problem in enumerate(problems) if wording(problem.question) in held}
    if config.id_column:
        # Two files may each count from 0, so the answer must agree too.
        ids = {(problem.id, answer_key(problem.answer)) for problem in held_out if problem.id is not None}
        ids |= {(identifier, answer_key("")) for identifier, _ in ids if config.unlabelled}
        leaking |= {row for row, problem in enumerate(problems) if (problem.id, answer_key(problem.answer)) in ids}
    if not leaking:
        return problems

    keys, exact = _match(problems, config)
    found: defaultdict[Hashable, list[Problem]] = defaultdict(list)
    for row in leaking:
        found[keys[row]].append(problems[row])

    def leaks(row: int, problem: Problem) -> bool:
        rivals = found.get(keys[row], [])
        if exact or row in leaking:
            return bool(rivals)
        others = (rival for rival in rivals if not rival.language or rival.language != problem.language)
        return any(may_be_translations(problem, other) for other in others)

    trained = [problem for row, problem in enumerate(problems) if not leaks(row, problem)]
    require(bool(trained), f"data.validation={config.validation} holds every training question. Give a share instead.")
    log.info("%s rows are left out of training, since data.validation holds them.", f"{len(problems) - len(trained):,}")
    return trained


def _match(problems: Sequence[Problem], config: DataConfig) -> Matches:
    with suppress(Unmatched):
        if (matches := match_translations(problems, bool(config.id_column))).exact:
            return matches
    # data.limit and conflicts thin each language in its own way, but the whole files may line up.
    whole = [problem for reading in read_quietly(config) for problem in reading.problems] if config.train else []
    if len(whole) <= len(problems):
        return match_translations(problems, bool(config.id_column))
    keys, exact = match_translations(whole, bool(config.id_column))
    by_place = {problem.place: key for problem, key in zip(whole, keys, strict=True)}
    return Matches([by_place[problem.place] for problem in problems], exact)
