import json
import random
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

from jobs.trace import TraceSettings, trace
from llm.data import duplicates, pieces
from llm.data import prepare as stage
from llm.data.prepare import PrepareSettings, prepare
from llm.errors import UserError
from tests.helpers import write_records

pytestmark = pytest.mark.slow


def stored(folder):
    tables = (pa.ipc.open_file(file).read_all() for file in Path(folder).glob("*.arrow"))
    rows = [row for table in tables for row in table.to_pylist()]
    return sorted(rows, key=lambda row: (row["source"], row["line"], row["offset"]))


@pytest.fixture
def settings(tmp_path, tokenizer_folder, monkeypatch):
    """Its corpus is cut into many pieces. Record 100 copies record 3, and 101 nearly copies 4."""
    monkeypatch.setattr(pieces, "LEAST_BYTES", 20_000)
    dice = random.Random(0)
    texts = [" ".join(f"w{dice.randrange(999)}" for _ in range(200)) for _ in range(120)]
    texts[99:104] = [
        texts[2],
        texts[3].upper() + " more",
        "",
        "again " * 200,
        "Ask ann@example.org why",
    ]
    data = write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    return PrepareSettings(data=[data], tokenizer=tokenizer_folder, out=str(tmp_path / "out"))


def test_later_copies_go_and_the_rest_can_be_traced_however_the_work_is_cut(settings, monkeypatch):
    assert prepare(settings)["dropped"] == {
        "duplicate": 2,
        "empty": 1,
        "one phrase over and over": 1,
    }
    assert [row["line"] for row in stored(settings.out)] == [*range(1, 100), *range(104, 121)]
    report = json.loads(Path(settings.out, "report.json").read_text())
    assert "a.jsonl:100: 'w" in report["dropped"]["duplicate"]["examples"][0]
    assert report["masked"] == {"e-mail address": 1}
    (match,) = trace(TraceSettings(data=settings.out, phrase="name@example"))["matches"]
    assert (match["source"], match["line"], match["offset"]) == (settings.data[0], 104, 4)

    monkeypatch.setattr(pieces, "LEAST_BYTES", 10**6)
    monkeypatch.setattr(duplicates, "PARTITION_KEYS", 1000)
    prepare(replace(settings, out=f"{settings.out}-other"))
    assert stored(f"{settings.out}-other") == stored(settings.out)


def test_an_interrupted_run_does_no_piece_twice(settings, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(stage, "write_manifest", lambda *_: 1 / 0)
        prepare(settings)
    written = {file: file.stat().st_mtime_ns for file in Path(settings.out).glob("*.arrow")}
    assert prepare(settings)["documents"] == 116
    assert {file: file.stat().st_mtime_ns for file in written} == written
    assert not Path(settings.out, ".work").exists()


def test_a_broken_record_in_a_later_piece_is_named_by_its_own_line(settings):
    with open(settings.data[0], "a") as file:
        file.write("\n{oops")
    with pytest.raises(UserError, match=r"a\.jsonl:122: not valid JSON"):
        prepare(settings)
    assert prepare(replace(settings, skip_bad=True))["dropped"]["broken"] == 1


def test_with_no_cleaning_any_text_comes_back_exactly(settings, tokenizer, tmp_path):
    dice = random.Random(0)
    planes = [range(128), range(0xD800), range(0xE000, 0x110000), [10, 13, 32, 0xFEFF]]
    texts = [
        "".join(chr(dice.choice(dice.choice(planes))) for _ in range(dice.randint(1, 40)))
        for _ in range(500)
    ]
    texts += [" ", "<|endoftext|>", texts[0], "".join(f"line {n}\r\n" for n in range(120_000))]
    data = write_records(tmp_path / "b.jsonl", [{"text": text} for text in texts])
    result, found = prepare(replace(settings, data=[data], clean="none", validation=0)), [[]]
    for id in (id for row in stored(settings.out) for id in row["tokens"]):
        found.append([]) if id == tokenizer.eos_id else found[-1].append(id)
    assert list(map(tokenizer.decode, found[:-1])) == texts
    assert result["documents"] == len(texts) == len(stored(settings.out)) - 1
