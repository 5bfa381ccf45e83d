import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from llm.data.feeds import WindowFeed
from llm.data.prepare import PrepareSettings, prepare
from llm.data.readers import Document
from llm.data.shards import NO_TOKEN, Shards, TokenStream, write_shard
from llm.errors import UserError
from llm.storage import Location


def rows(folder, split="*"):
    files = sorted(Path(folder).glob(f"{split}-*.arrow"))
    return [
        row for file in files for row in pa.ipc.open_file(file).read_all()["tokens"].to_pylist()
    ]


def test_every_document_is_one_row_in_one_split(shards, corpus, tokenizer):
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    stored, manifest = rows(shards), json.loads(Path(shards, "manifest.json").read_text())
    assert sorted(map(tokenizer.decode, stored)) == sorted(text for text in texts if text)
    assert all(row[-1] == tokenizer.eos_id for row in stored)
    assert manifest["documents"] + sum(manifest["dropped"].values()) == len(texts)
    assert manifest["tokens"] == sum(map(len, stored))
    assert 0 < len(rows(shards, "validation")) < len(stored) / 10


@pytest.mark.slow
def test_one_document_still_gets_a_validation_split(tmp_path, tokenizer_folder, tokenizer):
    text = "".join(f"line {n} <|endoftext|>\n" for n in range(200))
    (tmp_path / "a.txt").write_text(text)
    out = str(tmp_path / "out")
    prepare(PrepareSettings(data=[str(tmp_path / "a.txt")], tokenizer=tokenizer_folder, out=out))
    train, held_out = (
        "".join(map(tokenizer.decode, rows(out, s))) for s in ("train", "validation")
    )
    assert held_out
    assert sorted((train + held_out).splitlines()) == sorted(text.splitlines())
    assert len(train) > 4 * len(held_out)


@pytest.mark.slow
def test_a_bad_record_is_named_and_leaves_no_shards(tmp_path, tokenizer_folder):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": null}\n')
    out = str(tmp_path / "out")
    with pytest.raises(UserError, match=r"a\.jsonl:2"):
        prepare(
            PrepareSettings(data=[str(tmp_path / "a.jsonl")], tokenizer=tokenizer_folder, out=out)
        )
    with pytest.raises(UserError, match="no finished shards"):
        Shards.open(out)


def test_a_cut_shard_is_refused(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    file = next(copy.glob("train-*.arrow"))
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UserError, match="cut short"):
        Shards.open(str(copy))


def test_windows_run_over_shard_boundaries(tmp_path, tokenizer):
    folder, texts = Location.of(tmp_path), [["one two", "three"], ["4"], ["five six seven"] * 3]
    parts = [[Document(text, "a", 1) for text in part] for part in texts]
    shards = [
        write_shard(folder, "train", str(i), part, tokenizer)[0] for i, part in enumerate(parts)
    ]
    stream = TokenStream(folder, shards, tokenizer.eos_id)
    flat = [tokenizer.eos_id, *np.concatenate(rows(tmp_path)), *[NO_TOKEN] * 5]
    numbers = np.array([3, 0, 1, stream.count_windows(5) - 1, 3])
    assert stream.windows(numbers, 5).tolist() == [flat[5 * n : 5 * n + 6] for n in numbers]


def test_a_steps_windows_do_not_depend_on_the_workers_or_the_start(shards, tokenizer):
    feed = WindowFeed([Shards.open(shards).stream("train")], 32, tokenizer.start_id, 3, seed=1)

    def targets(start, rank, world):
        batches = feed.batches(start, 140, rank, world)
        return [[window.targets.tolist() for (window,) in batch] for batch in batches]

    whole = targets(0, 0, 1)[125:]
    assert targets(125, 1, 2) == [batch[1::2] for batch in whole]
    assert targets(125, 3, 4) == [[]] * 15


def test_each_document_of_a_window_starts_at_position_zero(shards, tokenizer):
    stream = Shards.open(shards).stream("validation")
    windows = [window for (window,) in WindowFeed([stream], 64, 7, 1, 0).sample(stream.tokens)]
    assert np.concatenate([w.targets for w in windows]).tolist() == [
        id for row in rows(shards, "validation") for id in row
    ]
    for window in windows:
        starts = np.flatnonzero(window.targets[:-1] == tokenizer.eos_id) + 1
        assert np.flatnonzero(window.positions == 0).tolist() == [0, *starts]
        assert (window.tokens[starts] == 7).all()


def test_a_changed_token_stops_the_reader(shards, tmp_path):
    copy = Shards.open(str(shutil.copytree(shards, tmp_path / "copy")))
    stream = copy.stream("train")
    data = bytearray((file := copy.folder / stream.shards[0].file).read())
    data[stream.shards[0].offset + 2 * 20_000] ^= 1
    file.write(bytes(data))
    assert stream.windows(np.array([0]), 100).min() >= 0
    with pytest.raises(UserError, match="has changed since it was prepared"):
        stream.windows(np.array([200]), 100)


def test_sets_mix_by_weight_and_each_is_still_visited_whole(tmp_path, tokenizer):
    folder, streams = Location.of(tmp_path), []
    for digit in "123":
        text = "".join(f"{digit}{letter}" for letter in "abcdefghijkl")
        shard, _ = write_shard(folder, "train", digit, [Document(text, "a", 1)], tokenizer)
        streams.append(TokenStream(folder, [shard], tokenizer.eos_id))
    feed = WindowFeed(streams, 2, 0, batch_size=4, seed=0, weights=[4, 3, 1])

    def texts(step, rank=0, world=1):
        return [tokenizer.decode(w.targets.tolist()) for (w,) in feed.batch(step, rank, world)]

    seen = Counter(text for step in range(26) for text in texts(step))
    assert [{n for text, n in seen.items() if text[:1] == digit} for digit in "123"] == [
        {4},
        {3},
        {1},
    ]
    assert texts(10**6, 1, 2) == texts(10**6)[1::2]
