"""Sets a table in LaTeX so that it compiles with booktabs alone, under any engine, and fits an article's page."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import regex

# Widths are in digits of \footnotesize. A 12pt article's line holds 78, and a 10pt one's 81.
LINE = 76.0
GAP = 1.6  # between columns
WIDEST_CELL = 26.0
WIDEST_KEYS = 44.0  # of the columns that every panel repeats
PAGE = 42  # lines; a 12pt article's page holds 45, and a caption needs some
MOST_KEYS = 5
MOST_LINES = 8  # of one cell
_DRAWN_SIZE = 7.4  # pt; DejaVu and Noto look larger than Computer Modern
_DIGIT = 4.25  # pt
_ESCAPES = str.maketrans(
    {sign: rf"\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[*`"}  # these would join the \\ or the ! before them
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
)
# What pdfLaTeX sets with no package and its default fonts.
_NATIVE = " -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿĆćČčĞğİıŁłŃńŐőŒœŘřŚśŞşŠšŰűŹźŻżŽž–—‘’“”"
_FOREIGN = re.compile(rf"[^{_NATIVE}]")
# From the first word with such a character to the last, so that a right-to-left phrase keeps its order.
_FOREIGN_WORDS = re.compile(rf"([^ ]*[^{_NATIVE}](?:.*[^{_NATIVE}])?[^ ]*)")
_BREAKS = regex.compile(r"(?<=[ /_=])|(?<=[^\s\[]-)")
_DRAWING = r"""% \polygrpotext{TEXT}{DRAWING} shows text that LaTeX's default fonts lack, as a drawing.
% With fonts of your own, define it first: \newcommand\polygrpotext[2]{#1}
\providecommand\polygrpotext[2]{#2}%
\def\polygrpodraw#1#2{\leavevmode\hbox to #1{\ifdefined\pdfliteral\pdfliteral{#2}%
\else\ifdefined\pdfextension\pdfextension literal{#2}\else\special{pdf:content #2}\fi\fi\hss}}%"""


class Column(NamedTuple):
    """A column's cells as they are shown, the header first."""

    cells: Sequence[str]
    bold: Sequence[bool]
    is_text: bool


class _Set(NamedTuple):
    cells: list[str]  # in LaTeX
    heights: list[int]
    width: float
    alignment: str


def to_latex(columns: Sequence[Column], keys: int, comment: str) -> str:
    """Columns that do not fit go into panels below, which repeat the first `keys`. Rows go on in another tabular."""
    keys = min(keys, MOST_KEYS, len(columns) - 1)
    limit = WIDEST_CELL
    while limit > 6 and sum(_set(column, limit).width + GAP for column in columns[:keys]) > WIDEST_KEYS:
        limit -= 2
    repeated = [_set(column, limit) for column in columns[:keys]]
    room = LINE - sum(column.width + GAP for column in repeated)
    panels = [[*repeated, *panel] for panel in _panels([_set(column, WIDEST_CELL) for column in columns[keys:]], room)]

    pages: list[list[str]] = []
    used = PAGE
    for tabular, height in (block for panel in panels for block in _blocks(panel)):
        if used + height > PAGE or not pages:
            pages.append([])
            used = 0
        pages[-1].append(tabular)
        used += height
    body = "\\par\\medskip\\noindent\n".join(map(_stacked, pages))
    lines = [f"% {line}" for line in comment.splitlines()]
    lines.append(r"\ifvmode\noindent\fi{\footnotesize\setlength{\tabcolsep}{0.4em}%")
    lines += [_DRAWING] if r"\polygrpotext{" in body else []
    return "\n".join([*lines, f"{body}}}%\n"])


def _panels(columns: Sequence[_Set], room: float) -> list[list[_Set]]:
    """As few as fit, and as even as they can be."""

    def filled(width: float) -> list[list[_Set]]:
        panels: list[list[_Set]] = []
        used = width
        for column in columns:
            if used + column.width > width:
                panels.append([])
                used = 0.0
            panels[-1].append(column)
            used += column.width + GAP
        return panels

    fewest = len(filled(room))
    while room > 1 and len(filled(room - 1)) == fewest:
        room -= 1
    return filled(room)


def _blocks(panel: Sequence[_Set]) -> Iterator[tuple[str, int]]:
    """Tabulars of at most a page, each with its height."""
    header, *rows = (" & ".join(cells) + r" \\" for cells in zip(*(column.cells for column in panel), strict=True))
    top, *heights = map(max, zip(*(column.heights for column in panel), strict=True))
    top += 1  # the rules
    opening = rf"\begin{{tabular}}{{@{{}}{''.join(column.alignment for column in panel)}@{{}}}}"
    start = 0
    while start < len(rows):
        totals = itertools.takewhile(lambda total: top + total <= PAGE, itertools.accumulate(heights[start:]))
        end = start + max(1, len(list(totals)))
        lines = [opening, r"\toprule", header, r"\midrule", *rows[start:end], r"\bottomrule", r"\end{tabular}"]
        yield "\n".join(lines), top + sum(heights[start:end])
        start = end


def _stacked(tabulars: Sequence[str]) -> str:
    if len(tabulars) == 1:
        return tabulars[0]
    return "\\begin{tabular}{@{}l@{}}\n" + "\\\\\\addlinespace\n".join(tabulars) + "\n\\end{tabular}"


def _set(column: Column, limit: float) -> _Set:
    alignment = "l" if column.is_text else "r"
    cells = []
    heights = []
    width = 0.0
    for text, is_bold in zip(column.cells, column.bold, strict=True):
        lines = _wrapped(" ".join(unicodedata.normalize("NFC", text).split()), limit)
        width = max(width, *(_width(line) * (1.16 if is_bold else 1) for line in lines))
        cell = r"\\".join(map(_markup, lines))
        if len(lines) > 1:
            cell = rf"\begin{{tabular}}[t]{{@{{}}{alignment}@{{}}}}{cell}\end{{tabular}}"
        cells.append(rf"\textbf{{{cell}}}" if is_bold else cell)
        heights.append(len(lines))
    return _Set(cells, heights, width, alignment)


def _wrapped(text: str, limit: float) -> list[str]:
    """Between words, or else between letters. What is left after MOST_LINES is cut; the CSV file has it."""
    lines = [""]
    for word in filter(None, _BREAKS.split(text)):
        for piece in [word] if _width(word.rstrip()) <= limit else regex.findall(r"\X", word):
            if lines[-1] and _width((lines[-1] + piece).rstrip()) > limit:
                if len(lines) == MOST_LINES:
                    return [*map(str.strip, lines[:-1]), "..."]
                lines.append("")
            lines[-1] += piece
    return [line.strip() for line in lines]


@cache
def _width(text: str) -> float:
    """At least that of Computer Modern."""
    width = 0.0
    for place, part in enumerate(_parts(text)):
        if place % 2:
            width += _drawn_width(part) / _DIGIT
        else:
            width += sum(map(_letter_width, part))
    return width


def _parts(text: str) -> list[str]:
    """Every second one is drawn."""
    return _FOREIGN_WORDS.split(text) if _FOREIGN.search(text) else [text]


def _letter_width(letter: str) -> float:
    if letter in ".,:;![]'|ijl":
        return 0.6
    if letter in " ()frstI":
        return 0.8
    if letter.isdigit() or letter in "acegoz":
        return 1.0
    if letter in "MWÆŒ—":
        return 2.1
    return 1.12 if letter.islower() and letter not in "mwæœ" else 1.67


def _drawn_width(text: str) -> float:
    from megatron_polygrpo.evaluation.fonts import EM, advance  # matplotlib is slow to import, and seldom needed

    return advance(text) / EM * _DRAWN_SIZE


def _markup(text: str) -> str:
    return "".join(_drawn(part) if place % 2 else _escaped(part) for place, part in enumerate(_parts(text)))


def _escaped(text: str) -> str:
    escaped = text.translate(_ESCAPES)
    return re.sub(r"-(?=-)", "-{}", re.sub(r"(?<![\w-])-(?=\d)", "$-$", escaped))  # a minus, and no dash for --


def _drawn(text: str) -> str:
    from megatron_polygrpo.evaluation.fonts import EM, outline

    scale = _DRAWN_SIZE / EM * 72 / 72.27
    drawing = f"q {scale:.6f} 0 0 {scale:.6f} 0 0 cm\n{outline(text)} f Q"
    readable = _escaped("".join(filter(str.isprintable, text)))
    return rf"\polygrpotext{{{readable}}}{{\polygrpodraw{{{_drawn_width(text):.2f}pt}}{{{drawing}}}}}"
