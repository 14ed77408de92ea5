"""OmegaConf's `${...}`: expanding it within bounds, escaping it, and leaving a job's variables to its shell."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megatron_polygrpo.base.errors import UserError, require

MAX_INTERPOLATIONS = 200
MAX_EXPANDED_CHARACTERS = 1 << 18
_OPENING = re.compile(r"(?<!\\)(?:\\\\)*\$\{")
_SHELL_PIECE = re.compile(r"""\$\{oc\.env:\s*(?P<name>\w+)\s*(?:,(?P<default>[^${}]*))?\}|\\.|['"]""")
_IN_A_CIRCLE = "it refers to itself, directly or through other settings."


def _not_yet() -> None:
    raise UserError(_IN_A_CIRCLE)


OmegaConf.register_resolver("not_yet_expanded", _not_yet, replace=True)


def expand(tree: DictConfig) -> None:
    """One value at a time, each after those that it names. OmegaConf would expand them anew at every mention."""
    waiting = list(_interpolated(tree, OmegaConf.to_container(tree)))
    require(
        sum(len(_OPENING.findall(text)) for *_, text in waiting) <= MAX_INTERPOLATIONS,
        f"The config has over {MAX_INTERPOLATIONS} interpolations. Write some of the values out.",
    )
    for node, key, _, _ in waiting:
        node[key] = "${not_yet_expanded:}"
    characters = 0
    while waiting:
        failures = []
        for entry in waiting:
            node, key, name, text = entry
            try:
                node[key] = text
                value = OmegaConf.to_container(node[key], resolve=True) if OmegaConf.is_config(node[key]) else node[key]
                characters += len(str(value))
                require(
                    characters <= MAX_EXPANDED_CHARACTERS,
                    f"{name}: the config's interpolations expand to over {MAX_EXPANDED_CHARACTERS:,} characters.",
                )
                node[key] = literal(value)
            except OmegaConfBaseException as error:
                if _IN_A_CIRCLE not in str(error):
                    raise UserError(f"{name}: {first_line(error)}") from None
                node[key] = "${not_yet_expanded:}"
                failures.append(entry)
        require(len(failures) < len(waiting), f"{waiting[0][2]}: {_IN_A_CIRCLE}")
        waiting = failures[::-1]


def _interpolated(node: Any, raw: Any, path: str = "") -> Iterator[tuple[DictConfig | ListConfig, Any, str, str]]:
    """Each text with an interpolation: its container, its key there, its whole name, and itself."""
    for key, value in raw.items() if isinstance(raw, dict) else enumerate(raw):
        if isinstance(value, dict | list):
            yield from _interpolated(node[key], value, f"{path}{key}.")
        elif isinstance(value, str) and _OPENING.search(value):
            yield node, key, f"{path}{key}", value


def literal(value: Any) -> Any:
    """Escapes `${`, which OmegaConf would expand, and the backslashes before it."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    if isinstance(value, str):
        *heads, tail = value.split("${")
        return "".join(head + "\\" * (len(head) - len(head.rstrip("\\")) + 1) + "${" for head in heads) + tail
    return value


def with_shell_variables(command: str) -> str:
    """Turns `${oc.env:NAME}` into the shell's own variable, so that its value, often a token, is in no file."""
    quote = ""

    def translate(piece: re.Match[str]) -> str:
        nonlocal quote
        name = piece["name"]
        if not name:
            if piece[0] == quote:
                quote = ""
            elif not quote and piece[0] in ("'", '"'):
                quote = piece[0]
            return piece[0]
        if name in os.environ:
            variable = f'"\\${{{name}?}}"'
        else:
            require(piece["default"] is not None, f"cluster.setup: the environment variable {name} is not set.")
            variable = shlex.quote(piece["default"].strip().strip("'\""))
        return f"{quote}{variable}{quote}"

    return _SHELL_PIECE.sub(translate, command)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
