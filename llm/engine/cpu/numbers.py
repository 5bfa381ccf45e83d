"""Small pieces of arithmetic, written so that the compiler turns their loops into vector code."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba.extending import intrinsic, overload
from numpy.typing import NDArray

Array = NDArray[Any]
F = np.float32  # Numba takes a bare constant for fp64.
NEVER = F(-1e30)  # Stands for minus infinity, which fast maths does not allow.
OPTIONS: dict[str, Any] = {"fastmath": True, "error_model": "numpy", "nogil": True}


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    return cast(Function, numba.njit(no_cpython_wrapper=True, **OPTIONS)(function))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Called from Python, run on all threads, and compiled once for a machine."""
    return cast(Function, numba.njit(parallel=True, cache=True, **OPTIONS)(function))


def stored(value: Any, array: Array) -> Any:
    """An fp32 value, as `array` holds it."""
    raise TypeError("only kernels can call this")


@overload(stored)
def _stored(value: Any, array: Any) -> Any:
    def as_bf16(value: Any, array: Any) -> Any:
        bits = F(value).view(np.uint32)
        return np.uint16(np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)  # Ties go to even.

    def as_is(value: Any, array: Any) -> Any:
        return value

    return as_bf16 if array.dtype == numba.uint16 else as_is


def per_word(array: Array) -> int:
    """How many of its elements fit 32 bits, as a constant that the compiler knows."""
    return 4 // array.itemsize


@overload(per_word)
def _per_word(array: Any) -> Any:
    count = 32 // array.dtype.bitwidth

    def constant(array: Any) -> Any:
        return count

    return constant


@intrinsic
def larger(typing: Any, first: Any, second: Any) -> Any:
    """A loop that takes the largest with Numba's own `max` stays scalar."""

    def emit(context: Any, builder: Any, signature: Any, pair: Any) -> Any:
        is_larger = builder.fcmp_ordered(">", *pair, flags=["fast"])
        return builder.select(is_larger, *pair, flags=["fast"])

    return numba.float32(numba.float32, numba.float32), emit


@helper
def exp(x: Any) -> Any:
    """Within 3e-7, and exactly 0 from -88 down."""
    x = min(max(x, F(-88)), F(88))
    power = np.floor(x * F(1.442695041) + F(0.5))
    r = x - power * F(0.6931471806)
    series = F(1 / 6) + r * (F(1 / 24) + r * (F(1 / 120) + r * F(1 / 720)))
    series = F(1) + r * (F(1) + r * (F(1 / 2) + r * series))
    return series * np.int32((np.int32(power) + 127) << 23).view(F)


@helper
def normalise(x: Array, gain: Array, shift: Array, eps: float, out: Array) -> None:
    """LayerNorm over len(gain) values, or RMSNorm if `shift` is empty."""
    width, mean, squares = len(gain), F(0), F(0)
    for i in range(len(shift)):
        mean += x[i]
    mean /= F(width)
    for i in range(width):
        squares += (x[i] - mean) * (x[i] - mean)
    scale = F(1) / np.sqrt(squares / F(width) + F(eps))
    for i in range(width):
        out[i] = (x[i] - mean) * scale * gain[i]
    for i in range(len(shift)):
        out[i] += shift[i]
