import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llm.data.paths import find_files
from llm.data.readers import Reading, read_documents, read_records
from llm.errors import UserError
from llm.storage import Location

TEXTS = ['one, "two"', "thrée\nfour\u2028five", "007"]
RECORDS = [{"text": text} for text in TEXTS]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
SAVED = {
    "plain.jsonl": f"{LINES}\n".encode(),
    "bom.jsonl": b"\xef\xbb\xbf" + LINES.encode(),
    "crlf.jsonl": LINES.replace("\n", "\r\n\r\n").encode(),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "typed.csv": 'Id, Text\n1, "one, ""two"""\n  \n2, "thrée\nfour\u2028five"\n3, 007'.encode(),
    "excel.csv": '\ufefftext\r\n"one, ""two"""\r\n"thrée\nfour\u2028five"\r\n007\r\n'.encode(),
}


def documents(path, *options):
    return [document.text for document in read_documents(Location.of(path), "text", *options)]


@pytest.mark.parametrize("name", SAVED)
def test_however_a_file_was_saved_it_reads_the_same(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert documents(tmp_path / name) == TEXTS


def test_parquet(tmp_path):
    pq.write_table(pa.table({"text": TEXTS}), tmp_path / "a.parquet")
    assert documents(tmp_path / "a.parquet") == TEXTS


def test_values_arrive_as_written(tmp_path):
    records = [{"a": 1, "b": {"x": "2024-01-01"}}, {"a": 1.5, "b": {"y": None}}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    read = [record.fields for record in read_records(Location.of(tmp_path / "a.jsonl"))]
    assert json.dumps(read) == json.dumps(records)


def test_a_long_text_comes_in_parts_and_loses_nothing(tmp_path):
    text = "a line of text\n" * 200_000
    (tmp_path / "a.txt").write_text(text)
    parts = documents(tmp_path / "a.txt")
    assert len(parts) == 3
    assert "".join(parts) == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": oops}\n', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 3}\n', "a.jsonl:2: field 'text' must be a string"),
        ("a.json", b'[\n{"text": "a"},\n{"body": "b"}\n]', "a.json:3: no field 'text'"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl:1: .* half of a character"),
        ("a.csv", b"text,id\na,1\nb\n", "a.csv:3: 1 values"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(b"text" * 99)[:-12], "cannot be read"),
    ],
)
def test_bad_input_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        documents(tmp_path / name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_then_read(tmp_path, encoding):
    (file := tmp_path / "a.csv").write_text("text\ncafé\n", encoding)
    with pytest.raises(UserError, match=r"a\.csv is not UTF-8.*--encoding"):
        documents(file)
    assert documents(file, Reading(encoding)) == ["café"]


def test_what_is_kept_and_what_is_skipped_add_up_to_the_lines(tmp_path):
    lines = [
        '{"text": "a"}',
        "{oops",
        "",
        '{"text": 1}',
        "[",
        "7",
        '{"text": "\\ud83d"}',
        '{"text": "b"}',
    ]
    (file := tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert documents(file, reading := Reading(skipped=[])) == ["a", "b"]
    assert [complaint.split(":")[1] for complaint in reading.skipped] == list("24567")


def test_globs(tmp_path):
    for name in ("a.txt", "b.md", "deep/er/c.txt"):
        Location.of(tmp_path / name).write(b"")
    for pattern, names in {"*.txt": "a", "**/*.txt": "ac", "d*": "c"}.items():
        assert "".join(file.name[0] for file in find_files([f"{tmp_path}/{pattern}"])) == names
