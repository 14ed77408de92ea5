"""Reads the number that an answer states, among signs, currencies, units and words."""

import re
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import regex

from megatron_polygrpo.base.languages import writes_decimal_comma
from megatron_polygrpo.grading.formulas import PRODUCT, without_unit
from megatron_polygrpo.grading.notation import without_text_commands
from megatron_polygrpo.grading.numerals import (
    HAN_DIGITS,
    HAN_POINTS,
    HAN_UNITS,
    digit_values,
    han_values,
    scaled_values,
)
from megatron_polygrpo.grading.vocabulary import MINUS, Vocabulary, folded, leading_word, vocabulary

_DIGITS = r"(?:\d++(?:[.,']\d++| \d{3}(?!\d))*+|(?<![^\s(-])\.\d++)"
_HAN_UNIT = rf"(?!千[克米瓦卡焦]|百分)[{HAN_UNITS}]"  # 5千克 is five kilograms
_HAN_RUN = rf"[{HAN_DIGITS}]++(?:[{HAN_POINTS}][{HAN_DIGITS}]++)?"
_HAN = rf"(?:{_DIGITS} ?|{_HAN_RUN})?{_HAN_UNIT}(?:{_HAN_UNIT}|{_DIGITS}|[{HAN_POINTS}]?{_HAN_RUN})*+|{_HAN_RUN}"
_NUMBER = re.compile(
    rf"(?:(?P<wholes>{_HAN}|\d++)[ 又])?(?P<parts>{_HAN}|\d++) ?(?:分[之の]|분의) ?(?P<taken>{_HAN}|\d++)"
    rf"|(?P<han>{_HAN})"
    r"|(?:(?P<whole>\d++) )?(?P<top>\d++) ?/ ?(?P<bottom>\d++)(?![.,]\d)"
    rf"|(?P<digits>{_DIGITS})(?:[eE](?P<exponent>[-+]?\d{{1,3}})(?!\d))?"
)
_LATEX_FRACTION = re.compile(r"(-?)\\[dt]?frac ?(?:\{(-?)(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))")
_UNIT_MARKUP = regex.compile(
    r"\^ ?\{?\\circ\}?|\\degree|\\euro|\\pounds|\\(?=%)"
    r"|(?<=(?:[\p{L}\p{M}]{2}|m|[^\P{L}a-zA-Z\p{Greek}])\.? ?)\^\{?[23]\}?"
)
_WORKING = regex.compile(r"(?:[^\d=]*:)?(?:[^\d=]*|(?:[\d.,\s()+*/×÷·x%\p{Sc}=-]|\\times|\\div|\\cdot)*)[=≈]")
_MINUS = regex.compile(
    r"(?:(?<![\p{Latin}\d])(?!(?<=[\p{L}\p{M}] ?|:)- )-"  # a dash after a label is punctuation: Ответ — 18
    rf"|{MINUS}) ?\(?(?:\p{{Lu}}{{0,3}}\p{{Sc}} ?)?$",
    regex.IGNORECASE,
)
_PERCENT = regex.compile(r"%|百分之")
_MATHS = regex.compile(r"[\\^_+*=<>|√∞±≤≥≠×·÷π⌊⌈]|/$|\b(?:pi|sqrt|sin|cos|tan|log|ln)\b(?! \p{L}{2})")
# The x of 2x, but not a letter that begins a phrase: "18 a day", "18 e-mails". Other letters are units.
_VARIABLE = regex.compile(
    r"(?!k\b) ?[/-]? ?[abeiknpqrxyzα-ω](?![\p{L}\p{M}']| \p{L}\p{M}*\p{L}|[-./]\p{L})" rf"| ?{PRODUCT}(?! \p{{L}}{{2}})"
)
_SCALE_LETTER = regex.compile(r"[kKM]\b")  # only when attached: 70k
_SHORT_WORD = regex.compile(r"^[a-zA-Z]|\b[a-zA-Zα-ω]{1,2}\b|[!()\[\]{}]")
_BEFORE_FRACTION = regex.compile(r"(?<=\d) ?([\p{L}\p{M}]+?) ?(?=\d+/\d|\d+ ?(?:分[之の]|분의))")
_OPERATION = regex.compile(r"[ )\]}]*(?:-|(?<=[)\]}] ?)/|/(?= ?[(\[{]))[ (\[{-]*|!")
_LABEL = regex.compile(r"\p{L}[^:=]*(?:(?<!\d):|: )(?=[^:]*\d)")  # 周三: and "Day 3: ", but not "at 3:45"
_WEEKDAY = regex.compile(r"(?:星期|礼拜|[周週])[一二三四五六](?=[ ,]\d)")
_PER_DAY = regex.compile(r"[日天일주]|[週周][間间]?|[かヶカ个個]月")  # 1日3時間 is three hours a day
# Bantu languages link a scale word to its number: izinkulungwane ezi-5, dikete tse 5.
_LINK = regex.compile(r" (?:\p{L}{2,8}-|(?:tse|ezi|ezingu|ama|angama|ayi|a|e) ?)$")
_COUNTER = regex.compile(r"(\p{L})[吧呢]?(?!\p{L})")
_SPELLED_OUT = r"[\p{L}\p{M}-]{2,}"
_RIVAL_BEFORE = regex.compile(rf"{_SPELLED_OUT}(?P<comma>,)? ?$")
_RIVAL_AFTER = regex.compile(rf" ?{_SPELLED_OUT}")
_ENGLISH_NUMBER = regex.compile(r" (?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen)\b")
_RANGE = regex.compile(r"^.?(?:,|から|[到至対比])$|[~-]")


