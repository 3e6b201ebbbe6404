"""The guard's starts for constrained covariance structures.

A structure fits whichever part of the data's covariance it can. Each part can give a minimum: a
correlation of either sign, a slow drift with ρ near 1, one frequency of a Toeplitz matrix, or the
visits that remain when one has no variance. Where a term explains little, all of these are tried.
Elsewhere the deviance is first evaluated at them, which costs far less than a minimization.
"""

import math
from collections.abc import Iterator

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor
from convlab.covariance.scaled_correlation import ScaledCorrelation
from convlab.models.likelihood.base import LikelihoodEvaluation
from convlab.optimizers.batch import split_range, take_members

_GRID_CORRELATIONS = np.array([-0.95, -0.6, 0.0, 0.55, 0.9, 0.99])
"""Values of the first correlation parameter, as fractions of the bound with their sign."""
_GRID_SCALES = np.array([1.0, 0.4])
"""Multiples of the minimum's SDs. Another correlation usually explains less of the variance."""
_WEAK_GAIN, _WEAK_GAIN_PER_PARAMETER = 25.0, 3.0
"""A term is weak if it lowers the deviance by less than these allow. Both are empirical."""
_MAX_DROPPED_GAP, _DROPPED_CORRELATIONS = 15.0, np.array([-0.99, 0.8])
"""A strong term is started without one of its SDs if that raises the deviance by less than this.
A weak one is always, with each of these correlations."""
_MIN_DROPPED_GAP = 1e-6
"""A smaller increase shows that the SD is zero already."""
_DROPPED_SHARE = 0.01
"""A dropped SD keeps this share of its value, so that Σ still determines the correlations."""
_MAX_RANDOM_STARTS, _MAX_DROPPED_SDS = 12, 12
_LOG_SD_RANGE = math.log(0.2), math.log(2.0)
"""A random start multiplies each SD by a factor whose logarithm is in this range."""


def find_structure_starts(minimum: LikelihoodEvaluation) -> Iterator[tuple[Indices, Tensor]]:
    """Yield members of a batch of minima, with whitened factors in which one block is replaced."""
    factor, correlations, offset = minimum.point.factor, minimum.point.correlations, 0
    for block in minimum.likelihood.parametrization.blocks:
        structure, span = block.structure, block.span
        if not (isinstance(structure, ScaledCorrelation) and structure.is_correlated):
            continue
        assert correlations is not None
        own = correlations[:, offset : (offset := offset + structure.correlation_count)]
        theta = structure.extract_parameters(factor[:, span, span], own)
        factors = _replace_block(
            factor, span, structure, _list_screened_parameters(structure, theta)
        )
        rescaled = _transfer_to_residual(minimum, span)
        factors[:, 0] = rescaled
        increases = _evaluate_factors(minimum, factors) - minimum.value[:, None]
        is_weak = increases[:, 0] < _WEAK_GAIN + _WEAK_GAIN_PER_PARAMETER * theta.shape[1]
        is_start = _screen_starts(structure, theta, increases) & ~is_weak[:, None]
        yield is_start.nonzero()[0], factors[is_start]
        if len(members := np.flatnonzero(is_weak)):
            starts = _list_weak_parameters(structure, theta[members])
            factors = _replace_block(rescaled[members], span, structure, starts)
            yield members.repeat(starts.shape[1]), np.concatenate(factors)


def _transfer_to_residual(minimum: LikelihoodEvaluation, span: slice) -> Tensor:
    """Return factors whose block `span` is zero. A zero residual variance takes over its variance.

    The other blocks are relative to the residual SD, so they would otherwise remain on the plateau.
    """
    factor = minimum.point.factor
    factor[:, span, span] = 0.0
    is_transferred = minimum.is_on_plateau & minimum.likelihood.family.is_linear
    variances = np.square(minimum.point.singular_values[:, span]).mean(axis=1)
    return factor / np.sqrt(1 + is_transferred * variances)[:, None, None]


def _replace_block(
    factor: Tensor, span: slice, structure: ScaledCorrelation, theta: Tensor
) -> Tensor:
    """Return (B, starts, k, k) copies of `factor`, whose block `span` is given by `theta`."""
    factors = factor[:, None].repeat(theta.shape[1], axis=1)
    factors[:, :, span, span] = structure.build_factor(theta)
    return factors


