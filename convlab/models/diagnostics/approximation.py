"""The change in the reported parameters when an approximate likelihood is integrated accurately."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from convlab.arrays import Matrix
from convlab.covariance.evaluation import SpectralParameters
from convlab.linalg.threads import single_threaded_blas
from convlab.models.estimate import Estimate
from convlab.models.integration_error import AccurateMinimum
from convlab.models.likelihood.generalized import GeneralizedLikelihood
from convlab.models.likelihood.quadrature import MAX_POINTS, explain_unsupported_quadrature
from convlab.optimizers.trust_region import build_quadratic_model, compute_newton_decrease

MATERIAL_SHIFT = 0.25
"""The shift, in standard errors, from which the approximation is called inaccurate."""
_POINT_COUNTS = (5, 9, 15, 25, 41, 67, 109, MAX_POINTS)
_MAX_RULE_ERROR = 0.05
"""A Gauss–Hermite rule is recommended if its optimum is this many standard errors from the
exact."""
_WORK_LIMIT = 2e7
"""The largest product of rows and nodes for which a rule is tried."""
_DIFFERENCE_STEP = 1e-3


@dataclass(frozen=True)
class Approximation:
    """The largest change in any reported parameter under accurate integration."""

    shift: float | None = None
    """In the accurate fit's standard errors; None if it was not measured."""
    kind: str | None = None
    """The kind of the parameter: fixef, sd, corr or dispersion."""
    parameter: str | None = None
    value: float | None = None
    """The parameter at the model's own optimum."""
    quadrature_value: float | None = None
    points: int | None = None
    """A value of `quadrature` that is accurate enough, or None if there is none."""
    settled: bool = False
    """Whether the accurate fit reached an optimum."""
    reason: str | None = None
    """Why the shift was not measured."""

    @property
    def matters(self) -> bool:
        """Whether the shift was measured, and is at least `MATERIAL_SHIFT`."""
        return self.shift is not None and self.shift >= MATERIAL_SHIFT


@single_threaded_blas
def compare_with_exact_optimum(optimum: Estimate, exact: AccurateMinimum | None) -> Approximation:
    """Return the parameter that differs most between `optimum` and the `exact` minimum."""
    if exact is None or exact.estimate.solver_hessian is None:
        return Approximation(reason="with accurate integration no optimum was reached")
    before, after = _tabulate_parameters(optimum), _tabulate_parameters(exact.estimate)
    shifts = ((before - after).abs() / _compute_standard_errors(exact.estimate)).fillna(0.0)
    index = int(shifts.argmax())
    kind, name = shifts.index[index]
    return Approximation(
        shift=float(shifts.max()),
        kind=kind,
        parameter=name,
        value=float(before.iloc[index]),
        quadrature_value=float(after.iloc[index]),
        points=_find_adequate_point_count(exact.estimate),
        settled=True,
    )


def _find_adequate_point_count(exact: Estimate) -> int | None:
    """Return the smallest Gauss–Hermite rule whose gradient nearly vanishes at `exact`."""
    model, parameters = exact.model, exact.parameter_values
    size, row_count = len(model.likelihood.random.whitening), len(model.design.fixed)
    for count in _POINT_COUNTS:
        is_affordable = row_count * count**size <= _WORK_LIMIT
        if explain_unsupported_quadrature(model.design, model.family, count) or not is_affordable:
            break
        likelihood = model.with_settings(quadrature=count).likelihood
        evaluation = likelihood.evaluate(likelihood.convert_to_points(parameters), exact.evaluation)
        if math.isfinite(evaluation.value[0]):
            gradient = likelihood.parametrization.transport_gradient(evaluation, exact.evaluation)
            surface = build_quadratic_model(
                likelihood.parametrization,
                exact.evaluation.replace_gradient(gradient),
                exact.coordinate_hessian.matrix,
            )
            if compute_newton_decrease(surface)[0] < _MAX_RULE_ERROR**2:
                return count
    return None


def _tabulate_parameters(estimate: Estimate, point: SpectralParameters | None = None) -> pd.Series:
    """Return the parameters by kind and name, at `estimate` or at another `point` of its model."""
    model, point = estimate.model, point or estimate.evaluation.point
    likelihood = model.likelihood
    assert isinstance(likelihood, GeneralizedLikelihood)
    theta = likelihood.random.extract_theta(point)[0]
    components = Estimate(model, estimate.evaluation, theta=theta).variance_components
    keys: list[tuple] = [("fixef", name) for name in model.design.fixed_names]
    keys += [("sd" if is_sd else "corr", name) for name, is_sd in components["with"].isna().items()]
    values = [*likelihood.extract_fixef(point)[0], *components["sd_or_corr"]]
    if model.family.has_dispersion:
        keys.append(("dispersion", model.family.dispersion_name))
        values.append(likelihood.extract_dispersion(point)[0])
    return pd.Series(values, pd.MultiIndex.from_tuples(keys))


def _compute_standard_errors(optimum: Estimate) -> pd.Series:
    """Apply the delta method. A correlation or dispersion that is at a bound gets NaN."""
    hessian, values = optimum.surface.hessian, _tabulate_parameters(optimum)
    parametrization, identity = optimum.model.likelihood.parametrization, np.eye(len(hessian))

    def compute_changes(size: float) -> Matrix:
        points = (parametrization.apply_step(optimum.evaluation, size * e[None]) for e in identity)
        return np.array([_tabulate_parameters(optimum, point) - values for point in points])

    single, double = compute_changes(_DIFFERENCE_STEP), compute_changes(2 * _DIFFERENCE_STEP)
    jacobian = (2 * single - double / 2) / _DIFFERENCE_STEP
    variances = 2 * (jacobian * np.linalg.solve(hessian + 1e-9 * identity, jacobian)).sum(axis=0)
    # A parameter at a bound changes only to second order, so four times as much for a double step.
    is_free = np.linalg.norm(double, axis=0) < 3.9 * np.linalg.norm(single, axis=0)
    return pd.Series(np.sqrt(np.where(is_free & (variances > 0), variances, np.nan)), values.index)
