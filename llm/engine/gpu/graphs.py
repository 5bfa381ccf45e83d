"""Decoding as CUDA graphs: one for each of a few batch sizes, all reading the same buffers."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from llm.engine.blocks import BLOCK_TOKENS
from llm.engine.layout import Layout
from llm.model.device import to_device

Decode = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From tokens, positions, slots and the block table to hidden states."""


def bucket_for(requests: int) -> int:
    """Powers of two up to 16, and then multiples of 16."""
    return 1 << (requests - 1).bit_length() if requests <= 16 else -(-requests // 16) * 16


class DecodeGraphs:
    def __init__(
        self, decode: Decode, most: int, blocks: int, spare_block: int, device: torch.device
    ) -> None:
        """Filler rows write to `spare_block`. Off a GPU, nothing is captured."""
        self._decode, self._spare = decode, spare_block
        self._rows = torch.zeros(3, bucket_for(most), dtype=torch.long, device=device)
        self._table = torch.zeros(bucket_for(most), blocks, dtype=torch.long, device=device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def run(self, layout: Layout, tokens: Tensor) -> Tensor:
        """The result lasts until the next call."""
        (count, blocks), device = layout.table.shape, tokens.device
        size = bucket_for(count)
        places, table = np.zeros((2, size), np.int64), np.full((size, blocks), self._spare)
        places[1] = self._spare * BLOCK_TOKENS
        places[:, :count], table[:count] = (layout.positions, layout.slots), layout.table
        self._rows[0, :count], self._rows[1:, :size] = tokens, to_device(places, device)
        self._table[:size, :blocks] = to_device(table, device)
        if self._pool is None:
            return self._pass(size)[:count]
        if size not in self._graphs:
            self._pass(size)  # Compiles. The replay writes the same keys and values again.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                self._graphs[size] = graph, self._pass(size)
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden[:count]

    def _pass(self, size: int) -> Tensor:
        tokens, positions, slots = self._rows[:, :size]
        return self._decode(tokens, positions, slots, self._table[:size])
