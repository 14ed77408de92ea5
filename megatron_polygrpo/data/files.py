"""Rows from JSON, JSON Lines, CSV, TSV, Parquet and Arrow files, with every value as it was written.

The loaders of `datasets` infer a type for each column, which turns 007 into 7 and fails on a column of numbers and
text. So text formats go through the standard parsers.
"""

import csv
import io
import json
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from fsspec.compression import compr

from megatron_polygrpo.base.errors import UserError

Rows = Iterator[tuple[str, dict[str, Any]]]  # each with its place in the file: "line 3" or "row 3"
IsHeader = Callable[[list[str]], bool]

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
MAX_ROW_CHARACTERS = 2**24
_HEADER_WITHIN = 50  # lines
_DELIMITERS = ",;\t|"
_SPREAD_OBJECT = re.compile(r'\s*\{(?:\s*"[^"]*"\s*:\s*\[)?[ \t]*\n')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class WrittenNumber(str):
    """A JSON number, as it was written: 2.50 keeps its zero."""

    __slots__ = ()


_DECODER = json.JSONDecoder(
    parse_int=WrittenNumber, parse_float=WrittenNumber, parse_constant=lambda _: None, strict=False
)


def with_numbers(value: Any) -> Any:
    """A row as `json.loads` would give it."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, WrittenNumber) else value


def file_format(path: Path) -> str | None:
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
    return suffix if suffix in FORMATS else None


def read_rows(path: Path, is_header: IsHeader) -> Rows:
    kind = file_format(path)
    if kind is None:
        raise UserError(f"{path} is not named as a data file. Save it as one of {', '.join(FORMATS)}.")
    if kind == ".parquet":
        return _parquet_rows(path)
    if kind == ".arrow":
        return _arrow_rows(path)
    return _table_rows(path, is_header) if kind in (".csv", ".tsv") else json_rows(path)


@contextmanager
def _open(path: Path, binary: bool = False) -> Iterator[IO[Any]]:
    compression = COMPRESSIONS.get(path.suffix.lower())
    try:
        if compression == "zip" and len(zipfile.ZipFile(path).namelist()) != 1:
            raise UserError(f"{path} must hold exactly one file. Unpack it and name the folder.")
        with path.open("rb") as packed, compr[compression](packed, mode="r") as file:
            yield file if binary else io.TextIOWrapper(file, encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8; a spreadsheet calls that CSV UTF-8.") from error
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(MAX_ROW_CHARACTERS):
        if len(line) == MAX_ROW_CHARACTERS:
            raise UserError(f"{path} has a line of over {MAX_ROW_CHARACTERS:,} characters.")
        yield line


def _parquet_rows(path: Path) -> Rows:
    from pyarrow import parquet

    with _open(path, binary=True) as file:
        batches = parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20).iter_batches(4096)
        yield from numbered(row for batch in batches for row in batch.to_pylist())


def _arrow_rows(path: Path) -> Rows:
    """What `save_to_disk` writes."""
    from pyarrow import ipc

    with _open(path, binary=True) as file:
        yield from numbered(row for batch in ipc.open_stream(file) for row in batch.to_pylist())


def numbered(rows: Iterable[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def json_rows(path: Path) -> Rows:
    """JSON Lines, a list of objects, or an object that holds one such list. The content decides, not the name."""
    with _open(path) as file:
        start = file.read(4096) + file.readline(MAX_ROW_CHARACTERS)
        if start.lstrip().startswith("["):
            rows = numbered(_list_items(start, file, path))
        elif _SPREAD_OBJECT.match(start):
            rows = numbered([_decode(start + file.read(MAX_ROW_CHARACTERS), path, 1)])
        else:
            lines = enumerate(chain(_lines(io.StringIO(start), path), _lines(file, path)), 1)
            rows = ((f"line {number}", _decode(line, path, number)) for number, line in lines if not line.isspace())
        head = list(islice(rows, 2))
        if len(head) == 1 and (inner := _wrapped_rows(head[0][1])):
            head = list(numbered(inner))
        for place, row in chain(head, rows):
            if not isinstance(row, dict):
                raise UserError(f"{path} {place} is not a JSON object with named fields.")
            yield place, row


def _wrapped_rows(document: Any) -> list[Any] | None:
    for key in ("data", "rows", "train", "problems", "questions", "examples", "items"):
        if isinstance(document, dict) and isinstance(document.get(key), list):
            return document[key]
    return None


def _decode(text: str, path: Path, line: int) -> Any:
    try:
        # Files joined with cat keep their byte-order marks.
        return _DECODER.decode(text.rstrip().removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        if len(text) >= MAX_ROW_CHARACTERS:
            raise UserError(
                f"{path} is an object of over {MAX_ROW_CHARACTERS:,} characters. Use JSON Lines."
            ) from error
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{path} {place} is not valid JSON: {error.msg}.") from error
    except RecursionError as error:
        raise UserError(f"{path} line {line} is nested too deeply.") from error


def _list_items(text: str, file: IO[str], path: Path) -> Iterator[Any]:
    """Decodes a list item by item, since a whole file's text and objects take several times its size."""
    position = text.index("[") + 1
    row = 1
    while True:
        position = _BETWEEN_ITEMS.match(text, position).end()  # type: ignore[union-attr]
        if text.startswith("]", position):
            break
        try:
            item, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            more = file.read(2**20) if len(text) - position < MAX_ROW_CHARACTERS else ""
            if not more:
                raise UserError(f"{path} row {row} is cut off, too long or not valid JSON: {error.msg}.") from error
            text = text[position:] + more
            position = 0
        except RecursionError as error:
            raise UserError(f"{path} row {row} is nested too deeply.") from error
        else:
            yield item
            row += 1
    if (text[position + 1 :] + file.read(2**20)).strip():
        raise UserError(f"{path} goes on after its list ends. Give one list of objects, or one object a line.")


