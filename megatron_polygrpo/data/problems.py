"""Problems from files and the Hub."""

import hashlib
import logging
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.languages import language_code
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.base.seeds import derive_seed
from megatron_polygrpo.config.settings import DataConfig
from megatron_polygrpo.data.choices import ANSWER_KEYS, fitting_keys, read_written_choices
from megatron_polygrpo.data.columns import (
    SOLUTION_NAMES,
    Column,
    cell,
    choose_columns,
    choose_worked,
    holds_solutions,
    names_both,
    unused_prose,
)
from megatron_polygrpo.data.conventions import with_decimal_points, with_minus_signs
from megatron_polygrpo.data.files import WrittenNumber, file_format, with_numbers
from megatron_polygrpo.data.layouts import (
    UnusableRow,
    has_format_instruction,
    plain_answer,
    read_answer,
    read_question,
    read_worked,
    text_of,
    without_format_instruction,
)
from megatron_polygrpo.data.solutions import is_worked_solution, sure_result
from megatron_polygrpo.data.sources import FOR_TRAINING, Source, find_sources
from megatron_polygrpo.data.translations import has_words
from megatron_polygrpo.grading.comparison import MAX_ANSWER_CHARACTERS, is_gold

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 1000  # the columns are chosen from these
_PLACES_SHOWN = 5
_FOOTERS = ("Total", "TOTAL", "Sum", "Grand Total")  # a spreadsheet's last row


@dataclass
class Reading:
    """What came of one source."""

    name: str
    columns: dict[str, Column]
    of_solutions: bool  # the answer's column holds working, and not only results
    unused: list[str]  # columns of prose
    keeps_unlabelled: bool = False
    answer_key: str = "label"  # how an answer names its choice
    problems: list[Problem] = field(default_factory=list)
    remarks: Counter[str] = field(default_factory=Counter)
    places: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def remark(self, remark: str, place: str) -> None:
        self.remarks[remark] += 1
        if self.remarks[remark] <= _PLACES_SHOWN:
            self.places[remark].append(place)

    def reports(self) -> Iterator[str]:
        if self.unused:
            remedy = "If one belongs before the question, name it in data.context_column."
            yield f"columns of prose that are left unused: {', '.join(self.unused)}. {remedy}"
        for remark, count in self.remarks.items():
            places = ", ".join(self.places[remark]) + (", ..." if count > _PLACES_SHOWN else "")
            yield f"{count:,} {'row' if count == 1 else 'rows'} {remark}: {places}"


def load_problems(config: DataConfig, keep_columns: bool = False, worked: bool = False) -> Sequence[Problem]:
    """With `keep_columns`, each problem holds on to its whole row. With `worked`, it must have a worked response."""
    return select_problems(read_sources(config, keep_columns, worked=worked), config.limit)


def read_sources(
    config: DataConfig, keep_columns: bool = False, splits: Sequence[str] = FOR_TRAINING, worked: bool = False
) -> Iterator[Reading]:
    for reading in read_quietly(config, keep_columns, splits, worked):
        for report in reading.reports():
            log.warning("%s: %s", reading.name, report)
        yield reading


def read_quietly(
    config: DataConfig, keep_columns: bool = False, splits: Sequence[str] = FOR_TRAINING, worked: bool = False
) -> Iterator[Reading]:
    if not config.train:
        raise UserError("Set data.train to a file, a folder, a glob or a Hub id.")
    for entry in config.train:
        for source in find_sources(entry, lambda cells: names_both(cells, config), splits):
            yield _read(source, config, keep_columns, worked)


def select_problems(readings: Iterable[Reading], limit: int | None) -> list[Problem]:
    return subset(_without_conflicts([problem for reading in readings for problem in reading.problems]), limit)


def subset(problems: list[Problem], limit: int | None) -> list[Problem]:
    if limit is None or limit >= len(problems):
        return problems
    # Not the run's seed: runs that differ in seed must train on the same problems.
    kept = random.Random(derive_seed("data.limit")).sample(range(len(problems)), limit)
    return [problems[index] for index in sorted(kept)]


def fingerprint(problems: Iterable[Problem]) -> str:
    """Changes with the problems and their order, and not with where they are kept."""
    digest = hashlib.blake2b(digest_size=16)
    for problem in problems:
        question = problem.question
        answer = problem.answer
        digest.update(f"{len(question)},{len(answer)},{problem.language}:{question}{answer}".encode())
    return digest.hexdigest()


def _without_conflicts(problems: list[Problem]) -> list[Problem]:
    """One of two answers to a question is wrong, and nothing says which."""
    first: dict[int, Problem] = {}
    conflicts: dict[int, str] = {}
    keys = [hash(_respaced(problem.question)) for problem in problems]  # a second copy would double the memory
    for key, problem in zip(keys, problems, strict=True):
        other = first.setdefault(key, problem) if problem.answer else problem
        if other is not problem and key not in conflicts and _contradicts(problem, other):
            conflicts[key] = f"{problem.place} has {problem.answer}, and {other.place} has {other.answer}"
    if not conflicts:
        return problems
    kept = [problem for key, problem in zip(keys, problems, strict=True) if key not in conflicts]
    shown = "; ".join(islice(conflicts.values(), _PLACES_SHOWN))
    require(bool(kept), f"Every question has conflicting answers: {shown}. Check data.question_column.")
    log.warning("%d rows that give one question different answers, left out: %s", len(problems) - len(kept), shown)
    return kept


def _respaced(question: str) -> str:
    # Only the plain space is printable, and most questions have no other.
    return question if question.isprintable() and "  " not in question else " ".join(question.split())


