"""Reshaped views and tuples of a C-contiguous array's memory, for kernels.

They need no allocation and no reference count. Like numba's own indexing, they check their bounds
only if NUMBA_BOUNDSCHECK=1.
"""

from typing import Any

from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic
"""Defines an operation in LLVM IR. It is untyped because callers omit the first parameter."""


def get_array_field(context: Any, builder: Any, array_type: Any, array: Any, name: str) -> Any:
    """Emit code that reads the field `name` of numba's structure for an array."""
    return context.data_model_manager[array_type].get(builder, array, name)


def build_view(context: Any, builder: Any, array_type: Any, data: Any, shape: list[Any]) -> Any:
    """Emit code for a C-contiguous array at the address `data` that does not own its memory."""
    get_position = context.data_model_manager[array_type].get_field_position
    item_size = context.get_abi_sizeof(context.get_data_type(array_type.dtype))
    item_size = context.get_constant(types.intp, item_size)
    array, count = context.get_constant_null(array_type), context.get_constant(types.intp, 1)
    for axis, length in reversed(list(enumerate(shape))):
        stride = builder.mul(count, item_size)
        array = builder.insert_value(array, length, [get_position("shape"), axis])
        array = builder.insert_value(array, stride, [get_position("strides"), axis])
        count = builder.mul(count, length)
    for name, value in (("nitems", count), ("itemsize", item_size), ("data", data)):
        array = builder.insert_value(array, value, get_position(name))
    return array


def check_bounds(context: Any, builder: Any, values: list[Any], stop: Any, message: str) -> None:
    """Emit code that raises IndexError(`message`) unless all `values` are in [0, `stop`)."""
    for value in values:
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", value, stop)):
            context.call_conv.return_user_exc(builder, IndexError, (message,))


def _locate_range(
    context: Any, builder: Any, array_type: Any, array: Any, start: Any, shape: list[Any]
) -> Any:
    """Emit code for the address of entry `start`, from which an array of `shape` will be read."""
    assert array_type.layout == "C"
    if context.enable_boundscheck:
        one = count = context.get_constant(types.intp, 1)
        for length in shape:
            count = builder.mul(count, length)
        stop = builder.add(get_array_field(context, builder, array_type, array, "nitems"), one)
        message = "view or unpack is out of bounds"
        check_bounds(context, builder, [start, count, builder.add(start, count)], stop, message)
        check_bounds(context, builder, shape, context.get_constant(types.intp, 2**62), message)
    return builder.gep(get_array_field(context, builder, array_type, array, "data"), [start])


@intrinsic
def view(typing_context: Any, storage: Any, start: Any, shape: Any) -> Any:
    """Return an array of `shape`, an integer or a tuple, on `storage` from the flat index `start`.

    The view does not keep `storage` alive, and must not be returned to Python.
    """
    is_tuple = isinstance(shape, types.BaseTuple)
    view_type = types.Array(storage.dtype, len(shape) if is_tuple else 1, "C")

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lengths = cgutils.unpack_tuple(builder, arguments[2]) if is_tuple else [arguments[2]]
        data = _locate_range(context, builder, storage, arguments[0], arguments[1], lengths)
        return build_view(context, builder, view_type, data, lengths)

    shape_type = types.UniTuple(types.intp, view_type.ndim) if is_tuple else types.intp
    return view_type(storage, types.intp, shape_type), generate_code


@intrinsic(prefer_literal=True)
def unpack(typing_context: Any, array: Any, count: Any) -> Any:
    """Return the first `count` entries of `array` as a tuple. `count` must be a constant."""
    tuple_type = types.UniTuple(array.dtype, count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, length = (context.get_constant(types.intp, each) for each in (0, tuple_type.count))
        data = _locate_range(context, builder, array, arguments[0], start, [length])
        entries = [builder.load(cgutils.gep(builder, data, i)) for i in range(tuple_type.count)]
        return context.make_tuple(builder, tuple_type, entries)

    return tuple_type(array, count), generate_code
