"""A linear layer on the CPU, fused with the norm or activation before it, in fp32, bf16 or int8.

For int8, each row of the weights and of the inputs has a scale of its own. Both are first turned
by the same orthogonal map, which leaves their product as it is and spreads out the few huge
channels that would otherwise set the scales.
"""

import contextlib
import math
import mmap

import numpy as np
import torch
import torch.nn.functional as functional
from numba import intp, prange
from torch import Tensor

from llm.engine.cpu.numbers import NEVER, Array, F, exp, helper, kernel, larger, normalise, stored
from llm.engine.cpu.tiles import LANES, TILE_ROWS, TILE_WIDTH, product

AS_IS, NORM, SWIGLU, GELU = range(4)  # What is done to the input first.
MIXING_ROUNDS = 6  # Each doubles the channels over which one is spread.
HUGE_PAGE = 2 << 20
QUARTERS = np.arange(4)[None] * LANES


def padded(width: int) -> int:
    return -(-width // TILE_WIDTH) * TILE_WIDTH


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Array:
    """Zeros in huge pages, each of which is taken only once it is used. bf16 goes as uint16."""
    kind = np.dtype({1: np.int8, 2: np.uint16, 4: F}[dtype.itemsize])
    size = math.prod(shape) * kind.itemsize
    memory = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    if size > HUGE_PAGE // 2:
        with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    return whole[-whole.ctypes.data % HUGE_PAGE :][:size].view(kind).reshape(shape)


class Projection:
    """Inputs and outputs are fp32 [N, width], with zeros up to a multiple of TILE_WIDTH."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, first: int = AS_IS) -> None:
        self._inputs, self._dtype, self._first = inputs, dtype, first
        per_word = 4 // dtype.itemsize
        shape = (padded(outputs) // TILE_WIDTH, padded(inputs) // per_word, TILE_WIDTH, per_word)
        self._matrix, self._scales = allocate(shape, dtype), np.ones(padded(outputs), F)
        self.bias = np.zeros(padded(outputs), F)
        self.gain, self.shift, self.eps = np.empty(0, F), np.empty(0, F), 0.0  # The norm's.

    def load(self, weight: Tensor) -> None:
        """weight: [outputs, inputs]. It is stored in the order in which `product` reads it."""
        rows, columns = weight.shape
        if (rows, columns) != (padded(rows), padded(columns)):
            weight = functional.pad(weight, (0, padded(columns) - columns, 0, padded(rows) - rows))
        if self._dtype == torch.int8:
            codes = torch.empty(weight.shape, dtype=torch.int8)
            _quantise_all(weight.float().contiguous().numpy(), codes.numpy(), self._scales)
            weight = codes ^ -128
        words = weight.to(self._dtype).contiguous().view(torch.int32)
        torch.from_numpy(self._matrix.view(np.int32))[..., 0] = words.unflatten(
            0, (-1, TILE_WIDTH)
        ).mT

    def rule_out(self, first: int) -> None:
        """Make the outputs from `first` on logits that no softmax sees."""
        self.bias[first:] = NEVER

    def __call__(self, x: Array, threads: int, add_to: Array | None = None) -> Array:
        out = np.empty((len(x), len(self.bias)), F) if add_to is None else add_to
        before = (self._first, self._inputs, self.gain, self.shift, self.eps)
        _project(threads, x, before, self._matrix, self._scales, self.bias, out, add_to is not None)
        return out


Before = tuple[int, int, Array, Array, float]  # The kind, the width, and the norm's three.


@kernel
def _project(
    threads: int,
    x: Array,
    before: Before,
    matrix: Array,
    scales: Array,
    bias: Array,
    out: Array,
    add: bool,
) -> None:
    rows, (first, width, gain, shift, eps) = len(x), before
    codes = np.empty((rows, matrix.shape[1] * matrix.shape[3]), matrix.dtype)
    units = np.empty((rows, 2), F)  # Each row's scale, and what its products come out too high by.
    if rows < TILE_ROWS:  # Not worth waking the threads.
        _encode(0, rows, x, first, width, gain, shift, eps, codes, units)
    else:
        for t in prange(threads):
            start, stop = rows * intp(t) // threads, rows * (intp(t) + 1) // threads
            _encode(start, stop, x, first, width, gain, shift, eps, codes, units)
    for t in prange(threads):
        _multiply(intp(t), threads, codes, units, matrix, scales, bias, out, add)


@helper
def _encode(
    start: int,
    stop: int,
    x: Array,
    first: int,
    width: int,
    gain: Array,
    shift: Array,
    eps: float,
    codes: Array,
    units: Array,
) -> None:
    scratch = np.empty((2, codes.shape[1]), F)
    for row in range(start, stop):
        given, values, coded = x[row], scratch[0], codes[row]
        if first == NORM:
            normalise(given, gain, shift, eps, values)
        elif first == SWIGLU:
            gated = given[width:]
            for i in range(width):
                values[i] = given[i] * gated[i] / (F(1) + exp(-given[i]))
        elif first == GELU:
            for i in range(width):
                inner = F(1.5957691216) * given[i] * (F(1) + F(0.044715) * given[i] * given[i])
                values[i] = given[i] / (F(1) + exp(-inner))
        else:
            for i in range(width):
                values[i] = given[i]
        for i in range(width, len(values)):
            values[i] = 0
        if codes.itemsize == 1:
            units[row, 0], units[row, 1] = _quantise(values, scratch[1], coded)
        else:
            units[row, 0], units[row, 1] = 1, 0
            for i in range(len(values)):
                coded[i] = stored(values[i], coded)


@helper
def _quantise(values: Array, spare: Array, codes: Array) -> tuple[F, F]:
    """Overwrites `values`. Returns the scale, and 128 times the sum of the codes."""
    half, largest, total = len(values) // 2, F(1e-20), F(0)
    for _ in range(MIXING_ROUNDS):  # A Walsh-Hadamard transform.
        differences = spare[half:]
        for i in range(half):
            even, odd = values[np.uintp(2 * i)], values[np.uintp(2 * i + 1)]  # Unsigned, for speed.
            spare[i], differences[i] = even + odd, even - odd
        values, spare = spare, values
    for i in range(len(values)):
        largest = larger(largest, abs(values[i]))
    for i in range(len(values)):
        code = np.rint(values[i] * (F(127) / largest))
        codes[i] = np.int32(code)
        total += code
    return largest / F(127 * 2 ** (MIXING_ROUNDS / 2)), F(128) * total


@kernel
def _quantise_all(weight: Array, codes: Array, scales: Array) -> None:
    for row in prange(len(weight)):
        scales[row] = _quantise(weight[row].copy(), np.empty_like(weight[row]), codes[row])[0]


@helper
def _multiply(
    thread: int,
    threads: int,
    codes: Array,
    units: Array,
    matrix: Array,
    scales: Array,
    bias: Array,
    out: Array,
    add: bool,
) -> None:
    """Each panel of the weights meets all rows in turn, while the next one is fetched."""
    tiles, words = -(-len(codes) // TILE_ROWS), matrix.shape[1]
    sums, jobs = np.empty((TILE_ROWS, TILE_WIDTH), F), len(matrix) * tiles
    for job in range(jobs * thread // threads, jobs * (thread + 1) // threads):
        panel, tile = divmod(job, tiles)
        top, left = tile * TILE_ROWS, panel * TILE_WIDTH
        rows, ahead = codes[top : top + TILE_ROWS], words * TILE_WIDTH + tile % 4 * LANES
        product(sums, rows, matrix[panel], QUARTERS, words, TILE_WIDTH, (ahead,))
        panel_scales, panel_bias = scales[left:], bias[left:]
        for row in range(len(rows)):
            unit, excess, target = units[top + row, 0], units[top + row, 1], out[top + row][left:]
            for i in range(TILE_WIDTH):
                value = (sums[row, i] - excess) * unit * panel_scales[i] + panel_bias[i]
                target[i] = target[i] + value if add else value
