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

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.base.languages import language_code, writes_decimal_comma
from megatron_polygrpo.base.records import Problem
from megatron_polygrpo.base.seeds import derive_seed
from megatron_polygrpo.config.settings import DataConfig
from megatron_polygrpo.data.choices import ANSWER_KEYS, fitting_keys, read_written_choices
from megatron_polygrpo.data.columns import Column, cell, choose_columns, names_both, unused_prose
from megatron_polygrpo.data.files import file_format, with_numbers
from megatron_polygrpo.data.layouts import (
    TWO_READINGS,
    UnusableRow,
    closing_number,
    has_format_instruction,
    is_sure,
    is_worked_solution,
    plain_answer,
    read_answer,
    read_question,
    text_of,
    without_format_instruction,
)
from megatron_polygrpo.data.sources import Source, find_sources
from megatron_polygrpo.grading.comparison import MAX_ANSWER_CHARACTERS, is_gold

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 1000  # the columns are chosen from these
_PLACES_SHOWN = 5
_FOOTERS = ("Total", "TOTAL", "Sum", "Grand Total")  # a spreadsheet's last row
_SOLUTION_COLUMNS = ("chosen", "solution", "output", "response")


@dataclass
class Reading:
    """What came of one source."""

    name: str
    columns: dict[str, Column]
    answer_key: str = "label"  # how an answer names its choice
    problems: list[Problem] = field(default_factory=list)
    remarks: Counter[str] = field(default_factory=Counter)
    places: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def remark(self, remark: str, place: str) -> None:
        self.remarks[remark] += 1
        if self.remarks[remark] <= _PLACES_SHOWN:
            self.places[remark].append(place)


def load_problems(config: DataConfig, keep_columns: bool = False) -> Sequence[Problem]:
    """With `keep_columns`, each problem holds on to its whole row."""
    return select_problems(read_sources(config, keep_columns), config.limit)


def read_sources(config: DataConfig, keep_columns: bool = False) -> Iterator[Reading]:
    if not config.train:
        raise UserError("Set data.train to a file, a folder, a glob or a Hub id.")
    for entry in config.train:
        for source in find_sources(entry, lambda cells: names_both(cells, config)):
            yield _read(source, config, keep_columns)


def select_problems(readings: Iterable[Reading], limit: int | None) -> list[Problem]:
    problems = [problem for reading in readings for problem in reading.problems]
    _report_conflicts(problems)
    if limit is None or limit >= len(problems):
        return problems
    # Not the run's seed: runs that differ in seed must train on the same problems.
    kept = random.Random(derive_seed("data.limit")).sample(range(len(problems)), limit)
    return [problems[index] for index in sorted(kept)]


def fingerprint(problems: Iterable[Problem]) -> str:
    """Changes with the problems and their order, and not with where they are kept."""
    digest = hashlib.blake2b(digest_size=16)
    for problem in problems:
        question, answer = problem.question, problem.answer
        digest.update(f"{len(question)},{len(answer)},{problem.language}:{question}{answer}".encode())
    return digest.hexdigest()


def _report_conflicts(problems: Sequence[Problem]) -> None:
    """One of two answers to a question is wrong, and would reward a wrong response."""
    first: dict[str, Problem] = {}
    conflicts = []
    for problem in problems:
        other = first.setdefault(problem.question, problem)
        if other.answer != problem.answer and not is_gold(problem.answer, other.answer, ()):
            conflicts.append(f"{problem.place} has {problem.answer}, and {other.place} has {other.answer}")
    if conflicts:
        shown = "; ".join(conflicts[:_PLACES_SHOWN])
        log.warning("Conflicting answers to one question, in %d places. All are kept: %s", len(conflicts), shown)


