"""Level-1 vector kernels, which hold nearly all of the vectorized loops.

Each runs over the length of its first argument; other vectors may be longer. The kernels that write
to `out` work in either precision, and the reductions in double precision.
"""

from typing import Any

from convlab.arrays import Indices, Vector
from convlab.linalg.jit import jit_fastmath, jit_inline, jit_vectorized
from convlab.linalg.precision import add_product


@jit_vectorized
def clear(out: Vector) -> None:
    """out = 0."""
    for n in range(len(out)):
        out[n] = 0


@jit_vectorized
def set_multiple(out: Vector, multiple: Any, values: Vector) -> None:
    """out = multiple × values."""
    for n in range(len(out)):
        out[n] = add_product(0.0, multiple, values[n])


@jit_vectorized
def add_multiple(out: Vector, multiple: Any, values: Vector) -> None:
    """out += multiple × values."""
    for n in range(len(out)):
        out[n] = add_product(out[n], multiple, values[n])


@jit_vectorized
def set_combination(out: Vector, a: Any, x: Vector, b: Any, y: Vector) -> None:
    """out = a x + b y."""
    for n in range(len(out)):
        out[n] = add_product(add_product(0.0, a, x[n]), b, y[n])


@jit_vectorized
def add_combination(out: Vector, a: Any, x: Vector, b: Any, y: Vector) -> None:
    """out += a x + b y."""
    for n in range(len(out)):
        out[n] = add_product(add_product(out[n], a, x[n]), b, y[n])


@jit_vectorized
def multiply(out: Vector, values: Vector) -> None:
    """out *= values, elementwise."""
    for n in range(len(out)):
        out[n] = add_product(0.0, out[n], values[n])


@jit_vectorized
def set_product(out: Vector, left: Vector, right: Vector) -> None:
    """out = left × right, elementwise."""
    for n in range(len(out)):
        out[n] = add_product(0.0, left[n], right[n])


@jit_vectorized
def subtract_product(out: Vector, left: Vector, right: Vector) -> None:
    """out −= left × right, elementwise."""
    for n in range(len(out)):
        out[n] = add_product(out[n], -left[n], right[n])


@jit_fastmath
def dot(left: Vector, right: Vector) -> float:
    """Return Σ left[n] × right[n]."""
    total = 0.0
    for n in range(len(left)):
        total += left[n] * right[n]
    return total


@jit_fastmath
def compute_sum(values: Vector) -> float:
    """Return Σ values[n]."""
    total = 0.0
    for n in range(len(values)):
        total += values[n]
    return total


@jit_inline
def sparse_dot(values: Vector, indices: Indices, vector: Vector) -> float:
    """Return Σ values[n] × vector[indices[n]], in two sums to hide the latency of addition."""
    even = odd = 0.0
    count = len(indices)
    for pair in range(count // 2):
        even += values[2 * pair] * vector[indices[2 * pair]]
        odd += values[2 * pair + 1] * vector[indices[2 * pair + 1]]
    total = even + odd
    if count % 2:
        total += values[count - 1] * vector[indices[count - 1]]
    return total
