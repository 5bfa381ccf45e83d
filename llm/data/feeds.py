"""Each worker's share of each step's batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from llm.data.order import GROUP_STEPS, Order
from llm.data.pipeline import map_in_order
from llm.data.sequences import Example, Sequence, deal
from llm.data.shards import NO_TOKEN, TokenStream

RUN_TOKENS = 16_384
FEWEST_RUNS = 65_536  # A small corpus is shuffled in shorter runs, down to single windows.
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
    """Windows of a token stream. Each worker runs its own Ray Data pipeline, from any step."""

    stream: TokenStream
    length: int
    start_id: int
    batch_size: int
    seed: int

    def batches(self, start: int, stop: int, rank: int, world: int) -> Iterator[list[Example]]:
        firsts = range(start, stop, GROUP_STEPS)

        def read(task: int) -> NDArray[np.int32]:
            mine = self._order.batches(firsts[task], min(firsts[task] + GROUP_STEPS, stop))[
                :, rank::world
            ]
            return self.stream.windows(mine.ravel(), self.length).reshape(
                *mine.shape, self.length + 1
            )

        for steps in map_in_order(read, len(firsts), READ_AHEAD_BYTES):
            for batch in steps:
                yield [self._example(window) for window in batch]

    def batch(self, step: int) -> list[Example]:
        """One step's whole batch, read here and now."""
        numbers = self._order.batches(step, step + 1)[0]
        return [self._example(window) for window in self.stream.windows(numbers, self.length)]

    def sample(self, tokens: int) -> list[Example]:
        """Evenly spread windows that hold about so many tokens, or all if there are fewer."""
        windows = self.stream.count_windows(self.length)
        count = min(windows, -(-tokens // self.length))
        numbers = np.arange(count) * windows // max(count, 1)
        return [self._example(window) for window in self.stream.windows(numbers, self.length)]

    @property
    def _order(self) -> Order:
        windows = self.stream.count_windows(self.length)
        run_length = max(1, min(RUN_TOKENS // self.length, windows // FEWEST_RUNS))
        return Order(windows, self.batch_size, self.seed, run_length)

    def _example(self, window: NDArray[np.int32]) -> Example:
        """After an end of text, a new document starts: it sees nothing of the last one."""
        ids = window[window != NO_TOKEN]
        places, starts = np.arange(len(ids) - 1, dtype=np.int32), ids[:-1] == self.stream.eos_id
        tokens = np.where(starts, np.int32(self.start_id), ids[:-1])
        positions = places - np.maximum.accumulate(places * starts)
        return (Sequence(tokens, places, ids[1:], positions=positions).noting(weight=1),)
