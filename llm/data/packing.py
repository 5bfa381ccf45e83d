"""Examples into micro-batches: rows of one length, packed with whole sequences."""

import itertools
from collections import defaultdict
from collections.abc import Sequence as List
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from llm.data.sequences import Example, Sequence, count_tokens
from llm.model.device import to_device

ROW_MULTIPLE = 16  # Matrix kernels like round sizes, and are cached by size.


@dataclass(frozen=True)
class MicroBatch:
    tokens: Tensor  # [rows, length]
    positions: Tensor  # [rows, length]. Leftover space is a filler sequence, and never picked.
    picks: Tensor  # [P], places in the flattened rows, in the order of the examples.
    targets: Tensor  # [P]
    sequences: Tensor  # [P], the sequence that each pick belongs to.
    examples: Tensor  # [S], the example that each sequence with picks belongs to.
    lasts: Tensor  # [S], the last of each such sequence's picks.
    notes: dict[str, Tensor]  # [P] each.


def split(examples: List[Example], budget: int) -> list[List[Example]]:
    """Micro-batches' worth of examples. Only a lone example can exceed `budget` tokens."""
    total = sum(map(count_tokens, examples))
    if total <= budget or len(examples) == 1:
        return [examples] if examples else []
    parts = stretches(examples, -(-total // budget))
    if max(map(len, parts)) == len(examples):
        parts = [examples[:1], examples[1:]]
    return [piece for part in parts for piece in split(part, budget)]


def stretches(examples: List[Example], parts: int) -> list[List[Example]]:
    """Cut the list, in order, into parts with about as many tokens each."""
    sizes = np.array([count_tokens(example) for example in examples])
    cuts = np.searchsorted(sizes.cumsum() - sizes / 2, np.linspace(0, sizes.sum(), parts + 1))
    return [examples[start:stop] for start, stop in itertools.pairwise(cuts)]


def pack(examples: List[Example], device: torch.device) -> MicroBatch:
    sequences = [sequence for example in examples for sequence in example]
    starts, rows, length = _lay_out([len(sequence.tokens) for sequence in sequences])
    tokens, positions = np.zeros((2, rows * length), np.int64)
    longest = max(len(sequence.tokens) for sequence in sequences)
    for start, sequence in sorted(zip(starts, sequences, strict=True), key=lambda pair: pair[0]):
        size, row_end = len(sequence.tokens), (start // length + 1) * length
        positions[start + size : row_end] = np.arange(row_end - start - size) % longest
        tokens[start : start + size] = sequence.tokens
        restarts = sequence.positions
        positions[start : start + size] = np.arange(size) if restarts is None else restarts

    def joined(arrays: list[np.ndarray], dtype: type = np.int64) -> Tensor:
        return to_device(np.concatenate(arrays, dtype=dtype), device)

    notes = {
        name: joined([sequence.notes[name] for sequence in sequences], np.float32)
        for name in sequences[0].notes
    }
    picked = [
        (i, len(s.picks)) for i, example in enumerate(examples) for s in example if len(s.picks)
    ]
    owners, counts = np.array(picked, np.int64).reshape(-1, 2).T
    if not picked:  # Then any note is at hand.
        notes = defaultdict(lambda: torch.empty(0, device=device))
    return MicroBatch(
        tokens=joined([tokens]).view(rows, length),
        positions=joined([positions]).view(rows, length),
        picks=joined([start + s.picks for start, s in zip(starts, sequences, strict=True)]),
        targets=joined([sequence.targets for sequence in sequences]),
        sequences=joined([np.arange(len(counts)).repeat(counts)]),
        examples=joined([owners]),
        lasts=joined([counts.cumsum() - 1]),
        notes=notes,
    )


def filler() -> Example:
    """An example with no picks, for a worker that must keep in step with busier ones."""
    return (Sequence.predicting([0, 0], [0, 0]),)


def _lay_out(sizes: list[int]) -> tuple[list[int], int, int]:
    """Each sequence's start, the rows and their length: the tightest of a few row lengths."""
    if min(sizes) == max(sizes):
        return [index * sizes[0] for index in range(len(sizes))], len(sizes), sizes[0]
    shortest = -(-max(sizes) // ROW_MULTIPLE) * ROW_MULTIPLE
    layouts = [_first_fit(sizes, shortest + ROW_MULTIPLE * more) for more in range(8)]
    return min(layouts, key=lambda layout: layout[1] * layout[2])


def _first_fit(sizes: list[int], length: int) -> tuple[list[int], int, int]:
    starts, used = [0] * len(sizes), np.zeros(len(sizes), np.int64)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        row = int((used <= length - sizes[index]).argmax())
        starts[index] = row * length + int(used[row])
        used[row] += sizes[index]
    return starts, int(np.count_nonzero(used)), length