def _contradicts(problem: Problem, other: Problem) -> bool:
    if problem.answer == other.answer or (
        problem.language != other.language and has_words(problem.answer + other.answer)
    ):
        return False
    return not (is_gold(problem.answer, other.answer, ()) or is_gold(other.answer, problem.answer, ()))


def _read(source: Source, config: DataConfig, keep_columns: bool, worked: bool) -> Reading:
    sample = list(islice(source.rows, _SAMPLE_ROWS))
    if not sample:
        raise UserError(f"{source.name} has no rows.")
    rows = [row for _, row in sample]
    columns = choose_columns(rows, config, source.name)
    if worked or config.response_column:
        columns["response"] = choose_worked(rows, config.response_column, source.name)
    answers = columns.get("answer")
    of_solutions = answers is not None and (answers[-1].casefold() in SOLUTION_NAMES or holds_solutions(rows, answers))
    reading = Reading(source.name, columns, of_solutions, unused_prose(rows, columns), config.unlabelled)
    if "choices" in columns and answers:
        sample += source.rows  # a file that is sorted by answer shows its last choice only at its end
        reading.answer_key = _answer_key([row for _, row in sample], reading, config.choice_answer)
    typed = set()
    for place, row in chain(sample, source.rows):
        try:
            problem = _problem(row, place, reading, source.language)
            if not problem.answer.isdecimal() and isinstance(cell(row, answers), WrittenNumber | float):
                typed.add(len(reading.problems))
            reading.problems.append(replace(problem, columns=with_numbers(row)) if keep_columns else problem)
        except UnusableRow as reason:
            reading.remark(f"{reason}, left out", place)
    if not reading.problems:
        raise UserError(f"{source.name} has no usable row. It has {'; '.join(reading.reports())}")
    is_table = file_format(Path(source.name)) in (".csv", ".tsv")
    reading.problems = with_minus_signs(reading.problems, is_table)
    reading.problems = with_decimal_points(reading.problems, typed, config.decimal_mark, is_table)
    return reading


def _answer_key(rows: list[dict[str, Any]], reading: Reading, setting: str) -> str:
    if setting != "auto":
        return setting
    sample = []
    for row in rows:
        with suppress(UnusableRow):  # it is reported when it is read
            choices = read_written_choices(cell(row, reading.columns["choices"]))
            sample.append((read_answer(cell(row, reading.columns["answer"])), choices))
    key, *rivals = fitting_keys(sample)
    require(
        not rivals,
        f"{reading.name}: its answers name their choices in a way that can be read as {' or '.join([key, *rivals])}. "
        "Set data.choice_answer to the right one, or write the answers as letters.",
    )
    return key


def _problem(row: dict[str, Any], place: str, reading: Reading, source_language: str | None) -> Problem:
    columns = reading.columns
    question, wrapper_language = read_question(cell(row, columns["question"]))
    if "input" in columns:
        question = f"{question}\n\n{text_of(cell(row, columns['input']), 'question')}".strip()
    if not question or question in _FOOTERS:
        raise UnusableRow("without a question")
    if "context" in columns and (context := text_of(cell(row, columns["context"]), "context")) not in question:
        question = f"{context} {question}"
    worked = read_worked(cell(row, columns["response"])) if "response" in columns else ""
    if "response" in columns and not worked:
        raise UnusableRow("without a worked response")
    if has_format_instruction(question):
        whole = question
        question = without_format_instruction(question)
        outcome = "which is taken off" if question != whole else "it seems, which could not be taken off"
        reading.remark(f"with an instruction on the answer's format, {outcome}", place)

    named = text_of(cell(row, columns.get("language")), "language") or wrapper_language
    try:
        language = language_code(named) if named else source_language
    except UserError as error:
        raise UserError(f"{reading.name} {place}: {error}") from error

    try:
        answer = _answer(row, place, reading, question, language, wrapped=wrapper_language is not None)
    except UnusableRow as reason:
        if not reading.keeps_unlabelled:
            raise
        if not worked:  # supervised training has no use for an answer
            reading.remark(f"{reason}, kept as unlabelled", place)
        answer = ""
    if "choices" in columns:
        options, answer = _options(cell(row, columns["choices"]), answer, reading)
        question += options
    identifier = cell(row, columns.get("id"))
    identifier = str(identifier).strip() or None if identifier is not None else None
    return Problem(question, sys.intern(answer), language, f"{reading.name} {place}", id=identifier, worked=worked)


def _options(value: Any, answer: str, reading: Reading) -> tuple[str, str]:
    """The lines that follow the question, and the answer as one of their labels."""
    choices = read_written_choices(value)
    label = ANSWER_KEYS[reading.answer_key](answer, choices) if answer else ""
    if not choices and isinstance(value, str) and value.strip(" []"):
        return f"\n{text_of(value, 'choice')}", answer
    if choices and label is None:
        raise UnusableRow(f"whose answer names no choice, when read as {reading.answer_key}")
    return "".join(f"\n{name}. {option}" for name, option in choices.items()), label or answer


def _answer(
    row: dict[str, Any], place: str, reading: Reading, question: str, language: str | None, wrapped: bool
) -> str:
    answer = plain_answer(read_answer(cell(row, reading.columns.get("answer"))))
    if (
        (wrapped or "<<" in answer or reading.of_solutions)
        and "choices" not in reading.columns
        and is_worked_solution(answer)
    ):
        result = sure_result(answer, question, language)
        if result is None:
            raise UnusableRow("with a worked solution that marks no answer and does not end in a clear result")
        reading.remark("with a worked solution that marks no answer, so its closing number is taken", place)
        return result
    if not answer:
        raise UnusableRow("without an answer")
    if len(answer) > MAX_ANSWER_CHARACTERS:
        raise UnusableRow(f"with an answer of over {MAX_ANSWER_CHARACTERS} characters")
    return answer
