"""Selection of the linearly independent columns of a tall matrix, in their given order."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import lapack, solve_triangular

from convlab.arrays import Indices, Mask, Matrix, Vector
from convlab.formula.sparsity import ModelMatrix, compress_matrix, scale_rows
from convlab.linalg.parallel import sum_over_rows

if TYPE_CHECKING:
    from convlab.formula.sparse_matrix import SparseMatrix

RANK_TOLERANCE = 1e-7
"""The relative residual norm below which a column is dependent, as in R's `lm`."""
RELATIVE_ROUNDING_ERROR = 1e-11
"""A residual below this fraction of a column's norm is attributed to rounding in the data."""
_CANCELLATION_ERROR = 1e-14
"""The relative error of a linear combination, about 50 machine epsilons."""
_WITHIN_CELL_TOLERANCE = 1e-3
"""The tolerance for a factor-by-covariate column, relative to its within-cell variation."""
MAX_VARIANCE_INFLATION = 1e6
"""Below this sum of variance inflation factors, the Gram matrix retains ten digits."""
_CHUNK_SIZE = 1 << 16
"""The number of matrix elements that are processed at a time, to stay in the CPU cache."""
_SPARSE_CHUNK_ROWS = 2048


@np.errstate(over="ignore", invalid="ignore")
def find_independent_columns(
    matrix: ModelMatrix,
    weights: Vector | None = None,
    tolerance: float = RANK_TOLERANCE,
    classify_columns: Callable[[], tuple[Mask, Mask]] | None = None,
) -> tuple[Indices, Matrix]:
    """Find the columns of X that are not linear combinations of earlier ones.

    A well-conditioned X is recognized from the Cholesky factorization of X'WX. Otherwise a QR
    factorization is followed by Gram–Schmidt orthogonalization in column order.

    Parameters
    ----------
    matrix
        X, rows × columns.
    weights
        The diagonal of W. The default is the identity.
    tolerance
        A column is dropped if its residual on the earlier ones is below this fraction of its
        centered norm. Centering distinguishes a timestamp from the intercept.
    classify_columns
        `Layout.classify_columns`. If given, the product of a factor and a covariate is measured
        against its within-cell variation, which distinguishes it from that factor.

    Returns
    -------
    indices : numpy.ndarray
        The independent columns.
    cholesky : numpy.ndarray
        Upper triangular R with a positive diagonal, such that R'R = X'WX for those columns.
    """
    column_count = matrix.shape[1]
    if column_count == 0:
        return np.arange(0), np.empty((0, 0))
    gram = _compute_gram_matrix(matrix, weights)
    cholesky, status = lapack.dpotrf(gram)
    if status == 0:
        inverse, _ = lapack.dtrtri(cholesky)
        if sum(gram.diagonal().dot(inverse * inverse).tolist()) < MAX_VARIANCE_INFLATION:
            return np.arange(column_count), cholesky
    reduced = reduce_rows_by_qr(matrix, weights)
    column_classes = classify_columns() if classify_columns else None
    return _run_gram_schmidt(reduced, _compute_thresholds(reduced, tolerance, column_classes))


