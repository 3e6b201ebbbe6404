"""The columns of X, renumbered within each level of a grouping factor to omit those that are zero.

A level's likelihood depends only on the coefficients of its own nonzero columns. With a fixed
factor of many levels those are few, so differentiating along them costs far less than along all.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from convlab.arrays import Indices, Matrix, Tensor
from convlab.models.likelihood.row_vectors import RowVectors

if TYPE_CHECKING:
    from scipy import sparse

_MAX_LOCAL_COLUMNS, _MAX_LOCAL_SIZE = 32, 2**25
"""Local columns are stored if they are this few, or have this few entries in all."""


class LocalColumns(NamedTuple):
    """m columns that stand for different ones of X in each level."""

    values: Matrix
    """(m, n)."""
    column_indices: Indices | None = None
    """(m, levels) the column of X for each. None if `values` are the whitened X itself."""
    whitening: Matrix | None = None
    """(p, p) maps derivatives along the columns of X to those in the whitened β."""

    def sum_levels(self, derivatives: Tensor, level_codes: Indices) -> Matrix:
        """Return the (p, B) gradient in the whitened β, from (m, B, levels) `derivatives`.

        Their last axis is in the order of `level_codes`.
        """
        if self.column_indices is None or self.whitening is None:
            return derivatives.sum(axis=-1)
        indices, count = self.column_indices[:, level_codes].ravel(), len(self.whitening)
        sums = [np.bincount(indices, each.ravel(), count) for each in derivatives.swapaxes(0, 1)]
        return self.whitening @ np.transpose(sums)


class RowProjection(NamedTuple):
    """Stands for `LocalColumns` that would be too large. It has none, and uses the rows' scores."""

    fixed_values: RowVectors

    @property
    def values(self) -> Matrix:
        """(0, n)."""
        return np.empty((0, self.fixed_values.shape[1]))


def has_few_local_columns(fixed_values: RowVectors, codes: Indices) -> bool:
    """Return whether `build_local_columns` takes little memory beside that of `fixed_values`."""
    if isinstance(fixed_values, np.ndarray):
        return True
    count = np.diff(_find_level_columns(fixed_values.terms[0].columns, codes).indptr).max()
    return bool(count <= max(_MAX_LOCAL_COLUMNS, _MAX_LOCAL_SIZE / len(codes)))


def build_local_columns(fixed_values: RowVectors, codes: Indices) -> LocalColumns:
    """Return the whitened X, `fixed_values`, as local columns for the levels in `codes`."""
    if isinstance(fixed_values, np.ndarray):
        return LocalColumns(fixed_values)
    ((whitening, columns, _),) = fixed_values.terms
    pattern = _find_level_columns(columns, codes)
    counts = np.diff(pattern.indptr)
    levels = np.arange(len(counts)).repeat(counts)
    pattern.data = np.arange(pattern.nnz) - pattern.indptr[levels]
    column_indices = np.zeros((counts.max(), len(counts)), np.intp)
    column_indices[pattern.data, levels] = pattern.indices
    values, entries = np.zeros((counts.max(), len(codes))), columns.tocoo()
    values[pattern[codes[entries.row], entries.col], entries.row] = entries.data
    return LocalColumns(values, column_indices, whitening)


def _find_level_columns(columns: sparse.csr_array, codes: Indices) -> sparse.csr_array:
    """Return a levels × columns matrix with an entry wherever a level has one in `columns`."""
    from scipy import sparse

    rows = codes.repeat(np.diff(columns.indptr))
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns.indices)))
