"""A step's work as arrays: which tokens run, and where their keys and values lie."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llm.engine.blocks import BLOCK_TOKENS
from llm.engine.scheduler import Chunk

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Layout:
    tokens: Ints  # [N]. A token that the host has not seen yet is -1 - its row in the last draw.
    positions: Ints  # [N]
    slots: Ints  # [N], places in the cache.
    firsts: Ints  # [requests + 1], where each request's tokens start.
    table: Ints  # [requests, blocks]

    @staticmethod
    def of(work: list[Chunk]) -> Layout:
        tokens: list[int] = []
        table = np.zeros((len(work), max(len(chunk.request.blocks) for chunk in work)), np.int64)
        for row, (request, start, count) in zip(table, work, strict=True):
            row[: len(request.blocks)] = request.blocks
            tokens += request.tokens[start : start + count]
            if request.draw is not None and start + count > len(request.tokens):
                tokens.append(-1 - request.draw)
        starts, counts = np.array([chunk[1:] for chunk in work]).T
        firsts, owners = np.append(0, counts.cumsum()), np.arange(len(work)).repeat(counts)
        positions = np.arange(len(owners)) + (starts - firsts[:-1])[owners]
        slots = table[owners, positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        return Layout(np.array(tokens), positions, slots, firsts, table)