class Quantity(NamedTuple):
    """A number as it was written."""

    values: list[Fraction]  # two where `1.000` has two readings
    percent: bool = False

    def equals(self, other: Quantity) -> bool:
        pairs = [(mine, theirs) for mine in self.values for theirs in other.values]
        if self.percent != other.percent:  # 25% is an answer to both "what percentage?" and "what share?"
            pairs += [(mine / 100, theirs) if self.percent else (mine, theirs / 100) for mine, theirs in pairs]
        return any(mine == theirs or _rounds_to(mine, theirs) or _rounds_to(theirs, mine) for mine, theirs in pairs)


def _rounds_to(exact: Fraction, decimal: Fraction) -> bool:
    """0.333333 stands for a third, and a float's 0.30000000000000004 for 0.3."""
    is_long_decimal = 10**4 % decimal.denominator != 0 and 10**30 % decimal.denominator == 0
    return is_long_decimal and abs(exact - decimal) <= min(Fraction(5, 10**7), abs(exact) / 10**5)


def read_quantities(answer: str, languages: tuple[str, ...] = ()) -> list[Quantity] | None:
    """Every number in a tidied answer, or None where it is a formula and not numbers among words."""
    if answer.isdecimal():
        return [Quantity([Fraction(int(answer))])]
    words = vocabulary(languages)
    text = _plain(answer).removesuffix("/=")  # East Africa's sign for shillings
    if "/" in text or not text.isascii():
        text = _BEFORE_FRACTION.sub(lambda word: " " if words.and_word.fullmatch(word[1]) else word[0], text)  # 3と1/2
    if ("=" in text or "≈" in text) and (working := _WORKING.match(text)):
        text = text[working.end() :]
    if not text.isascii():
        text = _WEEKDAY.sub("", text)
    if ":" in text and (label := _LABEL.match(text)) and _is_only_a_label(label[0], words):
        text = text[label.end() :].lstrip() if text[label.end()] != "-" else f":{text[label.end() :]}"
    matches = _stated_numbers(list(_NUMBER.finditer(text)), text, words)
    starts = [*(match.start() for match in matches), len(text)]
    ends = [0, *(match.end() for match in matches)]
    gaps = [text[end:start] for end, start in zip(ends, starts, strict=True)]
    if any(_MATHS.search(gap) for gap in (gaps[0].rstrip("+"), *gaps[1:]) if gap):
        return None
    if any(_OPERATION.fullmatch(gap.strip()) for gap in gaps[1:-1]):
        return None
    if any(_VARIABLE.match(text, end) and not leading_word(text[end:].lstrip(), words.units) for end in ends[1:]):
        return None

    if len(matches) == 1 and _is_hedged(gaps[0], gaps[1], words):
        return []

    both_readings = any(map(writes_decimal_comma, languages))
    percent = _PERCENT.search(text) is not None
    if scaled := _scaled(matches, gaps, words):
        numbers = [scaled_values(scaled, both_readings)]
    else:
        numbers = [_values(match, both_readings, shorthand="ja" not in languages) for match in matches]
    return [
        Quantity([-value for value in values] if before and _MINUS.search(before) else values, percent)
        for values, before in zip(numbers, gaps, strict=False)
    ]


