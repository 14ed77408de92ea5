"""Decides whether an extracted answer is the gold answer: as a choice, a number, a word or a formula."""

from collections.abc import Iterable
from functools import lru_cache

import regex

from megatron_polygrpo.base.languages import writes_decimal_comma
from megatron_polygrpo.grading import formulas
from megatron_polygrpo.grading.formulas import LABEL, PROSE, variables
from megatron_polygrpo.grading.letters import named_choices
from megatron_polygrpo.grading.lists import (
    Item,
    are_unknowns,
    is_tuple,
    read_items,
    split_outside_brackets,
    unknowns,
    without_solution_set,
)
from megatron_polygrpo.grading.notation import tidy, without_text_commands
from megatron_polygrpo.grading.quantities import read_gold, read_quantities
from megatron_polygrpo.grading.symbolic import as_latex, equivalent
from megatron_polygrpo.grading.vocabulary import Vocabulary, vocabulary, with_operators

MAX_ANSWER_CHARACTERS = 500
MAX_ITEMS = 12  # of one answer; it bounds the symbolic comparisons that a response can cause

_GOLD_CHOICE = regex.compile(r"\(?([A-H])\)?")
_WORDS = regex.compile(r"[\p{L}\p{M}]{3}[\p{L}\p{M} '-]*")
_BASE = regex.compile(r"\d+_\{?(\d+)\}?")
_RATIO = regex.compile(r"\d+(?: ?: ?\d+)+")
_WORD_BETWEEN_NUMBERS = regex.compile(r"(?<=\d) ?[\p{L}\p{M}]+ ?(?=\d)")
_ABOUT = regex.compile(r"≈|≒|\\approx")
_NAME = regex.compile(r"(?:\\[a-zA-Z]+ ?)*[a-zA-Z]'*(?:_\S+)?(?: ?\(.*\))?")  # x, a_1, f(2), \angle A
_LEADS_IN = regex.compile(r"^(?:[^\d=]*: ?)?(?:=|[∴⇒→]|\\(?:therefore|Rightarrow|implies)\b) ?")
_TIMES = regex.compile(r"(?<=\d) ?x ?(?=\d)")


def is_gold(answer: str, gold: str, languages: tuple[str, ...]) -> bool | None:
    """The verdict, or None where a symbolic comparison failed. `languages` are the asked and the question's."""
    if answer == gold:
        return True
    if max(len(answer), len(gold)) > MAX_ANSWER_CHARACTERS:
        return answer.split() == gold.split()
    answer = tidy(answer)
    (gold, gold_text, choice) = _read(gold)
    if answer == gold or (answer.isdecimal() and gold.isdecimal()):
        return bool(answer) and answer.lstrip("0") == gold.lstrip("0")
    if choice:
        return named_choices(_unlabelled(answer)) == {choice}
    if _WORDS.fullmatch(gold_text) and _unlabelled(answer).casefold() == gold_text.casefold():
        return True
    if "{" in answer:
        answer = without_solution_set(answer)
    if "=" in answer or "≡" in answer:
        answer = _LEADS_IN.sub("", answer)
        if "=" not in gold and _is_identity(answer, gold):
            sides = [side for side in _sides(answer) if not _NAME.fullmatch(side)]
            return 1 < len(sides) <= MAX_ITEMS and all_are_gold(((side, gold) for side in sides), languages)

    answer = with_operators(answer)
    exact, *rounded = _ABOUT.split(answer, maxsplit=1)
    # In "2/7 ≈ 0.29" either side may be what was asked for. A whole number is never rounded.
    if rounded and not gold.isdecimal() and _has_same_value(exact.strip(), gold, languages):
        return True
    return (_compare_lists if _may_be_list(gold) else _has_same_value)(answer, gold, languages)


@lru_cache(maxsize=4096)
def _read(gold: str) -> tuple[str, str, str | None]:
    """The gold answer tidied, as plain text, and as a multiple-choice letter if it is one."""
    gold = without_solution_set(tidy(gold))
    text = without_text_commands(gold)
    choice = _GOLD_CHOICE.fullmatch(text)
    return gold, text, choice[1] if choice else None


