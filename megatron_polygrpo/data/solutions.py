"""The gold answer of a worked solution that marks none."""

import re
from fractions import Fraction

import regex

from megatron_polygrpo.base.languages import writes_decimal_comma
from megatron_polygrpo.data.conventions import TWO_READINGS
from megatron_polygrpo.grading.notation import tidy

_CALCULATION = re.compile(r"<<[^<>]*>>")
_NUMBER = r"(?:(?<![\d)] )(?<![\w)])-)?(?:\d++(?:[.,/]\d++|[ \xa0\u202f]\d{3}(?!\d))*+|\.\d++)"
_ANY_NUMBER = re.compile(_NUMBER)
_RESULT = regex.compile(rf"= ?\p{{Sc}}? ?({_NUMBER})(?! ?[-+*/x×] ?\p{{Sc}}?\d)")
_WORKING = regex.compile(r"[\d)%] ?= ?\p{Sc}?\d|\p{Latin}{3} |[^\P{L}\p{Latin}\p{Greek}]")
_TERM = regex.compile(r"\d[\d.,/]*|[\p{L}\p{M}]+")
_FORMULA = re.compile(r"\$[^$]*\$|\\text\w*\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]{2}|\p{Thai}{4}|[\p{L}\p{M}]{2,}")
_FEWEST_WORDS = 6  # of a solution; "no real solutions exist" is an answer
_SUM = regex.compile(
    r"(?<![\d.,)(/*+x×%-] ?\p{Sc}?)"
    r"(\d{0,12}\.?\d{1,12}) ?([-+*/x×]) ?\p{Sc}?(\d{0,12}\.?\d{1,12}) ?= ?\p{Sc}?(\d{1,24})\b"
)
_OPERATIONS = {"+": Fraction.__add__, "-": Fraction.__sub__, "/": Fraction.__truediv__}


def is_worked_solution(text: str) -> bool:
    """Whether it is a sentence or a sum, and not a number with a unit or a formula."""
    if text.isdecimal():
        return False
    if "\\" in text:
        return is_prose(text) or "<<" in text
    has_steps = "\n" in text and "=" in text
    return (has_steps or bool(_WORKING.search(text))) and len(_TERM.findall(text)) > 2


def is_prose(text: str) -> bool:
    """Whether it is too wordy for an answer, whatever its column is called."""
    words = len(_WORD.findall(_FORMULA.sub(" ", text))) if len(text) > 12 else 0
    return words >= _FEWEST_WORDS or (words >= 2 and "=" in text and "\n" in text)


def sure_result(solution: str, question: str, language: str | None) -> str | None:
    """The whole number on which the last equation, the last number and the last <<48/2=24>> agree."""
    text = _CALCULATION.sub("", solution)
    equations = _RESULT.findall(text)
    if not equations or "\\" in text:
        return None
    last_line = text.rpartition("\n")[2]
    numbers = _ANY_NUMBER.findall(last_line)
    result = (_RESULT.findall(last_line) or numbers or equations)[-1]
    if re.search(r"/|[.,](?!00$)\d{1,2}$", result):  # $0.50 often stands for 50 cents
        return None

    notes = [note.removesuffix(">>").rpartition("=")[2] for note in _CALCULATION.findall(solution)]
    concluding = _ANY_NUMBER.findall(last_line.rpartition("=")[2])
    if "=" in last_line and not concluding:  # it ends in "20 = x"
        return None
    if len(set(map(_digits, (result, equations[-1], *notes[-1:], *concluding)))) > 1:
        return None
    if _has_false_sum(last_line) or _ignores_a_number(question, solution):
        return None
    # It comes from prose in that language, where 1.250 is a grouped number.
    return result.replace(".", "") if writes_decimal_comma(language) and TWO_READINGS.fullmatch(result) else result


def _digits(number: str) -> str:
    return re.sub(r"[.,]00?$|\D", "", tidy(number))


def _has_false_sum(line: str) -> bool:
    for first, sign, second, stated in _SUM.findall(re.sub(r"(?<=\d)[.,](?=\d{3}(?!\d))", "", line)):
        operation = _OPERATIONS.get(sign, Fraction.__mul__)
        if Fraction(second) and operation(Fraction(first), Fraction(second)) != int(stated):
            return True
    return False


def _ignores_a_number(question: str, solution: str) -> bool:
    """A solution that leaves out one of the question's numbers may have solved another problem."""
    given, used = (
        re.findall(r"\d+", re.sub(r"(?<=\d)[., ](?=\d{3}(?!\d))", "", tidy(text))) for text in (question, solution)
    )
    # A solution writes 10% as .1 and 5% as .05.
    spellings = {spelling for run in used for spelling in (run, run.lstrip("0"), f"{run}0")}
    return any(run.strip("0") and run not in spellings for run in given)
