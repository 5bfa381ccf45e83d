"""Tokenizing much text at once. Most of its words have been seen before, and are looked up."""

import string
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from llm.tokenizer import Tokenizer

REMEMBERED_WORDS, LONGEST_WORD = 300_000, 32
SPACE, NEWLINE = b" \n"
# By the last byte of a character: whether the known word rules all cut between it and a space,
# or a line end. Those bytes that could end some kind of space are left out.
BEFORE_SPACE, BEFORE_NEWLINE = np.zeros((2, 256), bool)
BEFORE_SPACE[[*range(0x21, 0x7F), *range(0x80, 0xC0)]] = True
BEFORE_SPACE[[*range(0x80, 0x8F), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF]] = False
BEFORE_NEWLINE[list((string.ascii_letters + string.digits).encode())] = True

_remembered: dict[str, dict[str, list[int]]] = {}  # By tokenizer. It outlasts a task.


def encode_in_bulk(
    tokenizer: Tokenizer, texts: Sequence[str]
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """The ids of `encode_all` end to end, and how many each text has."""
    whole = pa.array(texts, pa.large_string())
    _, bounds, data = whole.buffers()
    bounds = np.frombuffer(bounds, np.int64, len(texts) + 1)
    is_cut = np.zeros(bounds[-1] + 1, bool)
    is_cut[bounds] = True
    if tokenizer.encodes_words_alone:
        codes = np.frombuffer(data, np.uint8, bounds[-1])
        for gap, may_end in ((SPACE, BEFORE_SPACE), (NEWLINE, BEFORE_NEWLINE)):
            before = np.flatnonzero(codes[1:] == gap)
            is_cut[before[may_end[codes[before]]] + 1] = True
    cuts = np.flatnonzero(is_cut)
    words = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), data)
    distinct = words.dictionary_encode()
    ids = _encode(tokenizer, distinct.dictionary.to_pylist())
    each = pa.array(ids, pa.list_(pa.int32())).take(distinct.indices)
    ends = each.offsets.to_numpy()[cuts.searchsorted(bounds)]
    return each.values.to_numpy(), np.diff(ends).astype(np.int64)


def _encode(tokenizer: Tokenizer, words: list[str]) -> list[list[int] | None]:
    known = _remembered.setdefault(tokenizer.fingerprint, {})
    ids = list(map(known.get, words))
    new = [place for place, found in enumerate(ids) if found is None]
    for place, found in zip(new, tokenizer.encode_all([words[at] for at in new]), strict=True):
        ids[place] = found
        if len(words[place]) <= LONGEST_WORD and len(known) < REMEMBERED_WORDS:
            known[words[place]] = found
    return ids
