"""Minimization over β and the dispersion at a fixed θ, which defines the deviance of that θ.

The exact deviance is convex in β under a log-concave likelihood. The Laplace deviance is not: where
the data leave some random effects poorly determined, its log-determinant can create several minima.
The deviance of θ is then the lowest minimum from a set of starts that depends only on θ and the
data, so that a fit, `Model.deviance` and `check` can agree on it.
"""

import math

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Vector
from convlab.models.likelihood.base import Likelihood, LikelihoodEvaluation
from convlab.models.likelihood.generalized import GeneralizedLikelihood
from convlab.models.likelihood.laplace import LaplaceEvaluation
from convlab.models.multistart import MIN_DEVIANCE_DIFFERENCE, minimize_from_starts
from convlab.optimizers.batch import take_members
from convlab.optimizers.solver import SolverResult, SolverSettings, minimize

_MIN_EFFECT_SD, _MIN_CONDITIONAL_SD = 4.0, 1.0
"""Further starts are tried if the SD of η and some row's conditional SD exceed these. A row's
weight changes little within one unit of η, and the log-determinant is then nearly linear."""
_MIN_RELATIVE_EFFECT_SD, _MIN_RELATIVE_CONDITIONAL_SD = 0.2, 0.25
"""The same limits, relative to η, if η has units. The weights are then singular at η = 0, which
matters only within about four conditional SDs."""
_MAX_RESTARTS, _MAX_WITNESS_HALVINGS = 10, 6


def minimize_at_theta(
    likelihood: Likelihood, theta: Vector, fixef: Vector | None, dispersion: float | None
) -> LikelihoodEvaluation:
    """Evaluate `likelihood` at `theta`, with the parameters that are not given profiled out.

    Parameters
    ----------
    likelihood
        With one response.
    theta
        The covariance parameters.
    fixef, dispersion
        Values to hold fixed, or None. A Gaussian likelihood ignores them.

    Returns
    -------
    LikelihoodEvaluation
        A batch of one. Its value is infinite where the model is not defined.
    """
    if not isinstance(likelihood, GeneralizedLikelihood):
        return likelihood.evaluate(likelihood.convert_to_points(theta))
    point = likelihood.build_points(
        likelihood.random.build_whitened_factor(theta[None]),
        (likelihood.glm.fixef if fixef is None else fixef)[None],
        np.array([likelihood.glm.dispersion if dispersion is None else dispersion], float),
        theta[None],
    )
    start = likelihood.evaluate(point)
    free = likelihood.locate_coordinates(fixef=fixef is None, dispersion=dispersion is None)
    if not (len(free) and math.isfinite(start.value[0])):
        return start
    result = minimize(likelihood, start, SolverSettings(free_indices=free))
    if fixef is None and may_have_several_minima(result.evaluation)[0]:
        return _search_fixed_effects(start, result, free)
    return result.evaluation


def descend_to_profiled_minimum(
    result: SolverResult[LikelihoodEvaluation], settings: SolverSettings
) -> SolverResult[LikelihoodEvaluation]:
    """Continue from a minimum for as long as `minimize_at_theta` finds a lower point at its θ.

    Parameters
    ----------
    result
        The end of a minimization in all parameters, as a batch of one.
    settings
        For any further minimization.

    Returns
    -------
    SolverResult
        `result` itself unless a lower point was found. A well-determined model costs no evaluation.
    """
    for _ in range(_MAX_RESTARTS):
        end, likelihood = result.evaluation, result.evaluation.likelihood
        if not (result.is_converged[0] and may_have_several_minima(end)[0]):
            break
        theta = likelihood.random.extract_theta(end.point)[0]
        profiled = minimize_at_theta(likelihood, theta, None, None)
        if not _is_lower(profiled, end):
            break
        result = minimize(likelihood, profiled, settings)
    return result


def find_witness(
    likelihood: Likelihood, theta: Vector, deviance: float, optimum_theta: Vector
) -> Vector | None:
    """Return a θ whose deviance by `minimize_at_theta` is below that of an estimate.

    Parameters
    ----------
    likelihood
        With one response.
    theta, deviance
        Those of the estimate.
    optimum_theta
        The θ of the lower optimum that minimization reached from the estimate.

    Returns
    -------
    array or None
        `optimum_theta`, unless the starts miss that optimum's β. Then a point between it and
        `theta`, or None if none of those tried is lower.
    """
    likelihood = likelihood.increase_precision()
    for halving_count in range(_MAX_WITNESS_HALVINGS):
        candidate = optimum_theta + (1 - 0.5**halving_count) * (theta - optimum_theta)
        if minimize_at_theta(likelihood, candidate, None, None).value[0] < deviance:
            return candidate
    return None


def _is_lower(first: LikelihoodEvaluation, second: LikelihoodEvaluation) -> bool:
    resolution = MIN_DEVIANCE_DIFFERENCE + 10 * second.value_error[0]
    return bool(first.value[0] < second.value[0] - resolution)


def may_have_several_minima(evaluation: LikelihoodEvaluation) -> Mask:
    """Return whether the Laplace deviance may be non-convex in β near each member."""
    likelihood = evaluation.likelihood
    if likelihood.integration_method != "laplace" or not likelihood.design.fixed_names:
        return np.zeros(len(evaluation), bool)
    assert isinstance(evaluation, LaplaceEvaluation)
    has_units = likelihood.family.link.eta_has_units
    is_wide = evaluation.effect_sd >= (_MIN_RELATIVE_EFFECT_SD if has_units else _MIN_EFFECT_SD)
    if not is_wide.any():
        return is_wide
    variances = likelihood.random.symbolic.compute_quadratic_forms(
        evaluation.likelihood.random_values, evaluation.compute_conditional_covariance()
    )
    eta = evaluation.modes.iterate.eta
    limit = _MIN_RELATIVE_CONDITIONAL_SD * eta if has_units else _MIN_CONDITIONAL_SD
    return is_wide & (variances > limit**2).any(axis=1)


def _search_fixed_effects(
    start: LaplaceEvaluation, first: SolverResult[LaplaceEvaluation], free: Indices
) -> LaplaceEvaluation:
    """Return the lowest of `first`, reached from `start`, and the minima from further starts."""
    best, is_converged = first.evaluation, first.is_converged[0]
    fixef = _build_fixed_starts(start, best)
    points = take_members(best.point, np.zeros(len(fixef), int), 1)
    points.unconstrained[:, : fixef.shape[1]] = fixef
    for candidate in minimize_from_starts(best, points, SolverSettings(free_indices=free)):
        if not is_converged or _is_lower(candidate.evaluation, best):
            best, is_converged = candidate.evaluation, True
    return best


def _build_fixed_starts(start: LaplaceEvaluation, minimum: LaplaceEvaluation) -> Matrix:
    """Return whitened values of β at which to start again.

    The minima differ mainly in the intercept, which decides whether the levels with only successes
    or those with only failures are absorbed by their random effects.
    """
    likelihood, sd = start.likelihood, start.effect_sd[0]
    columns = likelihood.fixed_values
    glm, found = (each.point.unconstrained[0, : len(columns)] for each in (start, minimum))
    # The least-squares coefficients of a constant that equals the SD of η.
    constant = np.full(columns.shape[1], sd * likelihood.glm.eta_unit)
    shift = np.linalg.lstsq(columns @ columns.T, columns @ constant)[0]
    shifted = [found - shift, found + shift, *np.outer([-1, -0.25, 0.25, 1], shift)]
    return np.array([0.15 * sd * glm, -found, *shifted])
