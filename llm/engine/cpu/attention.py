"""Paged attention on the CPU, with the QK-norm, rotation and cache write that come before it.

A layer's cache is [blocks, kv_heads, 2, BLOCK_TOKENS * depth], where depth is head_dim rounded up
to whole vectors. A vector of keys is one word of each of a block's tokens. A vector of values is
16 channels of as many tokens as fit a word.
"""

import numpy as np
from numba import intp, prange

from llm.engine.blocks import BLOCK_TOKENS
from llm.engine.cpu.numbers import (
    NEVER,
    Array,
    F,
    exp,
    helper,
    kernel,
    larger,
    normalise,
    per_word,
    stored,
)
from llm.engine.cpu.tiles import LANES, TILE_ROWS, TILE_WIDTH, product

assert BLOCK_TOKENS == LANES
Places = tuple[Array, Array, Array, Array]  # A Layout's positions, slots, firsts and table.


@kernel
def attend(
    threads: int,
    qkv: Array,
    gains: Array,
    eps: float,
    rotation: Array,
    places: Places,
    cache: Array,
    heads: int,
    head_dim: int,
    out: Array,
) -> None:
    """qkv, out: fp32 [N, >= their heads * head_dim].

    gains: [2, head_dim] for the queries and keys. rotation: [2, N, head_dim / 2]. Either is empty
    in a model without it.
    """
    tokens, kv_heads, (positions, slots, firsts, table) = len(qkv), cache.shape[1], places
    shape = (kv_heads, tokens * heads // kv_heads, cache.shape[3] // BLOCK_TOKENS)
    queries = np.zeros(shape, cache.dtype)  # A row is a token's query in one head of the group.
    if tokens < TILE_ROWS:
        _write(0, 1, qkv, gains, eps, rotation, slots, queries, cache, head_dim)
    else:
        for t in prange(threads):
            _write(intp(t), threads, qkv, gains, eps, rotation, slots, queries, cache, head_dim)
    for t in prange(threads):
        _read(intp(t), threads, queries, positions, firsts, table, cache, head_dim, out)


@helper
def _write(
    thread: int,
    threads: int,
    qkv: Array,
    gains: Array,
    eps: float,
    rotation: Array,
    slots: Array,
    queries: Array,
    cache: Array,
    head_dim: int,
) -> None:
    kv_heads, rows, depth = queries.shape
    group, half, pack = rows // len(qkv), head_dim // 2, per_word(cache)
    heads = kv_heads * group
    for job in range(len(qkv) * kv_heads):
        token, kv_head = divmod(job, kv_heads)
        block, place = divmod(slots[token], BLOCK_TOKENS)
        if (block * kv_heads + kv_head) % threads != thread:  # A page has one writer.
            continue
        if place == 0:  # What is not written yet gets no weight, but a NaN there would count.
            cache[block, kv_head] = 0
        for member in range(group + 1):  # The group's queries, and then its key.
            is_key = member == group
            x = qkv[token][(heads + kv_head if is_key else kv_head * group + member) * head_dim :]
            if gains.size:
                normalise(x, gains[np.intp(is_key)], x[:0], eps, x)
            if rotation.size:
                cos, sin, y = rotation[0, token], rotation[1, token], x[half:]
                for i in range(half):
                    x[i], y[i] = x[i] * cos[i] - y[i] * sin[i], y[i] * cos[i] + x[i] * sin[i]
            if is_key:
                keys = cache[block, kv_head, 0][place * pack :]
                for i in range(head_dim):
                    keys[np.uintp((i - i % pack) * LANES + i % pack)] = stored(x[i], keys)
            else:
                query = queries[kv_head, token * group + member]
                for i in range(head_dim):
                    query[i] = stored(x[i], query)
        x, within = qkv[token][(heads + kv_heads + kv_head) * head_dim :], place % pack
        values = cache[block, kv_head, 1][(place - within) * depth + within :]
        for i in range(head_dim):
            values[np.uintp(i * pack)] = stored(x[i], values)


@helper
def _read(
    thread: int,
    threads: int,
    queries: Array,
    positions: Array,
    firsts: Array,
    table: Array,
    cache: Array,
    head_dim: int,
    out: Array,
) -> None:
    kv_heads, rows, depth = queries.shape
    group, turn = rows // len(out), 0
    page = 2 * BLOCK_TOKENS * depth // per_word(cache)  # Words: one head's keys, and its values.
    longest = table.shape[1] * BLOCK_TOKENS + TILE_WIDTH
    scores, weights = np.empty((TILE_ROWS, longest), F), np.empty((TILE_ROWS, longest), cache.dtype)
    totals, mixed = np.empty(TILE_ROWS, F), np.empty((TILE_ROWS, TILE_WIDTH), F)
    starts = np.empty((table.shape[1], 4), np.intp)
    by_head = len(out) < 4 * threads  # Otherwise a thread takes all heads, and fetches the next.
    for request in range(len(table)):
        blocks, end = table[request], firsts[request + 1] * group
        for top in range(firsts[request] * group, end, TILE_ROWS):
            height = min(TILE_ROWS, end - top)
            count = positions[(top + height - 1) // group] // BLOCK_TOKENS + 1
            for kv_head in range(kv_heads):
                turn += by_head or kv_head == 0
                if turn % threads != thread:
                    continue
                lead = page if kv_head + 1 < kv_heads and not by_head else 0
                ahead, tile = (lead, lead, lead, lead), queries[kv_head, top : top + height]
                for first in range(0, count, 4):  # Each quarter of a tile is one block's keys.
                    for quarter in range(4):
                        block = blocks[min(first + quarter, count - 1)]
                        starts[0, quarter] = (block * kv_heads + kv_head) * page
                    target, steps = scores[:, first * BLOCK_TOKENS :], depth // per_word(cache)
                    product(target, tile, cache, starts[:1], steps, LANES, ahead)
                for row in range(height):
                    seen, width = positions[(top + row) // group] + 1, count * BLOCK_TOKENS
                    totals[row] = _weigh(scores[row], weights[row], seen, width, head_dim)
                for left in range(0, head_dim, TILE_WIDTH):
                    for index in range(count):
                        values = (blocks[index] * kv_heads + kv_head) * page + page // 2
                        for quarter in range(4):
                            starts[index, quarter] = values + min(
                                left + quarter * LANES, depth - LANES
                            )
                    steps = BLOCK_TOKENS // per_word(cache)
                    product(mixed, weights[:height], cache, starts[:count], steps, depth, ahead)
                    for row in range(height):
                        token, member = divmod(top + row, group)
                        channels = out[token][(kv_head * group + member) * head_dim + left :]
                        for i in range(min(TILE_WIDTH, head_dim - left)):
                            channels[i] = mixed[row, i] / totals[row]


@helper
def _weigh(scores: Array, weights: Array, seen: int, width: int, head_dim: int) -> F:
    """Softmax over the first `seen` scores, but for the division by the total that is returned."""
    whole = -(-seen // TILE_WIDTH) * TILE_WIDTH  # So that the loops have no scalar remainder.
    scores[seen:whole] = NEVER
    weights[whole:width] = 0
    scale, best, total = F(1) / np.sqrt(F(head_dim)), NEVER, F(0)
    for i in range(whole):
        best = larger(best, scores[i])
    for i in range(whole):
        weight = exp((scores[i] - best) * scale)
        weights[i] = stored(weight, weights)
        total += weight
    return total
