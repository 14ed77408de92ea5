"""Writes that are seen whole or not at all, and the JSON that we read back."""

import json
import mmap
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from megatron_polygrpo.base.errors import UserError, require


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def is_listed(path: Path) -> bool:
    """Whether another node has made the file. Listing its folder makes a network file system look again."""
    return path in path.parent.glob("*")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str, mode: int = 0o666) -> None:
    write_bytes(path, text.encode(), mode)


def write_bytes(path: Path, content: bytes, mode: int = 0o666) -> None:
    staged = partial_path(path)
    staged.unlink(missing_ok=True)
    staged.touch(mode, exist_ok=False)
    try:
        staged.write_bytes(content)
        sync(staged)
    except OSError as error:
        staged.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None
    staged.replace(path)


def remove_folder(path: Path) -> None:
    """Renames it first, so that an interruption leaves no half of it under its own name."""
    if path.is_symlink():  # what it points to is not ours
        path.unlink()
        return
    doomed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    path.rename(doomed)
    shutil.rmtree(doomed)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """A hidden folder that takes the place of `path` if the block succeeds. The old goes once the new is on disk."""
    staged = partial_path(path)
    _settle_swap(path)
    staged.mkdir(parents=True)
    try:
        yield staged
        sync_tree(staged)
        if path.exists():
            path.rename(_replaced_path(path))
        staged.rename(path)
        sync(path.parent)
    finally:
        _settle_swap(path)


def _replaced_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")


def _settle_swap(path: Path) -> None:
    """Wherever a swap was cut short, this leaves the old folder or the new one, and nothing beside it."""
    replaced = _replaced_path(path)
    if replaced.exists() and path.exists():
        remove_folder(replaced)
    elif replaced.exists():
        replaced.rename(path)
    shutil.rmtree(partial_path(path), ignore_errors=True)


def lock(path: Path, if_busy: str) -> AbstractContextManager:
    """Takes the lock, in a folder that it makes if need be. The end of the block gives it up."""
    from filelock import FileLock, Timeout  # it imports asyncio, which --help need not wait for

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(path, timeout=2).acquire()
    except Timeout:
        raise UserError(if_busy) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    require(isinstance(content, dict), f"{path} must hold a JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2))


def read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Whole lines only, since the last may be half written."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.endswith(b"\n"):
                    yield json.loads(line)
            except ValueError as error:
                raise UserError(f"{path} line {number} is damaged: {error}") from None


def lines_backwards(path: Path) -> Iterator[bytes]:
    """Whole lines, the last first. It reads no more of the file than is taken."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n")
            while end >= 0:
                before = content.rfind(b"\n", 0, end)
                yield content[before + 1 : end]
                end = before