@lru_cache(maxsize=4096)
def _may_be_list(gold: str) -> bool:
    if gold.isdecimal() or (read_gold(gold) and not regex.fullmatch(r"-?\d+,\d{1,2}", gold)):
        return False
    return len(read_items(_with_commas(without_text_commands(gold), vocabulary(())))) > 1


def is_list(gold: str) -> bool:
    """Whether several values may make it up."""
    return "," in gold or "\\pm" in gold or _may_be_list(_read(gold)[0])


def _unlabelled(answer: str) -> str:
    return LABEL.sub("", without_text_commands(answer))


def _sides(answer: str) -> list[str]:
    return split_outside_brackets(_unlabelled(answer), r"(?<![<>!])=|≡")


def _is_identity(answer: str, gold: str) -> bool:
    """Whether an equation can be right only if its left side is the gold too, as in (x+3)^2 = x^2+6x+9."""
    left, *rest = _sides(answer)
    letters = variables(left)
    restates = rest and letters and letters <= variables(gold) and not _NAME.fullmatch(left)
    return bool(restates and "," not in gold) or _is_unsolved(answer)


def all_are_gold(pairs: Iterable[tuple[str, str]], languages: tuple[str, ...]) -> bool | None:
    verdict: bool | None = True
    for answer, gold in pairs:
        verdict = verdict and is_gold(answer, gold, languages)
    return verdict


def _compare_lists(answer: str, gold: str, languages: tuple[str, ...]) -> bool | None:
    """Named unknowns and tuples have an order. A list of solutions has none, and its items may have labels."""
    words = vocabulary(languages)
    golds = read_items(_with_commas(without_text_commands(gold), vocabulary(())))
    text = without_text_commands(answer)
    if ":" in text and text.count(":") < len(golds):
        text = LABEL.sub("", text)
    listed = _with_commas(text, words, keep=variables(gold))
    if listed.count(",") + listed.count(";") < len(golds) - 1:  # an "and" after a unit, or Spanish "x = 3 y y = 7"
        listed = words.and_word.sub(_comma_between_values, listed)
    items = read_items(listed, len(golds))
    is_paired = len(items) == len(golds) and 1 < len(golds) <= MAX_ITEMS
    is_hedge = words.hedge_word.search(text) is not None

    if are_unknowns(golds) and len(golds) > 1:
        if not is_paired or is_hedge:
            return False
        names = [item.name for item in golds]
        if {item.name for item in items} == set(names):
            items.sort(key=lambda item: names.index(item.name))
        elif any(_is_misnamed(item, gold, names) for item, gold in zip(items, golds, strict=True)):
            return False
        return _in_order(items, golds, languages)
    if is_paired and is_tuple(gold) and are_unknowns(items) and not is_hedge:
        if all(len(str(item.name)) == 1 for item in items):
            items.sort(key=lambda item: str(item.name))
        return _in_order(items, golds, languages)

    verdict = _has_same_value(answer, gold, languages)
    has_labels = "=" in text or regex.search(r"\p{L}{2}|\d \p{L}|\b[a-h]\) ", f"{text},{gold}") or PROSE.search(text)
    if verdict is not False or not is_paired or is_tuple(text) or not has_labels or len(unknowns(golds)) > 1:
        return verdict
    if is_tuple(gold):
        return not is_hedge and _in_order(items, golds, languages)
    for item in items:
        match = next((each for each in golds if is_gold(item.value, each.value, languages)), None)
        if match is None:
            return False
        golds.remove(match)
    return True


def _is_misnamed(item: Item, gold: Item, names: list[str | None]) -> bool:
    """A name in words may be the gold's in another language. Another letter is another unknown."""
    if item.name is None or item.name == gold.name:
        return False
    return item.name in names or len(item.name) == len(str(gold.name)) == 1


