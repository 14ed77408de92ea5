"""polyGRPO on Megatron-core and SGLang."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_polygrpo.api import evaluate, status, train
from megatron_polygrpo.base.errors import RunError, UserError, require

__all__ = ["RunError", "UserError", "evaluate", "grade", "needs_question_language", "same_answer", "status", "train"]
__all__ += ["Completion", "Grade", "Group", "Problem", "Prompt", "Response"]

if TYPE_CHECKING:
    from megatron_polygrpo.base.records import Completion, Grade, Group, Problem, Prompt, Response


def __getattr__(name: str) -> Any:
    """The record types need NumPy, which would slow the start of every command."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from megatron_polygrpo.base import records

    return getattr(records, name)


def grade(response: str, answer: str | float, language: str | None = None, *, style: str = "paper") -> Grade:
    """Grades a response as training does. The result has `.correct`, `.format` and `.extracted`."""
    from megatron_polygrpo.base.languages import language_tag
    from megatron_polygrpo.base.styles import STYLES
    from megatron_polygrpo.data.layouts import read_answer
    from megatron_polygrpo.grading import grader

    gold = read_answer(answer)
    require(bool(gold), "The answer is empty.")
    require(style in STYLES, f"style={style} must be one of: {', '.join(STYLES)}.")
    return grader.grade(response, gold, asked=language_tag(language) if language else None, style=style)


def same_answer(a: str | None, b: str | None, language: str | None = None, *, b_language: str | None = None) -> bool:
    """Whether two extracted answers have one value. `language` is that of both, unless `b` has its own."""
    from megatron_polygrpo.base.languages import language_tag
    from megatron_polygrpo.grading.agreement import are_same

    first, second = (language_tag(name) if name else None for name in (language, b_language or language))
    return are_same(a, b, first, second)


def needs_question_language[F: Callable[..., Any]](function: F) -> F:
    """Marks a reward or an advantage function, so that data with no language is refused before training starts."""
    vars(function)["needs_question_language"] = True
    return function
