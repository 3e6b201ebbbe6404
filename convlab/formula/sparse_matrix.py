"""The storage of a large model matrix that is mostly zeros.

SciPy's sparse package is slow to import, so this module is imported only where it is needed.
"""

from typing import Any

import numpy as np
from scipy import sparse

from convlab.arrays import Matrix
from convlab.formula.limits import MAX_MODEL_BYTES, check_size


class SparseMatrix(sparse.csr_array):
    """A CSR array that can stand in for a dense one: it has a length, and NumPy can convert it."""

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Matrix:
        row_count, column_count = self.shape
        subject = "A dense copy of the fixed part"
        check_size(subject, row_count, column_count, column_count, max_bytes=MAX_MODEL_BYTES)
        return self.toarray(order="F")


def multiply_rows(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    """Return the Kronecker product of each pair of rows. The column of `left` varies fastest."""
    left_counts = np.diff(left.indptr)
    right_rows = np.arange(right.shape[0]).repeat(np.diff(right.indptr))
    copies = left[right_rows]  # one for each entry of `right`
    counts = left_counts[right_rows]
    values = copies.data * right.data.repeat(counts)
    columns = copies.indices + left.shape[1] * right.indices.repeat(counts)
    shape = left.shape[0], left.shape[1] * right.shape[1]
    return sparse.csr_array((values, columns, copies.indptr[right.indptr]), shape)
