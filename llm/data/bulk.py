"""Tokenizing much text at once. Most of its words have been seen before, and are looked up."""

import string
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from llm.tokenizer import Tokenizer

REMEMBERED_WORDS, LONGEST_WORD = 500_000, 48
SPACE, NEWLINE = b" \n"
IDS = pa.list_(pa.int32())
# By the last byte of a character: whether it is surely no kind of space, or an ASCII word's.
SOLID, WORDLIKE = np.zeros((2, 256), bool)
SOLID[[*range(0x21, 0x7F), *range(0x80, 0xC0)]] = True
SOLID[[*range(0x80, 0x8F), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF]] = False
WORDLIKE[list((string.ascii_letters + string.digits).encode())] = True

_remembered: dict[str, tuple[pa.Array, pa.Array]] = {}  # Words and their ids. They outlast a task.


def encode_in_bulk(
    tokenizer: Tokenizer, texts: Sequence[str]
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """The ids of `encode_all` end to end, and how many each text has."""
    _, bounds, data = pa.array(texts, pa.large_string()).buffers()
    bounds = np.frombuffer(bounds, np.int64, len(texts) + 1)
    is_cut = np.zeros(bounds[-1] + 1, bool)
    if tokenizer.encodes_words_alone:
        _mark_cuts(is_cut, np.frombuffer(data, np.uint8, bounds[-1]), tokenizer.word_rule)
    is_cut[bounds] = True
    cuts = np.flatnonzero(is_cut)
    words = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), data)
    each = _encode(tokenizer, words)
    ends = each.offsets.to_numpy()[cuts.searchsorted(bounds)]
    return each.values.to_numpy(), np.diff(ends).astype(np.int64)


def _mark_cuts(is_cut: NDArray[np.bool_], codes: NDArray[np.uint8], rule: str | None) -> None:
    """Places where the rule cuts, whatever comes before and after."""
    spaces, newlines = (np.flatnonzero(codes[1:-1] == gap) + 1 for gap in (SPACE, NEWLINE))
    is_cut[spaces] = SOLID[codes[spaces - 1]]
    if rule in ("gpt-2", "smollm"):
        is_cut[newlines] = SOLID[codes[newlines - 1]]
    else:  # A line end goes with the punctuation before it, and never with what follows.
        is_cut[newlines] = WORDLIKE[codes[newlines - 1]]
        is_cut[newlines + 1] |= WORDLIKE[codes[newlines + 1]]


def _encode(tokenizer: Tokenizer, words: pa.Array) -> pa.Array:
    nothing = pa.array([], words.type), pa.array([], IDS)
    known, ids = _remembered.get(tokenizer.definition, nothing)
    places = pc.index_in(words, known).fill_null(-1).to_numpy().copy()
    new = words.filter(places < 0).dictionary_encode()
    places[places < 0] = new.indices.to_numpy() + len(known)
    ids = pa.concat_arrays([ids, pa.array(tokenizer.encode_all(new.dictionary.to_pylist()), IDS)])
    if len(known) < REMEMBERED_WORDS:
        known = pa.concat_arrays([known, new.dictionary])
        short = np.flatnonzero(pc.binary_length(known).to_numpy() <= LONGEST_WORD)
        short = short[:REMEMBERED_WORDS]
        _remembered[tokenizer.definition] = known.take(short), ids.take(short)
    return ids.take(places)
