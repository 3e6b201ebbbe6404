"""Moment estimates of a residual covariance, from which the solver starts."""

import numpy as np

from convlab.arrays import Indices, Vector
from convlab.covariance.correlation import CompoundSymmetry, GeneralCorrelation
from convlab.covariance.residual import ResidualStructure

_MAX_START_CORRELATION = 0.995
"""The start keeps this fraction of the range inside each bound."""
_MIN_EIGENVALUE, _MIN_VARIANCE_RATIO = 0.02, 1e-4
"""Correlations from different subsets of the subjects need not form a valid matrix, so their
eigenvalues are raised to the first number. No variance is below the second times the largest."""
_SHARE_BESIDE_EFFECTS = 0.5
"""Random effects are assumed to explain the rest of each correlation."""


def estimate_residual_parameters(
    structure: ResidualStructure, residuals: Vector, has_effects: bool
) -> Vector:
    """Return the parameters of `structure` that suit the least-squares `residuals`."""
    term, correlation = structure.term, structure.correlation
    indices = structure.locate_sds(term.codes)
    variances = np.bincount(indices, residuals**2) / np.bincount(indices)
    sds = np.sqrt(np.maximum(variances / variances.max(), _MIN_VARIANCE_RATIO))
    if not structure.is_correlated:
        return sds
    scores = residuals / (sds[indices] * variances.max() ** 0.5)
    share = _SHARE_BESIDE_EFFECTS if has_effects else 1.0
    if isinstance(correlation, CompoundSymmetry):
        own = np.array([share * _correlate_pairs(term.group_codes, scores)])
    elif correlation.parameter_count == 1:
        own = np.array([share * _correlate_neighbours(structure, scores)])
    else:
        positions = term.codes if term.positions is None else term.positions[term.codes]
        own = correlation.extract_parameters(_correlate_levels(structure, scores, positions, share))
    limits = correlation.lower_bounds, correlation.upper_bounds
    return np.append(sds, np.clip(own, *(_MAX_START_CORRELATION * each for each in limits)))


def _correlate_pairs(group_codes: Indices, scores: Vector) -> float:
    """Return the correlation of any two `scores` of a group."""
    sizes, sums, squares = (np.bincount(group_codes, each) for each in (None, scores, scores**2))
    return float((sums @ sums - squares.sum()) / max((sizes - 1) @ squares, 1e-300))


def _correlate_neighbours(structure: ResidualStructure, scores: Vector) -> float:
    """Return the correlation of the successive `scores` of a group, converted to a lag of 1."""
    term = structure.term
    earlier, later = term.order[:-1], term.order[1:]
    is_pair, gap = term.group_codes[earlier] == term.group_codes[later], 1
    if term.positions is not None:
        gaps = np.diff(term.positions[term.codes[term.order]])
        gap = gaps[is_pair].min()
        is_pair &= gaps == gap
    first, second = scores[earlier[is_pair]], scores[later[is_pair]]
    estimate = 2 * (first @ second) / max(first @ first + second @ second, 1e-300)
    return float(np.copysign(abs(estimate) ** (1 / gap), estimate))


def _correlate_levels(
    structure: ResidualStructure, scores: Vector, positions: np.ndarray, share: float
) -> np.ndarray:
    """Return a regular correlation matrix for the `scores` at each two `positions`."""
    codes, size = structure.term.group_codes, structure.correlation.size
    # Only lags matter to a stationary correlation, so each group's first position can be 0.
    if not isinstance(structure.correlation, GeneralCorrelation):
        first = np.full(codes.max() + 1, positions.max())
        np.minimum.at(first, codes, positions)
        positions = positions - first[codes]
    table, is_present = np.zeros((2, codes.max() + 1, size))
    table[codes, positions], is_present[codes, positions] = scores, 1.0
    squares = (table**2).T @ is_present
    matrix = share * (table.T @ table) / np.sqrt(np.maximum(squares * squares.T, 1e-300))
    np.fill_diagonal(matrix, 1.0)
    return (
        matrix + (ridge := max(_MIN_EIGENVALUE - np.linalg.eigvalsh(matrix)[0], 0)) * np.eye(size)
    ) / (1 + ridge)
