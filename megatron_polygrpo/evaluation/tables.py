"""A table, for the terminal, Markdown, CSV and LaTeX."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_polygrpo.base.files import write_text
from megatron_polygrpo.evaluation.statistics import Estimate

Cell = str | int | float | Estimate | None
_LATEX = str.maketrans(
    {sign: rf"\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[*`"}  # these would join the \\ or the ! before them
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Table(NamedTuple):
    """Rows of results, to print or to save."""

    name: str  # of its files
    title: str
    rows: Sequence[dict[str, Cell]]
    note: str = ""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    @property
    def shown(self) -> list[list[str]]:
        """The header, and then each row."""
        columns = self.columns
        return [columns, *([_show(row.get(column)) for column in columns] for row in self.rows)]


def print_tables(tables: Iterable[Table]) -> None:
    for table in tables:
        lines = table.shown
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = ("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)
        print(table.title, *body, *filter(None, [table.note]), "", sep="\n")


def save_tables(tables: Iterable[Table], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for table in tables:
        header, *rows = ([_markdown(cell) for cell in line] for line in table.shown)
        lines = "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *rows))
        write_text(folder / f"{table.name}.md", f"### {_markdown(table.title)}\n\n{lines}\n{_markdown(table.note)}\n")
        write_text(folder / f"{table.name}.csv", _csv(table))
        write_text(folder / f"{table.name}.tex", _latex(table))


def _show(cell: Cell) -> str:
    if isinstance(cell, Estimate):
        value, low, high = (f"{100 * share:z.1f}" for share in cell)
        return value if math.isnan(cell.low) else f"{value} [{low}, {high}]"
    if isinstance(cell, float):
        return f"{cell:.3g}"
    return f"{cell:,}" if isinstance(cell, int) else cell or ""


def _markdown(text: str) -> str:
    return "<br>".join(re.sub(r"[\\`*_<>|&#$~!]|(?<=\])[(:\[]", r"\\\g<0>", text).splitlines())


def _latex(table: Table) -> str:
    """A booktabs tabular to \\input, with the title and the note as comments."""
    is_text = [all(isinstance(row.get(name), str | None) for row in table.rows) for name in table.columns]
    header, *rows = (" & ".join(map(_latex_cell, line)) + r" \\" for line in table.shown)
    comments = [f"% {line}" for line in f"{table.title}\n{table.note}".splitlines()]
    opening = rf"\begin{{tabular}}{{{''.join('l' if text else 'r' for text in is_text)}}}"
    return "\n".join(
        [*comments, opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""]
    )


def _latex_cell(text: str) -> str:
    escaped = " ".join(text.split()).translate(_LATEX)
    return re.sub(r"-(?=-)", "-{}", re.sub(r"(?<![\w-])-(?=\d)", "$-$", escaped))  # a minus, and no dash for --


def _csv(table: Table) -> str:
    """An interval's ends get columns of their own."""
    columns: dict[str, list[Cell]] = {}
    for name in table.columns:
        cells = [row.get(name) for row in table.rows]
        if any(isinstance(cell, Estimate) for cell in cells):
            parts = zip(*(cell if isinstance(cell, Estimate) else Estimate(math.nan) for cell in cells), strict=True)
            for end, shares in zip(("", " low", " high"), parts, strict=True):
                if not all(map(math.isnan, shares)):
                    columns[name + end] = [None if math.isnan(share) else round(100 * share, 4) for share in shares]
        else:
            columns[name] = cells
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, line) for line in (columns, *zip(*columns.values(), strict=True)))
    return "\ufeff" + text.getvalue()  # by which Excel knows UTF-8


def _inert(cell: Cell) -> Cell:
    """A spreadsheet would run such text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
