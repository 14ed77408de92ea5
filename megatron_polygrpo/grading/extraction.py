"""Finds a response's thinking and its final answer. Whatever comes before the final answer is working."""

import re
import unicodedata
from itertools import pairwise
from typing import NamedTuple

import regex

from megatron_polygrpo.base.styles import STYLES, opens_thinking
from megatron_polygrpo.grading.notation import visible
from megatron_polygrpo.grading.vocabulary import vocabulary

_PAPER_TAG = STYLES["paper"].tag
_R1_TAG = STYLES["r1"].tag
_R1_END = "</think>"
_OPENING_LABEL = regex.compile(r"[\s*_#]*+(?![({])\p{Ps} ?\p{L}[\p{L}\p{M}\p{Cf}\p{Pd}\p{Po} ’]{0,40}\p{Pe}")
_MARKER = re.compile(r"####+[^\S\n]*((?:[^#\n]++|#(?!###))*+)\s*")
_IN_SENTENCE = regex.compile(r"""(?<=["'`“„‘«「]|[\p{L}\p{M}] ?)#""")
_BOX_PART = re.compile(r"\\boxed\s*\{|\\.|[{}]")
_BLOCK_OPENING = re.compile(r"\$\$|\\\[|\\begin\{")
_BLANK_LINE = re.compile(r"\n[^\S\n]*+\n")
_FILLER = re.compile(r"\\[hv]?phantom\s*\{[^{}]*\}|\\(?:[lc]?dots|q?quad|square|text)\b")
# What an instruction writes where the answer will go: <number>, or the word for "answer".
_PLACEHOLDER = regex.compile(
    r"<\p{L}[\p{L} _]++>|(?:\\text\w*+|[\W_]|your|final|the)*+"
    r"(?:answer|antwort|réponse|respuesta|resposta|risposta|ответ|jibu|jawaban|答案|答え|정답|คำตอบ|উত্তর)(?:[\W_]|here)*+",
    regex.IGNORECASE,
)
_VALUE = regex.compile(r"[\p{L}\p{N}\p{Sm}]")
_WORD = regex.compile(r"(?<![\\a-zA-Z])\p{L}\p{M}*\p{L}|\p{Lo}")
_NUMBER = re.compile(r"\d+(?:[.,/ \xa0\u202f]\d+)*")
_LAYOUT = re.compile(r"\\(?:text|q?quad)\b|\b[a-zA-Z](?:_\{?\d\}?)? ?=|[\s$*\\()\[\]{},;:，、；]")  # as in `$, x_2 = $`
_SENTENCE_END = re.compile(r"[.!?]\s|[。！？।]")
_MAX_LINK = 60  # characters between two parts of one answer

_ONLY_WORDS = regex.compile(r"(?![\W_]*+[A-H][.):])[\p{L}\p{M}\s*_:：'’-]*+")
_NUMBERED_TITLE = regex.compile(r"[\W_]*+(?:\d{1,2}(?:[.)、:．]|\.\d)|\p{Han}、)[\s*]*+\p{L}")
_WORDS_THEN_NUMBER = regex.compile(r"[\W_]*+(\p{L}[\p{L}\p{M} ]*+)(\d{1,2})(?![.,\s]?\d)(\p{L}?[:：][\s*]*+\p{L})?")
_OTHER_VALUE = regex.compile(
    r"[\\√π]|^\W*[A-H]\W*$|^\W*[二三四五六七八九十百千两]"
)  # a formula, a choice or Han digits
_BREAKS_OFF = regex.compile(r"(?![\p{Thai}\p{Lao}])[\p{L}\p{M},=]")  # these two end a sentence with no mark


class Extraction(NamedTuple):
    """A response taken apart."""

    parts: list[str]  # of the final answer: several where it lists solutions, repeats itself or hedges
    marked: bool  # the final answer stands where the style asks for it
    thinking: str | None  # None where there is no tag, or it comes after the answer
    either: bool = False  # an "or" stands between the parts


