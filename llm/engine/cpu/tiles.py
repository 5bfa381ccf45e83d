"""The inner loop of every matrix product on the CPU, held in vector registers.

Numba would not find the CPU's dot-product instructions, so the loop is given to it as LLVM code.
Memory is read in 32-bit words: one fp32, two bf16 (kept as uint16) or four int8.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16  # Words in a vector, and in a cache line.
TILE_ROWS, TILE_WIDTH = 4, 4 * LANES
WORD = ir.IntType(32)
WORDS, FLOATS = ir.VectorType(WORD, LANES), ir.VectorType(ir.FloatType(), LANES)


@intrinsic
def product(
    typing: Any, out: Any, x: Any, w: Any, starts: Any, steps: Any, stride: Any, ahead: Any
) -> Any:
    """Set out[:rows, :TILE_WIDTH] to the product of x [rows <= TILE_ROWS, depth] and part of w.

    That part is cut into segments of `steps` words along the depth. Step i of segment s is four
    vectors, at the words starts[s, :] + i * stride. What lies ahead[q] words past vector q is
    prefetched, for as many as that tuple has. An int8 `w` is stored 128 too high.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays = zip(signature.args[:4], arguments, strict=False)
        outs, xs, ws, table = (context.make_array(k)(context, builder, a) for k, a in arrays)
        count, apart, leads = (
            arguments[4],
            arguments[5],
            cgutils.unpack_tuple(builder, arguments[6]),
        )
        dot = _Dot(builder, x.dtype, context.codegen().magic_tuple()[2].split(","))

        def at(array: Any, row: Any, word: Any) -> Any:
            skipped = builder.mul(builder.extract_value(array.strides, 0), row)
            first = cgutils.pointer_add(builder, array.data, skipped, WORD.as_pointer())
            return builder.gep(first, [word])

        def tile(rows: int) -> None:
            number = count.type
            places = [(row, quarter) for row in range(rows) for quarter in range(4)]
            sums = {place: cgutils.alloca_once_value(builder, dot.zero) for place in places}
            with cgutils.for_range(builder, builder.extract_value(table.shape, 0)) as segment:
                entry = builder.bitcast(at(table, segment.index, number(0)), number.as_pointer())
                firsts = [builder.load(builder.gep(entry, [number(q)])) for q in range(4)]
                firsts = [at(ws, number(0), first) for first in firsts]
                with cgutils.for_range(builder, count) as step:
                    depth = builder.add(builder.mul(segment.index, count), step.index)
                    moved = [builder.gep(f, [builder.mul(step.index, apart)]) for f in firsts]
                    for pointer, lead in zip(moved, leads, strict=False):
                        _prefetch(builder, builder.gep(pointer, [lead]))
                    vectors = [builder.load(_vector(builder, m, WORDS), align=4) for m in moved]
                    for row, quarter in places:
                        word, total = builder.load(at(xs, number(row), depth)), sums[row, quarter]
                        builder.store(dot(builder.load(total), vectors[quarter], word), total)
            for (row, quarter), total in sums.items():
                target = _vector(builder, at(outs, number(row), number(quarter * LANES)), FLOATS)
                builder.store(dot.as_floats(builder.load(total)), target, align=4)

        rows = builder.extract_value(xs.shape, 0)
        for size in range(1, TILE_ROWS + 1):  # Registers cannot be indexed: each size has its code.
            with builder.if_then(builder.icmp_signed("==", rows, rows.type(size))):
                tile(size)

    assert starts.dtype == types.intp and x.dtype == w.dtype
    return types.void(out, x, w, starts, types.intp, types.intp, ahead), emit


class _Dot:
    """Adds to each lane of a sum the dot product of that lane's word with one other word."""

    def __init__(self, builder: Any, dtype: Any, features: list[str]) -> None:
        self._builder, self._dtype, self._features = builder, dtype, features
        self.zero = ir.Constant(WORDS if dtype == types.int8 else FLOATS, None)

    def __call__(self, total: Any, words: Any, word: Any) -> Any:
        builder = self._builder
        others = builder.insert_element(ir.Constant(WORDS, None), word, WORD(0))
        others = builder.shuffle_vector(others, others, ir.Constant(WORDS, None))
        if self._dtype == types.int8:
            return self._int8(total, words, others)
        if self._dtype == types.uint16 and "+avx512bf16" in self._features:
            return _call(builder, "x86.avx512bf16.dpbf16ps.512", total, words, others)
        for pair in zip(self._floats_in(words), self._floats_in(others), strict=True):
            product = builder.fmul(*pair, flags=["contract"])
            total = builder.fadd(total, product, flags=["contract"])
        return total

    def as_floats(self, total: Any) -> Any:
        return self._builder.sitofp(total, FLOATS) if self._dtype == types.int8 else total

    def _floats_in(self, words: Any) -> list[Any]:
        builder, parts = self._builder, [words]
        if self._dtype == types.uint16:
            parts = [builder.shl(words, WORDS(16)), builder.and_(words, WORDS(-1 << 16))]
        return [builder.bitcast(part, FLOATS) for part in parts]

    def _int8(self, total: Any, unsigned: Any, signed: Any) -> Any:
        builder = self._builder
        if "+avx512vnni" in self._features:
            octets = ir.VectorType(ir.IntType(8), 4 * LANES)
            operands = builder.bitcast(unsigned, octets), builder.bitcast(signed, octets)
            return _call(builder, "x86.avx512.vpdpbusd.512", total, *operands)
        for byte in range(4):
            first = builder.and_(builder.lshr(unsigned, WORDS(8 * byte)), WORDS(255))
            second = builder.ashr(builder.shl(signed, WORDS(24 - 8 * byte)), WORDS(24))
            total = builder.add(total, builder.mul(first, second))
        return total


def _call(builder: Any, name: str, *arguments: Any, result: Any = None) -> Any:
    kind = ir.FunctionType(result or arguments[0].type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, arguments)


def _prefetch(builder: Any, pointer: Any) -> None:
    read, into_l2, data = WORD(0), WORD(2), WORD(1)
    _call(builder, "prefetch.p0", pointer, read, into_l2, data, result=ir.VoidType())


def _vector(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.bitcast(pointer, kind.as_pointer())
