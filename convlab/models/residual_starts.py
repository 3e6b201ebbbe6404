"""Further starts for a model with a residual covariance.

Its deviance can have a minimum for each sign of ρ, and one in which ρ near 1 takes the place of a
random intercept. A grid in ρ and in the size of the random effects finds those. With few rows for
each parameter, minima also differ in which variances are small, and those need random starts.
"""

import numpy as np

from convlab.arrays import Indices, Mask, Matrix
from convlab.covariance.evaluation import ZERO_SINGULAR_VALUE, SpectralParameters
from convlab.covariance.residual import ResidualStructure
from convlab.models.likelihood.residual.correlation_scan import GRID_ANGLES
from convlab.models.likelihood.residual.likelihood import ResidualEvaluation, ResidualLikelihood
from convlab.models.variance_scan import find_local_minima
from convlab.optimizers.batch import concatenate_batches, split_range, take_members

_FINE_GRID = GRID_ANGLES, np.array([ZERO_SINGULAR_VALUE, 0.15, 0.4, 1.0, 3.0, 12.0])
_COARSE_GRID = np.arcsin([-0.6, 0.2, 0.7, 0.97]), np.array([ZERO_SINGULAR_VALUE, 1.0])
"""The unconstrained values of the first correlation parameter, and the SDs of the random effects as
multiples of their natural scales."""
_MIN_FINE_GRID_BATCH = 10
"""The fine grid is used where a batch holds this many points, which makes it cheap."""
_MAX_START_EXCESS = 12.0
"""A minimum of the grid is a start if its deviance is within this of the known minimum."""
_SAFE_DF_WITHOUT_EFFECTS, _SAFE_DF, _SAFE_DF_ON_BOUNDARY = 4.0, 15.0, 60.0
"""Random starts are added below this many residual degrees of freedom for each parameter: without
random terms, with them, and on the boundary. In simulations, second minima had less than 11."""
_RANDOM_START_COUNT = 12
_SMALL_SD, _LARGE_CORRELATION, _MAX_SMALL_LEVELS = 0.03, 0.7, 12
"""Beside random effects, any one level's variance can vanish. Each of the first levels gets a start
with this SD, once without a correlation and once with this one."""
_MIN_RANDOM_SD, _MAX_RANDOM_SINE = 0.15, 0.95
"""The least SD of a random start, and the range of its correlations as a fraction of their own."""


def choose_residual_starts(
    minimum: ResidualEvaluation,
) -> tuple[Indices, SpectralParameters] | None:
    """Return starts for a batch of minima, and before them the member that each belongs to."""
    likelihood, parts = minimum.likelihood, [_scan_grid(minimum)] if _needs_grid(minimum) else []
    if len(weak := np.flatnonzero(_is_weakly_determined(minimum))):
        values = _draw_unconstrained(likelihood, _RANDOM_START_COUNT)
        multiples = np.resize([0.1, 1.0, 0.5, 3.0], len(values))
        if likelihood.random.terms and likelihood.structure.sd_count > 1:
            values = np.vstack([values, _list_small_variances(likelihood.structure)])
            multiples = np.append(multiples, np.ones(len(values) - len(multiples)))
        members, multiples = weak.repeat(len(values)), np.tile(multiples, len(weak))[:, None]
        points = take_members(minimum.point, members, len(minimum))
        points = points._replace(singular_values=multiples * minimum.natural_scales[members])
        parts.append((members, _project(likelihood, points, np.tile(values, (len(weak), 1)))))
    return concatenate_batches(parts) if any(len(members) for members, _ in parts) else None


def _needs_grid(minimum: ResidualEvaluation) -> bool:
    """Return whether the grid has an axis, and the start's scan has not already covered it."""
    likelihood = minimum.likelihood
    if likelihood.responses is None and (scan := likelihood.correlation_scan):
        return bool((minimum.value > scan.unimodal_minimum + minimum.value_error).any())
    return bool(likelihood.random.terms) or likelihood.structure.correlation.parameter_count == 1


def _is_weakly_determined(minimum: ResidualEvaluation) -> Mask:
    """Return whether each member may have a minimum that the grid cannot reach."""
    likelihood = minimum.likelihood
    df_per_parameter = likelihood.df / (len(likelihood.parameter_names) + 1)
    is_scanned = likelihood.structure.parameter_count <= 2 and likelihood.parametrization.size <= 1
    if (
        is_scanned and likelihood.structure.sd_count == 1
    ) or df_per_parameter >= _SAFE_DF_ON_BOUNDARY:
        return np.zeros(len(minimum), bool)
    if df_per_parameter < (_SAFE_DF if likelihood.random.terms else _SAFE_DF_WITHOUT_EFFECTS):
        return np.ones(len(minimum), bool)
    return np.array([bool(each) for each in likelihood.parametrization.describe_boundary(minimum)])


