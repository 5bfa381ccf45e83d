"""Tokenized text at rest: Arrow IPC files with a row a document, and a manifest of them."""

import bisect
import functools
import hashlib
import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from llm.data.bulk import encode_in_bulk
from llm.data.readers import Document
from llm.errors import require
from llm.storage import CONNECTIONS, Location, fingerprint
from llm.tokenizer import Tokenizer

FORMAT = 1
NO_TOKEN = -1  # Fills the last window of a stream.
CHUNK_TOKENS, DIGEST_BYTES = 8192, 16  # Training reads short spans, so each chunk has a checksum.


@dataclass(frozen=True)
class Shard:
    file: str
    split: str
    documents: int
    tokens: int
    text_bytes: int
    dtype: str
    offset: int  # Of the first token in the file, so that any span is one range read.
    sha256: str  # Of the file of its chunks' checksums.


def write_shard(
    folder: Location, split: str, name: str, documents: list[Document], tokenizer: Tokenizer
) -> tuple[Shard, NDArray[np.int64]]:
    """A row is a document's ids and the end-of-text id, which is left off if the next row goes on.

    Also returns the rows' lengths.
    """
    dtype = "uint16" if tokenizer.size <= 1 << 16 else "uint32"
    texts, sources, lines, offsets = zip(*documents, strict=True)
    goes_on = [
        (a.source, a.line, a.offset + len(a.text)) == b[1:]
        for a, b in itertools.pairwise(documents)
    ]
    ids, lengths = map(
        np.concatenate, zip(*(encode_in_bulk(tokenizer, b) for b in _batches(texts)), strict=True)
    )
    closed = ~np.array([*goes_on, False])
    tokens = np.insert(ids.astype(dtype), lengths.cumsum()[closed], tokenizer.eos_id)
    ends = np.append(0, (lengths + closed).cumsum())
    columns = {"source": pa.array(sources).dictionary_encode(), "line": lines, "offset": offsets}
    batch = pa.record_batch({"tokens": pa.ListArray.from_arrays(ends, tokens)} | columns)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    data, checksums = sink.getvalue(), _checksums(tokens)
    values = pa.ipc.open_file(data).get_batch(0)["tokens"].values.buffers()[1]

    file = f"{split}-{name}.arrow"
    (folder / file).write(data)
    (folder / f"{file}.sums").write(checksums)
    sizes = int(closed.sum()), len(tokens), sum(len(text.encode()) for text in texts)
    place = values.address - data.address
    return Shard(file, split, *sizes, dtype, place, hashlib.sha256(checksums).hexdigest()), np.diff(
        ends
    )


def _batches(texts: tuple[str, ...]) -> Iterator[list[str]]:
    """About 4 MB at a time, as the tokenizer's own records take far more room than the text."""
    sizes = np.cumsum([len(text) for text in texts]) >> 22
    for _, run in itertools.groupby(zip(sizes.tolist(), texts, strict=True), lambda pair: pair[0]):
        yield [text for _, text in run]


def _checksums(tokens: NDArray[Any]) -> bytes:
    chunks = (tokens[at : at + CHUNK_TOKENS] for at in range(0, len(tokens), CHUNK_TOKENS))
    return b"".join(hashlib.sha256(chunk.data).digest()[:DIGEST_BYTES] for chunk in chunks)


@functools.lru_cache(4096)
def _stored_checksums(folder: Location, shard: Shard) -> bytes:
    stored = (file := folder / f"{shard.file}.sums").read()
    require(hashlib.sha256(stored).hexdigest() == shard.sha256, f"{file} has changed")
    return stored


@functools.lru_cache(4096)
def _opened(file: Location, shard: Shard) -> pa.NativeFile:
    """In an object store, opening is a request of its own, and holds nothing."""
    return file.open()


def read_tokens(folder: Location, shard: Shard, start: int, stop: int) -> NDArray[Any]:
    """The whole chunks around them are read, and checked."""
    first, last = start // CHUNK_TOKENS, -(-stop // CHUNK_TOKENS)
    size, file = np.dtype(shard.dtype).itemsize, folder / shard.file
    begin, end = (shard.offset + min(n * CHUNK_TOKENS, shard.tokens) * size for n in (first, last))
    with nullcontext(_opened(file, shard)) if not file.is_local else file.open() as opened:
        tokens = np.frombuffer(opened.read_at(end - begin, begin), shard.dtype)
    expected = _stored_checksums(folder, shard)[first * DIGEST_BYTES : last * DIGEST_BYTES]
    require(_checksums(tokens) == expected, f"{file} has changed since it was prepared")
    return tokens[start - first * CHUNK_TOKENS : stop - first * CHUNK_TOKENS]


def write_manifest(
    folder: Location, shards: list[Shard], tokenizer: Tokenizer, dropped: dict[str, int]
) -> dict[str, Any]:
    """This goes last: a folder without it is no set of shards. Returns the totals."""
    totals = {
        "documents": sum(shard.documents for shard in shards),
        "tokens": sum(shard.tokens for shard in shards),
        "dropped": dropped,
    }
    ours = {shard.file for shard in shards}
    for file in folder.children():
        name = file.name.removesuffix(".sums")
        if name not in ours and re.fullmatch(r"(train|validation)-\d{5,}-\d{3,}\.arrow", name):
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
    def open(path: str) -> Shards:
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

    def stream(self, *splits: str) -> TokenStream:
        shards = [shard for shard in self.shards if shard.split in splits]
        return TokenStream(self.folder, shards, self.tokenizer.eos_id)

    @property
    def fingerprint(self) -> str:
        return fingerprint((self.folder / "manifest.json").files())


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
        apart = np.flatnonzero(np.diff(unique) > max(1, CHUNK_TOKENS // length)) + 1

        def read(run: NDArray[np.int64]) -> NDArray[np.int32]:
            span = self._read(int(run[0]) * length - 1, (int(run[-1]) + 1) * length)
            return np.lib.stride_tricks.sliding_window_view(span, length + 1)[
                (run - run[0]) * length
            ]

        with ThreadPoolExecutor(1 if self.folder.is_local else CONNECTIONS) as readers:
            windows += readers.map(read, np.split(unique, apart) if len(unique) else [])
        return np.concatenate(windows)[place]

    def _read(self, start: int, stop: int) -> NDArray[np.int32]:
        span = np.full(stop - start, NO_TOKEN, np.int32)
        span[0] = self.eos_id  # What comes before the first document.
        at = max(start, 0)
        while at < min(stop, self.tokens):
            index = bisect.bisect_right(self._starts, at) - 1
            shard, count = self.shards[index], min(stop, self._starts[index + 1]) - at
            first = at - self._starts[index]
            span[at - start :][:count] = read_tokens(self.folder, shard, first, first + count)
            at += count
        return span

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(shard.tokens for shard in self.shards)]
