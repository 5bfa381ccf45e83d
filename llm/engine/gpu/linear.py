"""A linear layer on a GPU, with the norm before it, and the activation or the sum after it.

With few rows, the time goes in reading the weights and in the gaps between kernels, so one kernel
does all of that. With more, tensor cores are needed, and cuBLAS uses them best.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm.model.gpt import Norm
from llm.model.layers import Linear

FEW_ROWS = 2
WIDENED_ROWS = 64  # With more, it pays to write int8 weights out in full for cuBLAS.
PROJECT = {"COLUMNS": 2, "DEPTH": 2048, "num_warps": 4}
MULTIPLY = {"ROWS": 16, "COLUMNS": 16, "DEPTH": 256, "num_warps": 2, "num_stages": 4}


class Projection:
    def __init__(self, layer: Linear, int8: bool, device: torch.device) -> None:
        """It takes over the weight of `layer`, which is on the meta device."""
        kind = torch.int8 if int8 else layer.weight.dtype
        self._weight = torch.empty_like(layer.weight, dtype=kind, device=device)
        self._scales = torch.empty(len(self._weight), device=device) if int8 else None
        self._layer = layer
        del layer.weight

    def load(self, weight: Tensor) -> None:
        if self._scales is not None:
            weight = weight.to(self._scales)
            self._scales.copy_(weight.abs().amax(1).clamp(min=1e-20) / 127)
            weight = (weight / self._scales[:, None]).round()
        self._weight.copy_(weight)

    def __call__(
        self, x: Tensor, norm: Norm | None = None, gated: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        """x: [N, inputs]. `gated` applies SwiGLU, and `add_to` is changed in place."""
        if norm and (len(x) > FEW_ROWS or norm.bias is not None):
            x, norm = norm(x), None
        if len(x) > FEW_ROWS:
            out = self._product(x, add_to)
            return _swiglu(out) if gated else out
        outputs, inputs = self._weight.shape
        out = x.new_empty(len(x), outputs // (1 + gated)) if add_to is None else add_to
        gains, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        depth = min(PROJECT["DEPTH"], triton.next_power_of_2(inputs))
        project[len(x), triton.cdiv(outputs, PROJECT["COLUMNS"])](
            *(x, gains, self._weight, self._scales, self._layer.bias, out, eps),
            *(inputs, out.shape[1], gated, add_to is not None),
            **PROJECT | {"DEPTH": depth},
        )
        return out

    def _product(self, x: Tensor, add_to: Tensor | None) -> Tensor:
        weight, scales, bias = self._weight, self._scales, self._layer.bias
        if scales is not None and len(x) <= WIDENED_ROWS:
            out = x.new_empty(len(x), len(weight)) if add_to is None else add_to
            rows, columns = MULTIPLY["ROWS"], MULTIPLY["COLUMNS"]
            multiply[triton.cdiv(len(x), rows), triton.cdiv(len(weight), columns)](
                x, weight, scales, bias, out, len(x), *weight.shape, add_to is not None, **MULTIPLY
            )
            return out
        if scales is not None:
            weight = torch.mul(weight, scales[:, None], out=x.new_empty(weight.shape))
        if add_to is None:
            return torch.nn.functional.linear(x, weight, bias)
        return (add_to if bias is None else add_to.add_(bias)).addmm_(x, weight.T)


def _swiglu(hidden: Tensor) -> Tensor:
    out = hidden.new_empty(len(hidden), hidden.shape[1] // 2)
    swiglu[len(out), triton.cdiv(out.shape[1], 1024)](hidden, out, out.shape[1], 1024)
    return out


@triton.jit
def swiglu(hidden, out, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gates, real = hidden + 2 * row * OUTPUTS + column, column < OUTPUTS
    gate, value = tl.load(gates, real).to(tl.float32), tl.load(gates + OUTPUTS, real)
    tl.store(out + row * OUTPUTS + column, gate * tl.sigmoid(gate) * value, real)


@triton.jit
def project(
    x, gains, weight, scales, bias, out, eps,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A few outputs of one row."""
    PAIR: tl.constexpr = 2 if GATED else 1  # A gate's column goes beside its value's.
    row, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    column = tl.minimum(column // PAIR, OUTPUTS - 1) + column % PAIR * OUTPUTS
    total, squares = tl.zeros([COLUMNS, DEPTH], tl.float32), tl.zeros([DEPTH], tl.float32)
    for start in tl.static_range(0, INPUTS, DEPTH):
        at = start + tl.arange(0, DEPTH)
        places = weight + column[:, None] * INPUTS + at
        right = tl.load(places, at < INPUTS, 0, eviction_policy="evict_first")
        left = tl.load(x + row * INPUTS + at, at < INPUTS, 0.0).to(tl.float32)
        if gains is not None:
            squares += left * left
            left *= tl.load(gains + at, at < INPUTS, 0.0)
        total += left * right.to(tl.float32)
    total = tl.sum(total, 1)
    if gains is not None:
        total *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    total = _finish(total, scales, bias, column)
    if GATED:
        gate, value = tl.split(total.reshape(COLUMNS // 2, 2))
        total = gate * tl.sigmoid(gate) * value
    output = tl.program_id(1) * (COLUMNS // PAIR) + tl.arange(0, COLUMNS // PAIR)
    _put(out + row * OUTPUTS + output, total, output < OUTPUTS, ADD)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x, weight, scales, bias, out, rows,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A tile of a product with int8 weights, which are widened in registers."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    column, total = tl.minimum(output, OUTPUTS - 1), tl.zeros([COLUMNS, ROWS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        at = start + tl.arange(0, DEPTH)
        left = tl.load(weight + column * INPUTS + at, at < INPUTS, 0)
        right = tl.load(x + row * INPUTS + at[:, None], (row < rows) & (at < INPUTS)[:, None], 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    total = _finish(total, scales, bias, column)
    _put(out + row * OUTPUTS + output, total, (row < rows) & (output < OUTPUTS), ADD)


@triton.jit
def _finish(total, scales, bias, column):
    if scales is not None:
        total *= tl.load(scales + column)
    if bias is not None:
        total += tl.load(bias + column)
    return total


@triton.jit
def _put(places, total, real, ADD: tl.constexpr):
    tl.store(places, total + tl.load(places, real) if ADD else total, real)