def randomize_residual(
    likelihood: ResidualLikelihood, points: SpectralParameters
) -> SpectralParameters:
    """Return `points` with residual covariances that are random, but the same in every run."""
    return points._replace(unconstrained=_draw_unconstrained(likelihood, len(points.unconstrained)))


def _draw_unconstrained(likelihood: ResidualLikelihood, count: int) -> Matrix:
    structure, rng = likelihood.structure, np.random.default_rng(0)
    sds = _MIN_RANDOM_SD ** (1 - rng.random((count, structure.sd_count)))
    sines = rng.uniform(-1, 1, (count, structure.correlation.parameter_count))
    sines[:, :1] = rng.permutation(np.linspace(-1, 1, count))[:, None]
    # Many large partial correlations together would make the matrix nearly singular.
    sines[:, 1:] /= max(sines.shape[1] - 1, 1) ** 0.25
    roots = (sds / sds.max(axis=1, keepdims=True)) ** (0.5 if structure.is_correlated else 1)
    return np.hstack([roots, np.arcsin(_MAX_RANDOM_SINE * sines)])


def _list_small_variances(structure: ResidualStructure) -> Matrix:
    """Return unconstrained values in which one level's SD is small, for each level in turn."""
    count = min(structure.sd_count, _MAX_SMALL_LEVELS)
    parameters = np.tile(structure.is_sd.astype(float), (count, 1))
    parameters[np.arange(count), np.arange(count)] = _SMALL_SD
    if not structure.is_correlated:
        return structure.unconstrain(parameters)
    correlated = parameters.copy()
    correlated[:, structure.sd_count] = _LARGE_CORRELATION
    return structure.unconstrain(np.vstack([parameters, correlated]))


def _project(
    likelihood: ResidualLikelihood, points: SpectralParameters, unconstrained: Matrix
) -> SpectralParameters:
    """Return `points`, whose singular values were changed, within their structures."""
    if not likelihood.parametrization.is_constrained:
        return points._replace(unconstrained=unconstrained)
    return likelihood.parametrization.project_point(points.factor, unconstrained)


def _scan_grid(minimum: ResidualEvaluation) -> tuple[Indices, SpectralParameters]:
    """Return the other local minima of a grid that passes through each member of `minimum`."""
    likelihood, point, count = minimum.likelihood, minimum.point, len(minimum)
    structure, members = likelihood.structure, np.arange(count)
    is_fine = likelihood.max_batch_size >= _MIN_FINE_GRID_BATCH
    angles, multiples = _FINE_GRID if is_fine else _COARSE_GRID
    # Each axis passes through the minimum, which replaces the nearest of its values.
    unconstrained, own_angle = point.unconstrained[:, None], np.zeros(count, int)
    if structure.correlation.parameter_count == 1:
        own_angle = np.abs(np.arcsin(np.sin(unconstrained[:, :, -1])) - angles).argmin(axis=1)
        unconstrained = unconstrained.repeat(len(angles), axis=1)
        unconstrained[:, :, -1] = angles
        unconstrained[members, own_angle] = point.unconstrained
    singular_values, own_multiple = point.singular_values[:, None], np.zeros(count, int)
    if likelihood.random.terms:
        ratios = (point.singular_values / minimum.natural_scales).max(axis=1, keepdims=True)
        own_multiple = np.abs(ratios - multiples).argmin(axis=1)
        singular_values = multiples[:, None] * minimum.natural_scales[:, None]
        singular_values[members, own_multiple] = point.singular_values

    shape = count, unconstrained.shape[1], singular_values.shape[1]
    owners, i, j = np.indices(shape).reshape(3, -1)
    points = take_members(point, owners, count)._replace(singular_values=singular_values[owners, j])
    points = _project(likelihood, points, unconstrained[owners, i])
    is_other, values = (i != own_angle[owners]) | (j != own_multiple[owners]), minimum.value[owners]
    indices = np.flatnonzero(is_other)
    for chunk in split_range(len(indices), likelihood.max_batch_size):
        own = take_members(points, indices[chunk], len(owners))
        responses = minimum.response_indices[owners[indices[chunk]]]
        values[indices[chunk]] = likelihood.evaluate_responses(own, responses).value
    is_lowest = find_local_minima(values.reshape(shape)).ravel()
    (starts,) = np.nonzero(
        is_other & is_lowest & (values < minimum.value[owners] + _MAX_START_EXCESS)
    )
    return owners[starts], take_members(points, starts, len(owners))
