"""Finds the rows that are one problem: its repeats, and its translations."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import regex

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.grading.language_id import LanguageDetector
from megatron_polygrpo.grading.notation import tidy

STRAY_ERRORS = 0.02  # the share of a published translation's answers that may differ from the original's
_FEW_ANSWERS = 0.05  # the chance that two problems have one answer, above which an answer identifies nothing
_FEWEST_CHANGES = 10  # of answer from row to row, for two equal sequences to be no coincidence
_DETECTED_ROWS = 500
_WORDS = regex.compile(r"(?<![\\\p{L}])\p{Latin}{2}|[^\P{L}\p{Latin}\p{Greek}]")
_NOT_WORDING = regex.compile(r"[\s\p{Cf}]+|(?![-*/%()\[\]{}!\\_'])(?:(?<!\d)\p{P}|\p{P}(?!\d))")
_WORDY = "<words>"

Versions = list[list[int]]  # each language's rows


class Unmatched(UserError):
    """Nothing tells which rows are translations of each other."""


class Matches(NamedTuple):
    """A key for each row, which a problem's rows share."""

    keys: list[Hashable]
    exact: bool  # if not, a key stands for all the problems with one answer


def wording(question: str) -> str:
    """A question without its case, spacing and punctuation."""
    return _NOT_WORDING.sub("", unicodedata.normalize("NFKC", question).casefold())


def has_words(answer: str) -> bool:
    """Such an answer may have been translated."""
    return _WORDS.search(answer) is not None


def answer_key(answer: str) -> str:
    """The same for an answer in every language: 1,250 is 1.250 in German, and words may be any others."""
    if answer.isascii() and answer.isdecimal():
        return answer
    answer = tidy(answer)
    if has_words(answer):
        answer = " ".join(re.findall(r"\d[\d.,]*", answer))
    return re.sub(r"[.,]00?(?!\d)|(?<=[.,]\d)0(?!\d)|[\W_]", "", answer) or _WORDY


def may_be_translations(first: Problem, second: Problem) -> bool:
    """One language may spell out a number that another writes in digits, but neither changes it."""
    ours = _numbers(first.question)
    theirs = _numbers(second.question)
    return ours <= theirs or theirs <= ours


def match_translations(problems: Sequence[Problem], ids_are_named: bool) -> Matches:
    """By the first of these that holds up: ids that the user named, the rows' order, an id column, the answers."""
    by_language = defaultdict(list)
    for row, problem in enumerate(problems):
        by_language[problem.language].append(row)
    versions = sorted(by_language.values(), key=len, reverse=True)
    answers = [answer_key(problem.answer) for problem in problems]
    wordings = [wording(problem.question) for problem in problems]
    is_mixed = _holds_several_languages([problems[row] for row in by_language.get(None, ())], len(versions) == 1)

    keys: Sequence[Hashable] | None = None
    if ids_are_named:
        keys = _by_named_ids(problems, versions, answers)
    elif is_mixed:
        keys = _by_usual_ids(problems, versions, answers) if _shared(problem.id for problem in problems) else None
    elif len(versions) == 1:
        keys = [problem.question for problem in problems]
    else:
        keys = _by_order(problems, versions, answers) or _by_usual_ids(problems, versions, answers)
    if keys is not None:
        return Matches(_joined(keys, wordings), exact=True)

    distinct = dict(zip(wordings, answers, strict=True)).values()
    are_few = _chance_of_one_answer(distinct) - (len(versions) - 1) / max(1, len(distinct) - 1) > _FEW_ANSWERS
    if are_few or not all(problem.answer for problem in problems):
        raise Unmatched(
            "data.validation cannot tell which rows are translations of each other: they share no id, are not in one "
            "order in every language, and have few distinct answers, or none. Give a problem's translations one id and "
            "name its column in data.id_column, or give the held-out problems as a file of their own."
            + ("" if are_few else " Or set data.unlabelled=false, which leaves out the rows that have no answer.")
        )
    return Matches(_joined(answers, wordings), exact=False)


