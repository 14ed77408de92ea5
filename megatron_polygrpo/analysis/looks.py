"""How a series looks. Each differs from the next in colour, and also in dashes, marker or hatching."""

import zlib
from typing import NamedTuple

import matplotlib

from megatron_polygrpo.base.languages import BENCHMARK_LANGUAGES

# Okabe and Ito's, which colour-blind readers can tell apart.
_SERIES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("", "4 1.5", "1 1.2", "5 1.2 1 1.2", "8 2")
_MARKERS = "os^Dv<>PX*h"
_HATCHES = ("", "////", "||||", "\\\\\\\\", "xxx", "----", "+++", "//", "\\\\", "||", "--", "x", "+")
_PAIRS = [matplotlib.colors.to_hex(colour) for colour in matplotlib.color_sequences["tab20"]]
_MORE = [matplotlib.colors.to_hex(colour) for colour in matplotlib.color_sequences["tab20b"]]
_STRONG = [*_PAIRS[0:14:2], *_PAIRS[16::2], _MORE[0], _MORE[4]]  # grey is kept for what is no language
_COLOURS = [*_STRONG, *_PAIRS[1:14:2], *_PAIRS[17::2], *(colour for colour in _MORE if colour not in _STRONG)]
_MGSM = ("en", "de", "fr", "es", "ru", "zh", "ja", "th", "bn", "sw", "te")
_AFRIMGSM = ("am", "ee", "ha", "ig", "rw", "ln", "lg", "om", "sn", "st", "ak", "vai", "wo", "xh", "yo", "zu")
_LANGUAGES = list(dict.fromkeys([*_MGSM, *BENCHMARK_LANGUAGES, *_AFRIMGSM]))


class Look(NamedTuple):
    """For a line, a point or an area."""

    colour: str
    dashes: tuple[float, ...]
    marker: str
    hatch: str


def nth_look(place: int, colour: str | None = None) -> Look:
    return Look(
        colour or _SERIES[place % len(_SERIES)],
        tuple(map(float, _DASHES[place % len(_DASHES)].split())),
        _MARKERS[place % len(_MARKERS)],
        _HATCHES[place % len(_HATCHES)],
    )


def language_look(code: str) -> Look:
    """The same in every plot of every report."""
    if code in ("other", "none"):
        return Look("#8c8c8c", (1, 3), "x", "++") if code == "other" else Look("#d9d9d9", (1, 3), "+", "")
    place = _LANGUAGES.index(code) if code in _LANGUAGES else zlib.crc32(code.encode())
    return nth_look(place, _COLOURS[place % len(_COLOURS)])


def looks_in_order(names: list[str]) -> dict[str, Look]:
    return {name: nth_look(place) for place, name in enumerate(names)}
