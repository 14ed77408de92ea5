"""polyGRPO on Megatron-core and SGLang."""

from typing import TYPE_CHECKING

from megatron_polygrpo.api import evaluate, train
from megatron_polygrpo.base.errors import RunError, UserError, require

__all__ = ["RunError", "UserError", "evaluate", "grade", "train"]

if TYPE_CHECKING:
    from megatron_polygrpo.base.records import Grade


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
