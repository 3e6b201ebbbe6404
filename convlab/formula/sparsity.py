"""Model matrices that are dense or sparse. A fixed factor with many levels makes one sparse."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Vector
from convlab.linalg.parallel import map_tasks

if TYPE_CHECKING:
    from scipy import sparse

    from convlab.formula.sparse_matrix import SparseMatrix

type ModelMatrix = Matrix | SparseMatrix
"""Both have `len`, `shape`, `@` and row indexing. `np.asarray` makes a sparse one dense."""

MIN_SPARSE_STORAGE_SIZE = 2**25
"""A matrix with fewer entries, 256 MB, is stored densely, even if its products are sparse."""
_MIN_COLUMN_COUNT, _MIN_SIZE = 64, 1_000_000
"""Smaller matrices are multiplied faster as they are."""
_MAX_DENSITY = 1 / 16
"""A sparse product costs about 250 times more for each term than a dense one, and the number of
its terms is proportional to the square of the density."""
_SAMPLE_ROW_COUNT = 200


def has_faster_sparse_products(row_count: int, column_count: int, density: float = 0.0) -> bool:
    """Return whether a matrix of this shape and fraction of nonzero entries gains from sparsity."""
    is_large = column_count >= _MIN_COLUMN_COUNT and row_count * column_count >= _MIN_SIZE
    return is_large and density <= _MAX_DENSITY


def compress_matrix(matrix: ModelMatrix) -> SparseMatrix | None:
    """Return `matrix` in sparse storage, or None unless that makes its cross-products faster."""
    if not isinstance(matrix, np.ndarray):
        return matrix
    row_count, column_count = matrix.shape
    if not has_faster_sparse_products(row_count, column_count):
        return None
    sample = matrix[:: max(row_count // _SAMPLE_ROW_COUNT, 1)]
    if np.count_nonzero(sample) > _MAX_DENSITY * sample.size:
        return None
    from convlab.formula.sparse_matrix import SparseMatrix

    # SciPy's own conversion reads a column-major matrix by rows, which is ten times slower.
    rows = map_tasks(lambda index: np.flatnonzero(matrix[:, index] != 0), range(column_count))
    values = np.concatenate([column[each] for column, each in zip(matrix.T, rows, strict=True)])
    columns = np.arange(column_count).repeat([len(each) for each in rows])
    return SparseMatrix((values, (np.concatenate(rows), columns)), matrix.shape)


def scale_rows[M: (Matrix, sparse.csr_array)](matrix: M, scales: Vector | None) -> M:
    """Return `matrix` with each row multiplied by its entry of `scales`."""
    if scales is None:
        return matrix
    if isinstance(matrix, np.ndarray):
        return matrix * scales[:, None]
    values = matrix.data * scales.repeat(np.diff(matrix.indptr))
    return type(matrix)((values, matrix.indices, matrix.indptr), matrix.shape)


def select_submatrix(
    matrix: ModelMatrix, row_indices: Indices, column_indices: Indices | None = None
) -> ModelMatrix:
    """Return a copy of these rows and columns, by default all, in the storage of `matrix`."""
    selected = matrix[row_indices]
    selected = selected if column_indices is None else selected[:, column_indices]
    return np.asfortranarray(selected) if isinstance(selected, np.ndarray) else selected


def iterate_columns(matrix: ModelMatrix) -> Iterator[Vector]:
    """Yield each column of `matrix` as a dense vector."""
    if isinstance(matrix, np.ndarray):
        yield from matrix.T
    else:
        transposed = matrix.T.tocsr()
        yield from (transposed[[index]].toarray()[0] for index in range(matrix.shape[1]))


def find_dense_columns(matrix: SparseMatrix) -> Mask:
    """Return which columns of `matrix` are nonzero in most rows."""
    return 2 * np.bincount(matrix.indices, minlength=matrix.shape[1]) > len(matrix)


def find_largest_magnitudes(matrix: ModelMatrix) -> Vector:
    """Return the largest absolute value in each column of `matrix`."""
    if isinstance(matrix, np.ndarray):
        return np.maximum(matrix.max(axis=0), -matrix.min(axis=0))
    return abs(matrix).max(axis=0).toarray()


def are_matrices_equal(first: ModelMatrix, second: ModelMatrix) -> bool:
    """Return whether two model matrices have the same shape and entries."""
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return first.shape == second.shape and np.array_equal(first, second)
    return first.shape == second.shape and not (first - second).count_nonzero()