def iterate_row_chunks(matrix: ModelMatrix) -> Iterator[slice]:
    """Yield slices that partition the rows of `matrix` into chunks small enough to copy."""
    row_count, column_count = matrix.shape
    step = max(_CHUNK_SIZE // max(column_count, 1), 4 * column_count)
    return (slice(start, start + step) for start in range(0, row_count, step))


def _compute_gram_matrix(matrix: ModelMatrix, weights: Vector | None) -> Matrix:
    if isinstance(matrix, np.ndarray):
        if matrix.size <= _CHUNK_SIZE:
            return matrix.T.dot(scale_rows(matrix, weights))
        if matrix.strides[0] == 0:  # one row, broadcast
            total_weight = len(matrix) if weights is None else weights.sum()
            return total_weight * np.outer(matrix[0], matrix[0])
    if (compressed := compress_matrix(matrix)) is not None:
        return (compressed.T @ scale_rows(compressed, weights)).toarray()
    # Imported here, so that reading a table for a formula does not load numba.
    from convlab.linalg.dense import compute_inner_products

    columns = matrix.T[None]
    if weights is None and columns.flags.c_contiguous:
        return compute_inner_products(columns, columns)[0]

    def sum_chunks(rows: slice) -> Matrix:
        gram = np.zeros((matrix.shape[1],) * 2)
        for chunk in iterate_row_chunks(own := matrix[rows]):
            roots = 1.0 if weights is None else np.sqrt(weights[rows][chunk])
            scaled = np.multiply(own[chunk].T, roots, order="C")[None]
            gram += compute_inner_products(scaled, scaled)[0]
        return gram

    return sum_over_rows(sum_chunks, len(matrix), matrix.shape[1], matrix.shape[1])


def reduce_rows_by_qr(matrix: ModelMatrix, weights: Vector | None = None) -> Matrix:
    """Return a matrix with few rows and the same Gram matrix, whose first row holds the means.

    It comes from a sequential tall-skinny QR factorization of [1, X - X[0]]. The subtraction is
    exact for nearly equal values, whose differences the factorization would otherwise lose.
    """
    origin, roots = np.asarray(matrix[:1])[0], None if weights is None else np.sqrt(weights)
    if (compressed := compress_matrix(matrix)) is None:
        blocks = (
            _shift_rows(matrix[rows], origin, None if roots is None else roots[rows])
            for rows in iterate_row_chunks(matrix)
        )
    else:
        reduced = _reduce_sparse_chunks(compressed, origin, roots)
        blocks = (np.asarray(reduced[rows]) for rows in iterate_row_chunks(reduced))
    triangle = np.empty((0, len(origin) + 1))
    for block in blocks:
        triangle = _triangularize(np.concatenate([triangle.T, block.T], axis=1).T)
    triangle[0, 1:] += triangle[0, 0] * origin
    return triangle[:, 1:]


def _shift_rows(rows: Matrix, origin: Vector, scales: Vector | None) -> Matrix:
    """Return [1, `rows` - `origin`] in column-major order, with rows multiplied by `scales`."""
    shifted = np.ones((len(rows), len(origin) + 1), order="F")
    np.subtract(rows, origin, out=shifted[:, 1:])
    return scale_rows(shifted, scales)


def _triangularize(matrix: Matrix) -> Matrix:
    """Return R of the QR factorization of `matrix`, which may be overwritten."""
    packed = lapack.dgeqrf(matrix, lwork=64 * matrix.shape[1], overwrite_a=True)[0]
    return np.triu(packed[: matrix.shape[1]])


def _reduce_sparse_chunks(
    matrix: SparseMatrix, origin: Vector, scales: Vector | None
) -> SparseMatrix:
    """Return fewer rows with the Gram matrix of `_shift_rows`, by a QR factorization of each chunk.

    Rows are sorted by their rarest column, so that a chunk has few columns that are not zero.
    """
    from scipy import sparse

    column_count = matrix.shape[1]
    ranks = np.argsort(np.argsort(-np.bincount(matrix.indices, minlength=column_count)))
    ranked = sparse.csr_array((ranks[matrix.indices], matrix.indices, matrix.indptr), matrix.shape)
    order, triangles = np.argsort(ranked.max(axis=1).toarray(), kind="stable"), []
    for start in range(0, len(order), _SPARSE_CHUNK_ROWS):
        chunk = matrix[rows := order[start : start + _SPARSE_CHUNK_ROWS]]
        used = np.union1d(chunk.indices, np.flatnonzero(origin))
        own_scales = None if scales is None else scales[rows]
        shifted = _shift_rows(np.asarray(chunk[:, used]), origin[used], own_scales)
        selection = sparse.eye_array(column_count + 1, format="csr")[np.append(0, used + 1)]
        triangles.append(sparse.csr_array(_triangularize(shifted)) @ selection)
    return type(matrix)(sparse.vstack(triangles, format="csr"))


def _compute_norms(matrix: np.ndarray) -> np.ndarray:
    """Return the Euclidean norm of each column, without overflow."""
    return np.hypot.reduce(matrix, axis=0, initial=0.0)


def _compute_thresholds(
    reduced: Matrix, tolerance: float, column_classes: tuple[Mask, Mask] | None
) -> Vector:
    """Return the residual norm at or below which each column is dependent."""
    centered = reduced[1:]
    thresholds = tolerance * _compute_norms(centered)
    if column_classes is not None and column_classes[1].any():
        is_categorical, is_mixed = column_classes
        cells, products = centered[:, is_categorical], centered[:, is_mixed]
        within_cell = _compute_norms(products - cells @ np.linalg.lstsq(cells, products)[0])
        thresholds[is_mixed] = np.minimum(
            thresholds[is_mixed], _WITHIN_CELL_TOLERANCE * within_cell
        )
    return thresholds


def _run_gram_schmidt(matrix: Matrix, thresholds: Vector) -> tuple[Indices, Matrix]:
    """Run Gram–Schmidt with reorthogonalization, skipping residuals up to `thresholds`."""
    norms = _compute_norms(matrix)
    thresholds = np.maximum(thresholds, RELATIVE_ROUNDING_ERROR * norms)
    basis = np.empty(matrix.shape[::-1])
    triangle = np.zeros((len(basis), len(basis)))
    kept: list[int] = []
    for index, column in enumerate(matrix.T):
        rank = len(kept)
        current_basis = basis[:rank]
        projections = current_basis @ column
        residual = column - projections @ current_basis
        correction = current_basis @ residual
        residual -= correction @ current_basis
        residual_norm = _compute_norms(residual)
        if residual_norm <= thresholds[index]:
            continue
        # A small difference of large columns inherits their absolute rounding error.
        coefficients = solve_triangular(triangle[:rank, :rank], projections, check_finite=False)
        if residual_norm > _CANCELLATION_ERROR * np.abs(coefficients) @ norms[kept]:
            basis[rank] = residual / residual_norm
            triangle[:rank, rank] = projections + correction
            triangle[rank, rank] = residual_norm
            kept.append(index)
    return np.array(kept, dtype=np.intp), np.asfortranarray(triangle[: len(kept), : len(kept)])