def _table_rows(path: Path, is_header: IsHeader) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with _open(path) as file:
        delimiter, header, skipped = _find_header(list(islice(_lines(file, path), _HEADER_WITHIN)), path, is_header)
        # Programs write TSV without quoting, so a question there may simply begin with a quotation mark.
        quoted = delimiter != "\t" or _is_well_quoted(file, path)
        file.seek(0)
        lines = islice(_lines(file, path), skipped, None)
        reader = csv.reader(
            lines,
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        width = max(index for index, name in enumerate(header, 1) if name)
        line = skipped + 1
        try:
            for cells in reader:
                if "".join(cells[width:]).strip():
                    raise UserError(
                        f"{path} line {line} has more cells than the {width} columns. "
                        f"Put quotation marks around a value that holds {delimiter!r}, or name the further column."
                    )
                if "".join(cells).strip() and _names(cells) != header:
                    yield f"line {line}", dict(zip(header, cells, strict=False))
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{path} line {line} has a stray or unclosed quotation mark: {error}.") from error


def _names(cells: list[str]) -> list[str]:
    return [cell.strip("\ufeff \t\xa0") for cell in cells]


def _find_header(lines: list[str], path: Path, is_header: IsHeader) -> tuple[str, list[str], int]:
    """The delimiter, the columns' names and the number of lines before the first row."""
    splits = [
        (delimiter, _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])), number)
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        if line.strip(_DELIMITERS + " \r\n")
    ]
    if not splits:
        raise UserError(f"{path} is empty.")
    for delimiter, names, number in splits:
        if is_header(names):
            if repeated := [name for name, count in Counter(map(str.casefold, names)).items() if name and count > 1]:
                raise UserError(f"{path} line {number} has two columns called {repeated[0]!r}. Rename one.")
            return delimiter, names, number
    # MGSM's files have no header: a question, a tab and a number.
    first = next(names for delimiter, names, _ in splits if delimiter == "\t")
    if len(first) >= 2 and not any(first[2:]) and any(map(str.isdigit, first[1])):
        return "\t", ["question", "answer"], 0
    widest = max((names for _, names, _ in splits[: 3 * len(_DELIMITERS)]), key=len)
    raise UserError(
        f"{path} has no header that names a question and an answer; it begins with {str(widest)[:200]}. "
        "Add one, or set data.question_column and data.answer_column. With data.unlabelled=true, a question is enough."
    )


def _is_well_quoted(file: IO[str], path: Path) -> bool:
    file.seek(0)
    cells = chain.from_iterable(csv.reader(_lines(file, path), delimiter="\t", strict=True))
    try:
        may_span_rows = any("\t" in cell and "\n" in cell for cell in cells)
    except csv.Error:
        return False
    # Where every line is a whole row by itself, that cell has swallowed the rows between two unrelated marks.
    file.seek(0)
    return not may_span_rows or len({line.count("\t") for line in _lines(file, path) if line.strip()}) > 1
