"""Grades saved responses again, so that evaluations from different releases are compared by one grader."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import numpy as np

from megatron_polygrpo.base.records import Completion, Problem, Prompt, Response
from megatron_polygrpo.config.settings import PromptConfig
from megatron_polygrpo.evaluation.folder import Row
from megatron_polygrpo.evaluation.strictness import is_leniently_right, is_strictly_right
from megatron_polygrpo.grading.grader import grade
from megatron_polygrpo.grading.symbolic import WORKERS

_NO_TOKENS = np.empty(0)


def regraded(rows: Iterable[Row], asked: PromptConfig) -> Iterator[Row]:
    """With the strict and the lenient verdict of this release."""
    shown = "\n".join([asked.system or "", *(text for example in asked.examples for text in example.values())])

    def regrade(batch: tuple[Row, ...]) -> list[Row]:
        return [row | _verdicts(row, asked.style, f"{shown}\n{asked.user_turn}\n{row['question']}") for row in batch]

    with ThreadPoolExecutor(WORKERS) as graders:
        for batch in graders.map(regrade, batched(rows, 64, strict=False), buffersize=2 * WORKERS):
            yield from batch


def _verdicts(row: Row, style: str, prompt_text: str) -> Row:
    # The chat template may have opened the thinking, and the prompt is not saved. Then nothing was extracted.
    if style == "r1" and "</think>" not in row["response"] and row["extracted"] is None and not row["lenient"]:
        return {}
    problem = Problem(row["question"], row["answer"], row["question_language"])
    prompt = Prompt(row["language"], prompt_text, _NO_TOKENS, seed=0, style=style)
    result = grade(
        row["response"],
        problem.answer,
        asked=prompt.language,
        question_language=problem.language,
        prompt=prompt_text,
        style=style,
    )
    response = Response(prompt, Completion(_NO_TOKENS, _NO_TOKENS, row["truncated"]), row["response"], result, {})
    return {
        "strict": is_strictly_right(response),
        "lenient": is_leniently_right(problem, response),
        "grading_failed": result.failed,
    }
