"""The convergence verdict: minimize from an estimate, and measure the decrease.

Near an interior optimum a deviance is (x − x̂)'H(x − x̂)/2 above its minimum, and the covariance of
the estimates is 2H⁻¹. So the square root of the *gap* to the minimum is a distance in standard
errors, whatever the parametrization.
"""

import math
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from convlab.arrays import Mask, Vector
from convlab.convergence.degeneracy import DegeneracyAnalysis
from convlab.errors import ConvlabError
from convlab.optimizers.batch import choose_members, expand_mask, replace_members, select_members
from convlab.optimizers.hessian import compute_hessian
from convlab.optimizers.objective import Evaluation, Objective, QuadraticModel
from convlab.optimizers.quasi_newton import HessianApproximation
from convlab.optimizers.solver import (
    FUNCTION_TOLERANCE,
    SolverResult,
    SolverSettings,
    compute_function_tolerance,
    minimize,
)
from convlab.optimizers.trust_region import build_quadratic_model, compute_newton_decrease

type Status = Literal["converged", "boundary", "not_converged", "unidentified", "no_optimum"]

TOLERANCE = 0.01
"""The default largest distance, in standard errors, that counts as converged."""
_INITIAL_RADIUS = 0.25
"""Short first steps keep the minimization in the basin of the estimate."""
_MAX_LOCATION_ERROR = 1.0
"""With a rounding error of more standard errors than this, no point can be called a minimum."""
_MAX_FLAT_CURVATURE, _PROBE_LENGTHS = 0.2, (0.3, -0.3)
"""A curvature below the first counts as flat: the margin for a Hessian's error can be as large. The
probes stay within the range in which a regular objective is quadratic."""
_RESOLVABLE_GAP_FACTOR = 20
"""A difference of two values is trusted if it is this many times the error bound of one."""


class Assessment(NamedTuple):
    """The verdict on one estimate.

    Attributes
    ----------
    status
        The conclusion.
    gap
        The value at the estimate minus that at the optimum; infinite if there is no optimum.
    one_step_gap
        g'H⁻¹g / 2 at the estimate; infinite if H has negative curvature.
    accuracy
        The smallest distance, in standard errors, that the arithmetic could resolve.
    boundary
        Each way in which the optimum lies on the boundary.
    ridge
        The parameters that change along a ridge through the optimum.
    cause
        Why no optimum was located.
    """

    status: Status
    gap: float
    one_step_gap: float
    accuracy: float
    boundary: tuple[str, ...] = ()
    ridge: tuple[str, ...] = ()
    cause: str | None = None


class _Prediction(NamedTuple):
    """The quadratic model at a batch of points, and the gap to its minimum."""

    model: QuadraticModel
    gap: Vector


def validate_tolerance(tolerance: float) -> None:
    """Raise ConvlabError unless `tolerance` is a positive finite number."""
    if not (isinstance(tolerance, Real) and 0 < tolerance < math.inf):
        raise ConvlabError(f"tolerance is a positive number of standard errors, not {tolerance!r}.")


def assess_convergence[E: Evaluation](
    objective: Objective[E],
    estimate: E,
    tolerance: float = TOLERANCE,
    *,
    hessian: HessianApproximation | None = None,
    analysis: DegeneracyAnalysis[E] | None = None,
    value_offset: float = 0.0,
    negligible_gap: float = FUNCTION_TOLERANCE,
) -> tuple[list[Assessment], SolverResult[E]]:
    """Assess a batch of estimates against the local optima that minimization reaches from them.

    Parameters
    ----------
    objective, estimate
        The function, and its finite evaluation at the estimates.
    tolerance
        The largest distance, in standard errors, that counts as converged.
    hessian
        The exact Hessian at `estimate` or a lower bound on it, if either is already known.
    analysis
        Explains missing optima and finds ridges. The default uses only derivatives.
    value_offset
        The estimate's excess over `estimate.value`, due to parameters that `objective` profiles
        out.
    negligible_gap
        An estimate with a smaller predicted decrease is itself taken as the optimum.

    Returns
    -------
    assessments, optima
        An `Assessment` for each member, and the batch of points at which minimization ended.
    """
    analysis = analysis or DegeneracyAnalysis(objective)
    is_usable = ~estimate.has_diverged
    hessian, prediction = _obtain_hessian(objective, estimate, hessian, tolerance)
    predicted_gap = np.where(is_usable, prediction.gap, np.inf)

    result = SolverResult(estimate, hessian, is_usable)
    must_minimize = is_usable & ((predicted_gap > negligible_gap) | estimate.is_on_plateau)
    if must_minimize.any():
        start, start_hessian = select_members((estimate, hessian), must_minimize)
        settings = SolverSettings(
            _INITIAL_RADIUS, function_tolerance=compute_function_tolerance(tolerance)
        )
        minimized = minimize(objective, start, settings, start_hessian)
        result = replace_members(result, must_minimize, minimized)
    result = _retry_from_default_start(objective, analysis, result)
    if result.evaluation is not estimate or result.hessian is not hessian:
        prediction = _predict_gap(objective, result.evaluation, result.hessian)
    if objective.has_flat_bounds:
        probed = _probe_flat_direction(objective, result, prediction.model, tolerance)
        if probed is not result:
            result, prediction = probed, _predict_gap(objective, probed.evaluation, probed.hessian)
    located = result, estimate.value, predicted_gap + value_offset
    return assess_result(analysis, *located, tolerance, value_offset, prediction), result