class _Answer(NamedTuple):
    parts: list[str]
    start: int
    after_marker: bool
    either: bool = False


class _Box(NamedTuple):
    content: str
    start: int
    end: int


def extract(response: str, style: str = "paper", prompt: str = "", languages: tuple[str, ...] = ()) -> Extraction:
    if style == "r1":
        thinking, conclusion = split_thinking(response, prompt)
        box = _last_boxes(conclusion, languages)
        answer = box or _last_marked(conclusion, languages)
        return Extraction(answer.parts if answer else [], box is not None, thinking, bool(answer and answer.either))

    answer = _last_marked(response, languages) or _last_boxes(response, languages)
    label = _OPENING_LABEL.match(response)
    tag = label.start() if label else response.find(_PAPER_TAG)
    start = label.end() if label else tag + len(_PAPER_TAG)
    if answer is None:
        return Extraction([], False, response[start:] if tag >= 0 else None)
    thinking = response[start : answer.start] if 0 <= tag < answer.start else None
    return Extraction(answer.parts, answer.after_marker, thinking, answer.either)


def split_thinking(response: str, prompt: str) -> tuple[str | None, str]:
    """What stands within <think> and </think>, and what follows. An unfinished thought concludes nothing."""
    thought, closed, conclusion = response.rpartition(_R1_END)
    if _R1_TAG in conclusion or (not closed and opens_thinking(prompt)):
        return None, ""
    # Without the prompt, a closing tag alone shows that the chat template wrote the opening one.
    is_opened = thought.lstrip().startswith(_R1_TAG) or opens_thinking(prompt) or not prompt
    return thought.lstrip().removeprefix(_R1_TAG) if closed and is_opened else None, conclusion


def boxed(text: str) -> list[str]:
    r"""The content of each outermost `\boxed{...}` that is closed and is no placeholder."""
    return [box.content for box in _boxes(text)]


def _last_marked(text: str, languages: tuple[str, ...]) -> _Answer | None:
    """The answer at the last #### that has one, or in a box after it. #### also opens a Markdown heading."""
    markers = [marker for marker in _MARKER.finditer(text) if not _is_mention(marker)]
    limit = len(text)
    while markers:
        marker = markers.pop()
        line = marker[1].strip()
        body = text[marker.end() : limit].strip()
        if line.isdecimal() and not body and not markers:  # most responses
            return _Answer([line], marker.start(), True)
        if not line.strip("*:： "):
            line, _, body = body.partition("\n")
        line, body = _with_displayed_formula(line, body)
        if box := _last_boxes(body, languages):
            is_repeated = _NUMBER.findall(line) == _NUMBER.findall(box.parts[-1]) != []
            is_marked = is_repeated or (_has_value(line) and not _WORD.search(line))
            return _Answer(box.parts, marker.start() if is_marked else marker.end() + box.start, is_marked, box.either)
        if _is_heading(line, body, markers[-1][1] if markers else ""):
            first, _, rest = body.partition("\n")
            is_lone = len(_NUMBER.findall(first)) == 1 or _OTHER_VALUE.search(first)
            if _ONLY_WORDS.fullmatch(line) and is_lone and not _NUMBER.search(rest):  # under "#### Final answer"
                return _Answer([first], marker.end(), False)
        elif _has_value(line) and (limit == len(text) or not body or not _WORD.search(line)):
            return _with_rivals(line, body, marker.start(), markers, languages)
        limit = marker.start()
    return None


def _is_mention(marker: re.Match[str]) -> bool:
    """As in: I will put it after #### as asked."""
    if not _IN_SENTENCE.match(marker.string, marker.start()):
        return False
    is_quoted = marker[1].removeprefix("N").startswith(('"', "`", "”", "」"))
    return is_quoted or bool(_WORD.search(marker[1]) and not _NUMBER.search(marker[1]))