@lru_cache(maxsize=4096)
def read_gold(answer: str) -> Quantity | None:
    """A tidied gold answer's one value, or None where it may be more than a number with a unit."""
    found = read_quantities(answer)
    if not found or len(found) > 1 or not found[0].values:
        return None
    # Short words after a response's number are prose. In a gold answer they may be variables, so algebra decides.
    pieces = _NUMBER.split(without_unit(_plain(answer), vocabulary(()), keep=set()))
    before = pieces[0]
    after = pieces[-1]
    after = regex.sub(r"^ \(\p{L}{3}[\p{L}\p{M} ]*\)$|^ ?°[CF]$", "", after)  # ASDiv writes "12 (eggs)"
    if _SHORT_WORD.search(after) or regex.search(r"[\p{L}(\[{]", before.removeprefix("百分之")):
        return None
    return Quantity(found[0].values[:1], found[0].percent)


def _plain(answer: str) -> str:
    if "\\" not in answer and "^" not in answer:
        return answer
    answer = _LATEX_FRACTION.sub(r" \1\2\3\4/\5\6", answer).replace(" --", " ")
    return " ".join(_UNIT_MARKUP.sub("", without_text_commands(answer)).split())


def _is_only_a_label(text: str, words: Vocabulary) -> bool:
    return bool(_NUMBER.search(text)) and not words.hedge_word.search(text) and not _MATHS.search(text)


def _is_hedged(before: str, after: str, words: Vocabulary) -> bool:
    """Whether the number has a rival in words: "four or 6", "6, maybe four"."""
    for word in words.hedge_word.finditer(before) if len(before) > 3 else ():
        rival = _RIVAL_BEFORE.search(before, 0, word.start())
        is_next = not before[word.end() :].strip(" 是$€")
        if rival and is_next and word[0] != "of" and (rival["comma"] or not word["maybe"]):
            return True
    if " " not in after.strip() and after.isascii():
        return False
    for word in words.hedge_word.finditer(after):
        between = after[: word.start()].strip()
        is_next = not between or between.endswith((",", "(")) or _ENGLISH_NUMBER.match(after, word.end())
        if is_next and word[0] != "of" and _RIVAL_AFTER.match(after, word.end()):
            return True
    return False


