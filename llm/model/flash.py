"""Flash attention over packed sequences, in Triton.

Tiles are cut from the flat list of tokens, so no shape depends on the sequences' lengths. A query
sees the keys from its sequence's first token up to itself. Logarithms are to base 2.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm.errors import require

LOG2_E = tl.constexpr(1.4426950408889634)
# A program's tokens, and the others that it meets at once. These fit 99 KB of shared memory.
TILE = {"ROWS": 64, "STEP": 32, "num_warps": 4, "num_stages": 3}


class FlashAttention:
    def __init__(self, positions: Tensor) -> None:
        """positions: [rows, length], which start again from 0 with each sequence."""
        positions = positions.flatten()
        firsts = torch.arange(len(positions), device=positions.device) - positions
        self.spans = torch.stack([firsts, torch.searchsorted(firsts, firsts, right=True)]).int()

    def layer(self, index: int) -> FlashAttention:
        return self

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flash(q, k, v, self.spans)[0]


@torch.library.custom_op("raygpt::flash", mutates_args=())
def flash(q: Tensor, k: Tensor, v: Tensor, spans: Tensor) -> tuple[Tensor, Tensor]:
    """spans: int32 [2, N], the start and end of each token's sequence.

    Result: like q, and the logarithm of each softmax's total: [heads, N].
    """
    out, log_totals = _results(q, k, v, spans)
    _launch(forward, q.shape[1], q, k, v, spans, out, log_totals)
    return out, log_totals


@torch.library.custom_op("raygpt::flash_gradients", mutates_args=())
def flash_gradients(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, out: Tensor, log_totals: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = _gradients(q, k, v)
    shared = (q, k, v, spans, d_out.contiguous(), log_totals, torch.empty_like(log_totals))
    _launch(query_gradient, q.shape[1], *shared, out, dq)
    _launch(key_gradient, k.shape[1], *shared, dk, dv)
    return dq, dk, dv


def _results(q: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


def _gradients(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *flash_gradients(*ctx.saved_tensors, d_out), None


flash.register_fake(_results)
flash_gradients.register_fake(_gradients)
flash.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output)
)


def _launch(kernel: Any, heads: int, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> None:
    tokens, _, head_dim = q.shape
    q, k, v = (x if x.stride()[1:] == (head_dim, 1) else x.contiguous() for x in (q, k, v))
    widest = max(x.stride(0) for x in (q, k, v))
    require(tokens * widest < 2**31, "a pass has too many tokens: lower --micro-batch-tokens")
    kernel[triton.cdiv(tokens, TILE["ROWS"]), heads](
        *(q, k, v, *others, tokens, q.stride(0), k.stride(0), v.stride(0)),
        *(q.shape[1], q.shape[1] // k.shape[1], head_dim),
        DEPTH=max(16, triton.next_power_of_2(head_dim)),
        **TILE,
    )


@triton.jit
def _load(x, rows, stride, head, HEAD_DIM: tl.constexpr, DEPTH: tl.constexpr):
    channels = tl.arange(0, DEPTH)
    places = x + head * HEAD_DIM + rows[:, None] * stride + channels
    return tl.load(places) if HEAD_DIM == DEPTH else tl.load(places, channels < HEAD_DIM, 0.0)


@triton.jit
def _store(x, rows, head, values, HEAD_DIM: tl.constexpr, DEPTH: tl.constexpr):
    channels = tl.arange(0, DEPTH)
    places = x + (rows[:, None] * tl.num_programs(1) + head) * HEAD_DIM + channels
    tl.store(places, values, channels < HEAD_DIM)


@triton.jit
def _own_rows(tokens, ROWS: tl.constexpr):
    """Past the end, the last token is done again, which spares every load a mask."""
    return tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), tokens - 1)


@triton.jit
def _steps(low, high, EDGE: tl.constexpr, STEP: tl.constexpr):
    """Each row meets the tokens from its `low` to its `high`.

    The steps that all rows meet whole need no mask. Those on either side are the edge, which is
    walked as one range with a jump: its start, its stop, and the jump's place and length.
    """
    start, stop = tl.min(low) // STEP, tl.cdiv(tl.max(high), STEP)
    inner = tl.cdiv(tl.max(low), STEP)
    whole = tl.maximum(tl.min(high) // STEP - inner, 0)
    if EDGE:
        return start, stop - whole, inner, whole
    else:  # noqa: RET505 (Triton compiles what follows a return.)
        return inner, inner + whole, 0, 0


@triton.jit
def _meet(step, at, jump, low, high, tokens, EDGE: tl.constexpr, STEP: tl.constexpr):
    """The tokens of a step, and which rows see which."""
    if EDGE:
        others = (step + tl.where(step >= at, jump, 0)) * STEP + tl.arange(0, STEP)
        return tl.minimum(others, tokens - 1), (others >= low[:, None]) & (others < high[:, None])
    else:  # noqa: RET505
        return step * STEP + tl.arange(0, STEP), True


@triton.jit
def forward(
    q, k, v, spans, out, log_totals, tokens, q_row, k_row, v_row,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    rows, head = _own_rows(tokens, ROWS), tl.program_id(1)
    low, high, scale = tl.load(spans + rows), rows + 1, LOG2_E * HEAD_DIM**-0.5
    queries = _load(q, rows, q_row, head, HEAD_DIM, DEPTH)
    best, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, DEPTH], tl.float32)
    for EDGE in tl.static_range(2):
        start, stop, at, jump = _steps(low, high, EDGE, STEP)
        for step in range(start, stop):
            others, seen = _meet(step, at, jump, low, high, tokens, EDGE, STEP)
            keys = _load(k, others, k_row, head // GROUP, HEAD_DIM, DEPTH)
            values = _load(v, others, v_row, head // GROUP, HEAD_DIM, DEPTH)
            scores = tl.where(seen, tl.dot(queries, tl.trans(keys)), -float("inf"))
            better = tl.maximum(best, tl.max(scores, 1) * scale)
            weights, fade = tl.exp2(scores * scale - better[:, None]), tl.exp2(best - better)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])
            best, total = better, total * fade + tl.sum(weights, 1)
    _store(out, rows, head, mixed / total[:, None], HEAD_DIM, DEPTH)
    tl.store(log_totals + head * tokens + rows, best + tl.log2(total))


@triton.jit
def query_gradient(
    q, k, v, spans, d_out, log_totals, means, out, dq, tokens, q_row, k_row, v_row,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also writes `means`, the weighted mean of the gradients of each query's weights."""
    rows, head = _own_rows(tokens, ROWS), tl.program_id(1)
    low, high, scale = tl.load(spans + rows), rows + 1, LOG2_E * HEAD_DIM**-0.5
    queries = _load(q, rows, q_row, head, HEAD_DIM, DEPTH)
    upstream = _load(d_out, rows, HEADS * HEAD_DIM, head, HEAD_DIM, DEPTH)
    mixed = _load(out, rows, HEADS * HEAD_DIM, head, HEAD_DIM, DEPTH)
    mean = tl.sum(mixed.to(tl.float32) * upstream, 1)
    tl.store(means + head * tokens + rows, mean)
    log_total = tl.load(log_totals + head * tokens + rows)
    gradient = tl.zeros([ROWS, DEPTH], tl.float32)
    for EDGE in tl.static_range(2):
        start, stop, at, jump = _steps(low, high, EDGE, STEP)
        for step in range(start, stop):
            others, seen = _meet(step, at, jump, low, high, tokens, EDGE, STEP)
            keys = _load(k, others, k_row, head // GROUP, HEAD_DIM, DEPTH)
            values = _load(v, others, v_row, head // GROUP, HEAD_DIM, DEPTH)
            weights = tl.exp2(tl.dot(queries, tl.trans(keys)) * scale - log_total[:, None])
            slopes = tl.where(seen, weights, 0) * (
                tl.dot(upstream, tl.trans(values)) - mean[:, None]
            )
            gradient = tl.dot(slopes.to(keys.dtype), keys, gradient)
    _store(dq, rows, head, gradient * HEAD_DIM**-0.5, HEAD_DIM, DEPTH)


@triton.jit
def key_gradient(
    q, k, v, spans, d_out, log_totals, means, dk, dv, tokens, q_row, k_row, v_row,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """For keys and values, summed over the heads that share them."""
    rows, kv_head = _own_rows(tokens, ROWS), tl.program_id(1)
    low, high, scale = rows, tl.load(spans + tokens + rows), LOG2_E * HEAD_DIM**-0.5
    keys = _load(k, rows, k_row, kv_head, HEAD_DIM, DEPTH)
    values = _load(v, rows, v_row, kv_head, HEAD_DIM, DEPTH)
    for_keys, for_values = tl.zeros([ROWS, DEPTH], tl.float32), tl.zeros([ROWS, DEPTH], tl.float32)
    for EDGE in tl.static_range(2):
        start, stop, at, jump = _steps(low, high, EDGE, STEP)
        for turn in range(start * GROUP, stop * GROUP):
            head = kv_head * GROUP + turn % GROUP
            others, seen = _meet(turn // GROUP, at, jump, low, high, tokens, EDGE, STEP)
            queries = _load(q, others, q_row, head, HEAD_DIM, DEPTH)
            upstream = _load(d_out, others, HEADS * HEAD_DIM, head, HEAD_DIM, DEPTH)
            log_total = tl.load(log_totals + head * tokens + others)
            mean = tl.load(means + head * tokens + others)
            weights = tl.where(
                seen, tl.exp2(tl.dot(keys, tl.trans(queries)) * scale - log_total), 0
            )
            slopes = weights * (tl.dot(values, tl.trans(upstream)) - mean)
            for_values = tl.dot(weights.to(values.dtype), upstream, for_values)
            for_keys = tl.dot(slopes.to(keys.dtype), queries, for_keys)
    _store(dk, rows, kv_head, for_keys * HEAD_DIM**-0.5, HEAD_DIM, DEPTH)
    _store(dv, rows, kv_head, for_values, HEAD_DIM, DEPTH)
