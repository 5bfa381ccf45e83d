"""Tokenized text at rest: Arrow IPC files with a row a document, and a manifest of them."""

import bisect
import itertools
import re
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from llm.errors import require
from llm.storage import Location, fingerprint
from llm.tokenizer import Tokenizer

FORMAT = 1
NO_TOKEN = -1  # Fills the last window of a stream.


@dataclass(frozen=True)
class Shard:
    file: str
    split: str
    documents: int
    tokens: int
    text_bytes: int
    dtype: str
    offset: int  # Of the first token in the file, so that any span is one range read.


def write_shard(
    folder: Location, split: str, name: str, texts: list[str], tokenizer: Tokenizer
) -> Shard:
    """Each row is a document's ids, and then the end-of-text id."""
    dtype = "uint16" if tokenizer.size <= 1 << 16 else "uint32"
    rows = [
        np.array([*ids, tokenizer.eos_id], dtype)
        for start in range(0, len(texts), 256)  # Ids take far more room as Python lists.
        for ids in tokenizer.encode_all(texts[start : start + 256])
    ]
    ends = np.cumsum([0, *map(len, rows)])
    batch = pa.record_batch({"tokens": pa.ListArray.from_arrays(ends, np.concatenate(rows))})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    data = sink.getvalue()
    values = pa.ipc.open_file(data).get_batch(0)["tokens"].values.buffers()[1]

    file = f"{split}-{name}.arrow"
    (folder / file).write(data)
    size = sum(len(text.encode()) for text in texts)
    return Shard(file, split, len(rows), int(ends[-1]), size, dtype, values.address - data.address)


def write_manifest(
    folder: Location, shards: list[Shard], tokenizer: Tokenizer, dropped: dict[str, int]
) -> dict[str, Any]:
    """This goes last: a folder without it is no set of shards. Returns the totals."""
    totals = {
        "documents": sum(shard.documents for shard in shards),
        "tokens": sum(shard.tokens for shard in shards),
        "dropped": dropped,
    }
    for file in set(folder.children()) - {folder / shard.file for shard in shards}:
        if re.fullmatch(r"(train|validation)-\d{5}-\d{3}\.arrow", file.name):
            file.delete()  # An interrupted run on other data left it.
    tokenizer.save(folder)
    (folder / "manifest.json").write_json(
        {"format": FORMAT, **totals, "shards": [asdict(shard) for shard in shards]}
    )
    return totals


@dataclass(frozen=True)
class Shards:
    folder: Location
    shards: list[Shard]
    tokenizer: Tokenizer

    @staticmethod
    def open(path: str) -> "Shards":
        folder = Location.of(path)
        require(folder.is_folder() or folder.is_file(), f"{path}: no such folder")
        manifest = (folder / "manifest.json").read_json() if Shards.are_at(path) else {}
        require("shards" in manifest, f"{path} holds no finished shards: run `raygpt prepare`")
        version = manifest["format"]
        require(version == FORMAT, f"{path} has format {version}: upgrade raygpt")
        shards, sizes = [Shard(**entry) for entry in manifest["shards"]], folder.files()
        for shard in shards:
            end = shard.offset + shard.tokens * np.dtype(shard.dtype).itemsize
            file = folder / shard.file
            require(sizes.get(file, 0) >= end, f"{file} is missing or cut short")
        return Shards(folder, shards, Tokenizer.load(folder))

    @staticmethod
    def are_at(path: str) -> bool:
        return (Location.of(path) / "manifest.json").is_file()

    def require_tokenizer(self, tokenizer: Tokenizer, model: str) -> None:
        require(
            self.tokenizer.fingerprint == tokenizer.fingerprint,
            f"{self.folder} was made with another tokenizer than that of {model}: "
            f"run `raygpt prepare --tokenizer {model}`",
        )

    def stream(self, *splits: str) -> "TokenStream":
        shards = [shard for shard in self.shards if shard.split in splits]
        return TokenStream(self.folder, shards, self.tokenizer.eos_id)

    @property
    def fingerprint(self) -> str:
        ends = [shard.file for shard in (self.shards[0], self.shards[-1])]
        files = [self.folder / name for name in ("manifest.json", *ends)]
        return fingerprint({file: file.size() for file in files})


@dataclass(frozen=True)
class TokenStream:
    """Documents end to end."""

    folder: Location
    shards: list[Shard]
    eos_id: int

    @property
    def tokens(self) -> int:
        return self._starts[-1]

    @property
    def bytes_per_token(self) -> float:
        return sum(shard.text_bytes for shard in self.shards) / self.tokens

    def count_windows(self, length: int) -> int:
        return -(-self.tokens // length)

    def windows(self, numbers: NDArray[np.int64], length: int) -> NDArray[np.int32]:
        """[len(numbers), length + 1]: each window's targets, after the token before them."""
        unique, place = np.unique(numbers, return_inverse=True)
        windows = [np.empty((0, length + 1), np.int32)]
        for run in np.split(unique, np.flatnonzero(np.diff(unique) > 1) + 1) if len(unique) else []:
            span = self._read(int(run[0]) * length - 1, (int(run[-1]) + 1) * length)
            windows.append(np.lib.stride_tricks.sliding_window_view(span, length + 1)[::length])
        return np.concatenate(windows)[place]

    def _read(self, start: int, stop: int) -> NDArray[np.int32]:
        span = np.full(stop - start, NO_TOKEN, np.int32)
        span[0] = self.eos_id  # What comes before the first document.
        at = max(start, 0)
        while at < min(stop, self.tokens):
            index = bisect.bisect_right(self._starts, at) - 1
            shard, count = self.shards[index], min(stop, self._starts[index + 1]) - at
            size = np.dtype(shard.dtype).itemsize
            offset = shard.offset + (at - self._starts[index]) * size
            data = (self.folder / shard.file).read_range(offset, offset + count * size)
            span[at - start : at - start + count] = np.frombuffer(data, shard.dtype)
            at += count
        return span

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(shard.tokens for shard in self.shards)]