def _stated_numbers(matches: list[re.Match[str]], text: str, words: Vocabulary) -> list[re.Match[str]]:
    """Beside another number, a numeral may be part of a word, as in 一共 ("in all"), or say "per", as in 1日に."""
    if len(matches) < 2:
        return matches
    gaps = [text[first.end() : second.start()] for first, second in pairwise(matches)]
    if any(map(words.hedge_word.search, (text, *gaps))):
        return matches
    if any(words.and_word.fullmatch(gap.strip()) or _RANGE.search(gap) for gap in gaps):
        return matches
    gaps.append(text[matches[-1].end() :])
    units = [leading_word(folded(gap.strip()), words.units) for gap in gaps]
    is_rate = matches[0][0] == "1" and _PER_DAY.fullmatch(gaps[0].strip())
    if units[0] and not units[0][1].strip() and units[1] and not matches[0]["han"] and not is_rate:
        return matches  # 1 hour 24 minutes

    def is_word(match: re.Match[str], gap: str, unit: tuple[str, str] | None) -> bool:
        is_attached = gap[:1].isalpha() and not gap[:1].isascii()
        if match[0] == "1":
            return not leading_word(folded(gap.strip()), words.scales) and (is_attached or unit is not None)
        counter = _COUNTER.match(gap)
        if counter and match[0] != "一" and sum(other[:1] == counter[1] for other in gaps) > 1:
            return False  # 四个？6个？
        return is_attached and bool(match["han"]) and (len(match[0]) == 1 or not match[0].strip(HAN_DIGITS))

    numbers = [match for match, gap, unit in zip(matches, gaps, units, strict=True) if not is_word(match, gap, unit)]
    return numbers or [match for match in matches if match[0] not in "一1"] or matches


def _scaled(matches: list[re.Match[str]], gaps: list[str], words: Vocabulary) -> list[tuple[str, int]]:
    """The parts of "1.5 million", "2 লাখ 50 হাজার" or "elfu 70". Empty for anything else."""
    if not matches or not any(gaps) or not all(match["digits"] and not match["exponent"] for match in matches):
        return []
    if len(matches) == 1 and _SCALE_LETTER.match(gaps[1]):
        return [(matches[0]["digits"], 10**6 if gaps[1][0] == "M" else 1000)]
    if len(matches) > 1 and all(leading := [_scale_before(gap, words) for gap in gaps[:-1]]):
        is_sum = leading == sorted(set(leading), reverse=True) and not words.hedge_word.search(" ".join(gaps))
        return [(match["digits"], scale) for match, scale in zip(matches, leading, strict=True)] if is_sum else []
    parts = []
    for match, gap in zip(matches, gaps[1:], strict=True):
        scales = []
        rest = folded(gap).strip()
        while found := leading_word(rest, words.scales):
            scales.append(words.scales[found[0]])
            rest = found[1].lstrip()
        if match is not matches[-1] and (not scales or (rest and not words.and_word.fullmatch(rest))):
            return []
        parts += [(match["digits"], scales[0] if scales else 1), *(("", scale) for scale in scales[1:])]
    if len(parts) == 1 and parts[0][1] == 1:
        scale = _scale_before(gaps[0], words)
        return [(parts[0][0], scale)] if scale else []
    return parts


def _scale_before(gap: str, words: Vocabulary) -> int:
    """Swahili and Yoruba put the word first. It is 0 where there is none."""
    if not gap:
        return 0
    gap = folded(gap)
    for text in (gap, _LINK.sub("", gap)):
        before = text.rstrip("- ").split()
        last = "".join(before[-1:])
        if scale := words.scales.get(" ".join(before[-2:])) or words.scales.get(last.rpartition("'")[2]):
            return scale
    return 0


def _values(match: re.Match[str], both_readings: bool, shorthand: bool) -> list[Fraction]:
    if match["digits"]:
        values = digit_values(match["digits"], both_readings)
        return [value * Fraction(10) ** int(match["exponent"]) for value in values] if match["exponent"] else values
    if match["han"]:
        return han_values(match["han"], both_readings, shorthand)
    whole = sum(han_values(match["whole"] or match["wholes"] or "0", False, shorthand)[:1])
    tops = han_values(match["top"] or match["taken"], False, shorthand)
    bottoms = han_values(match["bottom"] or match["parts"], False, shorthand)
    return [whole + top / bottom for top, bottom in zip(tops, bottoms, strict=False) if bottom]
