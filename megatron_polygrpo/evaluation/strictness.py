"""Two readings of one graded response. A gain in the strict one alone is a gain in format."""

import regex

from megatron_polygrpo.base.records import Problem, Response
from megatron_polygrpo.grading.comparison import is_gold
from megatron_polygrpo.grading.extraction import split_thinking

_TAIL = 1000  # characters; a conclusion stands at the end
_CHOICE = regex.compile(r"(?<![\p{Latin}\d])(?!A \p{Ll})[A-H](?![\p{Latin}\d'’])")
_FORMULA_OR_NUMBER = regex.compile(
    r"\$\$[^$]+\$\$|\$(?![\d.,]+ \p{L}{2})[^$\n]+\$(?!\d)|\\\(.+?\\\)|\\\[(?s:.+?)\\\]"
    r"|(?:(?<![\p{Latin}\d)] ?)[-−]|(?<=\p{Latin}{2} )[-−])?\d+(?:[.,/]\d+|[ \xa0\u202f]\d{3}(?!\d))*%?"
)


def is_strictly_right(response: Response) -> bool:
    """The right answer, where prompt.style asks for it."""
    return response.grade.correct and response.grade.marked


def is_leniently_right(problem: Problem, response: Response) -> bool:
    """The grader's verdict, which accepts a box too; where nothing is marked, the last value or choice written."""
    if response.grade.extracted is not None or response.completion.truncated:  # a cut response concludes nothing
        return response.grade.correct
    text = split_thinking(response.text, response.prompt.text)[1] if response.prompt.style == "r1" else response.text
    written = last_value(text, problem.answer)
    languages = tuple(language for language in (response.prompt.language, problem.language) if language)
    return bool(written and is_gold(written, problem.answer, languages))


def last_value(text: str, gold: str) -> str | None:
    """The gold only says whether to look for a choice's letter."""
    pattern = _CHOICE if _CHOICE.fullmatch(gold) else _FORMULA_OR_NUMBER
    written = pattern.findall(text[-_TAIL:])
    return written[-1] if written else None
