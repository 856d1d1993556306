"""Fixed-length vectors for Numba kernels, which LLVM keeps in the CPU's widest registers.

Numba's own loops cannot: arrays may alias, so every partial sum goes through memory. It also has
no 16-bit floats, so a uint16 array here holds bfloat16 numbers, which load as float32.

Arrays must be contiguous. An offset counts elements from the start, and is not checked.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

LANE = ir.IntType(32)
# Its type stubs do not know that callers leave out the first argument.
intrinsic: Any = extending.intrinsic


class Vector(types.Type):
    def __init__(self, dtype: Any, length: int) -> None:
        self.dtype, self.length = dtype, length
        super().__init__(f"Vector({dtype}, {length})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.length))


def _vector_of(array: Any, length: Any) -> Vector:
    return Vector(types.float32 if array.dtype == types.uint16 else array.dtype, length)


def _pointer(context: Any, builder: Any, kind: Any, args: Any, length: int) -> Any:
    array, offset = args[:2]
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [offset])
    stored = ir.VectorType(context.get_data_type(kind.dtype), length)
    return builder.bitcast(first, stored.as_pointer())


def _call(builder: Any, name: str, vector: Vector, result: Any, *args: Any) -> Any:
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(result, [arg.type for arg in args]),
        f"llvm.{name}.v{vector.length}f{vector.dtype.bitwidth}",
    )
    return builder.call(function, args)


@intrinsic(prefer_literal=True)
def zeros(_: Any, like: Any, length: Any) -> Any:
    """A vector of zeros, of the type that the array `like` loads as."""
    vector = _vector_of(like, length.literal_value)
    return vector(like, length), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, length: Any) -> Any:
    vector = _vector_of(array, length.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = builder.load(_pointer(context, builder, array, args, vector.length), align=1)
        if array.dtype != types.uint16:
            return loaded
        # bfloat16 is the upper half of float32.
        bits = ir.VectorType(LANE, vector.length)
        shifted = builder.shl(builder.zext(loaded, bits), bits([16] * vector.length))
        return builder.bitcast(shifted, context.get_value_type(vector))

    return vector(array, types.intp, length), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _pointer(context, builder, array, args, vector.length)
        builder.store(args[2], pointer, align=1)

    return types.none(array, types.intp, vector), generate


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    """total + factor * vector, for a scalar factor."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(args[2], args[1], LANE(0))
        factors = builder.shuffle_vector(first, first, ir.VectorType(LANE, vector.length)(None))
        return _call(builder, "fmuladd", vector, factors.type, factors, args[2], args[0])

    return vector(vector, vector.dtype, vector), generate


@intrinsic
def dot(_: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums, length = builder.fmul(*args), first.length
        while length % 2 == 0:
            length //= 2
            lanes = ir.VectorType(LANE, length)
            halves = (lanes(list(range(start, start + length))) for start in (0, length))
            sums = builder.fadd(*(builder.shuffle_vector(sums, sums, half) for half in halves))
        scalar, rest = sums.type.element, Vector(first.dtype, length)
        return _call(builder, "vector.reduce.fadd", rest, scalar, scalar(0), sums)

    return first.dtype(first, first), generate