def _in_order(items: list[Item], golds: list[Item], languages: tuple[str, ...]) -> bool | None:
    return all_are_gold(((item.value, gold.value) for item, gold in zip(items, golds, strict=True)), languages)


def _comma_between_values(word: regex.Match[str]) -> str:
    before = word.string[: word.start()]
    after = word.string[word.end() :]
    return ", " if regex.search(r"\d[^=+*/-]*$", before) and not regex.match(r" ?[=+*/^_<>]", after) else word[0]


def _is_unsolved(answer: str) -> bool:
    """3x = 27 does not answer 27. x = 27 does, and so does a + b = 27, which questions often ask for."""
    left, *rest = _TIMES.sub("*", _unlabelled(answer)).split("=")
    has_number = regex.search(r"\d", left) is not None
    is_attached = regex.search(r"\d[a-z]\b|\b[a-z] ?[-+*/^]|[-+*/] ?[a-z]\b", left) is not None
    is_name = _NAME.fullmatch(formulas.without_words(left.strip(), vocabulary(()), variables(left)))
    return len(rest) == 1 and has_number and is_attached and len(variables(left)) == 1 and not is_name


def _has_same_value(answer: str, gold: str, languages: tuple[str, ...]) -> bool | None:
    if number := read_gold(gold):
        found = read_quantities(answer, languages)
        if found and all(quantity.equals(number) for quantity in found):
            return True
        # What is left may be a formula such as 2^{10}, or a list where the gold is 1,2.
        if found is not None and (len(found) < 2 or "," not in gold):
            return False
        if found is None and not ("," in gold and "," in answer):
            gold = str(number.values[0])
    return _is_same_formula(answer, gold, languages)


def _is_same_formula(answer: str, gold: str, languages: tuple[str, ...]) -> bool | None:
    # math-verify knows only English words and notation, so every language's are dealt with first.
    words = vocabulary(languages)
    bare_gold = formulas.without_unit(without_text_commands(gold), vocabulary(()), keep=set(formulas.UNIT_LETTERS))
    if not PROSE.search(_with_commas(bare_gold, vocabulary(()))):
        gold = _with_commas(bare_gold, vocabulary(()))
        if "," in gold or "\\pm" in gold:
            answer = _with_commas(without_text_commands(answer), words, keep=variables(gold))
        elif _RATIO.fullmatch(gold) and not words.or_word.search(answer):
            answer = _WORD_BETWEEN_NUMBERS.sub(":", answer)
        answer = formulas.without_words(answer, words, keep=variables(gold))
    answer = formulas.in_english_notation(answer)
    gold = formulas.in_english_notation(gold)
    # math-verify ignores the base of 52_8.
    if not answer or len({base[1] for text in (answer, gold) if (base := _BASE.fullmatch(text))}) > 1:
        return False
    if _spelling(answer) == _spelling(gold) and not regex.search(r"\d \d", f"{answer},{gold}"):
        return True
    verdict = equivalent(gold, answer)
    if verdict is False and any(map(writes_decimal_comma, languages)):
        with_points = formulas.with_decimal_points(answer)
        return with_points != answer and equivalent(gold, with_points)
    return verdict


def _spelling(formula: str) -> str:
    return regex.sub(r" |\\(?=[{}])", "", as_latex(formula))


def _with_commas(solutions: str, words: Vocabulary, keep: set[str] | None = None) -> str:
    """Lists "4 und 7" as "4, 7". The Spanish "y" stays where it is a variable."""

    def comma(word: regex.Match[str]) -> str:
        before = word.string[: word.start()]
        after = word.string[word.end() :]
        joins = regex.search(r"[\d)}\]π] ?,? ?$|\\[a-z]+ $|\b[a-z] $", before) and not regex.match(
            r" ?[=+*/^_<>]", after
        )
        return ", " if joins and word[0] not in (keep or ()) else word[0]

    listed = words.or_word.sub(comma, words.and_word.sub(comma, solutions))
    return solutions if listed == solutions else regex.sub(r"[ ,]*, +", ", ", listed).rstrip(", ")
