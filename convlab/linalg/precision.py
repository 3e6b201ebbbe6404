"""Arithmetic in double or double-double precision, so that each kernel is written once.

An extended-precision number is the unevaluated sum of a double and its rounding error, which holds
about 32 digits (Dekker, 1971). It is stored as the real and imaginary parts of a complex128, so
`.real` rounds either type to a double. Complex multiplication is meaningless for it: a kernel that
computes only through the functions below runs in the precision of its arrays.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from convlab.linalg.indexing import intrinsic
from convlab.linalg.jit import jit_inline

DOUBLE = np.dtype(np.float64)
EXTENDED = np.dtype(np.complex128)


@jit_inline
def is_extended(array: np.ndarray) -> bool:
    """Return whether the dtype of `array` is `EXTENDED`, whose entries are two doubles."""
    return array.itemsize > 8


@intrinsic
def _fused_multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ab + c with a single rounding."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float64(types.float64, types.float64, types.float64), generate_code


@jit_inline
def _add_exactly(a: float, b: float) -> complex:
    """Return the rounded sum and its rounding error, by Knuth's TwoSum."""
    total = a + b
    rounded_b = total - a
    return complex(total, (a - (total - rounded_b)) + (b - rounded_b))


def _add_product_extended(c: Any, a: Any, b: Any) -> Any:
    product = a.real * b.real
    error = _fused_multiply_add(a.real, b.real, -product) + (a.real * b.imag + a.imag * b.real)
    total = _add_exactly(c.real, product)
    return _add_exactly(total.real, total.imag + (c.imag + error))


def _divide_extended(a: Any, b: Any) -> Any:
    """Refine the double-precision quotient by one Newton step."""
    estimate = a.real / b.real
    return _add_exactly(estimate, add_product(complex(a), -estimate, b).real / b.real)


def _compute_sqrt_extended(a: Any) -> Any:
    """Refine the double-precision square root by one Newton step."""
    estimate = math.sqrt(a.real)
    return _add_exactly(estimate, add_product(a, -estimate, estimate).real / (2 * estimate))


def _overload_by_precision(extended: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a decorator that makes compiled code call `extended` if any operand is extended."""

    def register_overload(double: Any) -> Any:
        def select_implementation(*operands: Any) -> Any:
            return extended if any(isinstance(x, types.Complex) for x in operands) else double

        # With fastmath inherited from a caller, LLVM would simplify the error terms to zero.
        options: Any = {"error_model": "numpy", "fastmath": False, "forceinline": True}
        overload(double, strict=False, jit_options=options)(select_implementation)
        return double

    return register_overload


@_overload_by_precision(_add_product_extended)
def add_product(c: Any, a: Any, b: Any) -> Any:
    """Return c + ab."""
    return c + a * b


@_overload_by_precision(_divide_extended)
def divide(a: Any, b: Any) -> Any:
    """Return a / b."""
    return a / b


@_overload_by_precision(_compute_sqrt_extended)
def compute_sqrt(a: Any) -> Any:
    """Return √a, which in compiled code is NaN for negative a."""
    return math.sqrt(a)
