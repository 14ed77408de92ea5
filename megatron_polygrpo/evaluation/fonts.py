"""This machine's fonts for a text in any script, and the text's outline in them."""

import unicodedata
import warnings
from collections.abc import Iterator
from functools import cache
from itertools import batched

import numpy as np
from matplotlib import font_manager
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

USUAL = "DejaVu Sans"  # it comes with matplotlib
EM = 1000  # an outline's units


def families(text: str) -> list[str]:
    """The usual family, and then one for each script that it lacks."""
    found = [USUAL]
    for character in dict.fromkeys(text):
        if not any(_has(family, character) for family in found):
            found += filter(None, [_family_with(character)])
    return found


def drawable(text: str) -> str:
    """A character that no font here has is written as its code point, so that two labels never look alike."""
    return "".join(each if each == "\n" or _family_with(each) else f"[U+{ord(each):04X}]" for each in text)


@cache
def advance(text: str) -> float:
    """The width of its outline."""
    text = drawable(text)
    with warnings.catch_warnings(action="ignore"):
        return text_to_path.get_text_width_height_descent(text, _font(text), ismath=False)[0]


@cache
def outline(text: str) -> str:
    """As a path in PDF's operators."""
    text = drawable(text)
    with warnings.catch_warnings(action="ignore"):
        vertices, codes = text_to_path.get_text_path(_font(text), text)
    if not codes:
        return "0 0 m"
    operators = _operators(Path(np.array(vertices) * EM / text_to_path.FONT_SCALE, codes))
    return "\n".join(" ".join(line) for line in batched(operators, 40, strict=False))


def _font(text: str) -> font_manager.FontProperties:
    return font_manager.FontProperties(family=families(text), size=EM)


def _operators(path: Path) -> Iterator[str]:
    x = y = 0.0
    for points, code in path.iter_segments(simplify=False):
        numbers = list(points)
        if code == Path.CLOSEPOLY:
            yield "h"
            continue
        if code == Path.CURVE3:  # PDF has only cubic curves
            cx, cy, ex, ey = numbers
            numbers = [(x + 2 * cx) / 3, (y + 2 * cy) / 3, (ex + 2 * cx) / 3, (ey + 2 * cy) / 3, ex, ey]
        x, y = numbers[-2:]
        verb = "m" if code == Path.MOVETO else "l" if code == Path.LINETO else "c"
        yield " ".join([*(f"{number:z.0f}" for number in numbers), verb])


@cache
def _family_with(character: str) -> str | None:
    if unicodedata.category(character) in ("Cc", "Cs", "Co", "Cn"):
        return None
    return next((family for family in (USUAL, *_installed()) if _has(family, character)), None)


def _has(family: str, character: str) -> bool:
    try:
        return bool(font_manager.get_font(_installed()[family]).get_char_index(ord(character)))
    except OSError, RuntimeError:  # matplotlib's list of fonts outlives their files
        return False


@cache
def _installed() -> dict[str, font_manager.FontPath]:
    """Each family's upright face. Noto Sans comes first, since it has one look in every script."""
    faces = [face for face in font_manager.fontManager.ttflist if face.style == "normal" and face.weight == 400]
    faces = [face for face in faces if "Last Resort" not in face.name and face.stretch == "normal"]
    faces.sort(key=lambda face: (not face.name.startswith("Noto Sans"), "Mono" in face.name, len(face.name), face.name))
    return {face.name: font_manager.FontPath(face.fname, face.index) for face in faces}
