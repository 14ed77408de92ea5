"""Gold answers that can be read in two ways, such as 1.250 and (5). The file's other answers decide."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.languages import writes_decimal_comma
from megatron_polygrpo.base.records import Problem

_IN_DOUBT = r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}"
TWO_READINGS = re.compile(f"-?{_IN_DOUBT}")
# Also with a currency or a unit.
_WITH_TWO_READINGS = re.compile(rf"[^\d\\=(\[{{]*{_IN_DOUBT}[^\d\\]*")
_LONE_NUMBER = re.compile(r"[^\d\\=(\[{]*(\d[\d.,]*\d)[^\d\\]*")
_SHOWS = {
    "point": re.compile(r"[\d,]+\.(?:\d{1,2}|\d{4,})|(?:0|\d{4,}|\d+,[\d,]+)\.\d{3}|\d{1,3}(?:,\d{3}){2,}"),
    "comma": re.compile(r"[\d.]+,(?:\d{1,2}|\d{4,})|(?:0|\d{4,}|\d+\.[\d.]+),\d{3}|\d{1,3}(?:\.\d{3}){2,}"),
}
_IN_BRACKETS = re.compile(r"\((\$?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)\)")
_PLAIN = re.compile(r"[-−]?\$?\d[\d.,]*")
_TRAILING_MINUS = re.compile(r"\d[\d.,]*-")
_CLEAR_LEAD = 4  # times as many answers; a stray 1,2 may be a list


def with_decimal_points(problems: list[Problem], typed: set[int], setting: str, is_table: bool) -> list[Problem]:
    """The grader reads 1.250 as English does, so the other reading is spelled out. `typed` answers were numbers."""
    by_language = defaultdict(list)
    for index, problem in enumerate(problems):
        if index not in typed:
            by_language[problem.language].append(index)
    for indices in by_language.values():
        marked = [index for index in indices if not problems[index].answer.isdecimal()]
        doubtful = [index for index in marked if _WITH_TWO_READINGS.fullmatch(problems[index].answer)]
        if not doubtful:
            continue
        mark = setting
        if mark == "auto":
            has_whole = len(marked) < len(indices)
            mark = _decimal_mark([problems[index] for index in marked], has_whole, is_table)
        for index in doubtful if mark == "comma" else ():
            problems[index] = replace(problems[index], answer=re.sub(_IN_DOUBT, _spelled_out, problems[index].answer))
    return problems


def _spelled_out(number: re.Match[str]) -> str:
    return number[0].replace(".", "").replace(",", ".")


def _decimal_mark(problems: Sequence[Problem], has_whole: bool, is_table: bool) -> str:
    doubtful = [(problem, found) for problem in problems if (found := _WITH_TWO_READINGS.fullmatch(problem.answer))]
    marks = {found["mark"] for _, found in doubtful}
    language = problems[0].language
    if not (writes_decimal_comma(language) if language else is_table or "." in marks):
        return "point"

    numbers = [found[1] for problem in problems if (found := _LONE_NUMBER.fullmatch(problem.answer))]
    points, commas = (sum(bool(shows.fullmatch(number)) for number in numbers) for shows in _SHOWS.values())
    if points > _CLEAR_LEAD * commas:
        return "point"
    if commas > _CLEAR_LEAD * points and (language or is_table):
        return "comma"
    if not commas:
        # Nobody pads one answer to 1.250 beside a plain 18, so there the mark groups thousands.
        ends_in_zero = {found["mark"] for _, found in doubtful if found.string[found.end("mark") + 2] == "0"}
        if language and has_whole and len(ends_in_zero) == 1:
            return "comma" if "." in ends_in_zero else "point"
        if not language and not (is_table and "." in ends_in_zero):
            return "point"
        if marks == {","} and has_whole:  # translated sets keep GSM8K's 2,125
            return "point"
    problem = doubtful[0][0]
    raise UserError(
        f"{problem.place}: the mark in the answer {problem.answer} may be decimal or may group thousands, and the "
        "file's other answers do not settle it. Set data.decimal_mark to point or comma, or write it as 1250 or 1.25."
    )


def with_minus_signs(problems: list[Problem], is_table: bool) -> list[Problem]:
    """Accounting formats write -5 as (5) or 5-. Among formulas or labels, brackets are only brackets."""
    for index, problem in enumerate(problems) if is_table else ():
        if _TRAILING_MINUS.fullmatch(problem.answer):
            problems[index] = replace(problem, answer=f"-{problem.answer[:-1]}")
    bracketed = [
        index
        for index, problem in enumerate(problems)
        if _IN_BRACKETS.fullmatch(problem.answer) and problem.answer not in problem.question
    ]
    if not bracketed:
        return problems
    plain = [problem.answer for problem in problems if _PLAIN.fullmatch(problem.answer)]
    if len(plain) < 0.8 * (len(problems) - len(bracketed)):
        return problems
    if not is_table or not plain or any(answer.startswith(("-", "−")) for answer in plain):
        problem = problems[bracketed[0]]
        number = problem.answer.strip("()")
        raise UserError(f"{problem.place}: the answer {problem.answer} may be {number} or -{number}. Write which.")
    for index in bracketed:
        problems[index] = replace(problems[index], answer=f"-{problems[index].answer.strip('()')}")
    return problems
