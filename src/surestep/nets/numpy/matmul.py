"""A float32 matrix product for the sizes of a minibatch, where BLAS can be far below its peak.

It is the usual design (Goto and van de Geijn 2008) without the cache blocking, which matrices of a
few hundred rows do not need. A narrow panel of b is copied so that it is contiguous. Then a tile of
the result at a time is summed in SIMD registers.

Every entry is summed in the order of its terms. So it depends on neither the width of the CPU's
registers nor the other rows of its batch.
"""

from typing import Any

import numpy as np

from surestep.util.compiler import compiled, intrinsic, simd_floats

# A tile is 6 rows of two registers. With its operands, that fills the 16 registers of AVX2.
TILE_ROWS, TILE_REGISTERS = 6, 2


@compiled
def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Write a [rows, depth] times b [depth, columns] into `out`. All three are float32.

    The operands may have any strides. `out` must be contiguous.
    """
    (rows, depth), columns, width = a.shape, b.shape[1], _tile_width()
    if depth != len(b) or out.shape != (rows, columns):
        raise ValueError("The shapes of a matrix product do not fit.")
    panel, edge = aligned_empty(depth, width), aligned_empty(TILE_ROWS, width)
    for left in range(0, columns, width):
        used = min(width, columns - left)
        if used < width:  # whatever the memory held might be subnormal, which is slow
            panel[:] = 0
        for k in range(depth):
            source, copy = b[k, left : left + used], panel[k]
            for column in range(used):
                copy[column] = source[column]
        for top in range(0, rows, TILE_ROWS):
            height = min(TILE_ROWS, rows - top)
            if height == TILE_ROWS and used == width:
                _tile(a, top, panel, out, top, left)
                continue
            _tile(a, top, panel, edge, 0, 0)
            for row in range(height):
                source, copy = edge[row], out[top + row, left : left + used]
                for column in range(used):
                    copy[column] = source[column]


@compiled
def aligned_empty(rows: int, columns: int) -> np.ndarray:
    """Return an array that starts on a cache line, so that no register's load spans two."""
    room = np.empty(rows * columns + 16, np.float32)
    start = -np.int64(room.ctypes.data) % 64 // 4
    return room[start : start + rows * columns].reshape(rows, columns)


@intrinsic
def _tile_width(_: Any) -> Any:
    """Return the columns of a tile, as a constant of the compiled code."""
    from numba import int64

    width = TILE_REGISTERS * simd_floats()
    return int64(), lambda context, *_: context.get_constant(int64, width)


@intrinsic
def _tile(_: Any, a: Any, first_row: Any, panel: Any, out: Any, top: Any, left: Any) -> Any:
    """Write six rows of a, from `first_row` on, times the panel, into out[top:, left:].

    Where a has fewer rows, its last row is repeated. This is written as LLVM instructions, since
    Numba would keep the sums in memory.
    """
    from llvmlite import ir
    from numba import int64, void
    from numba.core import cgutils

    def emit(context: Any, code: Any, signature: Any, values: Any) -> None:
        width = TILE_REGISTERS * simd_floats()
        vector, index = ir.VectorType(ir.FloatType(), width), ir.IntType(64)
        multiply_add = cgutils.get_or_insert_function(
            code.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{width}f32"
        )
        arrays = {
            name: (kind, context.make_array(kind)(context, code, values[place]))
            for name, place, kind in (("a", 0, a), ("panel", 2, panel), ("out", 3, out))
        }

        def address(name: str, row: Any, column: Any) -> Any:
            return cgutils.get_item_pointer(context, code, *arrays[name], [row, column])

        def broadcast(number: Any) -> Any:
            first = code.insert_element(vector(ir.Undefined), number, index(0))
            return code.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), width)(None))

        height, depth = cgutils.unpack_tuple(code, arrays["a"][1].shape)
        last_row = code.sub(height, index(1))
        rows = [code.add(values[1], index(row)) for row in range(TILE_ROWS)]
        rows = [code.select(code.icmp_signed("<", x, height), x, last_row) for x in rows]
        sums = [cgutils.alloca_once_value(code, vector(None)) for _ in rows]
        with cgutils.for_range(code, depth) as k:
            start = code.bitcast(address("panel", k.index, index(0)), vector.as_pointer())
            of_panel = code.load(start, align=4)
            for row, total in zip(rows, sums, strict=True):
                of_a = broadcast(code.load(address("a", row, k.index)))
                code.store(code.call(multiply_add, [of_a, of_panel, code.load(total)]), total)
        for row, total in enumerate(sums):
            start = address("out", code.add(values[4], index(row)), values[5])
            code.store(code.load(total), code.bitcast(start, vector.as_pointer()), align=4)

    return void(a, int64, panel, out, int64, int64), emit
