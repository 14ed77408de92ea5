"""A multiple-choice row's options, and which of them its answer means."""

import ast
import re
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import Any

from megatron_polygrpo.data.layouts import text_of

Choices = dict[str, str]  # each option by its label
_LABEL = re.compile(r"(?:^|(?<=[\s,;]))\(?([A-Ja-j]) ?[).:] ?")
_CLEAR_LEAD = 4  # times as many rows; a file may have a stray answer


def read_choices(value: Any) -> Choices:
    """From X-CSQA's two layouts, a mapping or a plain list."""
    if isinstance(value, dict) and isinstance(value.get("label"), list) and isinstance(value.get("text"), list):
        pairs = list(zip(value["label"], value["text"], strict=False))
    elif isinstance(value, dict):
        pairs = list(value.items())
    elif isinstance(value, list) and all(isinstance(option, dict) for option in value):
        pairs = [(option.get("label"), option.get("text")) for option in value]
    elif isinstance(value, list):
        pairs = list(zip(ascii_uppercase, value, strict=False))
    else:
        return {}
    return {text_of(label, "choice"): text_of(option, "choice") for label, option in pairs}


def read_written_choices(value: Any) -> Choices:
    """Also from options that carry their labels, as `A) 9 B) 15`, and from a list that a CSV holds as text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = ast.literal_eval(value.strip())
        except ValueError, SyntaxError, TypeError, RecursionError:
            return {}
    if isinstance(value, str):
        return _split(value.strip())
    choices = read_choices(value)
    labels = [_LABEL.match(option) for option in choices.values()]
    if [label and label[1].upper() for label in labels] == list(choices):
        return {name: _LABEL.sub("", option, 1).strip() for name, option in choices.items()}
    return choices


def _split(text: str) -> Choices:
    labels: list[re.Match[str]] = []
    for label in _LABEL.finditer(text):
        is_next = label[1].upper() == ascii_uppercase[len(labels)]
        if is_next and (not labels or label[1].isupper() == labels[0][1].isupper()):
            labels.append(label)
    if len(labels) < 2 or labels[0].start():
        return {}
    ends = [*(label.start() for label in labels[1:]), len(text)]
    return {label[1].upper(): text[label.end() : end].strip(" ,;\n") for label, end in zip(labels, ends, strict=True)}


def _by_label(answer: str, choices: Choices) -> str | None:
    return next((label for label in choices if label.casefold() == answer.strip("(). ").casefold()), None)


def _by_text(answer: str, choices: Choices) -> str | None:
    return next((label for label, option in choices.items() if option == answer), None)


def _by_place(first: int) -> Callable[[str, Choices], str | None]:
    def find(answer: str, choices: Choices) -> str | None:
        labels = {str(place): label for place, label in enumerate(choices, first)}
        return labels.get(answer.removesuffix(".0"))  # pandas writes 1.0

    return find


ANSWER_KEYS = {"label": _by_label, "text": _by_text, "from-0": _by_place(0), "from-1": _by_place(1)}


def fitting_keys(rows: Sequence[tuple[str, Choices]]) -> list[str]:
    """The way to name a choice that fits most answers, and then those that the rows do not rule out."""
    labels = {name: [find(*row) for row in rows] for name, find in ANSWER_KEYS.items()}
    best = max(labels, key=lambda name: sum(label is not None for label in labels[name]))
    if best == "label" or not any(labels[best]):
        return [best]

    def is_rival(name: str) -> bool:
        pairs = list(zip(labels[best], labels[name], strict=True))
        if all(ours == theirs or None in (ours, theirs) for ours, theirs in pairs):
            return False
        only_ours = sum(ours is not None and theirs is None for ours, theirs in pairs)
        only_theirs = sum(ours is None and theirs is not None for ours, theirs in pairs)
        return only_ours <= _CLEAR_LEAD * only_theirs

    return [best, *filter(is_rival, labels)]
