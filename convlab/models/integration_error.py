"""The distance of an optimum from that of the exact likelihood, in standard errors.

It is √(exact deviance at the optimum − minimum of the exact deviance). `predict_integration_errors`
estimates it from the exact gradient, at a fraction of the cost of a fit. `minimize_accurately`
finds the exact minimum itself.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from convlab.arrays import Mask, Matrix, Tensor, Vector
from convlab.covariance.evaluation import SpectralParameters
from convlab.models.estimate import Estimate
from convlab.models.estimate_batch import EstimateBatch, SingleEstimate
from convlab.models.likelihood.accurate import (
    AccurateLikelihood,
    build_accurate_likelihood,
    convert_to_laplace,
)
from convlab.models.likelihood.base import LikelihoodEvaluation
from convlab.models.likelihood.expectation_propagation.likelihood import (
    ExpectationPropagationLikelihood,
)
from convlab.models.likelihood.laplace import LaplaceEvaluation, LaplaceLikelihood
from convlab.models.model import Model
from convlab.models.multistart import MIN_DEVIANCE_DIFFERENCE
from convlab.optimizers.batch import select_members, take_members
from convlab.optimizers.quasi_newton import HessianApproximation
from convlab.optimizers.solver import SolverSettings, minimize
from convlab.optimizers.trust_region import (
    build_quadratic_model,
    compute_newton_decrease,
    solve_subproblem,
)

_PREDICTION_ERROR = 0.1
"""The relative error of a predicted distance, which uses the Hessian of the approximation and
assumes that the deviance is quadratic. It covered nine tenths of simulated fits to small clusters,
where it is largest."""
_VERIFIED_ERROR_COEFFICIENTS = 0.25, 2.0
"""After `_verify_prediction` that error is ar + br², where r is the length of a second Newton step
relative to the first. It covered all of 300 simulated fits."""
_MIN_UNCERTAINTY_SHARE = 0.25
"""A gradient is not refined once its error is below this fraction of the prediction's own."""
_MAX_PLAUSIBLE_SD = 10.0
"""With binary data, a Laplace minimum at a larger SD of η is spurious."""
_MAX_COMPETITIVE_GAP = 4.0
"""A further start is minimized from only if its deviance is within this of the best minimum."""
_MAX_THRESHOLD_GAP, _THRESHOLD_START_SD = 20.0, 4.0
"""If the deviance tends to within this gap of a minimum as an SD diverges, it may have another
minimum on the way, which is sought from this SD. The largest gap seen with a lower one was 12.5."""


class IntegrationError(NamedTuple):
    """A distance from the optimum of the exact likelihood, and a bound on its own error.

    Both are in standard errors, as floats or as arrays for a batch. The distance is NaN if it
    could not be measured.
    """

    distance: Any = math.nan
    uncertainty: Any = math.inf

    def is_below(self, limit: float) -> Any:
        """Return whether a predicted distance is certainly below `limit`."""
        return self.distance + self.uncertainty < limit

    def is_above(self, limit: float) -> Any:
        """Return whether a predicted distance is certainly above `limit`, or is infinite."""
        return self.distance - self.uncertainty > limit


class AccurateMinimum(NamedTuple):
    """The result of `minimize_accurately`."""

    estimate: Estimate
    """The lowest point reached. It has a `solver_hessian` only if it is a confirmed minimum."""
    distances: list[float]
    """The distance of each start from that point. It is infinite where there is no deviance."""


def _is_spurious(evaluation: LikelihoodEvaluation) -> Mask:
    """Return whether a Laplace estimate is too extreme to be worth integrating accurately.

    A single scalar effect is cheap to integrate at any SD, so it is never dismissed.
    """
    assert isinstance(evaluation, LaplaceEvaluation)
    likelihood, family = evaluation.likelihood, evaluation.likelihood.family
    is_tested = likelihood.integration_method == "laplace" and len(likelihood.random.whitening) > 1
    if not (is_tested and family.mean_is_probability):
        return np.zeros(len(evaluation), bool)
    is_binary = np.abs(family.compute_separation_signs(evaluation.observations)).mean(axis=-1) > 0.5
    return (evaluation.effect_sd > _MAX_PLAUSIBLE_SD) & is_binary


def find_threshold_starts(optima: LikelihoodEvaluation) -> list[SpectralParameters | None]:
    """Return a start at a large SD for each member whose exact deviance may be lower there."""
    likelihood = optima.likelihood
    assert isinstance(likelihood, LaplaceLikelihood)
    fits = (likelihood.threshold_fits[index] for index in optima.response_indices.tolist())
    return [
        None
        if fit is None or fit.deviance > deviance + _MAX_THRESHOLD_GAP
        else likelihood.build_threshold_start(fit, _THRESHOLD_START_SD)
        for fit, deviance in zip(fits, optima.value.tolist(), strict=True)
    ]