def _evaluate_factors(minimum: LikelihoodEvaluation, factors: Tensor) -> Matrix:
    """Return the (B, starts) deviances, with the other parameters of `minimum`."""
    likelihood, flat = minimum.likelihood, np.concatenate(factors)
    values = np.empty(len(flat))
    for chunk in split_range(len(flat), likelihood.max_batch_size):
        warm_start = take_members(minimum, chunk // factors.shape[1], len(minimum))
        points = likelihood.parametrization.build_point(flat[chunk], warm_start.point.unconstrained)
        indices = warm_start.response_indices
        values[chunk] = likelihood.evaluate_responses(points, indices, warm_start).value
    return values.reshape(factors.shape[:2])


def _scale_to_bounds(structure: ScaledCorrelation, fractions: np.ndarray) -> np.ndarray:
    """Return values of the first correlation parameter, for `fractions` of its bounds."""
    return fractions * np.where(fractions > 0, 1.0, -structure.correlation.lower_bounds[0])


def _drop_sds(structure: ScaledCorrelation, theta: Matrix) -> Tensor:
    """Return (B, starts, parameters) copies of `theta`, each with one of its least SDs dropped."""
    count = 0 if structure.is_homogeneous else min(structure.sd_count, _MAX_DROPPED_SDS)
    dropped = np.argsort(theta[:, : structure.sd_count], axis=1)[:, :count, None]
    return theta[:, None] * np.where(dropped == np.arange(theta.shape[1]), _DROPPED_SHARE, 1.0)


def _list_screened_parameters(structure: ScaledCorrelation, theta: Matrix) -> Tensor:
    """Return θ for Σ = 0, for a grid of correlations by scales, and for each SD dropped."""
    grid = np.zeros((len(theta), len(_GRID_CORRELATIONS), len(_GRID_SCALES), theta.shape[1]))
    count = structure.sd_count
    grid[..., :count] = theta[:, None, None, :count] * _GRID_SCALES[:, None]
    grid[..., count] = _scale_to_bounds(structure, _GRID_CORRELATIONS)[:, None]
    points = grid.reshape(len(theta), -1, theta.shape[1])
    return np.hstack([0 * theta[:, None], points, _drop_sds(structure, theta)])


def _screen_starts(structure: ScaledCorrelation, theta: Matrix, increases: Matrix) -> Mask:
    """Select the grid's valleys other than that of `theta`, and the cheaply dropped SDs."""
    shape = len(theta), len(_GRID_CORRELATIONS), len(_GRID_SCALES)
    span = slice(1, 1 + shape[1] * shape[2])
    grid = increases[:, span].reshape(shape)
    profile = np.full((shape[0], shape[1] + 2), np.inf)
    profile[:, 1:-1] = grid.min(axis=2)
    is_valley = profile[:, 1:-1] < np.minimum(profile[:, :-2], profile[:, 2:])
    values = _scale_to_bounds(structure, _GRID_CORRELATIONS)
    above = np.searchsorted(values, theta[:, structure.sd_count])[:, None]
    is_valley &= np.abs(above - 0.5 - np.arange(shape[1])) > 1
    is_start = (increases < _MAX_DROPPED_GAP) & (np.abs(increases) > _MIN_DROPPED_GAP)
    is_lowest = grid == profile[:, 1:-1, None]
    is_start[:, span] = (is_valley[..., None] & is_lowest).reshape(len(theta), -1)
    return is_start


def _list_weak_parameters(structure: ScaledCorrelation, theta: Matrix) -> Tensor:
    """Return (B, starts, parameters) values of θ whose effects are about as large as the noise."""
    correlation, count, size = structure.correlation, structure.sd_count, theta.shape[1]
    fixed = np.zeros((len(_GRID_CORRELATIONS), size))
    fixed[:, :count], fixed[:, count] = 1.0, _scale_to_bounds(structure, _GRID_CORRELATIONS)
    rng, random_count = np.random.default_rng(0), min(2 * (size - 2), _MAX_RANDOM_STARTS)
    sds = np.exp(rng.uniform(*_LOG_SD_RANGE, (random_count, count)))
    bounds = correlation.lower_bounds, correlation.upper_bounds
    random = np.hstack([sds, rng.uniform(*bounds, (random_count, size - count))])
    shared = np.vstack([fixed, random])
    shared[:, :count] *= 0.7 / structure.size**0.5
    starts = [np.broadcast_to(shared, (len(theta), *shared.shape))]
    for value in _scale_to_bounds(structure, _DROPPED_CORRELATIONS):
        starts.append(dropped := _drop_sds(structure, theta))
        dropped[..., count], dropped[..., count + 1 :] = value, 0.0
    return np.hstack(starts)
