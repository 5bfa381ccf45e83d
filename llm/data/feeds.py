"""Each worker's share of each step's batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from llm.data.order import GROUP_STEPS, Order, share_turns
from llm.data.pipeline import map_in_order
from llm.data.sequences import Example, Sequence, deal
from llm.data.shards import NO_TOKEN, TokenStream

RUN_TOKENS = 16_384
FEWEST_RUNS = 16_384  # A small corpus is shuffled in shorter runs, down to single windows.
READ_AHEAD_BYTES = 256 << 20


class Feed(Protocol):
    def batches(self, start: int, stop: int, rank: int, world: int) -> Iterator[list[Example]]: ...


@dataclass(frozen=True)
class ExampleFeed:
    examples: list[Example]
    batch_size: int
    seed: int

    def batches(self, start: int, stop: int, rank: int, world: int) -> Iterator[list[Example]]:
        order = Order(len(self.examples), self.batch_size, self.seed)
        for step in range(start, stop):
            batch = [self.examples[index] for index in order.batches(step, step + 1)[0]]
            yield [batch[index] for index in deal(batch, world)[rank]]


@dataclass(frozen=True)
class WindowFeed:
    """Windows of token streams. Each worker runs its own Ray Data pipeline, from any step."""

    streams: list[TokenStream]
    length: int
    start_id: int
    batch_size: int
    seed: int
    weights: list[float] | None = None  # By default, the streams' sizes.

    def batches(self, start: int, stop: int, rank: int, world: int) -> Iterator[list[Example]]:
        firsts = range(start, stop, GROUP_STEPS)

        def read(task: int) -> NDArray[np.int32]:
            return self._read(firsts[task], min(firsts[task] + GROUP_STEPS, stop), rank, world)

        for steps in map_in_order(read, len(firsts), READ_AHEAD_BYTES):
            for batch in steps:
                yield [self._example(window) for window in batch]

    def batch(self, step: int, rank: int, world: int) -> list[Example]:
        """One step's, read here and now."""
        return [self._example(window) for window in self._read(step, step + 1, rank, world)[0]]

    def sample(self, tokens: int) -> list[Example]:
        """Evenly spread windows that hold about so many tokens, or all if there are fewer."""
        found = []
        for stream, share in zip(self.streams, self._shares, strict=True):
            windows = stream.count_windows(self.length)
            count = min(windows, math.ceil(tokens * share / self.length))
            numbers = np.arange(count) * windows // max(count, 1)
            found += [self._example(window) for window in stream.windows(numbers, self.length)]
        return found

    @property
    def bytes_per_token(self) -> float:
        pairs = zip(self.streams, self._shares, strict=True)
        filled = [(stream.bytes_per_token, share) for stream, share in pairs if stream.tokens]
        return sum(size * share for size, share in filled) / sum(share for _, share in filled)

    @property
    def _shares(self) -> list[float]:
        weights = self.weights or [stream.tokens for stream in self.streams]
        return [weight / (sum(weights) or 1) for weight in weights]

    def _read(self, start: int, stop: int, rank: int, world: int) -> NDArray[np.int32]:
        """[steps, this worker's slots, length + 1]"""
        turns = np.arange(start, stop)[:, None] * self.batch_size + np.arange(
            rank, self.batch_size, world
        )
        sources, own = share_turns(turns.ravel(), self._shares)
        found = np.empty((turns.size, self.length + 1), np.int32)
        for source, stream in enumerate(self.streams):
            windows = stream.count_windows(self.length)
            run_length = max(1, min(RUN_TOKENS // self.length, windows // FEWEST_RUNS))
            numbers = Order(windows, self.batch_size, self.seed, run_length).at(
                own[sources == source]
            )
            found[sources == source] = stream.windows(numbers, self.length)
        return found.reshape(*turns.shape, self.length + 1)

    def _example(self, window: NDArray[np.int32]) -> Example:
        """After an end of text, a new document starts: it sees nothing of the last one."""
        ids = window[window != NO_TOKEN]
        places, starts = np.arange(len(ids) - 1, dtype=np.int32), ids[:-1] == self.streams[0].eos_id
        tokens = np.where(starts, np.int32(self.start_id), ids[:-1])
        positions = places - np.maximum.accumulate(places * starts)
        return (Sequence(tokens, places, ids[1:], positions=positions).noting(weight=1),)
