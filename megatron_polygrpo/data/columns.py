"""Chooses the columns that hold the question, the answer and the language."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import regex

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.config.settings import DataConfig
from megatron_polygrpo.data.layouts import UnusableRow, read_answer, read_worked
from megatron_polygrpo.data.solutions import is_prose, is_worked_solution

Column = tuple[str, ...]  # keys from the row inwards: verl's answer is ("reward_model", "ground_truth")

# The most specific first. MSVAMP's `query` is the English original, and verl's `prompt` adds its own instruction.
USUAL_NAMES = {
    "question": (
        *("m_query", "question", "problem", "extra_info.question", "instruction", "prompt", "query", "input"),
        *("question_text", "messages", "conversations"),
    ),
    "answer": (
        *("final_answer", "answer_number", "answer_key", "reward_model.ground_truth", "ground_truth", "answer"),
        *("gold_answer", "correct_answer", "expected_answer", "gold", "target", "response", "chosen", "solution"),
        *("output", "label", "correct"),
    ),
    "language": ("language", "lang", "locale", "language_code", "extra_info.language", "extra_info.lang"),
    "id": ("problem_id", "question_id", "qid", "id", "uid", "unique_id"),
    "choices": ("question.choices", "choices", "options"),
    "context": ("body", "passage", "context"),  # SVAMP and ASDiv keep a problem's facts apart from its question
}
SOLUTION_NAMES = ("chosen", "solution", "output", "response")
_WORKED_NAMES = ("response", "completion", "solution", "output", "chosen", "messages", "conversations", "answer")
_OTHER_ANSWER = re.compile(
    r"(?:final|exact|short|numeric(?:al)?|true|right|reference|gold(?:en)?|gt|)(?:answer|ans|result)s?"
)
# Prose that is no part of a problem: solutions, and MSVAMP's English original.
_NOT_MISSED = (*USUAL_NAMES["answer"], "reject", "rejected", "rationale", "explanation", "query")
_PROSE = regex.compile(r"(?:\p{L}[\p{L}\p{M}]+,? ){3}|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{8}")


def names_both(cells: list[str], config: DataConfig) -> bool:
    """Whether a table's line is its header."""
    present = set(map(_spelling, cells))
    return all(present.intersection(map(_spelling, _wanted(role, config))) for role in _required(config))


def choose_columns(sample: Sequence[dict[str, Any]], config: DataConfig, source: str) -> dict[str, Column]:
    """For each role, the first usual column that holds something in the sampled rows."""
    available = list(dict.fromkeys(column for row in sample for column in _columns(row)))
    chosen: dict[str, Column] = {}
    for role in USUAL_NAMES:
        found = [
            column
            for name in _wanted(role, config)
            for column in available
            if _spelling(".".join(column)) == _spelling(name) and column not in chosen.values()
        ]
        filled = [column for column in found if any(cell(row, column) not in (None, "") for row in sample)]
        if found:
            chosen[role] = (filled or found)[0]
        elif (named := _named(role, config)) or role in _required(config):
            raise UserError(
                f"{source} has no {f'column {named!r}' if named else f'{role} column'}. "
                f"Set data.{role}_column to one of: {', '.join('.'.join(column) for column in available[:40])}."
                + (" To train without answers, set data.unlabelled=true." if role == "answer" and not named else "")
            )
    if chosen["question"] == ("instruction",) and ("input",) in available:  # Alpaca's layout splits the question
        chosen["input"] = ("input",)
    if "answer" not in chosen:
        return chosen
    if not config.answer_column and holds_solutions(sample, chosen["answer"]):
        others = [column for column in available if column not in chosen.values()]
        chosen["answer"] = _short_answers(sample, chosen["answer"], others, source)
    if not config.question_column and "context" not in chosen:
        _check_questions_are_whole(sample, chosen, source)
    return chosen


def choose_worked(sample: Sequence[dict[str, Any]], named: str | None, source: str) -> Column:
    """The named column, or else the first usual one that holds more than final answers."""
    available = list(dict.fromkeys(column for row in sample for column in _columns(row)))
    for name in [named] if named else _WORKED_NAMES:
        for column in (column for column in available if _spelling(".".join(column)) == _spelling(name)):
            texts = list(filter(None, _answers(sample, column, read_worked)))
            if named or sum(is_worked_solution(text) or is_prose(text) for text in texts) > len(texts) / 2:
                return column
    raise UserError(
        f"{source} has no {f'column {named!r}' if named else 'column of worked responses'}. "
        f"Set data.response_column to one of: {', '.join('.'.join(column) for column in available[:40])}."
    )


