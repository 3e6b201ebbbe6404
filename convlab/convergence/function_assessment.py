"""The assessment of a point of any function: the search for its optimum, and the conclusion."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.convergence.assessment import (
    TOLERANCE,
    Assessment,
    assess_interrupted_search,
    assess_result,
)
from convlab.convergence.degeneracy import DegeneracyAnalysis
from convlab.convergence.descent import DivergenceError, SearchError, Thresholds, descend
from convlab.convergence.flat_directions import Degeneracies, analyze_degeneracies
from convlab.convergence.formatting import format_value, join_phrases
from convlab.convergence.function import BudgetExhaustedError, Evaluator
from convlab.convergence.local_function import LocalFunction
from convlab.convergence.local_model import LocalModel, fit_local_model
from convlab.convergence.local_objective import LocalEvaluation, LocalObjective
from convlab.optimizers.objective import QuadraticModel
from convlab.optimizers.solver import SolverResult

_MAX_RESTARTS = 30

_MAX_UNEXPLAINED_GAP = 0.01
"""If the solver cannot realize a larger predicted decrease, the function is not smooth enough."""


class FunctionAssessment(NamedTuple):
    """An `Assessment`, with the lowest point that supports it.

    Attributes
    ----------
    point, value
        The optimum, or the lowest point found if none was located, and its deviance.
    covariance
        That of the parameters at the optimum, or None if none was located. The row and column of a
        parameter on the boundary or on a ridge are NaN.
    noise
        The SD of the deviance's noise.
    """

    assessment: Assessment
    point: Vector
    value: float
    covariance: Matrix | None
    noise: float


class _FunctionAnalysis(DegeneracyAnalysis[LocalEvaluation]):
    """Words the `degeneracies` that were found at the centre of `objective`."""

    def __init__(self, objective: LocalObjective, degeneracies: Degeneracies) -> None:
        super().__init__(objective)
        self.function, self.degeneracies = objective.function, degeneracies
        self.names = self.function.evaluator.problem.names
        self.kinds = self.function.evaluator.kinds

    def describe_limit(self, index: int) -> str:
        is_positive = self.degeneracies.limits[index] > 0
        phrase = f"{self.names[index]} tends to {'+' if is_positive else '-'}infinity"
        if self.kinds[index] == "log_sd" and not is_positive:
            return f"{phrase} (an SD of 0)"
        return phrase + " (a perfect correlation)" * bool(self.kinds[index] == "correlation")

    def explain_no_optimum(self, result: SolverResult[LocalEvaluation]) -> list[str | None]:
        diverging = [each for each in self.degeneracies.limits if self.kinds[each] == "coefficient"]
        if not diverging:
            return [None]
        limits = join_phrases([self.describe_limit(index) for index in sorted(diverging)])
        return [f"The deviance keeps falling as {limits}, as it does when the data are separated."]

    def describe_boundary(self, optimum: LocalEvaluation) -> list[tuple[str, ...]]:
        names, function, found = self.names, self.function, self.degeneracies
        phrases = {index: self.describe_limit(index) for index in found.limits}
        for index in found.bounds:
            phrases[index] = f"{names[index]} is at its bound of {function.nearest_bounds[index]:g}"
        for index in found.edges:
            value = format_value(function.origin[index])
            phrases[index] = (
                f"{names[index]} is at {value}, beyond which the objective is undefined"
            )
        return [tuple(phrases[index] for index in sorted(phrases))]

    def find_ridges(self, optimum: LocalEvaluation, model: QuadraticModel) -> list[tuple[str, ...]]:
        return [tuple(self.names[index] for index in sorted(self.degeneracies.ridge))]


@np.errstate(all="ignore")
def assess_point(
    evaluator: Evaluator, point: Vector, value: float, tolerance: float
) -> FunctionAssessment:
    """Assess `point`, whose finite deviance is `value`, against the optimum reached from it."""
    evaluator.start_search(point, value)
    first = None
    try:
        first = fit_local_model(LocalFunction(evaluator, point, value))
        # A coarser search could not tell a flat direction from a curved one.
        thresholds = Thresholds(min(tolerance, TOLERANCE))
        model, degeneracies = _locate_optimum(first, thresholds)
        return _compare_with_optimum(first, model, degeneracies, thresholds, tolerance)
    except BudgetExhaustedError:
        cause = f"The search used up its budget of {evaluator.budget:,} evaluations."
        best, decrease = evaluator.lowest, value - evaluator.lowest.value
    except SearchError as error:
        cause, best = str(error), evaluator.best_iterate
        decrease = 0.0 if isinstance(error, DivergenceError) else value - best.value
    accuracy = first.objective.resolution if first else 0.0
    assessment = assess_interrupted_search(decrease, accuracy, tolerance, cause)
    noise = first.noise if first else math.nan
    return FunctionAssessment(assessment, *best, None, noise)


def _locate_optimum(model: LocalModel, thresholds: Thresholds) -> tuple[LocalModel, Degeneracies]:
    for _ in range(_MAX_RESTARTS):
        descent = descend(model, thresholds)
        degeneracies = analyze_degeneracies(descent, thresholds)
        if degeneracies.lower is None:
            return descent.model, degeneracies
        model = degeneracies.lower
        model.function.evaluator.record_iterate(model.function.origin, model.function.value)
    raise SearchError("The deviance was still falling when the search reached its step limit.")


def _compare_with_optimum(
    first: LocalModel,
    model: LocalModel,
    degeneracies: Degeneracies,
    thresholds: Thresholds,
    tolerance: float,
) -> FunctionAssessment:
    function, objective = model.function, model.objective
    remaining_gap = objective.predicted_gap
    if remaining_gap > thresholds.get_negligible_gap(model.noise):
        if math.isinf(remaining_gap):  # negative curvature that no step could use
            remaining_gap = float(np.abs(model.steps.changes.min()))
        if remaining_gap > max(_MAX_UNEXPLAINED_GAP, 10 * objective.resolution**2):
            raise SearchError(
                "No step achieved the decrease that the derivatives predict, so the objective is "
                "not smooth enough for a minimum to be confirmed."
            )
        objective = replace(objective, unexplained_gap=remaining_gap)
    (assessment,) = assess_result(
        _FunctionAnalysis(objective, degeneracies),
        objective.evaluate_centre(),
        np.array([first.function.value - function.value]),
        np.array([first.objective.predicted_gap]),
        tolerance,
    )
    covariance = None
    if assessment.cause is None:
        covariance = model.compute_covariance()
        degenerate = [*degeneracies.limits, *degeneracies.bounds, *degeneracies.edges]
        is_undefined = ~model.is_regular_axis
        is_undefined[[*degenerate, *degeneracies.ridge]] = True
        covariance[is_undefined] = covariance[:, is_undefined] = np.nan
    return FunctionAssessment(assessment, function.origin, function.value, covariance, model.noise)
