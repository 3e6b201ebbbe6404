"""Changes of basis that make columns orthonormal, so that units and origins have no effect."""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtrs

from convlab.arrays import Matrix, Vector
from convlab.covariance.structure import WhiteningKind
from convlab.formula.rank import RANK_TOLERANCE, find_independent_columns
from convlab.formula.sparsity import ModelMatrix
from convlab.linalg.parallel import map_tasks, split_rows


class Whitening(NamedTuple):
    """A change of basis for the columns of a matrix, and for their coefficients."""

    forward: Matrix
    """Maps coefficients of the original columns to coefficients of the whitened ones."""
    inverse: Matrix
    column_transform: Matrix
    """The whitened columns are `columns @ column_transform`. It equals `inverse`, but is zero for a
    linearly dependent column, whose whitened version would be pure rounding error."""

    def transform_columns(self, columns: ModelMatrix, out: Matrix | None = None) -> Matrix:
        """Return the whitened `columns` as the rows of a matrix."""
        columns = np.asarray(columns)
        out = np.empty(columns.shape[::-1]) if out is None else out
        multiply: np.ufunc = np.multiply if len(out) == 1 else np.matmul
        transform = self.column_transform.T
        map_tasks(
            lambda rows: multiply(transform, columns[rows].T, out=out[:, rows]),
            split_rows(len(columns)),
        )
        return out


def whiten_fixed_columns(
    columns: ModelMatrix, weights: Vector | None, row_count: float
) -> Whitening:
    """Return the full whitening of `columns` that are known to be linearly independent."""
    return compute_whitening(columns, weights, row_count, "full", rank_tolerance=0.0)


def compute_whitening(
    columns: ModelMatrix,
    weights: Vector | None,
    row_count: float,
    kind: WhiteningKind,
    rank_tolerance: float = RANK_TOLERANCE,
) -> Whitening:
    """Return the whitening of the given `kind`.

    The weighted cross-product of the whitened columns is `row_count` × I if `kind` is "full". It
    has that diagonal if `kind` is "diagonal", and that trace if `kind` is "scalar".
    """
    size = columns.shape[1]
    if size == 0:
        return Whitening(*np.empty((3, 0, 0)))
    if kind == "full":
        kept, cholesky = find_independent_columns(columns, weights, rank_tolerance)
        if len(kept) == size:
            forward = cholesky / np.copysign(row_count**0.5, cholesky.diagonal())[:, None]
            # LAPACK's triangular inverse is accurate only as a left inverse, so solve instead.
            inverse = dtrtrs(forward, np.eye(size))[0]
            return Whitening(forward, inverse, inverse)

    columns = np.asarray(columns)
    weighted = columns.T if weights is None else columns.T * weights
    mean_squares = np.einsum("ij,ji->i", weighted, columns) / row_count
    norms = np.sqrt(np.full(size, mean_squares.mean()) if kind == "scalar" else mean_squares)
    is_independent = norms > 0
    forward = np.diag(np.where(is_independent, norms, 1.0))
    if kind == "full" and len(kept):
        forward[kept] = np.linalg.solve(cholesky.T, weighted[kept] @ columns) / row_count**0.5
        forward[np.ix_(kept, kept)] = cholesky / row_count**0.5
        is_independent = np.isin(np.arange(size), kept)
    inverse = np.linalg.inv(forward)
    return Whitening(forward, inverse, inverse * is_independent)
