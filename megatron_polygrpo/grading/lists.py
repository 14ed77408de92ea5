"""Takes apart an answer that has several values, with or without their names."""

from typing import NamedTuple

import regex

from megatron_polygrpo.grading.formulas import with_decimal_points

_NAME = r"(?:\\?[\p{L}\p{M}][\p{L}\p{M} ']*(?:_\{?\w+\}?|\d)?)"
_NAMED = regex.compile(rf"({_NAME}) ?(?:=|:(?!(?<=\d:)\d)) ?([^=]+)")
_TUPLE = regex.compile(r"(?:\(([^()=]+)\) ?= ?)?\((.+)\)")
_ROOT = regex.compile(r"([xyzt]|\\lambda|λ)_?\{?\d\}?")
_SOLUTION_SET = regex.compile(r"(?:I?[LSKM](?:_\w)? ?=|[a-z] ?(?:∈|\\in)) ?\\?\{(?!.*(?:[|:]|\\mid))(.*?[^\\ ]) ?\\?\}")
_SYSTEM = regex.compile(r"(?:\\\{ ?)?\\begin\{(?:cases|aligned|array\} ?\{l+)\}(.+=.+)\\end\{\w+\}")
# Where no comma parts them: "x=3 y=7", "a) 12 b) 5", and "height 12 cm width 5 cm", but not "from 2 to 5".
_NEXT_LABEL = regex.compile(
    r"(?<=\d[^\d=:]*) (?=\(?[\p{L}\p{M}]+ ?[=:)])|(?<=\d ?[\p{L}\p{M}.]+) (?=[\p{L}\p{M}]{2,} -?\d)"
)
_ITEM_MARK = regex.compile(r"^\(?(?:[a-h]|i{1,3})\) ")
_SINGLETON = regex.compile(r"\\\{([^,;|:]+)\\\}")


class Item(NamedTuple):
    """One value of several."""

    name: str | None
    value: str


def without_solution_set(answer: str) -> str:
    r"""Schools write the solutions of an equation as L = \{2; 3\}."""
    found = _SOLUTION_SET.fullmatch(answer) or _SINGLETON.fullmatch(answer)
    if not found or regex.search(r"\\[{}]", found[1]):
        return answer
    inner = found[1].strip()
    return with_decimal_points(inner).replace(";", ", ") if ";" in inner else inner


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """`separator` is a pattern."""
    parts = []
    depth = start = 0
    for found in regex.finditer(rf"(?P<opens>[(\[{{])|(?P<closes>[)\]}}])|{separator}", text):
        if found["opens"] or found["closes"]:
            depth += 1 if found["opens"] else -1
        elif not depth:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]


def is_tuple(text: str) -> bool:
    found = _TUPLE.fullmatch(text)
    return found is not None and len(split_outside_brackets(found[2], "[,;]")) > 1


def read_items(text: str, count: int | None = None) -> list[Item]:
    """A comma between digits is decimal, unless that leaves fewer than `count` items, or than two."""
    names = None
    if system := _SYSTEM.fullmatch(text):
        text = system[1].replace("&", "").strip("\\ ").replace("\\\\", ";")
    if is_tuple(text):
        listed, text = _TUPLE.fullmatch(text).groups()
        names = listed and split_outside_brackets(listed, "[,;]")
    parts = split_outside_brackets(text, r";|(?<!\d),|,(?!\d)")
    if len(parts) < (count or 2):
        parts = split_outside_brackets(text, "[,;]")
    if len(parts) == 1 and count:
        parts = _NEXT_LABEL.split(text)
    parts = [_ITEM_MARK.sub("", part) for part in parts]
    if names and len(names) == len(parts):
        return [Item(_spelling(name), part) for name, part in zip(names, parts, strict=True)]
    named = [_NAMED.fullmatch(part) for part in parts]
    return [
        Item(_spelling(found[1]), found[2]) if found else Item(None, part)
        for part, found in zip(parts, named, strict=True)
    ]


def unknowns(items: list[Item]) -> set[str]:
    """x = 2, x = 3 and x_1 = 2, x_2 = 3 are the roots of one unknown, and have no order."""
    return {_ROOT.sub(r"\1", item.name) for item in items if item.name}


def are_unknowns(items: list[Item]) -> bool:
    return len(unknowns(items)) == len(items)


def _spelling(name: str) -> str:
    """A variable without the words before it, as in "so x"; or else the words."""
    name = regex.sub(r"[_{}]", "", name).strip()
    variable = regex.search(r"(?:(?<![\p{Latin}\p{Greek}])[a-zA-Z\p{Greek}]|\\[a-zA-Z]+)\d?$", name)
    return variable[0] if variable else name.casefold()
