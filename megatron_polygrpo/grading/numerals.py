"""The values of a numeral, in any language's digits, grouping and decimal mark."""

import re
import unicodedata
from fractions import Fraction

HAN_DIGITS = "〇零一二两兩三四五六七八九壹贰貳叁參肆伍陆陸柒捌玖"
HAN_UNITS = "十拾百佰千仟万萬亿億兆"
HAN_POINTS = "点點"
# Unicode gives 两 no value in older versions, and gives 兆 a million where Japanese means 10^12.
_HAN = {"两": 2, "兩": 2, "兆": 10**12}
_HAN = {char: _HAN.get(char) or int(unicodedata.numeric(char)) for char in HAN_DIGITS + HAN_UNITS}
_HAN_TO_ASCII = str.maketrans({char: str(_HAN[char]) for char in HAN_DIGITS} | dict.fromkeys(HAN_POINTS, "."))


def _convention(point: str, group: str) -> re.Pattern[str]:
    thousands = rf"[1-9]\d{{0,2}}(?P<mark>[{group} '])\d{{3}}(?:(?P=mark)\d{{3}})*"
    lakhs = rf"[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"
    return re.compile(rf"(?P<whole>\d*|{thousands}|{lakhs})(?:[{point}](?P<decimals>\d+))?")


_DECIMAL_POINT = _convention(".", ",")
_DECIMAL_COMMA = _convention(",", ".")
_NO_MARKS = str.maketrans("", "", "., '")


def digit_values(digits: str, both_readings: bool) -> list[Fraction]:
    """What digits and separators can mean. Where `1.000` may be either, the decimal point's reading is first."""
    if digits.isdecimal():
        return [Fraction(int(digits))]
    values = []
    for convention in (_DECIMAL_POINT, _DECIMAL_COMMA):
        if match := convention.fullmatch(digits):
            decimals = match["decimals"] or ""
            values.append(Fraction(int(match["whole"].translate(_NO_MARKS) + decimals), 10 ** len(decimals)))
            if not both_readings:
                break
    return values


def scaled_values(parts: list[tuple[str, int]], both_readings: bool) -> list[Fraction]:
    """Adds up runs of digits, each with the unit after it: 3万5千 is [("3", 10000), ("5", 1000)]."""
    readings = [digit_values(digits, both_readings) if digits else [Fraction(0)] for digits, _ in parts]
    if not all(readings):
        return []
    values = []
    for reading in (0, -1):
        terms: list[tuple[Fraction, int]] = []
        for (digits, unit), counts in zip(parts, readings, strict=True):
            count = counts[reading]
            while terms and terms[-1][1] < unit:  # a large unit multiplies the smaller ones before it
                count += terms.pop()[0]
            if terms and terms[-1][1] == unit:  # two numbers side by side
                return []
            terms.append(((count if count or digits else Fraction(1)) * unit, unit))
        values.append(sum((term for term, _ in terms), Fraction(0)))
    return values


def han_values(numeral: str, both_readings: bool, shorthand: bool) -> list[Fraction]:
    """Reads 十八, 二〇二四, 三点五, 千二百 and 7.5万. With `shorthand`, 一万二 is 12,000 as in Chinese."""
    pieces = re.split(f" ?([{HAN_UNITS}])", numeral.translate(_HAN_TO_ASCII))
    runs = pieces[::2]
    units = [_HAN[unit] for unit in pieces[1::2]]
    last_unit = units[-1] // 10 if shorthand and units and len(runs[-1]) == 1 else 1
    parts = [*zip(runs, units, strict=False), *([(runs[-1], last_unit)] if runs[-1] else [])]
    return scaled_values(parts, both_readings)


def ethiopic_value(numeral: str) -> int:
    """Ge'ez numerals add up, except that ፻ and ፼ multiply what is before them."""
    total = hundreds = ones = 0
    for value in (int(unicodedata.numeric(char)) for char in numeral):
        if value == 10_000:
            total = (total + hundreds + ones or 1) * value
            hundreds = 0
            ones = 0
        elif value == 100:
            hundreds = (ones or 1) * value
            ones = 0
        else:
            ones += value
    return total + hundreds + ones
