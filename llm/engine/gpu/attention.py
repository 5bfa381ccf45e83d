"""Paged attention in Triton. A layer's cache is keys and values of [slots, kv_heads, head_dim]."""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from llm.engine.blocks import BLOCK_TOKENS
from llm.engine.layout import Ints
from llm.model.config import GPTConfig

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
    rotation: Tensor | None  # [2, N, 1, head_dim / 2]
    positions: Tensor  # [N]
    slots: Tensor  # [N]
    table: Tensor  # [requests, blocks]
    tiles: Tensor  # [tiles, 3]
    decoding: bool

    def __call__(self, layer: int, qkv: Tensor, gains: tuple[Tensor, Tensor] | None) -> Tensor:
        """qkv: [N, all heads * head_dim]. `gains` are those of QK-norm."""
        config, (keys, values), tokens = self.config, self.cache[layer], len(qkv)
        heads, kv_heads, head_dim = config.heads, config.kv_heads, config.head_dim
        sizes = {"HEAD_DIM": head_dim, "DEPTH": max(16, triton.next_power_of_2(head_dim))}
        q, out = (qkv.new_empty(tokens, heads * head_dim) for _ in range(2))
        prepare[(tokens,)](
            *(qkv, *(gains or (None, None)), self.rotation, q, keys, values, self.slots),
            *(config.norm_eps, heads, kv_heads, triton.next_power_of_2(heads + 2 * kv_heads)),
            **sizes,
        )

        splits = self._splits()
        parts = qkv.new_empty(splits * (splits > 1), *out.shape, dtype=torch.float32)
        log_totals = parts.new_empty(len(parts), tokens, heads)
        rows, padded_group = tile_rows(config, self.decoding)
        attend[len(self.tiles), kv_heads, splits](
            *(q, keys, values, self.positions, self.table, self.tiles, out, parts, log_totals),
            *(tokens, self.table.stride(0), head_dim**-0.5),
            GROUP=heads // kv_heads,
            PADDED_GROUP=padded_group,
            ROWS=rows,
            KEYS=KEYS * 2 // qkv.itemsize,
            num_stages=2 if qkv.itemsize == 2 else 1,  # In fp32, more would not fit shared memory.
            BLOCK=BLOCK_TOKENS,
            **sizes,
        )
        if splits > 1:
            join_splits[(tokens * heads,)](parts, log_totals, out, splits, MOST_SPLITS, **sizes)
        return out

    def _splits(self) -> int:
        idle = BUSY_PROGRAMS // (len(self.tiles) * self.config.kv_heads) if self.decoding else 1
        passes = triton.cdiv(self.table.shape[1] * BLOCK_TOKENS, KEYS)
        return max(min(idle, passes, MOST_SPLITS), 1)


@triton.jit
def prepare(
    qkv, q_gains, k_gains, rotation, q, keys, values, slots, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Norm and rotate a token's queries and keys, and put its keys and values in the cache."""
    HALF: tl.constexpr = HEAD_DIM // 2
    token, head, channel = tl.program_id(0), tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)
    is_query, is_value, in_head = head < HEADS, head >= HEADS + KV_HEADS, channel < HEAD_DIM
    real = (head < HEADS + 2 * KV_HEADS) & in_head
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    slot = tl.load(slots + token)
    given = tl.load(source + channel, real, 0.0)
    x = given.to(tl.float32)
    if q_gains is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        x *= tl.where(
            is_query, tl.load(q_gains + channel, in_head), tl.load(k_gains + channel, in_head)
        )
    if rotation is not None:
        angle = rotation + token * HALF + channel % HALF
        cos, sin = tl.load(angle), tl.load(angle + tl.num_programs(0) * HALF)
        partner = tl.gather(x, ((channel[None, :] + HALF) % HEAD_DIM).broadcast_to(ROWS, DEPTH), 1)
        x = x * cos + partner * tl.where(channel < HALF, -sin, sin)
    place = (slot * KV_HEADS + head - HEADS) * HEAD_DIM + channel
    tl.store(q + (token * HEADS + head) * HEAD_DIM + channel, x, real & is_query)
    tl.store(keys + place, x, real & ~is_query & ~is_value)
    tl.store(values + place - KV_HEADS * HEAD_DIM, given, real & is_value)


@triton.jit(do_not_specialize=["tokens", "table_row"])
def attend(
    q, keys, values, positions, table, tiles, out, parts, log_totals,
    tokens, table_row, scale,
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
    queries = tl.load(
        q + (token * kv_heads * GROUP + head)[:, None] * HEAD_DIM + channels, real, 0.0
    )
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
    places, mixed = row[:, None] * HEAD_DIM + channels, mixed / total[:, None]
    if tl.num_programs(2) == 1:
        tl.store(out + places, mixed, real)
    else:
        tl.store(parts + places, mixed, real)
        tl.store(log_totals + row, best + tl.log(total), live)


@triton.jit(do_not_specialize=["splits"])
def join_splits(
    parts, log_totals, out, splits,
    MOST_SPLITS: tl.constexpr, HEAD_DIM: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    split, channels = tl.arange(0, MOST_SPLITS), tl.arange(0, DEPTH)
    rows, used = split * tl.num_programs(0) + tl.program_id(0), split < splits
    logs, real = tl.load(log_totals + rows, used, -float("inf")), channels < HEAD_DIM
    weights = tl.exp(logs - tl.max(logs, 0))
    found = tl.load(parts + rows[:, None] * HEAD_DIM + channels, used[:, None] & real, 0.0)
    joined = tl.sum(found * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + tl.program_id(0) * HEAD_DIM + channels, joined, real)