@np.errstate(invalid="ignore", divide="ignore")
def predict_integration_errors(
    optima: EstimateBatch, limit: float, max_draw_count: float = math.inf
) -> list[IntegrationError]:
    """Predict the distance of each of `optima` by one Newton step with the exact gradient.

    The gradient is computed with increasing accuracy, until the distance is clearly on one side of
    `limit`, or Monte Carlo has made `max_draw_count` draws. The distance is infinite if the exact
    deviance has a direction of negative curvature.
    """
    evaluation, likelihood = optima.evaluation, optima.evaluation.likelihood
    assert isinstance(evaluation, LaplaceEvaluation) and isinstance(likelihood, LaplaceLikelihood)
    accurate: AccurateLikelihood
    laplace: LaplaceLikelihood
    if isinstance(likelihood, ExpectationPropagationLikelihood):
        accurate = laplace = likelihood
    else:
        accurate = build_accurate_likelihood(laplace := convert_to_laplace(likelihood))
    if likelihood.responses is not None and not accurate.can_estimate_batches:
        singles = (SingleEstimate(optima.extract_estimate(each)) for each in range(len(optima)))
        return [predict_integration_errors(each, limit, max_draw_count)[0] for each in singles]

    is_pending = ~_is_spurious(evaluation)
    errors = IntegrationError(np.where(is_pending, np.nan, np.inf), np.where(is_pending, np.inf, 0))
    reference, hessians = evaluation, optima.result.hessian.matrix
    if laplace is not likelihood:
        reference = laplace.evaluate(evaluation.point, evaluation)
        is_pending &= np.isfinite(reference.value)
    # Each member is verified at most once, and its result applies to the later stages too.
    is_verifiable = np.full(len(optima), reference is evaluation and accurate is not likelihood)
    factors, relative_errors = np.ones(len(optima)), np.full(len(optima), np.nan)
    stages = accurate.estimate_exact_gradients(reference, is_pending) if is_pending.any() else ()
    deterministic = None
    for estimates in stages:
        _, members, gradient, error, draw_count = estimates
        deterministic = deterministic if draw_count else estimates
        start, hessian = take_members((evaluation, hessians), members, len(optima))
        if reference is not evaluation:
            source = take_members(reference, members, len(optima))
            transport = likelihood.parametrization.build_transport(source, start)
            gradient, error = np.matvec(transport, [gradient, error])
        distance, uncertainty, relative_error = _predict_distances(start, hessian, gradient, error)
        margin = relative_error * np.where(np.isfinite(distance), distance, 0.0)
        is_borderline = (uncertainty < margin) & (np.abs(distance - limit) < margin + uncertainty)
        is_borderline &= is_verifiable[members]
        if deterministic and is_borderline.any():
            indices = members[is_borderline]
            borderline = start, hessian, gradient, deterministic.gradient
            factors[indices], relative_errors[indices] = _verify_prediction(
                accurate, deterministic.stage, *select_members(borderline, is_borderline)
            )
            is_verifiable[indices] = False
        is_verified = np.isfinite(relative_errors[members] * distance)
        margin = np.where(is_verified, relative_errors[members] * distance, margin)
        errors.distance[members], errors.uncertainty[members] = (
            factors[members] * distance,
            uncertainty + margin,
        )
        # A more accurate gradient would not reduce the margin.
        is_pending[members] &= ~(uncertainty < _MIN_UNCERTAINTY_SHARE * margin)
        is_pending &= ~(errors.is_below(limit) | errors.is_above(limit))
        if not is_pending.any() or draw_count >= max_draw_count:
            break
    return list(
        map(IntegrationError, errors.distance.tolist(), errors.uncertainty.tolist(), strict=True)
    )


def _predict_distances(
    start: LaplaceEvaluation, hessian: Tensor, gradient: Matrix, error: Matrix
) -> tuple[Vector, Vector, Vector]:
    """Return the lengths, in standard errors, of the Newton steps for `gradient` and `error`.

    The third result is the relative error of the first. Near a boundary the gradient changes the
    curvature in steps, and the prediction is uncertain by as much as that changes it.
    """
    model, error_model, own_model = (
        build_quadratic_model(start.parametrization, each, hessian)
        for each in (start.replace_gradient(gradient), start.replace_gradient(error), start)
    )
    distance, own_distance, uncertainty = (
        np.sqrt(compute_newton_decrease(each))
        for each in (
            model,
            own_model._replace(gradient=model.gradient),
            own_model._replace(gradient=error_model.gradient),
        )
    )
    return distance, uncertainty, np.fmax(1 - own_distance / distance, _PREDICTION_ERROR)


