"""LLVM intrinsics for bit and vector operations. They can be called only inside kernels.

LLVM does not vectorize loops as short as a mean-shift window. Given an explicit vector type, here 16 float32
lanes with the operators ``+``, ``-`` and ``*``, it uses the widest registers of the processor.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .jit import jit_inline
from .types import Array

LANE_COUNT = 16

_LLVM_VECTOR_TYPE = ir.VectorType(ir.FloatType(), LANE_COUNT)
_LLVM_BYTES_TYPE = ir.VectorType(ir.IntType(8), 64)


@intrinsic
def popcount(_: Any, word: Any) -> Any:
    """Return the number of set bits of a uint64."""
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.ctpop(arguments[0])


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of a uint64, or 64 if it is zero."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(types.boolean, False))

    return types.int64(types.uint64), generate_code


def _get_bytes_pointer(context: Any, builder: Any, array_type: Any, array: Any, start: Any) -> Any:
    first_byte = builder.gep(context.make_array(array_type)(context, builder, array).data, [start])
    return builder.bitcast(first_byte, _LLVM_BYTES_TYPE.as_pointer())


@intrinsic
def pack_nonzero_bytes(_: Any, row: Any, start: Any) -> Any:
    """Return a uint64 whose bit ``b`` is ``row[start + b] != 0``, for 64 contiguous bytes."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        values = builder.load(_get_bytes_pointer(context, builder, row, *arguments), align=1)
        return builder.bitcast(builder.icmp_unsigned("!=", values, _LLVM_BYTES_TYPE(None)), ir.IntType(64))

    return types.uint64(row, types.intp), generate_code


@intrinsic
def unpack_bits(_: Any, word: Any, pixels: Any, start: Any) -> Any:
    """Write the bits of the uint64 ``word`` to the 64 bytes ``pixels[start : start + 64]``."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        bits = builder.bitcast(arguments[0], ir.VectorType(ir.IntType(1), 64))
        pointer = _get_bytes_pointer(context, builder, pixels, *arguments[1:])
        builder.store(builder.zext(bits, _LLVM_BYTES_TYPE), pointer, align=1)

    return types.void(types.uint64, pixels, types.intp), generate_code


@jit_inline
def pack_word(row: Array, word_index: int) -> np.uint64:
    """Return `pack_nonzero_bytes` from ``row[64 * word_index]``. Bits past the end of ``row`` are zero."""
    if word_index < len(row) // 64:
        return pack_nonzero_bytes(row, 64 * word_index)
    bits = np.uint64(0)
    for x in range(64 * word_index, len(row)):
        bits |= np.uint64(row[x] != 0) << np.uint64(x % 64)
    return bits


class _Float32VectorType(types.Type):
    """The numba type of a vector of `LANE_COUNT` float32 values."""


_float32_vector = _Float32VectorType("float32 vector")
register_model(_Float32VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _LLVM_VECTOR_TYPE)
)


def _register_vector_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    type_callable(operation)(
        lambda _: lambda left, right: _float32_vector if left == right == _float32_vector else None
    )
    lower_builtin(operation, _Float32VectorType, _Float32VectorType)(
        lambda _, builder, __, operands: getattr(builder, instruction)(*operands, flags=["contract"])
    )


_register_vector_operator(operator.add, "fadd")
_register_vector_operator(operator.iadd, "fadd")
_register_vector_operator(operator.sub, "fsub")
_register_vector_operator(operator.mul, "fmul")


def _shuffle_vectors(builder: Any, pair: tuple[Any, Any], lane_indices: Iterable[int]) -> Any:
    return builder.shuffle_vector(*pair, ir.VectorType(ir.IntType(32), LANE_COUNT)(list(lane_indices)))


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, start: Any) -> Any:
    array = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        for index in (start, builder.add(start, start.type(LANE_COUNT - 1))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.bitcast(builder.gep(array.data, [start]), _LLVM_VECTOR_TYPE.as_pointer())


def _is_contiguous_float32(array_type: Any) -> bool:
    return bool(array_type.dtype == types.float32 and array_type.layout == "C")


@intrinsic
def load_vector(_: Any, array: Any, start: Any) -> Any:
    """Return ``array.flat[start : start + LANE_COUNT]`` as a vector."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, array, *arguments), align=4)

    return (_float32_vector(array, types.intp), generate_code) if _is_contiguous_float32(array) else None


@intrinsic
def store_vector(_: Any, array: Any, start: Any, values: Any) -> Any:
    """Write the vector ``values`` to ``array.flat[start : start + LANE_COUNT]``."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _get_vector_pointer(context, builder, array, *arguments[:2]), align=4)

    signature = types.void(array, types.intp, _float32_vector)
    return (signature, generate_code) if _is_contiguous_float32(array) else None


@intrinsic
def broadcast_scalar(_: Any, value: Any) -> Any:
    """Return a vector with ``value`` in every lane."""

    def generate_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        vector = builder.insert_element(_LLVM_VECTOR_TYPE(None), arguments[0], ir.IntType(32)(0))
        return _shuffle_vectors(builder, (vector, vector), [0] * LANE_COUNT)

    return _float32_vector(types.float32), generate_code


@intrinsic
def select_less_equal(_: Any, values: Any, limits: Any, selected: Any) -> Any:
    """Return ``selected`` in the lanes where ``values <= limits``, and 0 in the others."""

    def generate_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        condition = builder.fcmp_ordered("<=", *arguments[:2])
        return builder.select(condition, arguments[2], _LLVM_VECTOR_TYPE(None))

    return _float32_vector(_float32_vector, _float32_vector, _float32_vector), generate_code


@intrinsic
def sum_lanes(_: Any, vectors: Any) -> Any:
    """Return a vector whose lane ``i`` is the sum of the lanes of ``vectors[i]``, for a tuple of vectors."""

    def generate_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        sums = cgutils.unpack_tuple(builder, arguments[0])
        # Adding adjacent lanes halves a vector, so each pass merges two vectors into one.
        for _ in range(LANE_COUNT.bit_length() - 1):
            pairs = zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
            sums = [
                builder.fadd(
                    *(_shuffle_vectors(builder, pair, range(first, 2 * LANE_COUNT, 2)) for first in (0, 1))
                )
                for pair in pairs
            ]
        return sums[0]

    return _float32_vector(vectors), generate_code
