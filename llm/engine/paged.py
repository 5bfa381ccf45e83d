"""Attention for generation, over a KV cache that is cut into blocks."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from llm.engine.blocks import BLOCK_TOKENS
from llm.engine.scheduler import Work
from llm.model.config import GPTConfig
from llm.model.gpt import Attend


def cache_bytes_per_token(config: GPTConfig, dtype: torch.dtype) -> int:
    return 2 * config.layers * config.kv_heads * config.head_dim * dtype.itemsize


def new_cache(config: GPTConfig, blocks: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[layers, 2, slots, kv_heads, head_dim]. On a CPU, a page is taken only once it is used."""
    shape = (config.layers, 2, blocks * BLOCK_TOKENS, config.kv_heads, config.head_dim)
    return torch.empty(shape, device=device, dtype=dtype)


@dataclass(frozen=True)
class _Cohort:
    """Requests that run the same number of tokens, and so attend in one call."""

    rows: Tensor  # [requests, queries], places in the step's tokens.
    slots: Tensor  # [requests, keys], places in the cache.
    visible: Tensor  # [requests, 1, queries, keys]


class PagedAttention:
    def __init__(self, cache: Tensor, work: Work) -> None:
        self._cache = cache
        counts = np.array([count for _, count in work])
        cached = np.array([request.cached for request, _ in work])
        table = np.zeros((len(work), max(len(request.blocks) for request, _ in work)), np.int64)
        for row, (request, _) in zip(table, work, strict=True):
            row[: len(request.blocks)] = request.blocks

        def slots(requests: np.ndarray, positions: np.ndarray) -> Tensor:
            blocks = table[requests, positions // BLOCK_TOKENS]
            return tensor(blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS)

        tensor = partial(torch.as_tensor, device=cache.device)
        firsts, owners = counts.cumsum() - counts, np.repeat(np.arange(len(work)), counts)
        positions = np.arange(len(owners)) + (cached - firsts)[owners]
        self.positions, self._written = tensor(positions), slots(owners, positions)
        self._cohorts = []
        # Each is padded to its longest member, so lengths far apart are kept apart.
        kinds = counts * 64 + np.frexp(np.maximum(cached, 64))[1]
        for kind in np.unique(kinds):
            members = np.flatnonzero(kinds == kind)[:, None]
            rows = firsts[members] + np.arange(counts[members[0, 0]])
            last = positions[rows[:, -1:]]
            keys = np.arange(last.max() + 1)
            visible = tensor(keys <= positions[rows][:, None, :, None])
            # Padding repeats a written slot: any other might hold a NaN, which no mask hides.
            self._cohorts.append(
                _Cohort(tensor(rows), slots(members, np.minimum(keys, last)), visible)
            )

    def layer(self, index: int) -> Attend:
        return partial(self._attend, *self._cache[index])

    def _attend(self, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys.index_copy_(0, self._written, k)
        values.index_copy_(0, self._written, v)
        mixed = torch.empty_like(q)
        for cohort in self._cohorts:
            inputs = _rows(q, cohort.rows), _rows(keys, cohort.slots), _rows(values, cohort.slots)
            result = F.scaled_dot_product_attention(*inputs, cohort.visible, enable_gqa=True)
            mixed[cohort.rows] = result.transpose(1, 2)
        return mixed


def _rows(source: Tensor, index: Tensor) -> Tensor:
    """source: [N, heads, head_dim]. index: [B, T]. Result: [B, heads, T, head_dim]."""
    return source.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
