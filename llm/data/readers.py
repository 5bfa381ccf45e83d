"""Users' files as records and documents, each with the place that it came from."""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from llm.console import say
from llm.errors import UserError, require
from llm.storage import Location

COMPRESSION = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
RECORD_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
QUOTING = "A value that starts with a quote must be quoted itself, with its own quotes doubled"
PART_CHARS = 1 << 20
MAX_RECORD_CHARS = 1 << 28

csv.field_size_limit(MAX_RECORD_CHARS)


@dataclass(frozen=True)
class Reading:
    encoding: str = "utf-8"
    skipped: list[str] | None = None  # If it is a list, a broken record's complaint goes there.

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"--encoding {self.encoding}: there is no such encoding") from None

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name == "utf-8"

    def refuse(self, complaint: str) -> None:
        if self.skipped is None:
            raise UserError(complaint) from None
        self.skipped.append(complaint)

    def report(self) -> None:
        if self.skipped:
            say(f"skipped {len(self.skipped):,} broken records, first {self.skipped[0]}")


@dataclass(frozen=True)
class Span:
    """Whole lines of a file of JSON Lines."""

    start: int
    stop: int
    first_line: int


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    file: Location
    line: int
    reading: Reading

    @property
    def origin(self) -> str:
        return f"{self.file}:{self.line}"

    @contextmanager
    def blamed(self) -> Iterator[dict[str, Any]]:
        """Give the fields, and put this record's file and line before any complaint about them."""
        try:
            yield self.fields
        except UserError as error:
            self.reading.refuse(f"{self.origin}: {error}")


class Document(NamedTuple):
    """Or a part of one, if it is very long."""

    text: str
    source: str
    line: int  # Of its record. A text file is one record.
    offset: int = 0  # Of this part's first character.

    @property
    def origin(self) -> str:
        return f"{self.source}:{self.line}"


STRICT = Reading()


@dataclass(frozen=True, kw_only=True)
class ReadingSettings:
    encoding: str = "utf-8"
    """That of the files, such as cp1252 or utf-16."""
    skip_bad: bool = False
    """Count a broken record and go on, in place of stopping."""

    def reading(self) -> Reading:
        return Reading(self.encoding, [] if self.skip_bad else None)


@dataclass(frozen=True, kw_only=True)
class TextSettings(ReadingSettings):
    data: list[str]
    """Text files or files of records: paths, folders, globs or URIs."""
    text_column: str = "text"
    """The field of a record that holds its text."""


def read_documents(
    file: Location, text_column: str, reading: Reading = STRICT, span: Span | None = None
) -> Iterator[Document]:
    """The text of each record, or of a text file."""
    if file_format(file) not in RECORD_FORMATS:
        with _open_text(file, reading) as stream:
            for part in _parts(stream, file, 1):
                require(
                    "\0" not in part.text, f"{file} has NUL bytes: it is not {_text_in(reading)}"
                )
                yield part
        return
    for record in read_records(file, reading, span):
        with record.blamed() as fields:
            text = text_field(fields, text_column)
            if len(text) <= PART_CHARS:
                yield Document(text, file.uri, record.line)
            else:
                yield from _parts(io.StringIO(text, newline=""), file, record.line)


def read_records(
    file: Location, reading: Reading = STRICT, span: Span | None = None
) -> Iterator[Record]:
    """Values arrive as they were written: nothing is inferred from other records."""
    kind = file_format(file)
    require(kind in RECORD_FORMATS, f"{file}: records come from {', '.join(RECORD_FORMATS)} files")
    if kind == ".parquet":
        values = _parquet(file)
    else:
        values = _csv(file, reading) if kind in (".csv", ".tsv") else _json(file, reading, span)
    for line, value in values:
        if isinstance(value, dict):  # A spreadsheet's "Prompt" is "prompt" too.
            yield Record(
                {name.lower(): item for name, item in value.items()} | value, file, line, reading
            )
        else:
            reading.refuse(f"{file}:{line}: a record must be an object, not {_kind(value)}")


def has_a_record_a_line(file: Location, reading: Reading) -> bool:
    """Whether it can be cut into spans."""
    if not (reading.is_utf8 and file.name.lower().endswith((".jsonl", ".ndjson", ".json"))):
        return False
    return bool(
        re.match(rb'(\xef\xbb\xbf)?\s*\{ *"[^\n]*[^\[{,\s]\s*(\n|$)', file.read_range(0, 1 << 16))
    )


