"""The verdict on any likelihood model of statsmodels, from its own `loglike` and `score`."""

import copy
import math
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from convlab.arrays import Matrix, Vector
from convlab.convergence.coefficients import CoefficientTable
from convlab.convergence.function import ParameterKind
from convlab.convergence.function_verdict import ObjectiveVerdict, assess_function
from convlab.convergence.python_function import Function, build_problem
from convlab.errors import ConvlabError

_REFUSED_CLASSES = {
    "GEE": "generalized estimating equations",
    "RLM": "an M-estimate",
    "QuantReg": "quantile regression",
    "RecursiveLS": "recursive least squares",
    "VAR": "least squares for each equation",
    "ETSModel": "a fit within bounds that the result omits",
    "GLMGam": "a penalised fit",
    "PenalizedMixin": "a penalised fit",
    "RegularizedResults": "a penalised fit",
    "L1BinaryResults": "a penalised fit",
    "L1CountResults": "a penalised fit",
    "L1MultinomialResults": "a penalised fit",
}
"""Models and results whose estimates do not maximize `loglike`, even where they inherit one."""
_INFORMATION_COVARIANCE_TYPES = (None, "nonrobust", "approx")
"""The values of `cov_type` that mean the inverse of the information."""
_DEVIANCE_TOLERANCE = 1e-6
"""The relative difference allowed between the result's `llf` and `loglike` at its estimate."""


def is_statsmodels_result(result: Any) -> bool:
    """Return whether `result` is that of fitting a model that derives from one of statsmodels."""
    bases = type(getattr(result, "model", None)).__mro__
    return any(base.__module__.startswith("statsmodels.") for base in bases)


def check_statsmodels_result(result: Any, tolerance: float, starts: int) -> ObjectiveVerdict:
    """Return the verdict on `result`, which is not modified.

    Raises
    ------
    ConvlabError
        If the estimate is not meant to maximize the model's `loglike`.
    """
    results = getattr(result, "_results", result)  # arrays, without the pandas wrapper
    class_names = {base.__name__ for each in (results, result.model) for base in type(each).__mro__}
    subject = f"This {type(result.model).__name__} fit cannot be checked"
    if refused := sorted(class_names & _REFUSED_CLASSES.keys()):
        raise ConvlabError(
            f"{subject}: it is {_REFUSED_CLASSES[refused[0]]}, not plain maximum likelihood."
        )
    if hasattr(results, "constraints") or getattr(results, "fixed_params", None):
        raise ConvlabError(f"{subject}, because its parameters are constrained.")
    if getattr(result.model, "endog", None) is None or not hasattr(result.model, "loglike"):
        raise ConvlabError(f"{subject}, because it holds no data or has no loglike method.")

    model = copy.copy(result.model)
    model._transparams = False  # a fit can leave NegativeBinomial expecting log(alpha)
    estimate = np.ravel(results.params, order="F")
    names = _get_parameter_names(result, len(estimate))
    objective, gradient = _select_functions(model, results, class_names)
    bounds = [
        (0 if _is_variance(name, class_names) and value >= 0 else None, None)
        for name, value in zip(names, estimate, strict=True)
    ]
    problem, _ = build_problem(objective, estimate, "log_likelihood", gradient, None, bounds, names)
    problem = replace(problem, kinds=_classify_parameters(model, names))
    with warnings.catch_warnings(action="ignore"):
        if "GLM" not in class_names:  # whose objective omits the terms in the scale
            _require_same_deviance(-2 * results.llf, problem.compute_deviances(estimate[None])[0])
        reported = _read_coefficients(results, names, estimate)

    def tabulate(point: Vector, covariance: Matrix) -> CoefficientTable:
        if "GLM" in class_names and getattr(results, "method", "IRLS") == "IRLS":
            expected = np.linalg.pinv(-model.hessian(point, observed=False, scale=results.scale))
            covariance = np.where(np.isnan(covariance), np.nan, expected)
        elif "RegressionModel" in class_names:  # least squares divides by the residual df
            covariance = covariance * results.nobs / results.df_resid
        return CoefficientTable.from_covariance(names, point, covariance)

    verdict = assess_function(
        problem, estimate, tolerance=tolerance, starts=starts, reported=reported, tabulate=tabulate
    )
    if reported is None:
        note = f"The standard errors have cov_type {results.cov_type!r}, which cannot be checked."
        verdict = replace(verdict, notes=(*verdict.notes, note))
    return verdict