def _check_questions_are_whole(sample: Sequence[dict[str, Any]], chosen: dict[str, Column], source: str) -> None:
    """Questions with no number in them, beside prose that has the numbers, could only be answered by guessing."""

    def have_numbers(texts: Iterable[Any]) -> bool:
        return sum(re.search(r"\d", str(text)) is not None for text in texts) > len(sample) / 2

    answers = _answers(sample, chosen["answer"])
    questions = ([cell(row, chosen.get(role)) for role in ("question", "input")] for row in sample)
    if "choices" in chosen or have_numbers(questions) or not have_numbers(answers):
        return
    for name in unused_prose(sample, chosen):
        texts = [str(cell(row, tuple(name.split(".")))) for row in sample]
        # Working has the answer in it.
        if have_numbers(text for text, answer in zip(texts, answers, strict=True) if answer not in text):
            raise UserError(
                f"{source}: the questions hold no numbers, and the column {name} does. Set data.context_column={name} "
                f"to put it before the question, or data.question_column={'.'.join(chosen['question'])} to do without."
            )


def holds_solutions(sample: Sequence[dict[str, Any]], column: Column) -> bool:
    """Whether most of a column is working that marks no answer."""
    is_solution = is_worked_solution if _spelling(column[-1]) in SOLUTION_NAMES else is_prose
    texts = list(filter(None, _answers(sample, column)))
    return sum(map(is_solution, texts)) > len(texts) / 2


def _short_answers(sample: Sequence[dict[str, Any]], solutions: Column, others: list[Column], source: str) -> Column:
    """The column with the solutions' results, known by its name. One that only looks like it is asked about."""
    endings = [re.sub(r"\W", "", text[-80:]) for text in _answers(sample, solutions)]
    named = []
    alike = []
    for column in others:
        texts = _answers(sample, column)
        if sum(bool(text) and len(text) < 100 and not is_prose(text) for text in texts) <= len(texts) / 2:
            continue
        if _OTHER_ANSWER.fullmatch(_spelling(column[-1])) or _spelling(column[-1]) in map(
            _spelling, USUAL_NAMES["answer"]
        ):
            named.append(column)
        bare = [re.sub(r"\W", "", text) for text in texts]
        concluded = sum(bool(text) and text in ending for text, ending in zip(bare, endings, strict=True))
        if "answer" in _spelling(column[-1]) or concluded > 0.6 * len(texts):
            alike.append(column)
    if len(sure := [column for column in named if column in alike]) == 1:
        return sure[0]
    if named or alike:
        raise UserError(
            f"{source}: {'.'.join(solutions)} holds worked solutions that mark no answer. Set data.answer_column to "
            f"the column of short answers, such as {' or '.join(repr('.'.join(column)) for column in named or alike)}."
        )
    return solutions


def _answers(sample: Sequence[dict[str, Any]], column: Column, read: Callable[[Any], str] = read_answer) -> list[str]:
    texts = [""] * len(sample)
    for index, row in enumerate(sample):
        with suppress(UnusableRow):  # it is reported when it is read
            texts[index] = read(cell(row, column))
    return texts


def unused_prose(sample: Sequence[dict[str, Any]], chosen: dict[str, Column]) -> list[str]:
    """Columns that hold sentences, but that nothing reads."""
    unused = []
    for column in dict.fromkeys(column for row in sample for column in _columns(row)):
        is_read = any(column[: len(used)] == used for used in chosen.values())
        if is_read or _spelling(column[-1]) in map(_spelling, _NOT_MISSED):
            continue
        texts = [text for row in sample if isinstance(text := cell(row, column), str) and text]
        if sum(_PROSE.search(text) is not None for text in texts) > len(texts) / 2:
            unused.append(".".join(column))
    return unused


def cell(row: dict[str, Any], column: Column | None) -> Any:
    if column is None:
        return None
    value: Any = row
    for key in column:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _required(config: DataConfig) -> tuple[str, ...]:
    return ("question",) if config.unlabelled else ("question", "answer")


def _named(role: str, config: DataConfig) -> str | None:
    return getattr(config, f"{role}_column", None)


def _wanted(role: str, config: DataConfig) -> Sequence[str]:
    named = _named(role, config)
    return [named] if named else USUAL_NAMES[role]


def _spelling(name: str) -> str:
    """`Final Answer`, `final_answer` and `finalAnswer` are one name."""
    return re.sub(r"[\s_-]", "", name).casefold()


def _columns(row: dict[str, Any], depth: int = 3) -> Iterable[Column]:
    for key, value in row.items():
        yield (key,)
        if isinstance(value, dict) and depth > 1:
            yield from ((key, *inner) for inner in _columns(value, depth - 1))
