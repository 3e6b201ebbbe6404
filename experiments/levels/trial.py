"""The tests and intervals of one simulated data set.

One fit gives both error rates. The test that an effect has its true value is a test of a true null
hypothesis, and rejects exactly when the interval misses that value. The test that it is zero gives
the power.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtri

import convlab
from convlab.inference.distributions import compute_t_p_value
from convlab.inference.parameters import get_parameter_names
from convlab.inference.profile.constraints import build_constraint
from convlab.inference.profile.minimization import ConstrainedProblem, minimize_constrained
from convlab.inference.profile.objective import ProfileObjective
from experiments.levels.designs import Design

SIGNIFICANCE_LEVEL = 0.05
CRITICAL_DEVIANCE = chdtri(1, SIGNIFICANCE_LEVEL)
_MAX_COORDINATE = 100.0
"""Brackets the coordinate of a true value, which is of order 1."""


class Outcome(NamedTuple):
    """One method's result for one quantity. It is NaN if the method gave no result.

    A test has p-values. A variance parameter has only `at_truth`: 1 if it is covered, or else 0.
    """

    quantity: str
    method: str
    at_truth: float
    at_zero: float


def build_hypotheses(design: Design) -> dict[str, np.ndarray]:
    """Return the hypothesis matrix of each tested quantity. A term has two rows."""
    identity = np.eye(len(design.fixef))
    arm, time = identity[1 : design.arm_count], identity[design.arm_count :]
    hypotheses = {
        "between": arm[:1],
        "within": time[-1:],
        "contrast": arm[-1:] + time[-1:],
        # The marginal mean of arm B, over the three times or at the mean time, 0.
        "mean": identity[:1] + arm[:1] + (0 if design.slope_sd else time.sum(axis=0) / 3),
    }
    terms = {"between term": arm, "within term": time}
    return hypotheses | {name: rows for name, rows in terms.items() if len(rows) > 1}


def run_tests(fit: convlab.Fit, design: Design, method: str) -> Iterator[Outcome]:
    """Yield the outcome of each hypothesis under the df `method`.

    `coefficients`, `anova`, `contrast`, `marginal_means` and `confint` all use this object. Calling
    it directly allows a nonzero null value, and saves building their tables.
    """
    wald, hypotheses = fit._get_wald(method), build_hypotheses(design)
    rows = {name: matrix[0] for name, matrix in hypotheses.items() if len(matrix) == 1}
    matrix = np.array(list(rows.values()))
    differences = wald.compute_values(matrix) - [matrix @ design.fixef, np.zeros(len(matrix))]
    statistics = differences / np.sqrt(wald.compute_variances(matrix))
    p_values = compute_t_p_value(statistics, wald.compute_df(matrix))
    for name, pair in zip(rows, p_values.T, strict=True):
        yield Outcome(name, method, *pair)
    for name, matrix in hypotheses.items():
        if name not in rows:
            at_truth = wald.compute_f_test(matrix, -matrix @ design.fixef).p_value
            yield Outcome(name, method, at_truth, wald.compute_f_test(matrix).p_value)


def run_intervals(fit: convlab.Fit, truth: dict[str, float], method: str) -> Iterator[Outcome]:
    """Yield whether the `method` of `confint` covers each of the variance parameters `truth`.

    A point with the true value whose deviance is below the cutoff shows that the interval holds
    that value, and `bound_profile` usually finds one. `confint` decides the other cases.
    """
    intervals, profiles = fit._intervals, None
    with suppress(convlab.NoOptimumError):
        profiles = intervals.variance_profiles if method == "auto" else intervals.ml_profiles
    for name, value in truth.items():
        is_covered = profiles and bound_profile(profiles.objective, name, value) < CRITICAL_DEVIANCE
        if not is_covered:
            lower, upper = fit.confint(method, parameters=name).iloc[0]
            is_covered = math.nan if np.isnan([lower, upper]).any() else lower <= value <= upper
        yield Outcome(name, method, float(is_covered), math.nan)


def bound_profile(objective: ProfileObjective, name: str, value: float) -> float:
    """Return an upper bound on the increase in deviance when the parameter `name` is `value`.

    It is taken with the other coordinates unchanged, or if that is too high, minimized over them.
    """
    model = objective.coordinates.optimum.model
    constraint = build_constraint(objective, get_parameter_names(model).index(name))
    lower, upper = np.clip(constraint.bounds, -_MAX_COORDINATE, _MAX_COORDINATE)
    t = brentq(lambda t: constraint.convert_to_parameter(t) - value, lower, upper)
    objective, (normal, offset) = constraint.objective, constraint.build_hyperplane(t)
    origin, minimum = objective.coordinates.origin, objective.origin_evaluation.value[0]
    projection = origin + normal * (offset - normal @ origin) / (normal @ normal)
    is_feasible = (constraint.build_inequalities(t) @ projection >= 0).all()
    increase = objective.evaluate(projection[None]).value[0] - minimum if is_feasible else math.inf
    if increase < CRITICAL_DEVIANCE:
        return increase
    (result,) = minimize_constrained([ConstrainedProblem(constraint, t, objective.origin)])
    return math.inf if result is None else result.evaluation.value.min() - minimum


def run_trial(design: Design, replicate: int, includes_ml_profile: bool) -> list[Outcome]:
    """Fit one data set with the defaults. There are no outcomes if it has no optimum."""
    with warnings.catch_warnings(action="ignore", category=convlab.ConvergenceWarning):
        fit = convlab.fit(design.formula, design.simulate_data(replicate), **design.options)
        methods = ["auto", "asymptotic"] + ["satterthwaite", "kenward-roger"] * fit.model.reml
        try:
            outcomes = [each for method in methods for each in run_tests(fit, design, method)]
        except convlab.NoOptimumError:
            return []
        outcomes += run_intervals(fit, design.variance_parameters, "auto")
        if includes_ml_profile:
            outcomes += run_intervals(fit, {"g.(Intercept)": design.sd}, "profile")
    return outcomes
