"""The choice, for each response, between a Laplace fit and one with accurate integration."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convlab.arrays import Mask
from convlab.models.diagnostics.degeneracy import lacks_fixed_information
from convlab.models.diagnostics.findings import MAX_INTEGRATION_ERROR
from convlab.models.diagnostics.separation import find_separation, has_group_separation
from convlab.models.estimate import Estimate
from convlab.models.estimate_batch import EstimateBatch
from convlab.models.guard_starts import build_unbalanced_starts
from convlab.models.integration_error import (
    IntegrationError,
    find_threshold_starts,
    minimize_accurately,
    predict_integration_errors,
)
from convlab.models.likelihood.laplace import LaplaceEvaluation
from convlab.models.multistart import find_distinct_minima, run_multistart
from convlab.models.newton import Newton
from convlab.optimizers.objective import Evaluation
from convlab.optimizers.solver import SolverResult, SolverSettings

MAX_LAPLACE_DISTANCE = 0.2
"""The Laplace fit is kept within this many standard errors of the exact optimum. A bias of that
size changes the coverage of a 95% interval by half a percentage point."""
_MAX_DRAW_COUNT = 80
"""Monte Carlo stops after this many draws, which cost about half as much as an accurate fit. That
fit then decides."""
_MAX_PLAUSIBLE_GROWTH = 30
"""A second minimum whose SDs are this many times the natural scales of an adequate one is spurious:
the approximation breaks down there, and accurate integration would be slow."""


class IntegrationChoice(NamedTuple):
    """The outcome for one response."""

    estimate: Estimate | None
    """What replaces the Laplace estimate, or None if that is adequate."""
    error: IntegrationError | None
    """If the outcome is a Laplace fit, its distance from the exact optimum if that is known."""


def choose_integration(
    estimates: EstimateBatch, newton: Newton, callback: Callable[[Evaluation], None] | None = None
) -> list[IntegrationChoice]:
    """Keep each adequate one of the unguarded Laplace `estimates`, and refit the others accurately.

    The guard of `newton` is applied here, and `callback` receives every trial point.
    """
    settings, errors = SolverSettings(callback=callback), [IntegrationError()] * len(estimates)
    has_no_threshold = [start is None for start in find_threshold_starts(estimates.evaluation)]
    if (is_candidate := estimates.result.is_converged & has_no_threshold).any():
        candidates = estimates.select(is_candidate)
        predicted = predict_integration_errors(candidates, MAX_LAPLACE_DISTANCE, _MAX_DRAW_COUNT)
        for index, error in zip(np.flatnonzero(is_candidate), predicted, strict=True):
            errors[index] = error
    is_adequate = np.array([error.is_below(MAX_LAPLACE_DISTANCE) for error in errors])
    lower = _find_plausible_lower_minima(estimates, is_adequate & newton.guard, settings)
    return [
        IntegrationChoice(None, error)
        if is_adequate[index] and index not in lower
        else _refit_accurately(
            estimates.extract_estimate(index), error, lower.get(index), newton, settings
        )
        for index, error in enumerate(errors)
    ]


def _refit_accurately(
    estimate: Estimate,
    predicted: IntegrationError,
    lower: Estimate | None,
    newton: Newton,
    settings: SolverSettings,
) -> IntegrationChoice:
    """Continue on an accurate criterion from a Laplace `estimate`, and from any `lower` minimum."""
    was_cut_short = estimate.solver_hessian is None and newton.max_steps < Newton.max_steps
    if was_cut_short or _lacks_isolated_optimum(estimate):
        return IntegrationChoice(estimate, None)
    minima = [estimate]
    if lower is not None:
        minima.append(lower)
    elif estimate.solver_hessian and newton.guard:
        minima += _find_unbalanced_minima(estimate, settings)

    settings = SolverSettings(max_steps=newton.max_steps, callback=settings.callback)
    if (
        exact := minimize_accurately(estimate.model.integrate_accurately(), minima, settings)
    ) is None:
        return IntegrationChoice(estimate, None)
    distance = min(exact.distances)
    nearest = minima[exact.distances.index(distance)]
    if nearest.solver_hessian and exact.estimate.solver_hessian and distance < MAX_LAPLACE_DISTANCE:
        # Expectation propagation has an error of its own, which only a prediction bounds.
        is_confirmed = exact.estimate.model.integration_method == "quadrature" or (
            nearest is estimate and predicted.is_below(MAX_INTEGRATION_ERROR)
        )
        return IntegrationChoice(nearest, IntegrationError(distance, 0.0) if is_confirmed else None)
    return IntegrationChoice(exact.estimate, None)


def _find_plausible_lower_minima(
    estimates: EstimateBatch, mask: Mask, settings: SolverSettings
) -> dict[int, Estimate]:
    """Apply the guard to the members in `mask`, ignoring minima at implausible variances."""
    first = estimates.result._replace(is_converged=mask)
    lowest = EstimateBatch(estimates.model, run_multistart(first, settings))
    growth = np.linalg.norm(lowest.evaluation.point.singular_values, axis=1)
    growth /= np.linalg.norm(first.evaluation.natural_scales, axis=1)
    is_lower = (lowest.evaluation.value < first.evaluation.value) & (
        growth <= _MAX_PLAUSIBLE_GROWTH
    )
    return {index: lowest.extract_estimate(index) for index in np.flatnonzero(is_lower).tolist()}


def _find_unbalanced_minima(estimate: Estimate, settings: SolverSettings) -> list[Estimate]:
    """Return the other Laplace minima, higher or lower, that unequal levels give rise to."""
    evaluation, hessian = estimate.evaluation, estimate.solver_hessian
    assert hessian is not None and isinstance(evaluation, LaplaceEvaluation)
    if (starts := build_unbalanced_starts(evaluation)) is None:
        return []
    first = SolverResult(evaluation, hessian, hessian.is_exact)
    results = find_distinct_minima(first, settings, starts.points)
    return [Estimate(estimate.model, r.evaluation, r.hessian) for r in results if r is not first]


def _lacks_isolated_optimum(estimate: Estimate) -> bool:
    """Return whether the data show that no integration method gives an isolated optimum."""
    evaluation, model = estimate.evaluation, estimate.model
    assert isinstance(evaluation, LaplaceEvaluation)
    design, family, observations = model.design, model.family, model.likelihood.observations
    intercepts = [term for term in design.terms if "(Intercept)" in term.columns]
    may_be_separated = estimate.solver_hessian is None or lacks_fixed_information(evaluation)[0]
    return bool(
        (evaluation.has_diverged[0] and not evaluation.has_degenerate_mode[0])
        or any(family.has_single_trial_levels(observations, term.codes) for term in intercepts)
        or has_group_separation(design, family, observations)
        or (may_be_separated and find_separation(design, family, observations))
    )