def _select_functions(
    model: Any, results: Any, class_names: set[str]
) -> tuple[Function, Function | None]:
    """Return the log-likelihood, and its gradient if the model has a formula for it."""
    if "GLM" in class_names:  # a quasi-likelihood's `loglike` ignores the scale that it is given
        return (
            lambda point: model.loglike(point, scale=1.0) / results.scale,
            partial(model.score, scale=results.scale),
        )
    if "MLEModel" in class_names:
        return partial(_compute_state_space_likelihood, model, results.params), None
    has_score = class_names & {"DiscreteModel", "PHReg", "BetaModel"}
    return model.loglike, model.score if has_score else None


def _compute_state_space_likelihood(model: Any, estimate: Vector, point: Vector) -> float:
    """Return NaN outside the model's constraints, such as stationarity, and where it gives 0.

    The filter skips each observation whose prediction has no variance, so 0 means degenerate.
    """
    is_feasible = np.allclose(model.transform_params(model.untransform_params(point)), point)
    try:
        return (model.loglike(point) or math.nan) if is_feasible else math.nan
    finally:
        model.update(estimate)  # the matrices are shared with the user's model


def _get_parameter_names(result: Any, count: int) -> tuple[str, ...]:
    if isinstance(result.params, pd.Series):
        names = list(result.params.index)
    elif np.ndim(result.params) == 2:  # a column for each outcome but the first
        outcomes = range(1, np.shape(result.params)[1] + 1)
        names = [
            f"{name} (outcome {each})" for each in outcomes for name in result.model.exog_names
        ]
    else:
        names = list(getattr(result.model.data, "param_names", None) or ())
    if len(set(names)) != count:
        names = [f"params[{index}]" for index in range(count)]
    return tuple(map(str, names))


def _is_variance(name: str, class_names: set[str]) -> bool:
    if "MLEModel" in class_names:
        return name.startswith("sigma2")
    return name == "alpha" and any("NegativeBinomial" in each for each in class_names)


def _classify_parameters(model: Any, names: tuple[str, ...]) -> tuple[ParameterKind, ...]:
    """Mark the regression coefficients. Those of zero inflation come first, and others last."""
    first = getattr(model, "k_inflate", 0)
    count = 0 if model.exog is None else np.shape(model.exog)[1] * (getattr(model, "J", 2) - 1)
    return tuple(
        "coefficient" if first <= index < first + count else "other" for index in range(len(names))
    )


def _require_same_deviance(reported: float, computed: float) -> None:
    if not math.isfinite(reported):
        raise ConvlabError("The result's llf is not finite. Fit from other start_params.")
    if not math.isclose(
        reported, computed, rel_tol=_DEVIANCE_TOLERANCE, abs_tol=_DEVIANCE_TOLERANCE
    ):
        raise ConvlabError(
            f"The result has a log-likelihood of {-reported / 2:.6f}, but its model gives "
            f"{-computed / 2:.6f} at the same parameters, so there is no verdict."
        )


def _read_coefficients(
    results: Any, names: tuple[str, ...], estimate: Vector
) -> CoefficientTable | None:
    """Return the reported table, or None if its standard errors are not from the information."""
    if getattr(results, "cov_type", None) not in _INFORMATION_COVARIANCE_TYPES:
        return None
    try:
        errors = np.ravel(results.bse, order="F")
    except ValueError:  # the Hessian could not be inverted
        errors = np.full(len(estimate), np.nan)
    df = results.df_resid if getattr(results, "use_t", False) else math.inf
    return CoefficientTable(names, estimate, errors, df)