def _holds_several_languages(unlabelled: Sequence[Problem], are_all: bool) -> bool:
    """For rows that name no language. Formulas and short questions get a few stray labels."""
    if not unlabelled:
        return False
    detector = LanguageDetector()
    sample = unlabelled[:: max(1, len(unlabelled) // _DETECTED_ROWS) | 1]
    found = Counter(detector.main_language(problem.question[:1000]) for problem in sample)
    unknown = found.pop(None, 0)
    if found.total() - max(found.values(), default=0) > 0.1 * len(sample):
        return True
    if unknown < len(sample) / 2 or not are_all:
        return False
    # With no prose to go by: translations repeat a question's numbers together with its answer.
    facts = [(frozenset(_numbers(problem.question)), answer_key(problem.answer)) for problem in unlabelled]
    return len(set(facts)) > _FEWEST_CHANGES and _shared(facts) > len(facts) / 2


def _by_order(problems: Sequence[Problem], versions: Versions, answers: list[str]) -> list[Hashable] | None:
    """Row n of every language, where their answers follow each other alike. A language may stop early."""
    if set(answers) == {_WORDY}:
        answers = _by_first_appearance(problems, versions)
    longest = versions[0]
    sequence = [answers[row] for row in longest]
    chance = _chance_of_one_answer(sequence)
    strays: set[int] = set()
    for rows in versions[1:]:
        pairs = list(zip(longest, rows, strict=False))
        unlike = [place for place, (first, other) in enumerate(pairs) if answers[first] != answers[other]]
        # With few answers, rows that are out of place mostly do not show.
        allowed = 0 if chance > _FEW_ANSWERS else STRAY_ERRORS * len(rows)
        if len(unlike) > allowed or not _numbers_agree(problems, pairs):
            return None
        if len(rows) < len(longest) and _changes(sequence[: len(rows)]) < _FEWEST_CHANGES:
            return None
        strays.update(unlike)

    if not _is_telling(sequence):
        return None
    keys: list[Hashable] = [None] * len(problems)
    for rows in versions:
        for place, row in enumerate(rows):
            keys[row] = min(strays) if place in strays else place
    is_sorted = _changes(sequence) + 1 == len(set(sequence))
    return _joined(keys, answers) if is_sorted else keys


def _by_usual_ids(problems: Sequence[Problem], versions: Versions, answers: list[str]) -> list[Hashable] | None:
    """A column that is merely called `id` may number each file's rows, so the answers must bear it out."""
    if any(problem.id is None for problem in problems):
        return None
    if _counts_rows(problems) and not _is_telling(answers):
        return None
    ids = _ids(problems)
    first: dict[Hashable, int] = {}
    pairs = [(first.setdefault(key, row), row) for row, key in enumerate(ids)]
    pairs = [(original, row) for original, row in pairs if original != row]
    sizes = Counter(ids)
    if not pairs or any(sum(sizes[ids[row]] > 1 for row in rows) < len(rows) / 2 for rows in versions[1:]):
        return None
    unlike = sum(answers[original] != answers[row] for original, row in pairs)
    return ids if unlike <= STRAY_ERRORS * len(pairs) and _numbers_agree(problems, pairs) else None


def _by_named_ids(problems: Sequence[Problem], versions: Versions, answers: list[str]) -> list[Hashable]:
    if without := next((problem for problem in problems if problem.id is None), None):
        raise UserError(f"{without.place} has nothing in data.id_column, so its translations cannot be found.")
    ids = _ids(problems)
    first, *others = (Counter(answers[row] for row in rows) for rows in versions)
    if others and not _shared(ids) and all(other == first for other in others):
        if keys := _by_order(problems, versions, answers):
            return keys
        raise UserError(
            "Every language has the same answers, as translations do, but no two rows share a value of "
            "data.id_column. Name a column that a problem's translations share."
        )
    return ids


def _ids(problems: Sequence[Problem]) -> list[Hashable]:
    """PolyMath's low-de-0 and low-fr-0 are one problem."""
    whole = [problem.id for problem in problems]
    bare = [str(problem.id).replace(problem.language or "", "", 1) for problem in problems]
    return [*bare] if _shared(bare) > _shared(whole) else [*whole]


def _counts_rows(problems: Sequence[Problem]) -> bool:
    numbers = [re.search(r"(?<!\d)\d{1,18}$", str(problem.id)) for problem in problems]
    steps = (int(after[0]) - int(before[0]) for before, after in pairwise(numbers) if before and after)
    return sum(step == 1 for step in steps) > len(problems) / 2


def _is_telling(answers: Sequence[str]) -> bool:
    """Whether rows that have these answers in this order must be these problems. Sorted rows need not be."""
    changes = _changes(answers)
    chance = _chance_of_one_answer(answers)
    expected = chance * len(answers)
    repeats = len(answers) - 1 - changes
    return changes >= _FEWEST_CHANGES and repeats <= expected + 4 * math.sqrt(expected * (1 - chance)) + 1


def _by_first_appearance(problems: Sequence[Problem], versions: Versions) -> list[str]:
    """Numbers each language's answers, so that yes, no, yes follows the pattern of ja, nein, ja."""
    answers = [""] * len(problems)
    for rows in versions:
        seen: dict[str, int] = {}
        for row in rows:
            answers[row] = str(seen.setdefault(wording(problems[row].answer), len(seen)))
    return answers


def _numbers_agree(problems: Sequence[Problem], pairs: Sequence[tuple[int, int]]) -> bool:
    sample = pairs[:: max(1, len(pairs) // _DETECTED_ROWS)]
    return sum(may_be_translations(problems[first], problems[other]) for first, other in sample) >= 0.7 * len(sample)


def _numbers(question: str) -> set[int]:
    return {int(run) for run in re.findall(r"\d{1,18}", re.sub(r"(?<=\d)[.,\s](?=\d{3}(?!\d))", "", question))}


def _shared(keys: Iterable[Hashable]) -> int:
    """How many are not the only one of their kind."""
    return sum(count for key, count in Counter(keys).items() if count > 1 and key is not None)


def _changes(answers: Sequence[str]) -> int:
    return sum(before != after for before, after in pairwise(answers))


def _chance_of_one_answer(answers: Iterable[str]) -> float:
    counts = Counter(answers)
    pairs = counts.total() * (counts.total() - 1)
    return sum(count * (count - 1) for count in counts.values()) / max(1, pairs)


def _joined(keys: Sequence[Hashable], links: Sequence[Hashable]) -> list[Hashable]:
    """The keys, made one wherever two rows have the same link."""
    parents: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while key in parents:
            parent = parents[key]
            parents[key] = parents.get(parent, parent)
            key = parent
        return key

    first: dict[Hashable, Hashable] = {}
    for key, link in zip(keys, links, strict=True):
        earlier = root(first.setdefault(link, key))
        later = root(key)
        if earlier != later:
            parents[later] = earlier
    return [root(key) for key in keys]
