"""Detection of separation, under which the likelihood has no finite maximizer.

Row i has the sign sᵢ = ±1 if its likelihood increases to a limit as η → ±∞, and 0 if it decreases
in both directions. The fixed effects separate the data if some direction d has sᵢxᵢ'd ≥ 0 in every
row, xᵢ'd = 0 where sᵢ = 0, and sᵢxᵢ'd > 0 in some row (Albert and Anderson, 1984). Offsets and
random effects do not change that condition.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Vector
from convlab.errors import ConvlabError
from convlab.families import Family, Observations
from convlab.families.observations import sum_by_code
from convlab.formula.design import Design
from convlab.formula.rank import reduce_rows_by_qr
from convlab.formula.sparsity import (
    ModelMatrix,
    compress_matrix,
    find_dense_columns,
    find_largest_magnitudes,
    scale_rows,
)
from convlab.models.diagnostics.predictors import (
    compute_row_norms,
    normalize_rows,
    recover_predictors,
)
from convlab.models.diagnostics.separation_description import describe_rows

if TYPE_CHECKING:
    from convlab.formula.sparse_matrix import SparseMatrix

_MARGIN_TOLERANCE = 1e-9
"""A standardized row of length 1 within this distance of a hyperplane is taken to lie in it."""
_RANK_TOLERANCE = 1e-13
"""Singular values below this fraction of the largest are rounding error."""
_CONSTRAINT_SCALE = 1e4
"""HiGHS drops entries below 1e-9 and allows violations of 1e-7. Scaling the constraints by this
factor puts both below `_MARGIN_TOLERANCE`."""
_MAX_CONSTRAINT_CANDIDATES = 20_000
"""The number of violated rows that are sorted to choose the next constraints."""
_MIN_MEAN_LEVEL_TRIALS = 2
"""With fewer trials in the average level, a constant response within levels is no evidence of an
infinite variance."""


@dataclass(frozen=True, eq=False)
class Separation:
    """Separation by the fixed effects."""

    coefficients: tuple[str, ...]
    """The names of the coefficients that have no finite estimate."""
    row_indices: Indices
    """The indices in the design of all rows that are fitted perfectly in the limit."""
    is_complete: bool
    """Whether those are all the rows that have a positive weight."""
    description: str
    """Those rows in terms of the predictors: "every count is 0 in the 8 rows where site = B"."""


class GroupSeparation(NamedTuple):
    """A random-effect column whose sign determines a binary response within every level."""

    group: str
    column: str


def find_separation(
    design: Design, family: Family, observations: Observations
) -> Separation | None:
    """Detect complete or quasi-complete separation, including cells of all-zero counts.

    Parameters
    ----------
    design
        Provides the fixed-effects matrix.
    family
        Provides each row's sign.
    observations
        One data set, with no batch axis.

    Returns
    -------
    Separation or None
        None if the fixed effects do not separate the data.

    Raises
    ------
    ConvlabError
        If the linear program solver fails.
    """
    signs, weights = family.compute_separation_signs(observations), observations.weights
    used_indices = np.arange(len(signs)) if weights is None else np.flatnonzero(weights)
    fixed, signs = design.fixed[used_indices], signs[used_indices]
    if not signs.any() or not find_largest_magnitudes(fixed).any():
        return None
    points, transform = _standardize_rows(fixed)
    is_separated = _find_separable_rows(_build_constraints(points, signs))[: len(signs)]
    if not is_separated.any():
        return None
    # The separating directions span exactly the null space of the other rows.
    loadings = normalize_rows(transform) @ _compute_null_space(points[~is_separated])
    is_divergent = np.linalg.norm(loadings, axis=1) > _MARGIN_TOLERANCE

    predictors = recover_predictors(design, used_indices, is_divergent)
    table_rows = used_indices if design.rows is None else design.rows[used_indices]
    clauses = [
        f"{family.describe_separated_rows(design, sign)} in "
        f"{describe_rows(is_selected, predictors, table_rows)}"
        for sign in (-1, 1)
        if (is_selected := is_separated & (signs == sign)).any()
    ]
    return Separation(
        tuple(design.fixed_names[index] for index in np.flatnonzero(is_divergent)),
        used_indices[is_separated],
        bool(is_separated.all()),
        "; ".join(clauses),
    )


def find_group_separation(
    design: Design, family: Family, observations: Observations
) -> GroupSeparation | None:
    """Detect a random-effect column that separates a binary response within every level.

    The variance of that column's effects then has no finite estimate.

    Parameters
    ----------
    design, family, observations
        As for `find_separation`.

    Returns
    -------
    GroupSeparation or None
        The first such column, if there is one.
    """
    tests = _test_random_columns(design, family, observations)
    return next((candidate for candidate, is_separated in tests if is_separated), None)


def has_group_separation(design: Design, family: Family, observations: Observations) -> Mask:
    """Test all members of a batch for the condition of `find_group_separation`.

    Parameters
    ----------
    design, family
        As for `find_separation`.
    observations
        With or without a batch axis.

    Returns
    -------
    Mask
        Of shape (B,), or () if there is no batch axis.
    """
    result = np.zeros(observations.y.shape[:-1], dtype=bool)
    for _, is_separated in _test_random_columns(design, family, observations):
        result |= is_separated
    return result


def _test_random_columns(
    design: Design, family: Family, observations: Observations
) -> Iterator[tuple[GroupSeparation, Mask]]:
    """Yield each random-effect column, with a mask of the members that it separates."""
    if not family.mean_is_probability:
        return
    signs, weights = family.compute_separation_signs(observations), observations.weights
    for term in design.terms:
        level_count = len(term.levels)
        for column, values in zip(term.columns, term.values.T, strict=True):
            # A row in which the column is zero is unaffected by the size of its effects.
            is_affected = (values != 0) & (True if weights is None else weights > 0)
            row_counts = sum_by_code(term.codes, 1.0 * is_affected, level_count)
            sign_totals = sum_by_code(term.codes, signs * np.sign(values), level_count)
            is_constant = (np.abs(sign_totals) == row_counts).all(axis=-1)
            trial_counts = family.count_level_trials(observations, (term.codes + 1) * (values != 0))
            assert trial_counts is not None
            min_trials = _MIN_MEAN_LEVEL_TRIALS * np.maximum((row_counts > 0).sum(axis=-1), 1)
            is_replicated = trial_counts[..., 1:].sum(axis=-1) >= min_trials
            yield GroupSeparation(term.group, column), is_constant & is_replicated


def _standardize_rows(fixed: ModelMatrix) -> tuple[ModelMatrix, Matrix]:
    """Return the rows of XT scaled to length 1, and T, a robust whitening of X = `fixed`.

    Neither step changes which rows are separable, and together they make `_MARGIN_TOLERANCE`
    independent of the columns' units. A sparse X is only centred and scaled, so it stays sparse.
    """
    if (compressed := compress_matrix(fixed)) is not None:
        scaled, transform = _centre_and_scale_sparse(compressed)
        return normalize_rows(scaled), transform
    points, transform = _centre_and_scale(fixed)
    points = normalize_rows(points)
    singular_values, singular_vectors = _compute_right_svd(points)
    is_kept = singular_values > _RANK_TOLERANCE * singular_values[0]
    whitening = singular_vectors[:, is_kept] / singular_values[is_kept]
    return normalize_rows(points @ whitening), transform @ whitening


def _centre_and_scale(fixed: Matrix) -> tuple[Matrix, Matrix]:
    """Return XT and T, for the T that centres and scales the columns of X = `fixed` by medians.

    Medians keep ties exact, and prevent an outlier from compressing the other rows.
    """
    points, transform = np.array(fixed, order="F"), np.eye(fixed.shape[1])
    intercept_index = np.flatnonzero((np.ptp(points, axis=0) == 0) & (points[0] != 0))[:1]
    for index, column in enumerate(points.T):
        if intercept_index.size and index != intercept_index[0]:
            median = np.median(column)
            column -= median
            transform[intercept_index, index] = -median / fixed[0, intercept_index]
        scale = _compute_scale(column)
        column /= scale
        transform[:, index] /= scale
    return points, transform


def _compute_scale(values: Vector) -> float:
    return float(np.median(np.abs(values[values != 0]))) if values.any() else 1.0


def _centre_and_scale_sparse(fixed: SparseMatrix) -> tuple[SparseMatrix, Matrix]:
    """Like `_centre_and_scale`. A column that is mostly zeros already has the median 0."""
    from scipy import sparse

    is_dense, transform = find_dense_columns(fixed), np.zeros((fixed.shape[1],) * 2)
    dense, transform[is_dense, : is_dense.sum()] = _centre_and_scale(np.asarray(fixed[:, is_dense]))
    others = fixed[:, ~is_dense].tocsc()
    scales = np.array([_compute_scale(each) for each in np.split(others.data, others.indptr[1:-1])])
    others.data /= scales.repeat(np.diff(others.indptr))
    transform[~is_dense, is_dense.sum() :] = np.diag(1 / scales)
    return type(fixed)(sparse.hstack([sparse.csr_array(dense), others], format="csr")), transform


def _build_constraints(points: ModelMatrix, signs: Vector) -> ModelMatrix:
    """Return an A such that each separating direction has Ad ≥ 0. Its first rows are the data's.

    Rows of sign 0 are eliminated from a dense matrix. In a sparse one, each bounds d on both sides.
    """
    if isinstance(points, np.ndarray):
        return points @ _compute_null_space(points[signs == 0]) * signs[:, None]
    rows = np.append(np.arange(len(signs)), np.flatnonzero(signs == 0))
    all_signs = np.pad(
        np.where(signs == 0, 1.0, signs), (0, len(rows) - len(signs)), constant_values=-1.0
    )
    return scale_rows(points[rows], all_signs)


def _compute_right_svd(points: ModelMatrix) -> tuple[Vector, Matrix]:
    """Return one singular value for each column, and the right singular vectors as columns."""
    if not (isinstance(points, np.ndarray) or points.nnz == 0):
        points = reduce_rows_by_qr(points)
    _, singular_values, transposed_vectors = np.linalg.svd(np.linalg.qr(points, mode="r"))
    padding = points.shape[1] - len(singular_values)
    return np.pad(singular_values, (0, padding)), transposed_vectors.T


def _compute_null_space(points: ModelMatrix) -> Matrix:
    singular_values, singular_vectors = _compute_right_svd(points)
    # The rounding error of the singular values grows with the largest, and so with the row count.
    tolerance = _MARGIN_TOLERANCE * max(1, singular_values[0] / 100)
    return singular_vectors[:, singular_values <= tolerance]


def _find_separable_rows(points: ModelMatrix) -> Mask:
    """Find the rows a of A = `points` for which some d has a'd > 0 and Ad ≥ 0.

    Rows that one direction separates do not constrain the next, since any multiple of the first
    may be added to it. Each iteration lowers the rank of the remaining rows, so there are few.
    """
    is_separable = np.zeros(len(points), dtype=bool)
    remaining = np.flatnonzero(compute_row_norms(points) > _MARGIN_TOLERANCE)
    while remaining.size:
        has_margin = _maximize_margins(points[remaining]) > _MARGIN_TOLERANCE
        if not has_margin.any():
            break
        is_separable[remaining[has_margin]] = True
        remaining = remaining[~has_margin]
    return is_separable


def _maximize_margins(points: ModelMatrix) -> Vector:
    """Return Ad for the d in [-1, 1]ᵖ that maximizes 1'Ad subject to Ad ≥ 0, with A = `points`.

    The linear program is solved by constraint generation: each iteration adds the rows that the
    previous solution violated most.
    """
    from scipy.optimize import linprog

    cost = -points.sum(axis=0) / np.sqrt(len(points))
    rows_per_iteration = 50 + 4 * points.shape[1]
    active_indices = np.arange(0, len(points), 1 + len(points) // rows_per_iteration)
    keys = points @ np.random.default_rng(0).normal(size=points.shape[1])
    while True:
        constraints = -_CONSTRAINT_SCALE * points[active_indices], np.zeros(len(active_indices))
        result = linprog(cost, *constraints, bounds=(-1, 1), options={"presolve": False})
        if not result.success:
            raise ConvlabError(f"The check for separation failed: {result.message}")
        margins = points @ result.x
        is_violated = margins < -_MARGIN_TOLERANCE / 10
        is_violated[active_indices] = False
        if not is_violated.any():
            return margins
        stride = 1 + is_violated.sum() // _MAX_CONSTRAINT_CANDIDATES
        candidates = np.flatnonzero(is_violated)[::stride]
        candidates = candidates[np.unique(keys[candidates], return_index=True)[1]]  # distinct rows
        order = np.argsort(margins[candidates], kind="stable")
        active_indices = np.concatenate([active_indices, candidates[order[:rows_per_iteration]]])
