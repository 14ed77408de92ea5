"""A row's question and answer as text, out of the wrappings that data sets put around them."""

import math
import re
from decimal import Decimal
from typing import Any

import regex

from megatron_polygrpo.grading.extraction import boxed

# MGSM8KInstruct and MAPO wrap each question in Alpaca's prompt, and name its language there.
_WRAPPER_LANGUAGE = re.compile(r"completes the request in ([A-Z]\w+)|Please answer in ([A-Z]\w+)")
_NO_VALUE = re.compile(r"N/A|NaN|nan|#(?:N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
_FENCE = re.compile(r"```\w*")  # around a table that was copied from a chat
_PLACEHOLDER = re.compile(r"(?:proof|not ?found|null|n/a|tbd|todo|略|(?:证明)?见解析)\.?", re.IGNORECASE)
_UNIT_IN_BRACKETS = regex.compile(r"(?<=^[-\d.,/:]*\d) \(\p{L}[\p{L}\p{M} .'/-]+\)$")  # ASDiv's "12 (eggs)"
_FORMAT_INSTRUCTION = re.compile(
    r"\\boxed(?:\s*\{+\s*(?:\.\.\.|[A-Za-z_ <>]{4,})?\s*\}|(?!\s*\{))"
    r"|####|</?(?:answer|think)>|[\"“]Answer:|Answer: \$Answer"
)
_SENTENCE = re.compile(r"(?:[^.?!。？！।\n]|[.?!](?![\"”]?(?:\s|$)))*(?:[.?!。？！।\n]+[\"”]?\s*|$)")
_PROBLEM = re.compile(r"[\d?？=]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class UnusableRow(Exception):
    """The message completes "3 rows ..."."""


def text_of(value: Any, role: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise UnusableRow(f"with broken Unicode in the {role}")
        return (value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value).strip()
    if value is None or value == [] or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float | Decimal):
        return str(value)
    if isinstance(value, list) and len(value) == 1 and not isinstance(value[0], list):
        return text_of(value[0], role)
    raise UnusableRow(f"whose {role} is neither text nor a number")


def read_question(value: Any) -> tuple[str, str | None]:
    """The question, and the language that its wrapper names."""
    if isinstance(value, dict):
        value = value.get("stem", value)
    elif _is_chat(value):
        value = _said_by(value, ("user", "human"))
    text = text_of(value, "question")
    if _NO_VALUE.fullmatch(text) or _FENCE.fullmatch(text):
        return "", None
    if not text.startswith("Below is an instruction") or "### Instruction:" not in text:
        return text, None
    wrapper, _, rest = text.partition("### Instruction:")
    named = _WRAPPER_LANGUAGE.search(wrapper)
    return rest.partition("### Response:")[0].strip(), named[1] or named[2] if named else None


def read_worked(value: Any) -> str:
    """A worked response as written, or the assistant's turn."""
    text = text_of(_said_by(value, ("assistant", "gpt", "model")) if _is_chat(value) else value, "response")
    return "" if _NO_VALUE.fullmatch(text) else text


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) for turn in value)


def _said_by(chat: list[dict[str, Any]], speakers: tuple[str, ...]) -> list[Any]:
    turns = [turn for turn in chat if str(turn.get("role", turn.get("from"))).strip().casefold() in speakers]
    return [_joined(turn.get("content", turn.get("value"))) for turn in turns]


def _joined(content: Any) -> Any:
    """OpenAI's layout allows a list of parts. One that is no text, such as an image, leaves the turn unusable."""
    if _is_chat(content) and all(isinstance(part.get("text"), str) for part in content):
        return "\n".join(part["text"] for part in content)
    return content


def has_format_instruction(text: str) -> bool:
    may_have = "\\boxed" in text or "####" in text or "<" in text or "Answer:" in text  # far quicker than the pattern
    return may_have and _FORMAT_INSTRUCTION.search(text) is not None


def without_format_instruction(question: str) -> str:
    """Drops the opening and closing sentences that say how to write the answer, since the prompt says so too."""
    sentences = list(filter(None, _SENTENCE.findall(question)))
    at_ends = {*range(3), *range(len(sentences) - 3, len(sentences))}
    kept = [text for place, text in enumerate(sentences) if place not in at_ends or not _is_format_instruction(text)]
    shorter = "".join(kept).strip()
    return shorter if shorter and "\\boxed" not in shorter else question  # else the box is a blank in the problem


def _is_format_instruction(sentence: str) -> bool:
    return has_format_instruction(sentence) and not _PROBLEM.search(sentence)


def read_answer(value: Any) -> str:
    """The answer as written or, from a worked solution, what follows its #### or stands in its last box."""
    text = text_of(value, "answer")
    if "####" in text:
        return text.rpartition("####")[2].strip("# \t\n")
    if not text.lstrip("$").startswith("\\boxed") and (boxes := boxed(text)):
        return boxes[-1]
    return "" if _NO_VALUE.fullmatch(text) else text


def plain_answer(answer: str) -> str:
    """Empty for a word that stands in for an answer, as NuminaMath's `proof` does."""
    if answer.isdecimal():
        return answer
    return "" if _PLACEHOLDER.fullmatch(answer) else _UNIT_IN_BRACKETS.sub("", answer)
