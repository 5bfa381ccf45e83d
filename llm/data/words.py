"""A text as hashed words, and what can be counted from those. The loops are compiled by Numba."""

import functools
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
SPACE, MARK, DIGIT, LETTER, IDEOGRAPH, BROKEN = range(6)
UNSPACED = [(0x0E00, 0x109F), (0x1780, 0x17FF), (0x3040, 0x9FFF)]  # From Thai to Han.
ODD = np.uint64(0x9E3779B97F4A7C15)


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    return cast(Function, numba.njit(cache=True)(function))


class Words(NamedTuple):
    """Runs between spaces, in lower case. In a script with no spaces, each character is one."""

    hashes: Hashes
    lengths: NDArray[np.int64]
    lettered: int  # Words that hold a letter.
    broken: int  # Control characters, and those that stand for undecodable bytes.

    @staticmethod
    def of(text: str, punctuation: bool = True) -> Words:
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        return Words(*_split(codes, *_tables(), punctuation))


@functools.cache
def _tables() -> tuple[NDArray[np.uint8], NDArray[np.uint32]]:
    """The kind and the lower case of each character of the basic plane."""
    characters = list(map(chr, range(1 << 16)))
    by_category = {"L": LETTER, "M": LETTER, "N": DIGIT}
    kinds = np.array([by_category.get(unicodedata.category(c)[0], MARK) for c in characters], "u1")
    for first, last in UNSPACED:
        kinds[first : last + 1] = IDEOGRAPH
    kinds[[*range(32), 0xFFFD]] = BROKEN
    kinds[[character.isspace() for character in characters]] = SPACE
    return kinds, np.array([ord(character.lower()[0]) for character in characters], np.uint32)


@compiled
def _split(codes: Any, kinds: Any, lower: Any, punctuation: bool) -> tuple[Hashes, Any, int, int]:
    hashes, lengths = np.empty(len(codes), np.uint64), np.empty(len(codes), np.int64)
    count = lettered = broken = 0
    ended, counted = True, False
    for code in codes:
        kind = kinds[code] if code < len(kinds) else LETTER
        broken += kind == BROKEN
        if kind == SPACE or (kind == MARK and not punctuation):
            ended = True
            continue
        if ended or kind == IDEOGRAPH:
            hashes[count], lengths[count], counted = 0, 0, False
            count += 1
        hashes[count - 1] = _mix(hashes[count - 1] + (lower[code] if code < len(lower) else code))
        lengths[count - 1] += 1
        if not counted and kind in (LETTER, IDEOGRAPH):
            lettered, counted = lettered + 1, True
        ended = kind == IDEOGRAPH
    return hashes[:count], lengths[:count], lettered, broken


@compiled
def _mix(value: Any) -> Any:
    value = (value + np.uint64(1)) * ODD
    return value ^ (value >> np.uint64(29))


@compiled
def ngrams(hashes: Hashes, n: int) -> Hashes:
    """A hash of each run of n words."""
    found = np.zeros(max(len(hashes) - n + 1, 0), np.uint64)
    for back in range(n):
        following = hashes[back:]
        for i in range(len(found)):
            found[i] = _mix(found[i] + following[i])
    return found


@compiled
def repetition(hashes: Hashes, lengths: Any, n: int) -> tuple[int, int]:
    """The characters in the commonest n-gram, if it recurs, and those in n-grams seen before."""
    grams, size = ngrams(hashes, n), 16
    while size < 2 * len(grams):
        size *= 2
    keys, counts = np.empty(size, np.uint64), np.zeros(size, np.int32)
    most, commonest, repeated, covered = 1, 0, 0, 0
    for i, gram in enumerate(grams):
        slot = np.int64(gram >> np.uint64(33)) & (size - 1)
        while counts[slot] and keys[slot] != gram:
            slot = (slot + 1) & (size - 1)
        keys[slot] = gram
        counts[slot] += 1
        if counts[slot] > 1:
            repeated, covered = repeated + lengths[max(i, covered) : i + n].sum(), i + n
        if counts[slot] > most:
            most, commonest = counts[slot], counts[slot] * lengths[i : i + n].sum()
    return commonest, repeated


@compiled
def band_keys(shingles: Hashes, factors: Any, bands: int) -> Hashes:
    """MinHash under each of the odd `factors`, with each band's values hashed to one key."""
    least, keys = np.full(len(factors), 0xFFFFFFFF, np.uint32), np.arange(bands).astype(np.uint64)
    for shingle in shingles:
        low, high = np.uint32(shingle), np.uint32(shingle >> np.uint64(32))
        for i in range(len(factors)):
            least[i] = min(least[i], np.uint32(np.uint32(low * factors[i]) + high))
    for i in range(len(factors)):
        keys[i % bands] = _mix(keys[i % bands] * ODD + least[i])
    return keys
