"""A compiled product of sparse matrices, for a result that is small or dense.

SciPy's product transposes one factor and visits the rows out of order, which is ten times slower.
"""

from typing import TYPE_CHECKING

import numpy as np

from convlab.arrays import Indices, Matrix, Vector
from convlab.formula.sparsity import scale_rows
from convlab.linalg.jit import jit_no_alloc

if TYPE_CHECKING:
    from scipy import sparse

_MAX_ENTRIES_PER_ROW = 20
"""A product with more entries than this for each row of its factors is mostly zeros."""


def multiply_columns(
    left: sparse.csr_array, right: sparse.csr_array, weights: Vector | None
) -> Matrix | sparse.sparray:
    """Return `left`' diag(`weights`) `right`, which is sparse only if it is mostly zeros."""
    row_count, shape = left.shape[0], (left.shape[1], right.shape[1])
    if shape[0] * shape[1] > _MAX_ENTRIES_PER_ROW * row_count:
        return left.T @ scale_rows(right, weights)
    out, weights = np.zeros(shape), np.ones(row_count) if weights is None else np.array(weights)
    _add_row_products(*_get_arrays(left), *_get_arrays(right), weights, out)
    return out


def _get_arrays(matrix: sparse.csr_array) -> tuple[Indices, Indices, Vector]:
    """Return the CSR arrays with one index type, so that the kernel is compiled once."""
    indices = (each.astype(np.intp, copy=False) for each in (matrix.indptr, matrix.indices))
    return next(indices), next(indices), np.ascontiguousarray(matrix.data)


@jit_no_alloc
def _add_row_products(
    left_starts: Indices,
    left_columns: Indices,
    left_values: Vector,
    right_starts: Indices,
    right_columns: Indices,
    right_values: Vector,
    weights: Vector,
    out: Matrix,
) -> None:
    for row in range(len(weights)):
        for left in range(left_starts[row], left_starts[row + 1]):
            target, factor = out[left_columns[left]], weights[row] * left_values[left]
            for right in range(right_starts[row], right_starts[row + 1]):
                target[right_columns[right]] += factor * right_values[right]