def text_field(fields: dict[str, Any], name: str) -> str:
    require(name in fields, f"no field {name!r}; the fields are {list(fields)}")
    value = fields[name]
    if not isinstance(value, str):
        raise UserError(f"field {name!r} must be a string, not {_kind(value)}")
    return value


def _kind(value: Any) -> str:
    return "null" if value is None else type(value).__name__


def file_format(file: Location) -> str:
    name = PurePath(file.name.lower())
    return PurePath(name.stem).suffix if name.suffix in COMPRESSION else name.suffix


def _text_in(reading: Reading) -> str:
    return f"{reading.encoding.upper()} text. Save it as UTF-8, or name its --encoding"


@contextmanager
def _open_text(file: Location, reading: Reading, span: Span | None = None) -> Iterator[TextIO]:
    compression = COMPRESSION.get(PurePath(file.name.lower()).suffix)
    try:
        whole = file.open()
        raw = whole.get_stream(span.start, span.stop - span.start) if span else whole
        raw = pa.input_stream(raw, compression=compression, buffer_size=1 << 20)
        with io.TextIOWrapper(raw, "utf-8-sig" if reading.is_utf8 else reading.encoding) as stream:
            yield stream
    except UnicodeError:
        raise UserError(f"{file} is not {_text_in(reading)}") from None
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def _parts(stream: TextIO, file: Location, line: int) -> Iterator[Document]:
    offset = 0
    while part := stream.read(PART_CHARS):
        part += stream.readline(PART_CHARS)
        yield Document(part, file.uri, line, offset)
        offset += len(part)


def _json(file: Location, reading: Reading, span: Span | None) -> Iterator[tuple[int, Any]]:
    """An array of records, or a record a line. People save either under either extension."""
    with _open_text(file, reading, span) as stream:
        lines, first = iter(lambda: stream.readline(MAX_RECORD_CHARS), ""), span is None
        for number, line in enumerate(lines, span.first_line if span else 1):
            require(len(line) < MAX_RECORD_CHARS, f"{file}:{number}: the line is over 256 MB")
            if line.isspace():
                continue
            if first and (line.lstrip().startswith("[") or line.strip() == "{"):
                yield from _json_values(line + stream.read(), file, number, STRICT)
            else:
                yield from _json_values(line, file, number, reading)
            first = False


def _json_values(
    text: str, file: Location, line: int, reading: Reading
) -> Iterator[tuple[int, Any]]:
    try:
        value = json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        reading.refuse(f"{file}:{line + error.lineno - 1}: not valid JSON: {error.msg}")
        return
    items = zip(_item_lines(text, line), value, strict=False) if isinstance(value, list) else None
    escapes_surrogates = re.search(r"\\u[dD]", text)
    for number, item in items or [(line, value)]:
        if escapes_surrogates and re.search(
            "[\ud800-\udfff]", json.dumps(item, ensure_ascii=False)
        ):
            reading.refuse(f"{file}:{number}: a \\u escape is half of a character")
        else:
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


def _csv(file: Location, reading: Reading) -> Iterator[tuple[int, Any]]:
    with _open_text(file, reading) as stream:
        header = stream.readline()
        delimiter = "\t" if file_format(file) == ".tsv" else max(",;\t", key=header.count)
        spaced = f"{delimiter} " in header  # Otherwise a value's first space is part of it.
        lines = itertools.chain([header], stream)
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        try:
            names = [name.strip() for name in next(rows, [])]
            for row in (row for row in rows if "".join(row).strip()):
                if len(row) == len(names):
                    yield rows.line_num, dict(zip(names, row, strict=True))
                else:
                    counts = f"{len(row)} values, but the header has {len(names)}"
                    reading.refuse(f"{file}:{rows.line_num}: {counts}")
        except csv.Error as error:
            raise UserError(f"{file}:{rows.line_num}: not valid CSV: {error}. {QUOTING}") from None


def _parquet(file: Location) -> Iterator[tuple[int, Any]]:
    try:
        batches = pq.ParquetFile(file.open()).iter_batches(batch_size=1024)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pa.ArrowInvalid, OSError) as error:
        raise UserError(f"{file} is not a valid Parquet file: {error}") from None