def _verify_prediction(
    accurate: AccurateLikelihood,
    stage: int,
    start: LaplaceEvaluation,
    hessian: Tensor,
    gradient: Matrix,
    stage_gradient: Matrix,
) -> tuple[Vector, Vector]:
    """Take the Newton step for the exact `gradient`, and measure the decrease along it.

    The exact deviance is the Laplace deviance, which is evaluated, plus a small remainder, which is
    integrated by the trapezoid rule. The change in the exact gradient is that of the deterministic
    `stage`, which gave `stage_gradient` at `start`.

    Returns the verified distance and its error, both as multiples of the predicted distance.
    They are 1 and NaN where `stage` fails at the end of the step.
    """
    parametrization = start.parametrization
    factors, relative_errors = np.ones(len(start)), np.full(len(start), np.nan)
    model = build_quadratic_model(parametrization, start.replace_gradient(gradient), hessian)
    step = solve_subproblem(model, np.ones(len(start))).vector
    end = start.likelihood.evaluate(parametrization.apply_step(start, step), start)
    is_finite = np.isfinite(end.value)
    stages = accurate.estimate_exact_gradients(end, is_finite, stage) if is_finite.any() else ()
    if (estimates := next(iter(stages), None)) is None or estimates.stage != stage:
        return factors, relative_errors
    start, end, hessian, gradient, stage_gradient, model = take_members(
        (start, end, hessian, gradient, stage_gradient, model), estimates.members, len(start)
    )
    transport = parametrization.build_transport(start, end)
    end_gradient = estimates.gradient + np.matvec(transport, gradient - stage_gradient)
    forward = parametrization.compute_displacement(start, end)
    backward = parametrization.compute_displacement(end, start)
    decrease = start.value - end.value - np.vecdot(gradient - start.gradient, forward) / 2
    decrease += np.vecdot(end_gradient - end.gradient, backward) / 2
    remaining = compute_newton_decrease(
        build_quadratic_model(
            parametrization, end.replace_gradient(end_gradient), transport @ hessian @ transport.mT
        )
    )
    predicted = compute_newton_decrease(model)
    is_convex, step_ratios = np.isfinite(remaining), np.sqrt(remaining / predicted)
    measured = np.sqrt(np.maximum(decrease + remaining, 0.0) / predicted)
    factors[estimates.members] = np.where(is_convex, measured, 1.0)
    linear, quadratic = _VERIFIED_ERROR_COEFFICIENTS
    errors = step_ratios * (linear + quadratic * step_ratios)
    relative_errors[estimates.members] = np.fmin(errors, 1.0)
    return factors, relative_errors


def minimize_accurately(
    model: Model, starts: Sequence[Estimate], settings: SolverSettings | None = None
) -> AccurateMinimum | None:
    """Minimize the deviance of the accurate `model`, from `starts` that share its design.

    The default start is a candidate too, because the Laplace deviance has spurious minima at huge
    variances, where the exact one is nearly flat. Returns None if no candidate has a finite
    deviance.
    """
    likelihood, settings = model.likelihood, settings or SolverSettings()
    candidates: list[tuple[LikelihoodEvaluation, Estimate | None]] = []
    values = [math.inf] * len(starts)
    for index, start in enumerate(starts):
        if not _is_spurious(start.evaluation)[0]:
            evaluation = likelihood.evaluate(start.evaluation.point, start.evaluation)
            candidates.append((evaluation, start))
            values[index] = float(evaluation.value[0])
    candidates.append((likelihood.evaluate(likelihood.build_default_start()), None))
    best: Estimate | None = None
    for candidate, source in sorted(candidates, key=lambda each: each[0].value[0]):
        if (
            best
            and best.solver_hessian
            and candidate.value[0] > best.deviance + _MAX_COMPETITIVE_GAP
        ):
            break
        best = _improve_estimate(model, best, candidate, settings, source)
    if best is None:
        return None
    if best.solver_hessian and (point := find_threshold_starts(best.evaluation)[0]):
        other = _improve_estimate(model, best, likelihood.evaluate(point), settings)
        best = other if other and other.solver_hessian else best
    return AccurateMinimum(best, [math.sqrt(max(value - best.deviance, 0.0)) for value in values])


def _improve_estimate(
    model: Model,
    best: Estimate | None,
    start: LikelihoodEvaluation,
    settings: SolverSettings,
    source: Estimate | None = None,
) -> Estimate | None:
    """Minimize from `start`, and return the result if it is lower than `best`.

    If `start` is at an approximation's minimum `source`, that Hessian is the first estimate.
    """
    if not math.isfinite(start.value[0]):
        return best
    limit = math.inf if best is None else best.deviance
    if best is not None and best.solver_hessian:
        limit -= MIN_DEVIANCE_DIFFERENCE + best.deviance_error
        settings = replace(settings, confirm_below=limit)
    hessian = None
    if source is not None and (known := source.solver_hessian):
        transport = start.parametrization.build_transport(source.evaluation, start)
        matrix, base = transport @ np.array([known.matrix, known.base]) @ transport.mT
        hessian = HessianApproximation.from_matrix(matrix, np.inf, base)
    end, hessian, is_converged = minimize(model.likelihood, start, settings, hessian)
    return (
        Estimate(model, end, hessian if is_converged[0] else None) if end.value[0] < limit else best
    )