def assess_result[E: Evaluation](
    analysis: DegeneracyAnalysis[E],
    result: SolverResult[E],
    estimate_value: Vector,
    one_step_gap: Vector,
    tolerance: float,
    value_offset: float = 0.0,
    prediction: _Prediction | None = None,
) -> list[Assessment]:
    """Assess estimates, given the `result` of minimizing from them.

    `estimate_value` and `one_step_gap` are the objective and g'H⁻¹g / 2 at the estimates. The other
    parameters are those of `assess_convergence`, and the `prediction` at `result` if it is known.
    """
    prediction = prediction or _predict_gap(analysis.objective, result.evaluation, result.hessian)
    causes = _explain_no_optimum(analysis, result, tolerance)
    assessments = [
        Assessment("no_optimum", math.inf, gap, 0.0, cause=cause)
        for gap, cause in zip(one_step_gap.tolist(), causes, strict=True)
    ]
    if (has_optimum := np.array([cause is None for cause in causes])).any():
        located = select_members(
            (result.evaluation, prediction, estimate_value, one_step_gap), has_optimum
        )
        compared = _compare_with_optimum(analysis, *located, value_offset, tolerance)
        for index, assessment in zip(np.flatnonzero(has_optimum), compared, strict=True):
            assessments[index] = assessment
    return assessments


def assess_interrupted_search(
    decrease: float, accuracy: float, tolerance: float, cause: str
) -> Assessment:
    """Assess an estimate from which a search achieved `decrease`, but stopped for `cause`.

    A significant decrease shows that the estimate is no optimum, and is a lower bound on the gap.
    """
    if _is_short(decrease, accuracy, tolerance):
        return Assessment("not_converged", decrease, math.nan, accuracy, cause=cause)
    return Assessment("no_optimum", math.inf, math.nan, 0.0, cause=cause)


def _is_short(gap: Vector | float, accuracy: Vector | float, tolerance: float) -> Mask:
    return np.sqrt(gap) > np.maximum(accuracy, tolerance)


def _obtain_hessian[E: Evaluation](
    objective: Objective[E], estimate: E, known: HessianApproximation | None, tolerance: float
) -> tuple[HessianApproximation, _Prediction]:
    """Return `known`, made exact where it is missing or too rough, and its prediction."""
    if known is None:
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            hessian = HessianApproximation.from_matrix(compute_hessian(objective, estimate))
        return hessian, _predict_gap(objective, estimate, hessian)
    prediction = _predict_gap(objective, estimate, known)
    # A lower bound overstates the distance, which matters only under a fine tolerance.
    is_inadequate = known.is_lower_bound & (prediction.gap > (tolerance / 10) ** 2)
    is_inadequate |= ~(known.is_exact | estimate.has_diverged)
    if not is_inadequate.any():
        return known, prediction
    exact = _obtain_hessian(objective, select_members(estimate, is_inadequate), None, tolerance)
    return replace_members((known, prediction), is_inadequate, exact)


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def _predict_gap[E: Evaluation](
    objective: Objective[E], evaluation: E, hessian: HessianApproximation
) -> _Prediction:
    model = build_quadratic_model(objective.parametrization, evaluation, hessian.matrix)
    return _Prediction(model, compute_newton_decrease(model))


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def _probe_flat_direction[E: Evaluation](
    objective: Objective[E], result: SolverResult[E], model: QuadraticModel, tolerance: float
) -> SolverResult[E]:
    """Minimize again where a finite step along a direction without curvature lowers the value.

    At a bound where the slope vanishes, the value changes with the fourth power of the step, so
    the Hessian does not tell a minimum from a maximum.
    """
    is_finite = np.isfinite(model.hessian).all(axis=(1, 2))
    eigenvalues, eigenvectors = np.linalg.eigh(np.where(is_finite[:, None, None], model.hessian, 0))
    is_flat = result.is_converged & is_finite & (eigenvalues[:, 0] < _MAX_FLAT_CURVATURE)
    for length in _PROBE_LENGTHS:
        if not is_flat.any():
            break
        current = select_members(result.evaluation, is_flat)
        step = length * eigenvectors[is_flat, :, 0]
        trial = objective.evaluate(objective.parametrization.apply_step(current, step), current)
        margin = tolerance**2 + 10 * (current.value_error + trial.value_error)
        if (is_lower := trial.value < current.value - margin).any():
            has_moved = expand_mask(is_flat, is_lower)
            minimized = minimize(objective, select_members(trial, is_lower))
            result, is_flat = replace_members(result, has_moved, minimized), is_flat & ~has_moved
    return result


