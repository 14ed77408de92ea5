"""Grades a response. Training, evaluation and `polygrpo score` all come through here."""

import re

from megatron_polygrpo.base.records import Grade
from megatron_polygrpo.config.settings import RewardConfig
from megatron_polygrpo.grading.comparison import MAX_ANSWER_CHARACTERS, MAX_ITEMS, all_are_gold, is_gold, is_list
from megatron_polygrpo.grading.extraction import extract
from megatron_polygrpo.grading.notation import tidy, visible

MIN_OWN_CHARACTERS = 20  # thinking with less than this beside its copied sentences is an echo
_MIN_COPIED_SENTENCE = 8
_TAGS = re.compile(r"\[Thinking\]|</?think>")
_MARKS = re.compile(r"[\W_]{5,}")
_SENTENCE = re.compile(r"[^.!?。！？।\n]+")


def grade(
    response: str,
    answer: str,
    *,
    asked: str | None = None,
    question_language: str | None = None,
    prompt: str = "",
    min_thinking: int = 100,
    style: str = "paper",
) -> Grade:
    """`prompt` is the text that the model was shown, worked examples included. Safe to call from any thread."""
    languages = tuple(language for language in (asked, question_language) if language)
    parts, marked, thinking, either = extract(response, style, prompt, languages)
    thinking = thinking and visible(thinking)
    too_short = thinking is not None and not _is_at_least(thinking, min_thinking)
    if not parts:
        return Grade(None, correct=False, format=False, too_short=too_short)

    extracted = ", ".join(dict.fromkeys(parts))
    echo = bool(prompt) and _is_echo(thinking or response, prompt)
    mark = "" if not marked else "####" if style == "paper" else "\\boxed{"
    if echo and _squeezed(mark + extracted) in _squeezed(prompt):
        return Grade(extracted, correct=False, format=False, too_short=too_short)

    verdict = _are_gold(parts, either, answer, languages) if answer else False  # an unlabelled problem has none
    well_formed = marked and thinking is not None and not too_short and not echo
    return Grade(extracted, bool(verdict), well_formed, too_short, failed=verdict is None, marked=marked)


def grade_rewards(result: Grade, config: RewardConfig) -> dict[str, float]:
    return {"accuracy": config.accuracy * result.correct, "format": config.format * result.format}


def _are_gold(parts: list[str], either: bool, gold: str, languages: tuple[str, ...]) -> bool | None:
    """Several parts are right if together they are the gold's list, or if each of them is the gold."""
    if len(parts) == 1:
        return is_gold(parts[0], gold, languages)
    spellings = list(dict.fromkeys(parts))
    if len(spellings) > MAX_ITEMS or max(map(len, spellings)) > MAX_ANSWER_CHARACTERS:
        return False
    if is_list(gold) and is_gold((" or " if either else ", ").join(map(tidy, spellings)), gold, languages):
        return True
    return all_are_gold(((spelling, gold) for spelling in spellings), languages)


def _is_at_least(thinking: str, characters: int) -> bool:
    """A run of whitespace counts as one character, and a run of dots or other marks as at most four."""
    for text in (thinking[: characters + 40], thinking):  # the opening nearly always decides it
        if len(_MARKS.sub("....", " ".join(_TAGS.sub("", text).split()))) >= characters:
            return True
    return False


def _is_echo(text: str, prompt: str) -> bool:
    own = 0
    copied = False
    shown = _squeezed(prompt)
    for match in _SENTENCE.finditer(text):
        sentence = _squeezed(match[0])
        if sentence not in shown:
            own += len(sentence)
            if own >= MIN_OWN_CHARACTERS:
                return False
        elif len(sentence) >= _MIN_COPIED_SENTENCE and not sentence.startswith("####"):
            copied = True
    return copied


def _squeezed(text: str) -> str:
    return "".join(text.split())
