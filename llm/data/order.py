"""Which examples make each step's batch: a function of the seed and the step alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
GROUP_STEPS = 128


@dataclass(frozen=True)
class Order:
    """Each epoch visits every example once.

    An epoch shuffles runs of neighbouring examples, and cuts that list into groups. Within a
    group, each slot of the batch has a stretch of its own, which it takes in a shuffled order.
    So a worker reads a few long spans for its slots, and a batch still mixes many runs.
    """

    examples: int
    batch_size: int
    seed: int
    run_length: int = 1

    def batches(self, start: int, stop: int) -> Ints:
        """[stop - start, batch_size]: the examples of those steps, counted from 0."""
        slots = self.batch_size
        return self.at(np.arange(start * slots, stop * slots)).reshape(-1, slots)

    def at(self, turns: Ints) -> Ints:
        """The examples at these places of the endless list of all batches."""
        slots, (epoch, index) = self.batch_size, np.divmod(turns, self.examples)
        key = _mix(_mix(epoch) + self.seed)

        within = index % (GROUP_STEPS * slots)
        group_start = index - within
        depth, lane = np.divmod(within, slots)
        even, extra = np.divmod(np.minimum(GROUP_STEPS * slots, self.examples - group_start), slots)
        lane_start = group_start + lane * even + np.minimum(lane, extra)
        place = lane_start + _permute(depth, even + (lane < extra), key + lane_start)

        run, offset = np.divmod(place, self.run_length)
        runs = self.examples // self.run_length
        whole = run < runs  # A last, short run stays last.
        run[whole] = _permute(run[whole], np.full(whole.sum(), runs), key[whole] - 1)
        return run * self.run_length + offset


def share_turns(turns: Ints, weights: Sequence[float]) -> tuple[Ints, Ints]:
    """Which source has each turn, and how many turns that source has had before.

    Each source takes an even share of the turns that those before it leave.
    """
    sources, own, left = np.full(len(turns), -1), turns.copy(), turns
    for source, weight in enumerate(weights):
        share = weight / sum(weights[source:])
        before, after = (np.floor(count * share).astype(np.int64) for count in (left, left + 1))
        takes = (sources < 0) & (after > before)
        sources[takes], own[takes], left = source, before[takes], left - before
    return sources, own


def _permute(index: Ints, size: Ints, key: Ints) -> Ints:
    """Where a shuffle of range(size) sends each index. A Feistel network needs no table."""
    half = (np.frexp(size)[1].astype(np.int64) + 1) // 2
    mask = (1 << half) - 1
    index, pending = index.copy(), np.arange(len(index))
    while len(pending):  # The network shuffles a larger range, so go on until back inside.
        left, right = index[pending] >> half[pending], index[pending] & mask[pending]
        for round_ in range(6):
            noise = _mix(_mix(key[pending] + round_) + right)
            left, right = right, left ^ (noise & mask[pending])
        index[pending] = left << half[pending] | right
        pending = pending[index[pending] >= size[pending]]
    return index


def _mix(values: Ints) -> Ints:
    """SplitMix64's hash."""
    x = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> np.uint64(31))).astype(np.int64)
