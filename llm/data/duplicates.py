"""Exact and near duplicates, by MinHash. A document goes if it shares a band with an earlier one.

Each piece of the corpus writes its band keys, sorted. Each partition then reads one range of keys
from every piece, so no process holds them all.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from llm.data.words import Hashes, Words, band_keys, ngrams
from llm.storage import Location

# Two texts whose 5-grams have a Jaccard index of 0.85 meet 97.5% of the time, and at 0.5, 0.6%.
SHINGLE_WORDS, BANDS, BAND_VALUES = 5, 24, 12
FACTORS = np.frombuffer(hashlib.shake_128(b"minhash").digest(4 * BANDS * BAND_VALUES), "<u4") | 1
RANGE_BITS, PARTITION_KEYS = 12, 1 << 25
ENTRY = np.dtype([("key", "<u8"), ("document", "<u4")])
HEADER_BYTES = 8 * ((1 << RANGE_BITS) + 1)
Ids = NDArray[np.int64]  # A piece's number in the high half, and a document's in the low half.


def keys_of(words: Words) -> Hashes:
    return band_keys(ngrams(words.hashes, min(SHINGLE_WORDS, len(words.hashes))), FACTORS, BANDS)


def write_keys(file: Location, keys: dict[int, Hashes]) -> None:
    """`keys` has those of each document that the rules kept."""
    entries = np.empty(len(keys) * BANDS, ENTRY)
    entries["key"], entries["document"] = np.ravel([*keys.values()]), np.repeat([*keys], BANDS)
    entries = entries[entries["key"].argsort(kind="stable")]
    ranges = entries["key"] >> np.uint64(64 - RANGE_BITS)
    file.write(
        ranges.searchsorted(np.arange((1 << RANGE_BITS) + 1)).astype("<i8").tobytes()
        + entries.tobytes()
    )


def count_partitions(documents: int) -> int:
    return min(documents * BANDS // PARTITION_KEYS + 1, 1 << RANGE_BITS)


def find_later_copies(files: list[Location], partition: int, partitions: int) -> Ids:
    """Sorted."""
    low, high = ((part << RANGE_BITS) // partitions for part in (partition, partition + 1))

    def read(file: Location) -> NDArray[np.void]:
        bounds = np.frombuffer(file.read_range(8 * low, 8 * high + 8), "<i8")[[0, -1]]
        return np.frombuffer(
            file.read_range(*(HEADER_BYTES + bounds * ENTRY.itemsize).tolist()), ENTRY
        )

    with ThreadPoolExecutor(16) as readers:
        pieces = list(readers.map(read, files))
    keys = np.concatenate([entries["key"] for entries in pieces])
    ids = np.concatenate([e["document"].astype(np.int64) + (n << 32) for n, e in enumerate(pieces)])
    order = keys.argsort(kind="stable")  # Equal keys are in the order of their ids already.
    return np.unique(ids[order[1:][np.diff(keys[order]) == 0]])