def _read(source: Source, config: DataConfig, keep_columns: bool) -> Reading:
    sample = list(islice(source.rows, _SAMPLE_ROWS))
    if not sample:
        raise UserError(f"{source.name} has no rows.")
    rows = [row for _, row in sample]
    reading = Reading(source.name, choose_columns(rows, config, source.name))
    if unused := unused_prose(rows, reading.columns):
        remedy = "If one belongs before the question, name it in data.context_column."
        log.warning("%s: columns of prose that are left unused: %s. %s", source.name, ", ".join(unused), remedy)
    if "choices" in reading.columns:
        reading.answer_key = _answer_key(rows, reading)
    for place, row in chain(sample, source.rows):
        try:
            problem = _problem(row, place, reading, source.language)
            reading.problems.append(replace(problem, columns=with_numbers(row)) if keep_columns else problem)
        except UnusableRow as reason:
            reading.remark(f"{reason}, left out", place)
    reports = [
        f"{count:,} {'row' if count == 1 else 'rows'} {remark}: "
        f"{', '.join(reading.places[remark])}{', ...' if count > _PLACES_SHOWN else ''}"
        for remark, count in reading.remarks.items()
    ]
    if not reading.problems:
        raise UserError(f"{source.name} has no usable row. It has {'; '.join(reports)}")
    for report in reports:
        log.warning("%s: %s", source.name, report)
    return reading


def _answer_key(rows: list[dict[str, Any]], reading: Reading) -> str:
    sample = []
    for row in rows:
        with suppress(UnusableRow):  # it is reported when it is read
            choices = read_written_choices(cell(row, reading.columns["choices"]))
            sample.append((read_answer(cell(row, reading.columns["answer"])), choices))
    answer, options = (with_numbers(cell(rows[0], reading.columns[role])) for role in ("answer", "choices"))
    is_index = isinstance(answer, int) and not (isinstance(options, list) and answer in options)
    key, *others = fitting_keys(sample, is_index)
    if others:
        log.warning("%s: an answer is read as a choice's %s. It could be its %s.", reading.name, key, others[0])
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
    if has_format_instruction(question):
        whole, question = question, without_format_instruction(question)
        outcome = "which is taken off" if question != whole else "it seems, which could not be taken off"
        reading.remark(f"with an instruction on the answer's format, {outcome}", place)

    named = text_of(cell(row, columns.get("language")), "language") or wrapper_language
    try:
        language = language_code(named) if named else source_language
    except UserError as error:
        raise UserError(f"{reading.name} {place}: {error}") from error

    answer = _answer(row, place, reading, language, wrapped=wrapper_language is not None)
    if "choices" in columns:
        options, answer = _options(cell(row, columns["choices"]), answer, reading)
        question += options
    return Problem(question, sys.intern(answer), language, f"{reading.name} {place}")


def _options(value: Any, answer: str, reading: Reading) -> tuple[str, str]:
    """The lines that follow the question, and the answer as one of their labels."""
    choices = read_written_choices(value)
    label = ANSWER_KEYS[reading.answer_key](answer, choices)
    if not choices and isinstance(value, str) and value.strip(" []"):
        return f"\n{text_of(value, 'choice')}", answer
    if choices and label is None:
        raise UnusableRow(f"whose answer is not a choice's {reading.answer_key}")
    return "".join(f"\n{name}. {option}" for name, option in choices.items()), label or answer


def _answer(row: dict[str, Any], place: str, reading: Reading, language: str | None, wrapped: bool) -> str:
    column = reading.columns["answer"]
    answer = plain_answer(read_answer(cell(row, column)))
    if (wrapped or "<<" in answer or column[-1].casefold() in _SOLUTION_COLUMNS) and is_worked_solution(answer):
        solution, answer = answer, closing_number(answer, language)
        if not is_sure(answer, solution):
            raise UnusableRow("with a worked solution that marks no answer and does not end in a clear result")
        if answer:
            reading.remark("with a worked solution that marks no answer, so its closing number is taken", place)
    if not answer:
        raise UnusableRow("without an answer")
    if len(answer) > MAX_ANSWER_CHARACTERS:
        raise UnusableRow(f"with an answer of over {MAX_ANSWER_CHARACTERS} characters")
    if TWO_READINGS.fullmatch(answer) and _may_be_comma_style(answer, language, file_format(Path(reading.name))):
        reading.remark("with an answer like 1,250 or 1.250, which is graded as English reads it", place)
    return answer


def _may_be_comma_style(answer: str, language: str | None, kind: str | None) -> bool:
    """Translated sets keep GSM8K's 1,250, but a spreadsheet writes its own language's numbers."""
    if language is None:
        return kind in (".csv", ".tsv") and "." in answer
    return writes_decimal_comma(language) and (kind == ".csv" or "." in answer)
