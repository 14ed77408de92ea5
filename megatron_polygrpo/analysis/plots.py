"""Plots, each as an SVG image for the page and as a PDF for a paper."""

import base64
import io
import textwrap
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

from megatron_polygrpo.evaluation.tables import Table

_PAIRS = matplotlib.color_sequences["tab20"]
COLOURS = [*_PAIRS[::2], *_PAIRS[1::2]]
_SIZE = (5.2, 3.1)  # inches
_LABEL_WIDTH = 40  # characters
# The browser sets the text, in its own fonts, and a $ in a name is only a $.
matplotlib.rcParams.update({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9, "svg.hashsalt": ""})
matplotlib.rcParams.update({"axes.prop_cycle": cycler(color=COLOURS)})
matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "pdf.fonttype": 42})


class Plot(NamedTuple):
    """An image for the report."""

    title: str
    source: str  # a data URL
    pdf: bytes


def curves(title: str, quantity: str, series: Mapping[str, pd.DataFrame]) -> Plot:
    """By step. Several columns are seeds, and show as their mean within their range. Shares show in percent."""
    axes = _axes("Step", quantity)
    for label, frame in series.items():
        frame = frame.dropna(how="all") * (100 if quantity.endswith("(%)") else 1)
        (line,) = axes.plot(frame.mean(axis=1), label=label, linewidth=1, marker="." if len(frame) < 50 else "")
        if frame.shape[1] > 1:
            axes.fill_between(frame.index, frame.min(axis=1), frame.max(axis=1), color=line.get_color(), alpha=0.15)
    return _finish(title, axes)


def shares(title: str, frame: pd.DataFrame, along: str, quantity: str, order: list[str]) -> Plot:
    """Stacks each row's shares. A name's place in `order` is its colour, so that plots can be read side by side."""
    axes = _axes(along, quantity)
    names = [name for name in order if name in frame]
    frame = frame if len(frame) > 1 else pd.concat([frame, frame.rename(lambda only: only + 1)])
    colours = [COLOURS[order.index(name) % len(COLOURS)] for name in names]
    axes.stackplot(frame.index, 100 * frame[names].to_numpy().T, labels=names, colors=colours)
    axes.set(ylim=(0, 100), xmargin=0)
    return _finish(title, axes)


def heat_map(table: Table, quantity: str) -> Plot:
    """The table's first column names its rows."""
    label, *columns = table.columns
    grid = 100 * np.array([[getattr(row[column], "value", np.nan) for column in columns] for row in table.rows])
    axes = _axes("Response language", "Question language")
    top = np.nanmax(grid, initial=1)
    figure = axes.get_figure(root=True)
    assert figure
    figure.set_size_inches(max(_SIZE[0], 1.8 + 0.3 * len(columns)), max(_SIZE[1], 0.8 + 0.25 * len(grid)))
    cells = axes.pcolormesh(range(len(columns)), range(len(grid)), grid, cmap="Blues", vmin=0, vmax=top, ec="white")
    figure.colorbar(cells, label=textwrap.fill(quantity, _LABEL_WIDTH))
    axes.set_xticks(range(len(columns)), columns)
    axes.set_yticks(range(len(grid)), [str(row[label]) for row in table.rows])
    axes.invert_yaxis()
    for (y, x), value in np.ndenumerate(grid):
        text = "?" if np.isnan(value) else f"{value:.0f}"
        colour = "white" if value > 0.6 * top else "black"
        axes.text(x, y, text, ha="center", va="center", color=colour)
    return _finish(table.title, axes)


def intervals(title: str, table: Table, along: str, columns: list[str], **where: str) -> Plot:
    """The estimates in `columns`, from the rows that match `where`."""
    rows = [row for row in table.rows if where.items() <= row.items()]
    axes = _axes({"k": "k", "question": "Question language"}.get(along, along.capitalize()), "Accuracy (%)")
    for place, column in enumerate(columns):
        value, low, high = 100 * np.array([row[column] for row in rows]).T
        at = np.arange(len(rows)) + 0.18 * (place - (len(columns) - 1) / 2)
        axes.errorbar(at, value, (value - low, high - value), fmt="o", markersize=3, linewidth=1, label=column)
    names = [str(row[along]) for row in rows]
    is_crowded = len(names) * max(map(len, names)) > 56
    axes.set_xticks(range(len(rows)), names, rotation=30 if is_crowded else 0, ha="right" if is_crowded else "center")
    axes.set(xlim=(-0.6, len(rows) - 0.4))
    return _finish(title, axes)


def _axes(along: str, quantity: str) -> Axes:
    axes = Figure(_SIZE, layout="constrained").add_subplot(xlabel=along, ylabel=textwrap.fill(quantity, _LABEL_WIDTH))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return axes


def _finish(title: str, axes: Axes) -> Plot:
    if labels := axes.get_legend_handles_labels()[1]:
        columns = max(1, min(6, 64 // (max(map(len, labels)) + 6)))  # above the plot, so that all are equally wide
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, ncols=columns, columnspacing=1, borderpad=0)
    image = io.BytesIO()
    pdf = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # the browser has the fonts
        figure.savefig(image, format="svg", metadata={"Date": None})
        figure.set_layout_engine("none")  # laying it out again would take as long as drawing it
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Plot(title, f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}", pdf.getvalue())
