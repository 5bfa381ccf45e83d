"""Paged attention in Triton. A layer's cache is keys and values of [slots, kv_heads, head_dim]."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from llm.engine.blocks import BLOCK_TOKENS
from llm.engine.layout import Ints
from llm.model.config import GPTConfig
from llm.model.gpt import Attend

KEYS = 64  # Read in one pass of the kernel's loop.
BUSY_PROGRAMS, MOST_SPLITS = 256, 16  # Fewer programs leave a GPU idle, so contexts are split.


def tile_rows(config: GPTConfig, decoding: bool) -> tuple[int, int]:
    """A program's rows, each a token's query in one head of a group, and the rows for a token."""
    group = triton.next_power_of_2(config.heads // config.kv_heads)
    return max(group, 16 if decoding else 64), group


def cut_into_tiles(firsts: Ints, tokens: int) -> Ints:
    """[tiles, 3]: a request, and the start and end of at most so many of its tokens."""
    counts = -(-np.diff(firsts) // tokens)
    owners = np.arange(len(counts)).repeat(counts)
    starts = firsts[owners] + (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * tokens
    return np.stack([owners, starts, np.minimum(starts + tokens, firsts[owners + 1])], 1)


@dataclass(frozen=True)
class PagedAttention:
    config: GPTConfig
    cache: Tensor  # [layers, 2, slots, kv_heads, head_dim]
    positions: Tensor  # [N]
    slots: Tensor  # [N]
    table: Tensor  # [requests, blocks]
    tiles: Tensor  # [tiles, 3]
    decoding: bool

    def layer(self, index: int) -> Attend:
        return partial(self._attend, *self.cache[index])

    def _attend(self, keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (tokens, heads, head_dim), kv_heads = q.shape, k.shape[1]
        sizes = {"HEAD_DIM": head_dim, "DEPTH": max(16, triton.next_power_of_2(head_dim))}
        strides = (*k.stride()[:2], *v.stride()[:2])
        write_cache[tokens, kv_heads](k, v, keys, values, self.slots, *strides, **sizes)

        idle = BUSY_PROGRAMS // (len(self.tiles) * kv_heads) if self.decoding else 1
        passes = triton.cdiv(self.table.shape[1] * BLOCK_TOKENS, KEYS)
        splits = triton.next_power_of_2(max(min(idle, passes, MOST_SPLITS), 1))
        out = q.new_empty(q.shape)
        parts = q.new_empty(splits, *q.shape, dtype=torch.float32) if splits > 1 else out
        log_totals = q.new_empty(splits, tokens, heads, dtype=torch.float32)
        rows, padded_group = tile_rows(self.config, self.decoding)
        attend[len(self.tiles), kv_heads, splits](
            *(q, keys, values, self.positions, self.table, self.tiles, parts, log_totals),
            *(tokens, *q.stride()[:2], self.table.stride(0), head_dim**-0.5),
            GROUP=heads // kv_heads,
            PADDED_GROUP=padded_group,
            ROWS=rows,
            KEYS=KEYS * 2 // q.itemsize,
            num_stages=2 if q.itemsize == 2 else 1,  # In fp32, more would not fit shared memory.
            BLOCK=BLOCK_TOKENS,
            **sizes,
        )
        if splits > 1:
            join_splits[(tokens * heads,)](parts, log_totals, out, SPLITS=splits, **sizes)
        return out


@triton.jit
def write_cache(
    k, v, keys, values, slots, k_token, k_head, v_token, v_head,
    HEAD_DIM: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    token, head, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, DEPTH)
    place = (tl.load(slots + token) * tl.num_programs(1) + head) * HEAD_DIM + channels
    real = channels < HEAD_DIM
    tl.store(keys + place, tl.load(k + token * k_token + head * k_head + channels, real), real)
    tl.store(values + place, tl.load(v + token * v_token + head * v_head + channels, real), real)


@triton.jit(do_not_specialize=["tokens", "table_row"])
def attend(
    q, keys, values, positions, table, tiles, parts, log_totals,
    tokens, q_token, q_head, table_row, scale,
    GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of queries against one split of their context, with a running softmax."""
    tile, kv_head, split = tiles + 3 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    request, first, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    kv_heads, rows, channels = tl.num_programs(1), tl.arange(0, ROWS), tl.arange(0, DEPTH)
    token, head = first + rows // PADDED_GROUP, kv_head * GROUP + rows % PADDED_GROUP
    live = (token < end) & (rows % PADDED_GROUP < GROUP)
    real = live[:, None] & (channels < HEAD_DIM)
    queries = tl.load(q + (token * q_token + head * q_head)[:, None] + channels, real, 0.0)
    position = tl.load(positions + token, live, 0)

    context = tl.load(positions + end - 1) + 1
    share = tl.cdiv(tl.cdiv(context, KEYS), tl.num_programs(2)) * KEYS
    best, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, DEPTH], tl.float32)
    for start in range(split * share, tl.minimum(split * share + share, context), KEYS):
        key = start + tl.arange(0, KEYS)
        block = tl.load(table + request * table_row + key // BLOCK, key < context, 0)
        place = ((block * BLOCK + key % BLOCK) * kv_heads + kv_head)[:, None] * HEAD_DIM + channels
        written = (key < context)[:, None] & (channels < HEAD_DIM)
        k, v = tl.load(keys + place, written, 0.0), tl.load(values + place, written, 0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(key <= position[:, None], scores, -float("inf"))
        better = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp(scores - better[:, None]), tl.exp(best - better)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        best, total = better, total * fade + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)  # A split may be empty.
    row = (split * tokens + token) * kv_heads * GROUP + head
    tl.store(parts + row[:, None] * HEAD_DIM + channels, mixed / total[:, None], real)
    tl.store(log_totals + row, best + tl.log(total), live)


@triton.jit
def join_splits(
    parts, log_totals, out, SPLITS: tl.constexpr, HEAD_DIM: tl.constexpr, DEPTH: tl.constexpr
):
    rows = tl.arange(0, SPLITS) * tl.num_programs(0) + tl.program_id(0)
    channels, logs = tl.arange(0, DEPTH), tl.load(log_totals + rows)
    weights, real = tl.exp(logs - tl.max(logs, 0)), channels < HEAD_DIM
    found = tl.load(parts + rows[:, None] * HEAD_DIM + channels, real[None, :], 0.0)
    joined = tl.sum(found * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + tl.program_id(0) * HEAD_DIM + channels, joined, real)
