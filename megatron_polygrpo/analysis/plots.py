"""Plots, each as an SVG image for the page and as a PDF for a paper."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patheffects import Normal
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from megatron_polygrpo.analysis.history import spread
from megatron_polygrpo.analysis.looks import Look, nth_look
from megatron_polygrpo.evaluation.fonts import EM, advance, families
from megatron_polygrpo.evaluation.statistics import Estimate
from megatron_polygrpo.evaluation.tables import Table

_SIZE = (5.2, 2.9)  # inches, without the legend
_FONT_SIZE = 9
_LABEL_WIDTH = 34  # characters
_MOST_RAW = 100  # a curve of more points is smoothed
_WINDOWS = 40  # the smoothing window is this share of the points
_MOST_DRAWN = 400  # points of one curve
_MOST_DRAWN_IN_GREY = 40
_MARKERS_A_CURVE = 8
_GREY = "#b8b8b8"
# The browser sets the text, in its own fonts, and a $ in a name is only a $.
matplotlib.rcParams.update({"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": ""})
matplotlib.rcParams.update({"font.size": _FONT_SIZE, "hatch.linewidth": 0.4, "axes.formatter.useoffset": False})
matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "pdf.fonttype": 42})


class Plot(NamedTuple):
    """An image for the report."""

    title: str
    source: str  # a data URL
    pdf: bytes


def curves(title: str, quantity: str, series: Mapping[str, pd.DataFrame], looks: Mapping[str, Look]) -> Plot:
    """By step. Several columns are seeds, and show as their mean within their range. Shares show in percent.

    A series with no look is drawn thin and grey, behind the others.
    """
    frames = {
        label: frame.dropna(how="all") * (100 if quantity.endswith("(%)") else 1) for label, frame in series.items()
    }
    is_schedule = quantity == "Learning rate"  # it has no noise, and smoothing would bend its corners
    window = 1 if is_schedule else _window(max(map(len, frames.values())))
    axes = _axes(_steps_label(window), quantity)
    legend: dict[str, Artist] = {}
    others = []
    for label in (label for label in dict.fromkeys([*looks, *frames]) if label in frames):
        raw = frames[label]
        frame = _smoothed(raw, window)
        mean = frame.mean(axis=1)
        if label not in looks:
            others.append(np.column_stack([mean.index, mean])[spread(range(len(mean)), _MOST_DRAWN_IN_GREY)])
            continue
        look = looks[label]
        style: dict[str, Any] = {"color": look.colour, "dashes": look.dashes, "marker": look.marker, "markersize": 3.5}
        every = math.ceil(len(frame) / _MARKERS_A_CURVE) if len(frame) > 3 * _MARKERS_A_CURVE else 1
        first = len(legend) * every // len(looks) % every  # so that markers do not hide each other
        (legend[label],) = axes.plot(mean, linewidth=1.2, markevery=(first, every), **style)
        if frame.shape[1] > 1:
            axes.fill_between(frame.index, frame.min(axis=1), frame.max(axis=1), color=look.colour, alpha=0.13, lw=0)
        elif window > 1 and len(frames) <= 3:  # a spike is often what the reader is looking for
            axes.plot(raw, color=look.colour, alpha=0.25, linewidth=0.5, zorder=1)
    if others:
        lines = LineCollection(others, colors=_GREY, linewidths=0.5, zorder=0)
        legend[f"{len(others)} others"] = axes.add_collection(lines)
    if quantity.endswith("(%)"):  # a flat line would get ticks below 0 or above 100
        low, high = axes.get_ylim()
        axes.set(ylim=(max(low - 0.5, -0.9), min(high + 0.5, 100.9)))
    return _finish(title, axes, legend)


def stack(title: str, frame: pd.DataFrame, along: str, quantity: str, looks: Mapping[str, Look]) -> Plot:
    """Stacks each row's parts, in the order of `looks`. Shares show in percent."""
    window = _window(len(frame)) if along == "Step" else 1
    axes = _axes(_steps_label(window) if along == "Step" else along, quantity)
    names = [name for name in looks if name in frame]
    frame = _smoothed(frame, window) if len(frame) > 1 else pd.concat([frame, frame.rename(lambda only: only + 1)])
    are_shares = quantity.endswith("(%)")
    areas = axes.stackplot(
        frame.index,
        frame[names].to_numpy().T * (100 if are_shares else 1),
        colors=[looks[name].colour for name in names],
        hatch=[looks[name].hatch for name in names],
        edgecolor="white",
        linewidth=0.3,
    )
    axes.set(ylim=(0, 100 if are_shares else None), xmargin=0)
    return _finish(title, axes, dict(zip(names, areas, strict=True)))


def heat_map(table: Table, quantity: str) -> Plot:
    """The table's first column names its rows."""
    label, *columns = table.columns
    grid = 100 * np.array([[getattr(row[column], "value", np.nan) for column in columns] for row in table.rows])
    size = (max(_SIZE[0], 1.8 + 0.3 * len(columns)), max(_SIZE[1], 0.8 + 0.25 * len(grid)))
    axes = _axes("Response language", "Question language", size)
    top = np.nanmax(grid, initial=1)
    cells = axes.pcolormesh(range(len(columns)), range(len(grid)), grid, cmap="Blues", vmin=0, vmax=top, ec="white")
    _figure(axes).colorbar(cells, label=textwrap.fill(quantity, _LABEL_WIDTH))
    axes.set_xticks(range(len(columns)), columns)
    axes.set_yticks(range(len(grid)), [str(row[label]) for row in table.rows])
    axes.invert_yaxis()
    for (y, x), value in np.ndenumerate(grid):
        text = "?" if np.isnan(value) else f"{value:.0f}"
        colour = "white" if value > 0.6 * top else "black"
        axes.text(x, y, text, ha="center", va="center", color=colour, in_layout=False)
    return _finish(table.title, axes, {})


