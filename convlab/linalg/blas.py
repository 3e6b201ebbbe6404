"""Calls from kernels to SciPy's BLAS and LAPACK.

These libraries are column-major, so they see each C-ordered matrix as its transpose: the upper
triangle of a matrix here is the lower triangle, "L", in the call.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address

from convlab.linalg.indexing import intrinsic

_ROUTINES = {"blas": ("dgemm", "dgemv", "dsyrk", "dtrmm", "dtrsm"), "lapack": ("dpotrf", "dpotri")}
for _module, _names in _ROUTINES.items():
    for _name in _names:
        _address = get_cython_function_address(f"scipy.linalg.cython_{_module}", _name)
        binding.add_symbol(f"convlab_{_name}", _address)


@intrinsic(prefer_literal=True)
def call_fortran(typing_context: Any, name: Any, options: Any, operands: Any) -> Any:
    """Call the routine `name` with each letter of `options`, then `operands`, all by reference.

    Returns the final value of the last operand, which is LAPACK's `info`. The routine is linked by
    symbol name, because numba cannot cache code that holds a ctypes pointer.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def get_pointer(value_type: Any, value: Any) -> Any:
            if isinstance(value_type, types.Array):
                assert value_type.layout == "C"
                return context.make_array(value_type)(context, builder, value).data
            if isinstance(value_type, types.Integer):
                value = context.cast(builder, value, value_type, types.int32)
            return cgutils.alloca_once_value(builder, value)

        letters = [get_pointer(None, ir.IntType(8)(ord(each))) for each in options.literal_value]
        values = cgutils.unpack_tuple(builder, arguments[2])
        references = list(map(get_pointer, operands, values, strict=True))
        pointers = [builder.bitcast(each, cgutils.voidptr_t) for each in (*letters, *references)]
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
        symbol = f"convlab_{name.literal_value}"
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, symbol), pointers)
        return builder.load(references[-1])

    return types.int32(name, options, operands), generate_code
