"""Copies of records that refuse edits, for users' functions. An edit would otherwise be lost, or corrupt the step."""

from dataclasses import fields, is_dataclass, replace
from typing import Any, NoReturn

import numpy as np


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("Records are read-only. Return the numbers, or edit a copy made with dict() or list().")


class _Dict(dict):
    """Unlike a MappingProxyType, it is still a dict to `json` and `pickle`. Its copies can be edited."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)


class _List(list):
    """Unlike a tuple, it still equals a list."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple:
        return list, (list(self),)


def read_only(value: Any) -> Any:
    """To any depth. Arrays are not copied."""
    if isinstance(value, dict):
        return _Dict({key: read_only(item) for key, item in value.items()})
    if isinstance(value, list):
        return _List(map(read_only, value))
    if isinstance(value, np.ndarray):
        view = value.view()
        view.flags.writeable = False
        return view
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{spec.name: read_only(getattr(value, spec.name)) for spec in fields(value)})
    return value
