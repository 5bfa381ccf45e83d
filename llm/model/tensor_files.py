"""Safetensors files, and tensors that lie in flat slices over several of them."""

import json
import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import safetensors.torch
import torch
from torch import Tensor

from llm.errors import UserError, require
from llm.storage import Location

CHECKPOINT_FORMAT = 1
DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class NewerFormat(UserError):
    """Unlike damage, it is no reason to go back to an earlier checkpoint."""


class TensorFile:
    """Reads by range. The safetensors library would need the whole file on a local disk."""

    def __init__(self, file: Location) -> None:
        require(file.is_file(), f"{file} is missing")
        self._file, self.size = file, file.size()
        self._data_at = 8 + int.from_bytes(file.read_range(0, 8), "little")
        require(self._data_at <= min(self.size, 1 << 27), f"{file} is no whole safetensors file")
        with _parsing(file):
            self.entries = json.loads(file.read_range(8, self._data_at))
            self.entries.pop("__metadata__", None)
            end = max((entry["data_offsets"][1] for entry in self.entries.values()), default=0)
        require(self._data_at + end <= self.size, f"{file} is cut short")

    def whole(self, key: str) -> Tensor:
        shape = self.entries[key]["shape"]
        return self.span(key, 0, math.prod(shape)).view(shape)

    def span(self, key: str, start: int, stop: int) -> Tensor:
        entry = self.entries[key]
        require(entry["dtype"] in DTYPES, f"{self._file}: {key} is {entry['dtype']}, not a float")
        dtype, base = DTYPES[entry["dtype"]], self._data_at + entry["data_offsets"][0]
        data = self._file.read_range(base + start * dtype.itemsize, base + stop * dtype.itemsize)
        return torch.frombuffer(bytearray(data), dtype=dtype)


def serialize(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.numpy().data)


def in_buckets(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Group tensors into at most `limit` bytes. A larger tensor goes alone."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


class SlicedTensors:
    """A checkpoint's tensors. Its manifest says which file holds which span of each."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.manifest = (folder / "manifest.json").read_json()
        self._opened: dict[str, TensorFile] = {}
        self._spans: dict[str, list[tuple[str, int, int, int]]] = {}
        with _parsing(folder / "manifest.json"):
            if (version := self.manifest["format"]) != CHECKPOINT_FORMAT:
                raise NewerFormat(f"{folder} has format {version}: upgrade raygpt")
            for file, spans in self.manifest["files"].items():
                for key, (start, stop, crc) in spans.items():
                    self._spans.setdefault(key, []).append((file, int(start), int(stop), crc))

    def read(self, key: str, start: int, stop: int) -> Tensor:
        """Elements [start, stop) of the flattened tensor. Spans that are read whole are checked."""
        result = torch.empty(stop - start)
        filled = 0
        for file, first, last, crc in self._spans.get(key, []):
            low, high = max(start, first), min(stop, last)
            if low < high:
                if file not in self._opened:
                    self._opened[file] = TensorFile(self.folder / file)
                opened, changed = self._opened[file], f"{self.folder / file} has changed"
                require(key in opened.entries, changed)
                part = opened.span(key, low - first, high - first)
                require(high - low < last - first or checksum(part) == crc, changed)
                result[low - start : high - start] = part
                filled += high - low
        require(filled == stop - start, f"{self.folder} lacks part of {key}")
        return result

    def check(self, share: slice) -> None:
        """Read every span of some of the files."""
        for spans in list(self.manifest["files"].values())[share]:
            for key, (start, stop, _) in spans.items():
                self.read(key, start, stop)


@contextmanager
def _parsing(file: Location) -> Iterator[None]:
    try:
        yield
    except ValueError, KeyError, TypeError, AttributeError:
        raise UserError(f"{file} is damaged") from None
