"""A table, for the terminal, Markdown, CSV and LaTeX."""

import csv
import io
import math
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_polygrpo.base.files import write_text
from megatron_polygrpo.evaluation.latex import Column, to_latex
from megatron_polygrpo.evaluation.statistics import Estimate

Cell = str | int | float | Estimate | None
Row = dict[str, Cell]


class Best(Estimate):
    """The highest of its rivals. It is shown in bold."""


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

    @property
    def bold(self) -> list[list[bool]]:
        """For each cell of `shown`."""
        columns = self.columns
        return [[False] * len(columns), *([isinstance(row.get(name), Best) for name in columns] for row in self.rows)]


def mark_best(rivals: Iterable[tuple[Row, str]]) -> None:
    """Each rival is a cell's row and column. Scores that are shown alike share the lead, unless all are."""
    scores = [(row, column, cell) for row, column in rivals if isinstance(cell := row.get(column), Estimate)]
    shown = {round(100 * cell.value, 1) for _, _, cell in scores}
    for row, column, cell in scores if len(shown) > 1 else ():
        if round(100 * cell.value, 1) == max(shown):
            row[column] = Best(*cell)


def mark_best_rows(rows: Sequence[Row], columns: Iterable[str]) -> None:
    for column in columns:
        mark_best((row, column) for row in rows)


def print_tables(tables: Iterable[Table]) -> None:
    has_bold = sys.stdout.isatty()
    for table in tables:
        lines = table.shown
        widths = [max(map(_terminal_width, column)) for column in zip(*lines, strict=True)]
        print(table.title)
        for line, bold in zip(lines, table.bold, strict=True):
            cells = [
                (f"\033[1m{cell}\033[0m" if is_bold and has_bold else cell) + " " * (width - _terminal_width(cell))
                for cell, is_bold, width in zip(line, bold, widths, strict=True)
            ]
            print("  ".join(cells).rstrip())
        print(*filter(None, [table.note]), "", sep="\n")


def save_tables(tables: Iterable[Table], folder: Path, for_papers: bool = True) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for table in tables:
        write_text(folder / f"{table.name}.md", _markdown_table(table))
        write_text(folder / f"{table.name}.csv", _csv(table))
        if for_papers:
            write_text(folder / f"{table.name}.tex", _latex(table))


def _terminal_width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = [each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf")]
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in spacing)


def _show(cell: Cell) -> str:
    if isinstance(cell, Estimate):
        value, low, high = (f"{100 * share:z.1f}" for share in cell)
        return value if math.isnan(cell.low) else f"{value} [{low}, {high}]"
    if isinstance(cell, float):
        return f"{cell:.3g}"
    return f"{cell:,}" if isinstance(cell, int) else cell or ""


def _markdown(text: str) -> str:
    return "<br>".join(re.sub(r"[\\`*_<>|&#$~!]|(?<=\])[(:\[]", r"\\\g<0>", text).splitlines())


def _markdown_table(table: Table) -> str:
    header, *rows = (
        [f"**{_markdown(cell)}**" if is_bold else _markdown(cell) for cell, is_bold in zip(*line, strict=True)]
        for line in zip(table.shown, table.bold, strict=True)
    )
    lines = "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *rows))
    return f"### {_markdown(table.title)}\n\n{lines}\n{_markdown(table.note)}\n"


def _latex(table: Table) -> str:
    """The title and the note are comments. The columns before the first score say which row it is."""
    kinds = [{type(row.get(name)) for row in table.rows} - {type(None)} for name in table.columns]
    keys = next((place for place, kind in enumerate(kinds) if kind != {str} and (place > 1 or kind != {int})), 1)
    shown = zip(*table.shown, strict=True)
    bold = zip(*table.bold, strict=True)
    columns = [Column(*column) for column in zip(shown, bold, (kind <= {str} for kind in kinds), strict=True)]
    return to_latex(columns, keys, f"{table.title}\n{table.note}")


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
