"""Writes sections as one HTML file that needs nothing else, with their plots beside it as PDF files."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from megatron_polygrpo.analysis.browser import Shelf
from megatron_polygrpo.analysis.plots import Plot
from megatron_polygrpo.base.files import write_bytes, write_text
from megatron_polygrpo.evaluation.tables import Table


class Section(NamedTuple):
    """A titled part of the page."""

    title: str
    plots: Sequence[Plot] = ()
    tables: Sequence[Table] = ()
    note: str = ""
    facts: Mapping[str, str] = MappingProxyType({})


def write_page(page: Path, title: str, sections: Sequence[Section], shelves: Sequence[Shelf] = ()) -> None:
    _save_plots([plot for section in sections for plot in section.plots], page.parent / "plots")
    pages = Environment(loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined)
    pages.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
    pages.globals["zip"] = zip
    write_text(page, pages.get_template("report.html").render(title=title, sections=sections, shelves=shelves))


def _save_plots(plots: Sequence[Plot], folder: Path) -> None:
    """Each is named after its title."""
    folder.mkdir(parents=True, exist_ok=True)
    seen: Counter[str] = Counter()
    for plot in plots:
        name = "-".join(re.findall(r"[a-z0-9]+", plot.title.lower()))[:150] or "plot"
        seen[name] += 1
        write_bytes(folder / f"{name}{f'_{seen[name]}' if seen[name] > 1 else ''}.pdf", plot.pdf)
