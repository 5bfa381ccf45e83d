"""Users' files as records and documents, each with the place that it came from."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from llm.errors import UserError, require
from llm.storage import Location

COMPRESSION = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
RECORD_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
QUOTING = "A value that starts with a quote must be quoted itself, with its own quotes doubled"
PART_CHARS = 1 << 20
MAX_RECORD_CHARS = 1 << 28

csv.field_size_limit(MAX_RECORD_CHARS)


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    origin: str

    @contextmanager
    def blamed(self) -> Iterator[dict[str, Any]]:
        """Give the fields, and put this record's file and line before any complaint about them."""
        try:
            yield self.fields
        except UserError as error:
            raise UserError(f"{self.origin}: {error}") from None


def find_files(paths: Iterable[str]) -> dict[Location, int]:
    """The size of each file that the paths name. A folder stands for the files below it."""
    files: dict[Location, int] = {}
    for path in paths:
        location = Location.of(path)
        require(location.is_file() or location.is_folder(), f"{path}: no such file or folder")
        found = location.files()
        require(found, f"{path}: the folder has no files")
        files |= found
    return dict(sorted(files.items()))


def read_documents(file: Location, text_column: str) -> Iterator[str]:
    """The text of each record, or of a text file. A very long one comes in parts."""
    if _format(file) not in RECORD_FORMATS:
        with _open_text(file) as stream:
            for part in _parts(stream):
                require("\0" not in part, f"{file} has NUL bytes: it is not UTF-8 text")
                yield part
        return
    for record in read_records(file):
        with record.blamed() as fields:
            text = text_field(fields, text_column)
        yield from [text] if len(text) <= PART_CHARS else _parts(io.StringIO(text, newline=""))


def read_records(file: Location) -> Iterator[Record]:
    """Values arrive as they were written: nothing is inferred from other records."""
    kind = _format(file)
    require(kind in RECORD_FORMATS, f"{file}: records come from {', '.join(RECORD_FORMATS)} files")
    read = {".parquet": _parquet, ".csv": _csv, ".tsv": _csv}.get(kind, _json)
    for place, value in read(file):
        origin = f"{file}:{place}"
        require(
            isinstance(value, dict), f"{origin}: a record must be an object, not {_kind(value)}"
        )
        # A spreadsheet's "Prompt" is "prompt" too.
        yield Record({name.lower(): item for name, item in value.items()} | value, origin)


def text_field(fields: dict[str, Any], name: str) -> str:
    require(name in fields, f"no field {name!r}; the fields are {list(fields)}")
    value = fields[name]
    if not isinstance(value, str):
        raise UserError(f"field {name!r} must be a string, not {_kind(value)}")
    return value


def _kind(value: Any) -> str:
    return "null" if value is None else type(value).__name__


def _format(file: Location) -> str:
    name = PurePath(file.name.lower())
    return PurePath(name.stem).suffix if name.suffix in COMPRESSION else name.suffix


@contextmanager
def _open_text(file: Location) -> Iterator[TextIO]:
    compression = COMPRESSION.get(PurePath(file.name.lower()).suffix)
    try:
        raw = pa.input_stream(file.open(), compression=compression)
        with io.TextIOWrapper(raw, encoding="utf-8-sig") as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 ({error.reason}): save it as UTF-8") from None
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def _parts(stream: TextIO) -> Iterator[str]:
    while part := stream.read(PART_CHARS):
        yield part + stream.readline(PART_CHARS)


def _json(file: Location) -> Iterator[tuple[int, Any]]:
    """An array of records, or a record a line. People save either under either extension."""
    with _open_text(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARS), ""), 1):
            require(len(line) < MAX_RECORD_CHARS, f"{file}:{number}: the line is over 256 MB")
            if line.lstrip().startswith("[") or line.strip() == "{":
                line += stream.read()
            if line.strip():
                yield from _json_values(line, file, number)


def _json_values(text: str, file: Location, line: int) -> Iterator[tuple[int, Any]]:
    try:
        value = json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise UserError(f"{file}:{line + error.lineno - 1}: not valid JSON: {error.msg}") from None
    items = zip(_item_lines(text, line), value, strict=False) if isinstance(value, list) else None
    escapes_surrogates = re.search(r"\\u[dD]", text)
    for number, item in items or [(line, value)]:
        if escapes_surrogates and re.search(
            "[\ud800-\udfff]", json.dumps(item, ensure_ascii=False)
        ):
            raise UserError(f"{file}:{number}: a \\u escape is half of a character")
        yield number, item


def _item_lines(array: str, line: int) -> Iterator[int]:
    """The line on which each item of a valid, non-empty JSON array starts."""
    decoder, gap = json.JSONDecoder(), re.compile(r"\s*[\[,]\s*")
    start = end = 0
    while (before := gap.match(array, end)) and array[before.end()] != "]":
        line += array.count("\n", start, before.end())
        start = before.end()
        yield line
        end = decoder.raw_decode(array, start)[1]


def _csv(file: Location) -> Iterator[tuple[int, Any]]:
    with _open_text(file) as stream:
        header = stream.readline()
        delimiter = "\t" if _format(file) == ".tsv" else max(",;\t", key=header.count)
        spaced = f"{delimiter} " in header  # Otherwise a value's first space is part of it.
        lines = itertools.chain([header], stream)
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        try:
            names = [name.strip() for name in next(rows, [])]
            for row in (row for row in rows if "".join(row).strip()):
                require(
                    len(row) == len(names),
                    f"{file}:{rows.line_num}: {len(row)} values, but the header has {len(names)}",
                )
                yield rows.line_num, dict(zip(names, row, strict=True))
        except csv.Error as error:
            raise UserError(f"{file}:{rows.line_num}: not valid CSV: {error}. {QUOTING}") from None


def _parquet(file: Location) -> Iterator[tuple[int, Any]]:
    try:
        batches = pq.ParquetFile(file.open()).iter_batches(batch_size=1024)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pa.ArrowInvalid, OSError) as error:
        raise UserError(f"{file} is not a valid Parquet file: {error}") from None
