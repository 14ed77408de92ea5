"""The page and the plots of `polygrpo compare`."""

from collections.abc import Sequence
from pathlib import Path

from megatron_polygrpo.analysis.comparison import Comparison
from megatron_polygrpo.analysis.page import Section, write_page
from megatron_polygrpo.analysis.plots import intervals
from megatron_polygrpo.evaluation.tables import Table, save_tables


def write_comparison(comparison: Comparison, tables: Sequence[Table], folder: Path) -> Path:
    base, *others = comparison.names
    gains = comparison.gains()
    save_tables(gains, folder)
    unlike = f"\nNOT alike in {', '.join(comparison.unlike)}" if comparison.unlike else ""
    plots = [
        intervals(table.title, table, "language", table.columns[1 : len(others) + 1], f"Gain (points){unlike}")
        for table in gains
    ]
    sections = [
        Section("Summary", facts=dict(zip(comparison.names, comparison.sources, strict=True))),
        Section("Accuracy by language", tables=[table for table in tables if table.name.startswith("results-")]),
        Section("Gains by language", plots, note=f"Over {base}, with 95% intervals over problems."),
        Section("Paired tests", tables=[table for table in tables if table.name.startswith("comparison")]),
    ]
    page = folder / "comparison.html"
    write_page(page, f"{', '.join(others)} against {base}", sections)
    return page
