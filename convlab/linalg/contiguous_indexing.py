"""Indexing of C-contiguous arrays by non-negative indices, which `pipeline` uses for subscripts.

numba's indexing supports any strides and negative indices, and compiling that code for every
subscript takes a fifth of the compile time. Here a negative index does not count from the end: it
is out of bounds, and raises IndexError if NUMBA_BOUNDSCHECK=1. Other kinds of subscript, and
constant ones, keep numba's implementation.
"""

import operator
from typing import Any

from numba import types
from numba.core import cgutils

from convlab.linalg.indexing import build_view, check_bounds, get_array_field, intrinsic


def _list_index_types(index_type: Any) -> list[Any]:
    return list(getattr(index_type, "types", [index_type]))


def _count_remaining_axes(array_type: Any, index_type: Any) -> int | None:
    """Return the number of axes of array[index], or None if this module does not handle it.

    It handles integers, optionally followed by one slice without a step.
    """
    parts = _list_index_types(index_type)
    integers = parts[:-1] if parts[-1] == types.slice2_type else parts
    is_contiguous = isinstance(array_type, types.Array) and array_type.layout == "C"
    if is_contiguous and all(isinstance(each, types.Integer) for each in integers):
        return array_type.ndim - len(integers)
    return None


def _locate_subscript(
    context: Any, builder: Any, signature: Any, arguments: Any
) -> tuple[Any, list[Any]]:
    """Emit code for the address of the first entry of array[index], and for its shape."""
    (array_type, index_type, *_), (array, index, *_) = signature.args, arguments
    is_tuple = isinstance(index_type, types.BaseTuple)
    parts = cgutils.unpack_tuple(builder, index) if is_tuple else [index]
    part_types, offset, shape = _list_index_types(index_type), None, []
    lengths = get_array_field(context, builder, array_type, array, "shape")

    def select_minimum(a: Any, b: Any) -> Any:
        return builder.select(builder.icmp_signed("<", a, b), a, b)

    for axis in range(array_type.ndim):
        length, position = builder.extract_value(lengths, axis), None
        if axis >= len(parts):
            shape.append(length)
        elif part_types[axis] == types.slice2_type:
            stop = select_minimum(builder.extract_value(parts[axis], 1), length)
            position = select_minimum(builder.extract_value(parts[axis], 0), stop)
            shape.append(builder.sub(stop, position))
            if context.enable_boundscheck:
                limit = builder.add(length, length.type(1))
                check_bounds(context, builder, [position], limit, "slice bound is negative")
        else:
            position = context.cast(builder, parts[axis], part_types[axis], types.intp)
            if context.enable_boundscheck:
                check_bounds(context, builder, [position], length, "index is out of bounds")
        offset = position if offset is None else builder.mul(offset, length, flags=["nsw"])
        if axis and position is not None:
            offset = builder.add(offset, position, flags=["nsw"])
    data = get_array_field(context, builder, array_type, array, "data")
    return builder.gep(data, [offset], inbounds=True), shape


def _delegate_to_numba(typing_context: Any, operation: Any, *operand_types: Any) -> Any:
    """Return the signature and the code generator of numba's own `operation`."""
    function_type = typing_context.resolve_value_type(operation)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_function(function_type, signature)(builder, arguments)

    return typing_context.resolve_function_type(function_type, operand_types, {}), generate_code


@intrinsic
def get_item(typing_context: Any, array: Any, index: Any) -> Any:
    """Return array[index]."""
    if (axis_count := _count_remaining_axes(array, index)) is None:
        return _delegate_to_numba(typing_context, operator.getitem, array, index)
    result_type = array.copy(ndim=axis_count) if axis_count else array.dtype

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, shape = _locate_subscript(context, builder, signature, arguments)
        if shape:
            return build_view(context, builder, result_type, data, shape)
        return context.unpack_value(builder, result_type, data)

    return result_type(array, index), generate_code


@intrinsic
def set_item(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Assign array[index] = value."""
    if _count_remaining_axes(array, index) != 0 or not array.mutable:
        return _delegate_to_numba(typing_context, operator.setitem, array, index, value)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        entry = context.cast(builder, arguments[2], value, array.dtype)
        data, _ = _locate_subscript(context, builder, signature, arguments)
        context.pack_value(builder, array.dtype, entry, data)

    return types.none(array, index, value), generate_code


@intrinsic
def get_length(typing_context: Any, array: Any) -> Any:
    """Return len(array)."""
    if not isinstance(array, types.Array):
        return _delegate_to_numba(typing_context, len, array)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shape = get_array_field(context, builder, array, arguments[0], "shape")
        return builder.extract_value(shape, 0)

    return types.intp(array), generate_code