def _retry_from_default_start[E: Evaluation](
    objective: Objective[E], analysis: DegeneracyAnalysis[E], result: SolverResult[E]
) -> SolverResult[E]:
    """Minimize again from the default start, where `result` located no minimum.

    That distinguishes an extreme estimate, which steps cannot leave, from an objective that has no
    minimum.
    """
    has_failed: Mask = ~result.is_converged
    has_failed |= result.evaluation.location_error > _MAX_LOCATION_ERROR
    if not has_failed.any():
        return result
    start = analysis.evaluate_default_start(select_members(result.evaluation, has_failed))
    if start is None or not (is_finite := np.isfinite(start.value)).any():
        return result
    is_retried = expand_mask(has_failed, is_finite)
    first = select_members(result, is_retried)
    second = minimize(objective, select_members(start, is_finite))
    is_better = second.is_converged & (second.evaluation.value < first.evaluation.value)
    return replace_members(result, is_retried, choose_members(is_better, second, first))


def _explain_no_optimum[E: Evaluation](
    analysis: DegeneracyAnalysis[E], result: SolverResult[E], tolerance: float
) -> list[str | None]:
    causes, errors = analysis.explain_no_optimum(result), result.evaluation.location_error
    limit = max(_MAX_LOCATION_ERROR, tolerance)
    for index in np.flatnonzero(errors > limit):
        causes[index] = causes[index] or (
            f"None could be located: the rounding error is {errors[index]:.2g} standard errors, "
            f"above the limit of {limit:g}."
        )
    return causes


def _compare_with_optimum[E: Evaluation](
    analysis: DegeneracyAnalysis[E],
    optimum: E,
    prediction: _Prediction,
    estimate_value: Vector,
    one_step_gap: Vector,
    value_offset: float,
    tolerance: float,
) -> list[Assessment]:
    """Assess estimates whose `optimum` has been located, given the `prediction` there."""
    remaining_gap = np.minimum(prediction.gap, FUNCTION_TOLERANCE)
    accuracy = np.maximum(optimum.location_error, np.sqrt(remaining_gap))

    # A difference of values that is close to their rounding error is less accurate than the
    # prediction from the gradient. The optimum's error is used: an estimate whose own error is far
    # larger is for that reason far from the optimum.
    gap = np.maximum(estimate_value + value_offset - optimum.value, 0.0)
    resolvable_gap = _RESOLVABLE_GAP_FACTOR * optimum.value_error
    uses_prediction = np.maximum(gap, one_step_gap) < resolvable_gap
    uses_prediction |= (estimate_value == optimum.value) & np.isfinite(one_step_gap)
    is_noisy = ~uses_prediction & (gap < resolvable_gap)
    accuracy = np.maximum(accuracy, is_noisy * np.sqrt(2 * optimum.value_error))
    gap = np.where(uses_prediction, one_step_gap, gap)

    is_short = _is_short(gap, accuracy, tolerance)
    boundaries = analysis.describe_boundary(optimum)
    ridges = analysis.find_ridges(optimum, prediction.model)
    numbers = list(zip(gap.tolist(), one_step_gap.tolist(), accuracy.tolist(), strict=True))
    assessments = []
    for index, (boundary, ridge) in enumerate(zip(boundaries, ridges, strict=True)):
        status: Status = "unidentified" if ridge else "boundary" if boundary else "converged"
        status = "not_converged" if is_short[index] else status
        assessments.append(Assessment(status, *numbers[index], boundary, ridge))
    return assessments