def _with_displayed_formula(line: str, body: str) -> tuple[str, str]:
    """A formula that opens on the marker's line runs to the end of its paragraph."""
    if body and _BLOCK_OPENING.search(line):
        block, *after = _BLANK_LINE.split(body, maxsplit=1)
        if line.count("$$") % 2 or line.count("\\[") > line.count("\\]") or "\\end{" in block:
            return f"{line}\n{block}", "".join(after)
    return line, body


def _is_heading(line: str, body: str, line_before: str) -> bool:
    """Goes by shape alone, so that it holds in every language."""
    if step := _WORDS_THEN_NUMBER.match(line):  # "Step 2", but also "Shilingi 540" and "It is 18"
        before = _WORDS_THEN_NUMBER.match(line_before)
        counts_on = before and before[1] == step[1] and int(before[2]) + 1 == int(step[2])
        numbers = _NUMBER.findall(body)
        works_on = step[2] not in " ".join(numbers) if numbers else _BREAKS_OFF.match(body[-1:])
        return bool(step[3] or counts_on or works_on)
    return bool(body and (_NUMBERED_TITLE.match(line) or (_ONLY_WORDS.fullmatch(line) and _WORD.search(line))))


def _with_rivals(line: str, body: str, start: int, earlier: list[re.Match[str]], languages: tuple[str, ...]) -> _Answer:
    """Values just before the line or just after it, with no working between, belong to the same answer."""
    parts = [line]
    for marker in reversed(earlier):
        rival = marker[1].strip()
        between = marker.string[marker.end() : start]
        is_title = not between and _WORD.search(rival)
        if is_title or not _has_value(rival) or not _links(between, languages):
            break
        parts.append(rival)
        start = marker.start()
    after = body.partition("\n")[0]
    number = _NUMBER.search(after)
    if number and not _VALUE.search(after, number.end()) and _links(after[: number.start()], languages):
        parts.append(after)
    return _Answer(parts[::-1], start, True)


def _last_boxes(text: str, languages: tuple[str, ...]) -> _Answer | None:
    """The last box, and those that are listed with it."""
    boxes = _boxes(text)
    if not boxes:
        return None
    first = len(boxes) - 1
    while first and _links(text[boxes[first - 1].end : boxes[first].start], languages):
        first -= 1
    links = (text[before.end : after.start] for before, after in pairwise(boxes[first:]))
    either = any(vocabulary(languages).hedge_word.search(link) for link in links)
    return _Answer([box.content for box in boxes[first:]], boxes[first].start, False, either)


def _links(between: str, languages: tuple[str, ...]) -> bool:
    """Whether this text makes one answer of two values: it is a comma or an "and", or a few words with an "or"."""
    if len(between) > _MAX_LINK or _SENTENCE_END.search(between):
        return False
    rest = unicodedata.normalize("NFKC", _LAYOUT.sub(" ", visible(between))).strip()
    if not rest:
        return "\n" not in between or "," in between
    words = vocabulary(languages)
    return not _NUMBER.search(rest) and bool(words.and_word.fullmatch(rest) or words.hedge_word.search(rest))


def _has_value(text: str) -> bool:
    return bool(_VALUE.search(_FILLER.sub("", text) if "\\" in text else text)) and not _PLACEHOLDER.fullmatch(text)


def _boxes(text: str) -> list[_Box]:
    if "\\boxed" not in text:
        return []
    boxes = []
    depth = 0
    start = 0
    opened = 0
    for part in _BOX_PART.finditer(text):
        if not depth:
            depth = int(part[0].startswith("\\boxed"))
            start = part.start()
            opened = part.end()
        elif part[0] == "}":
            depth -= 1
            if not depth:
                boxes.append(_Box(text[opened : part.start()].strip(), start, part.end()))
        elif part[0] != "\\{" and part[0].endswith("{"):
            depth += 1
    return [box for box in boxes if _has_value(box.content)]