def intervals(
    title: str, table: Table, along: str, columns: Sequence[str], quantity: str = "Accuracy (%)", **where: str
) -> Plot:
    """The estimates in `columns`, from the rows that match `where`. Rows with long names run down the side."""
    rows = [row for row in table.rows if where.items() <= row.items()]
    names = [_folded(str(row[along]), 28) for row in rows]
    places = np.arange(len(rows))
    title_along = {"k": "k", "question": "Question language"}.get(along, along if "." in along else along.capitalize())
    is_sideways = len(names) * (max(map(len, names)) + 0.5) > 68
    if is_sideways:
        row_height = max(0.08 + 0.06 * len(columns), 0.16 * max(name.count("\n") + 1 for name in names))
        axes = _axes(quantity, "", (_SIZE[0], max(_SIZE[1], 0.7 + row_height * len(rows))))
        axes.set_yticks(places, names)
        axes.set(ylim=(len(rows) - 0.4, -0.6))
    else:
        axes = _axes(title_along, quantity)
        axes.set_xticks(places, names)
        axes.set(xlim=(-0.6, len(rows) - 0.4))
    legend: dict[str, Artist] = {}
    for place, column in enumerate(columns):
        cells = [cell if isinstance(cell := row.get(column), Estimate) else Estimate(math.nan) for row in rows]
        value, low, high = 100 * np.array(cells).T
        at = places + min(0.2, 0.7 / len(columns)) * (place - (len(columns) - 1) / 2)
        look = nth_look(place)
        (axes.hlines if is_sideways else axes.vlines)(at, low, high, color=look.colour, linewidth=1)
        points = (value, at) if is_sideways else (at, value)
        (legend[column],) = axes.plot(*points, linestyle="", marker=look.marker, markersize=4, color=look.colour)
    if quantity.startswith("Gain"):
        (axes.axvline if is_sideways else axes.axhline)(0, color="black", linewidth=0.6, zorder=0)
    return _finish(title, axes, legend)


def _window(points: int) -> int:
    """Odd, so that it has a centre."""
    return 1 if points <= _MOST_RAW else points // _WINDOWS | 1


def _smoothed(frame: pd.DataFrame, window: int) -> pd.DataFrame:
    if len(frame) <= _MOST_RAW:  # a short run beside a long one
        return frame
    means = frame.rolling(window, center=True, min_periods=1).mean().where(frame.notna())
    return means.iloc[spread(range(len(means)), _MOST_DRAWN)]


def _steps_label(window: int) -> str:
    return "Step" if window == 1 else f"Step (moving mean of {window})"


def _folded(label: str, width: int) -> str:
    return textwrap.fill(label, width, max_lines=3, placeholder="…", break_on_hyphens=False)


def _axes(along: str, quantity: str, size: tuple[float, float] = _SIZE) -> Axes:
    axes = Figure(size, layout="constrained").add_subplot(xlabel=along, ylabel=textwrap.fill(quantity, _LABEL_WIDTH))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    return axes


def _figure(axes: Axes) -> Figure:
    figure = axes.get_figure(root=True)
    assert figure
    return figure


def _add_legend(figure: Figure, legend: Mapping[str, Artist]) -> None:
    """Above the plot, which keeps its size."""
    labels = [_folded(label, _LABEL_WIDTH) for label in legend]
    widest = max(advance(line) for label in labels for line in label.splitlines()) / EM + 4.4  # with its handle
    columns = max(1, min(len(labels), int(figure.get_figwidth() * 72 / _FONT_SIZE / widest)))
    handles = list(legend.values())
    drawn = figure.legend(
        handles, ["-"] * len(labels), loc="outside upper left", frameon=False, ncols=columns, handlelength=2.6
    )
    for text, label in zip(drawn.get_texts(), labels, strict=True):  # given at once, _a would be left out
        text.set_text(label)
    lines = math.ceil(len(labels) / columns) * max(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.19 * lines)


def _finish(title: str, axes: Axes, legend: Mapping[str, Artist]) -> Plot:
    figure = _figure(axes)
    with matplotlib.rc_context({"legend.columnspacing": 1.0, "legend.borderpad": 0.0}):
        if legend:
            _add_legend(figure, legend)
    foreign = [text for text in figure.findobj(Text) if families(text.get_text())[1:]]
    for text in foreign:
        text.set_fontfamily(families(text.get_text()))
    image = io.BytesIO()
    pdf = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # the browser has more fonts
        figure.savefig(image, format="svg", metadata={"Date": None})
        figure.set_layout_engine("none")  # laying it out again would take as long as drawing it
        for text in foreign:  # as outlines, since a font such as Noto's CJK cannot be embedded as TrueType
            text.set_path_effects([Normal()])
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Plot(title, f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}", pdf.getvalue())
