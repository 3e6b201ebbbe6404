"""The public function `check_objective`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from convlab.arrays import Matrix
from convlab.convergence.assessment import TOLERANCE
from convlab.convergence.coefficients import CoefficientTable
from convlab.convergence.function_verdict import ObjectiveVerdict, assess_function
from convlab.convergence.python_function import Function, Scale, build_problem
from convlab.errors import ConvlabError, translate_memory_error


@translate_memory_error("this check")
def check_objective(
    objective: Function,
    x: Any,
    *,
    scale: Scale,
    gradient: Function | None = None,
    hessian: Function | None = None,
    bounds: Any = None,
    names: Sequence[str] | None = None,
    covariance: Any = None,
    tolerance: float = TOLERANCE,
    starts: int = 0,
    max_evaluations: int | None = None,
) -> ObjectiveVerdict:
    """Assess whether `x` is at an optimum of any likelihood.

    Parameters
    ----------
    objective : callable
        Maps a NumPy vector to a number. Where it raises an exception or returns a number that is
        not finite, it is taken to be undefined.
    x : array_like
        The estimate. A Series also supplies the names.
    scale : {"deviance", "negative_log_likelihood", "log_likelihood"}
        What `objective` returns. It sets the unit of the distance.
    gradient, hessian : callable, optional
        The derivatives of `objective`, which save evaluations. A wrong one is reported and ignored.
    bounds : sequence of pairs, or scipy.optimize.Bounds, optional
        Each parameter's (lower, upper), with None for no bound. Nothing is evaluated outside them.
    names : sequence of str, optional
        The parameters' names.
    covariance : array_like, optional
        The covariance that was reported for `x`, for the `standard_errors` check. A DataFrame is
        matched by name, and may cover only some parameters.
    tolerance : float
        The largest acceptable distance from the optimum, in standard errors.
    starts : int
        The number of additional starting points from which to search for other optima.
    max_evaluations : int, optional
        The limit on the calls of all three functions. For n parameters the default is
        20,000 + 100n² for each starting point.

    Returns
    -------
    ObjectiveVerdict

    Raises
    ------
    ConvlabError
        If an argument is invalid, or `objective` is undefined at `x`.
    """
    problem, point = build_problem(objective, x, scale, gradient, hessian, bounds, names)
    reported = None
    if covariance is not None:
        labels, matrix = _read_covariance(covariance, problem.names)
        estimates = point[[problem.names.index(label) for label in labels]]
        reported = CoefficientTable.from_covariance(labels, estimates, matrix)
    return assess_function(
        problem,
        point,
        tolerance=tolerance,
        starts=starts,
        max_evaluations=max_evaluations,
        reported=reported,
    )


def _read_covariance(covariance: Any, names: tuple[str, ...]) -> tuple[tuple[str, ...], Matrix]:
    """Return the names of the parameters that `covariance` covers, and the matrix."""
    labels = names
    if isinstance(covariance, pd.DataFrame) and not isinstance(covariance.index, pd.RangeIndex):
        labels = tuple(map(str, covariance.index))
        if unknown := [label for label in labels if label not in names]:
            raise ConvlabError(
                f"covariance has a row {unknown[0]!r}, which is not among the names."
            )
    try:
        matrix = np.array(covariance, float, ndmin=2)
    except (TypeError, ValueError) as error:
        raise ConvlabError(f"covariance must be a matrix of numbers: {error}.") from error
    if matrix.shape != (size := len(labels), size):
        raise ConvlabError(f"covariance must have the shape {(size, size)}, not {matrix.shape}.")
    return labels, matrix
