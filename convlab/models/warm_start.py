"""The solver's start: a fixed-point iteration brings Σ to the right order of magnitude."""

from collections.abc import Callable

import numpy as np

from convlab.arrays import Matrix, Tensor
from convlab.covariance.evaluation import SpectralParameters
from convlab.models.likelihood.base import Likelihood, LikelihoodEvaluation
from convlab.models.likelihood.gaussian import is_well_determined
from convlab.models.likelihood.laplace import LaplaceEvaluation
from convlab.models.model import require_finite
from convlab.optimizers.batch import expand_mask, replace_members, select_members, take_members

START_SHRINKAGE_FACTORS = 0.25 ** np.arange(12)
"""Applied in turn to the effects' SDs, until the means are inside the range of the link."""
_RIDGE = 1e-6
"""Added to both score terms, so that Σ is left unchanged along an axis without information."""
_MIN_GROWTH = 0.02
"""No variance shrinks by more than this factor, because a collapsed one could not grow again."""
_REPEAT_GROWTH = 3.0
"""The iteration continues while some variance grows by this factor. Newton steps are better
after."""
_MAX_DF_TRANSFER = 0.9
"""σ² is rescaled only if the levels would take less than this share of its degrees of freedom."""


def prepare_start[E: LikelihoodEvaluation](
    likelihood: Likelihood[E],
    points: SpectralParameters | None,
    callback: Callable[[E], None] | None = None,
) -> E:
    """Evaluate `points`, and apply the fixed-point iteration. `callback` gets every evaluation.

    The default start replaces `points` if that is None, and any point with an infinite deviance.

    Raises
    ------
    ConvlabError
        If the deviance is infinite at the default start too, however small its effects.
    """
    start = likelihood.evaluate(points or likelihood.build_default_start())
    if callback is not None:
        callback(start)
    for factor in START_SHRINKAGE_FACTORS[points is None :]:
        if not (is_infinite := np.isinf(start.value)).any():
            break
        indices = start.response_indices[is_infinite]
        default = take_members(likelihood.build_default_start(), 0 * indices, 1)
        shrunk = default._replace(singular_values=factor * default.singular_values)
        retried = likelihood.evaluate_responses(shrunk, indices)
        if callback is not None:
            callback(retried)
        start = replace_members(start, is_infinite, retried)
    return run_fixed_point_warm_start(likelihood, require_finite(start), callback)


def run_fixed_point_warm_start[E: LikelihoodEvaluation](
    likelihood: Likelihood[E], current: E, callback: Callable[[E], None] | None = None
) -> E:
    """Iterate Σ ← ΛMΛ' with M = T^(-1/2) Q T^(-1/2), for the trace term T and quadratic term Q.

    A fixed point has a zero gradient, and one iteration reaches it if the data determine each
    level's effects exactly. A β that is not profiled out moves too, by at most a unit of its
    coordinates. A member stops when its deviance does not fall. `callback` receives each trial
    evaluation.
    """
    if not likelihood.parametrization.size:
        return current
    is_active = ~current.has_diverged
    while is_active.any():
        active = select_members(current, is_active)
        growth = _compute_growth(active)
        factor = active.point.factor @ _compute_matrix_power(growth, 0.5, _MIN_GROWTH)
        points = likelihood.parametrization.project_point(factor, _score_fixed_effects(active))
        trial = likelihood.evaluate(points, active)
        if callback is not None:
            callback(trial)
        if not (is_lower := trial.value < active.value).any():
            break
        has_moved = expand_mask(is_active, is_lower)
        current = replace_members(current, has_moved, select_members(trial, is_lower))
        is_growing = growth.diagonal(axis1=1, axis2=2).max(axis=1) >= _REPEAT_GROWTH
        is_active = expand_mask(is_active, is_lower & is_growing) & ~current.has_diverged
    return current


def _score_fixed_effects(evaluation: LikelihoodEvaluation) -> Matrix:
    """Return the unconstrained parameters, after a generalized model's β takes a scoring step."""
    unconstrained = evaluation.point.unconstrained
    if not isinstance(evaluation, LaplaceEvaluation):
        return unconstrained
    eigenvalues, eigenvectors = evaluation.marginal_information
    fixed, result = slice(eigenvalues.shape[1]), unconstrained.copy()
    gradient = np.vecmat(evaluation.score_terms.unconstrained[:, fixed], eigenvectors)
    step = np.matvec(eigenvectors, gradient / np.where(eigenvalues > 0, -2 * eigenvalues, np.inf))
    coordinates = np.matvec(evaluation.unconstrained_basis.inverse[:, fixed, fixed], step)
    result[:, fixed] += step / np.maximum(np.linalg.norm(coordinates, axis=1, keepdims=True), 1.0)
    return result


def _compute_growth(evaluation: LikelihoodEvaluation) -> Tensor:
    """Return M, with a correction for a Gaussian model whose effects are well determined.

    The correction makes one iteration exact for balanced groups. It divides M − I by the share of
    the effects' variance that the data resolve. It also allows for the change in σ², to which Σ is
    relative: the residual sum of squares loses what the levels gain.
    """
    pattern, (trace_term, quadratic_term, _) = evaluation.pattern, evaluation.score_terms
    normalizer = _compute_matrix_power(pattern.restrict(trace_term, _RIDGE), -0.5, _RIDGE**2)
    growth = normalizer @ pattern.restrict(quadratic_term, _RIDGE) @ normalizer
    if not evaluation.likelihood.family.is_linear:
        return growth
    if not (is_corrected := is_well_determined(evaluation)).any():
        return growth

    effective_df = trace_term.diagonal(axis1=1, axis2=2)
    between_df = np.maximum(pattern.level_counts - 1, effective_df)
    within_df = evaluation.residual_df + (effective_df - between_df).sum(axis=1)
    transfer = np.vecdot(between_df, growth.diagonal(axis1=1, axis2=2) - 1)
    is_rescaled = np.abs(transfer) < _MAX_DF_TRANSFER * within_df
    ratio = np.divide(within_df, within_df - transfer, np.ones(len(growth)), where=is_rescaled)
    stretch = normalizer * np.sqrt(between_df)[:, None, :]
    change = stretch @ pattern.restrict(growth * ratio[:, None, None], -1.0) @ stretch.mT
    return np.where(is_corrected[:, None, None], pattern.restrict(change, 1.0), growth)


def _compute_matrix_power(matrices: Tensor, power: float, min_eigenvalue: float) -> Tensor:
    """Raise symmetric `matrices` to `power`, after raising their eigenvalues to a minimum."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    powers = np.maximum(eigenvalues, min_eigenvalue) ** power
    return (eigenvectors * powers[:, None, :]) @ eigenvectors.mT
