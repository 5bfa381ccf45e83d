"""Safetensors files, and tensors that lie in flat slices over several of them."""

from collections.abc import Iterable, Iterator
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from llm.errors import UserError, require
from llm.storage import Location

CHECKPOINT_FORMAT = 1


def open_tensors(file: Location) -> Any:
    try:
        return safetensors.safe_open(file.on_disk(), "pt")
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is damaged: {error}") from None


def serialize(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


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
        version = self.manifest.get("format")
        require(version == CHECKPOINT_FORMAT, f"{folder} has format {version}: upgrade raygpt")
        self._slices: dict[str, list[tuple[str, int, int]]] = {}
        for file, entry in self.manifest["files"].items():
            for key, (start, stop) in entry["spans"].items():
                self._slices.setdefault(key, []).append((file, start, stop))

    def read(self, key: str, start: int, stop: int) -> Tensor:
        """Elements [start, stop) of the flattened tensor. Only files that hold some are opened."""
        result = torch.empty(stop - start)
        filled = 0
        for file, first, last in self._slices.get(key, []):
            low, high = max(start, first), min(stop, last)
            if low < high:
                stored = open_tensors(self.folder / file).get_slice(key)
                result[low - start : high - start] = stored[low - first : high - first]
                filled += high - low
        require(filled == stop - start, f"{self.folder} lacks part of {key}")
        return result
