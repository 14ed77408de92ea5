"""Turns what a user names, whether files, folders, globs or Hub ids, into sources of rows."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_polygrpo.base.errors import UserError
from megatron_polygrpo.data.files import FORMATS, IsHeader, Rows, file_format, numbered, read_rows
from megatron_polygrpo.data.names import language_of_name, language_of_path

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/[\w.-]+)(?::(?P<config>[^:]*)(?::(?P<split>.+))?)?")
# What `datasets` keeps beside the rows.
_NOT_DATA = re.compile(r"(?:dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
# Where a folder or a glob holds several splits, the first of these that it has is read. "" is files that name none.
FOR_TRAINING = ("train", "")
FOR_VALIDATION = ("validation", "test")
FOR_TESTING = ("test", "validation")


class Source(NamedTuple):
    """One file, or one split on the Hub."""

    name: str
    rows: Rows
    language: str | None  # what its name suggests


def find_sources(entry: str, is_header: IsHeader, splits: Sequence[str] = FOR_TRAINING) -> Iterator[Source]:
    if paths := local_files(entry):
        for path in _one_split(paths, splits, entry):
            yield Source(str(path), read_rows(path, is_header), language_of_path(path))
        return
    hub = _HUB_ID.fullmatch(entry)
    if not hub or file_format(Path(hub["id"])) or Path(hub["id"]).parent.is_dir():
        raise UserError(f"{entry!r} matches no file or folder. A Hub set is named as owner/name:config:split.")
    config = hub["config"] or None
    yield Source(entry, _hub_rows(hub["id"], config, hub["split"] or "train"), language_of_name(config or ""))


def local_files(entry: str) -> list[Path]:
    named = Path(entry).expanduser()
    if entry.strip() and named.exists():
        return _files_in(named) if named.is_dir() else [named]
    matches = [Path(match) for match in sorted(glob.glob(str(named), recursive=True))] if entry.strip() else []  # noqa: PTH207
    files = (file for match in matches for file in (_data_files(match) if match.is_dir() else [match]))
    return [file for file in dict.fromkeys(files) if file_format(file)]


def _data_files(folder: Path) -> list[Path]:
    # glob follows links and leaves out hidden files, such as the ._ copies that macOS makes.
    paths = map(Path, sorted(glob.glob(f"{glob.escape(str(folder))}/**", recursive=True)))  # noqa: PTH207
    return [path for path in paths if file_format(path) and not path.is_dir() and not _NOT_DATA.fullmatch(path.name)]


def _files_in(folder: Path) -> list[Path]:
    files = _data_files(folder)
    if not files:
        raise UserError(f"The folder {folder} holds no data file ({', '.join(FORMATS)}).")
    return files


def _one_split(paths: list[Path], wanted: Sequence[str], entry: str) -> list[Path]:
    root = os.path.commonpath([path.absolute() for path in paths])
    splits = [_split_of(path.absolute().relative_to(root)) for path in paths]
    if len(set(splits)) == 1:
        return paths
    split = next((name for name in wanted if name in splits), None)
    if split is None:
        found = " and ".join(sorted(name or "other" for name in set(splits)))
        raise UserError(f"{entry} holds {found} files, and no {wanted[0]} file. Name the files to read.")
    # Beside train.jsonl, extra.jsonl is more to train on.
    taken = wanted if "" in wanted else [split]
    chosen = [path for path, name in zip(paths, splits, strict=True) if name in taken]
    if left := [path for path, name in zip(paths, splits, strict=True) if name not in taken]:
        log.info("%s holds several splits. %d files of the others are not read, such as %s.", entry, len(left), left[0])
    return chosen


def _split_of(path: Path) -> str:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(path)).casefold())
    return next((_SPLIT_NAMES[word] for word in reversed(words) if word in _SPLIT_NAMES), "")


def _hub_rows(name: str, config: str | None, split: str) -> Rows:
    import datasets

    try:
        dataset = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # datasets and the Hub's client have no common base for their errors
        raise UserError(
            f"{name} is not a local path, and did not load from the Hub (owner/name:config:split): {error}"
        ) from error
    yield from numbered(row for batch in dataset.with_format("arrow").iter(4096) for row in batch.to_pylist())
