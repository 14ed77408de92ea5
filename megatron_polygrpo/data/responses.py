"""Saved responses, in the form in which the reward function takes sampled ones."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from megatron_polygrpo.base.errors import UserError, require
from megatron_polygrpo.base.languages import language_tag
from megatron_polygrpo.base.records import Completion, Problem, Prompt
from megatron_polygrpo.data.files import json_rows, with_numbers
from megatron_polygrpo.data.layouts import UnusableRow, read_answer, text_of

SavedResponse = tuple[Problem, Prompt, Completion, str]
_NO_TOKENS = np.empty(0, dtype=np.int64)


def read_responses(path: Path, style: str, unlabelled: bool = False) -> Iterator[SavedResponse]:
    """Stops at a bad row: leaving one out would shift every later result against its response."""
    for place, row in json_rows(path):
        try:
            yield _saved_response(
                {key.strip().casefold(): value for key, value in row.items()}, f"{path} {place}", style, unlabelled
            )
        except UnusableRow as reason:
            raise UserError(f"{path} {place} is a row {reason}.") from reason
        except UserError as error:
            raise UserError(f"{path} {place}: {error}") from error


def in_groups(saved: Iterable[SavedResponse]) -> Iterator[list[SavedResponse]]:
    """Neighbouring rows with one question, and one `step` and `group` where they have those, as a run's rollouts do."""

    def group_of(each: SavedResponse) -> tuple:
        problem = each[0]
        is_known = bool(problem.question) or "group" in problem.columns
        require(is_known, f"{problem.place} has no `question` or `group`, by which reward.group knows its neighbours.")
        return problem.question, problem.columns.get("step"), problem.columns.get("group")

    return (list(group) for _, group in groupby(saved, group_of))


def _saved_response(row: dict[str, Any], place: str, style: str, unlabelled: bool) -> SavedResponse:
    if row.get("response") is None:
        raise UnusableRow("without a `response`")
    if not (answer := read_answer(row.get("answer"))) and not unlabelled:
        raise UnusableRow("without an `answer`")
    question, prompt = (value if isinstance(value := row.get(key), str) else "" for key in ("question", "prompt"))
    return (
        Problem(question, answer, _language(row, "question_language"), place, with_numbers(row)),
        Prompt(_language(row, "language"), prompt, _NO_TOKENS, seed=0, style=style),
        Completion(_NO_TOKENS, np.empty(0), truncated=False),
        text_of(row["response"], "response"),
    )


def _language(row: dict[str, Any], key: str) -> str | None:
    named = text_of(row.get(key), key)
    return language_tag(named) if named else None
