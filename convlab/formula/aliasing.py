"""Removal of aliased fixed-effect columns, and the resulting test of estimability."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_solve

from convlab.arrays import Indices, Mask, Matrix, Vector
from convlab.errors import ConvlabError
from convlab.formula.layout import Layout
from convlab.formula.rank import (
    RELATIVE_ROUNDING_ERROR,
    find_independent_columns,
    iterate_row_chunks,
)
from convlab.formula.sparsity import ModelMatrix, find_largest_magnitudes

MAX_MAGNITUDE = 1e150
"""The square of a larger value, summed over rows, can overflow."""
_LEAST_SQUARES_ITERATIONS = 3
"""One solve and two steps of iterative refinement, because the normal equations lose digits."""
_RESIDUAL_MARGIN = 4
"""A new row's residual may exceed the largest one in the fitted data by this factor."""
_DOT_PRODUCT_ERROR = 1e-12
"""Bounds the relative rounding error of a dot product over at most 5,000 columns."""


@dataclass(frozen=True, eq=False)
class Aliasing:
    """The linear dependence of the dropped columns on the kept ones in the fitted data."""

    kept: Indices
    dropped: Indices
    coefficients: Matrix
    """Kept × dropped: X[:, dropped] = X[:, kept] @ coefficients."""
    tolerances: Vector
    """For each dropped column, the largest residual that is attributed to rounding."""

    def is_estimable(self, full_matrix: Matrix) -> Mask:
        """Return whether each row of `full_matrix` satisfies the linear dependence."""
        kept = full_matrix[:, self.kept]
        residuals = np.abs(full_matrix[:, self.dropped] - kept @ self.coefficients)
        rounding_errors = _DOT_PRODUCT_ERROR * np.abs(kept) @ np.abs(self.coefficients)
        return np.asarray((residuals <= self.tolerances + rounding_errors).all(axis=1))


def drop_aliased_columns(
    matrix: ModelMatrix, layout: Layout, weights: Vector | None, frequencies: Vector | None
) -> tuple[ModelMatrix, Aliasing | None]:
    """Drop the columns of a model matrix that are linear combinations of earlier ones.

    Parameters
    ----------
    matrix
        The model matrix. A dense one is overwritten: the kept columns move to its front.
    layout
        The description of its columns.
    weights, frequencies
        The row weights, which are multiplied.

    Returns
    -------
    matrix : numpy.ndarray
        The kept columns, as a view if `matrix` is dense.
    aliasing : Aliasing or None
        The linear dependence, or None if no column was dropped.

    Raises
    ------
    ConvlabError
        If a value's magnitude reaches `MAX_MAGNITUDE`.
    """
    if not layout.terms:
        return matrix, None
    if frequencies is not None:
        weights = frequencies if weights is None else weights * frequencies
    kept, cholesky = find_independent_columns(
        matrix, weights, classify_columns=layout.classify_columns
    )
    is_full_rank = len(kept) == matrix.shape[1]
    if not (is_full_rank and np.abs(cholesky).max() < MAX_MAGNITUDE):
        magnitudes = find_largest_magnitudes(matrix)
        if len(too_large := np.flatnonzero(~(magnitudes < MAX_MAGNITUDE))):
            raise ConvlabError(
                f"{layout.names[too_large[0]]} is too large, above {MAX_MAGNITUDE:g}; rescale it."
            )
    if is_full_rank:
        return matrix, None
    dropped = np.setdiff1d(np.arange(matrix.shape[1]), kept)
    coefficients = np.zeros((len(kept), len(dropped)))
    for _ in range(_LEAST_SQUARES_ITERATIONS):
        right_side, max_residuals = np.zeros_like(coefficients), np.zeros(len(dropped))
        for rows in iterate_row_chunks(matrix):
            regressors = matrix[rows][:, kept]
            residuals = np.asarray(matrix[rows][:, dropped]) - regressors @ coefficients
            weighted = residuals if weights is None else residuals * weights[rows, None]
            right_side += regressors.T @ weighted
            max_residuals = np.maximum(max_residuals, np.abs(residuals).max(axis=0))
        coefficients += cho_solve((cholesky, False), right_side)
    tolerances = _RESIDUAL_MARGIN * max_residuals + RELATIVE_ROUNDING_ERROR * magnitudes[dropped]
    aliasing = Aliasing(kept, dropped, coefficients, tolerances)
    if not isinstance(matrix, np.ndarray):
        return matrix[:, kept], aliasing
    for target, source in enumerate(kept):
        matrix[:, target] = matrix[:, source]
    return matrix[:, : len(kept)], aliasing
