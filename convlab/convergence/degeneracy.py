"""Explanations of why an objective has no isolated minimum."""

import numpy as np

from convlab.optimizers.objective import Evaluation, Objective, QuadraticModel
from convlab.optimizers.solver import SolverResult

_MAX_FLAT_CURVATURE = 1e-4
"""Along an eigenvector with less curvature the standard error exceeds 140 coordinate units. The
error margin that the model's Hessian includes is a tenth of this."""
_MIN_RIDGE_LOADING = 1e-3
"""A parameter with a smaller entry in a flat eigenvector is not reported as part of the ridge."""


class DegeneracyAnalysis[E: Evaluation]:
    """The analysis that the derivatives of `objective` allow.

    A subclass can use what it knows of the problem to detect more, and to name the cause.
    """

    def __init__(self, objective: Objective[E]) -> None:
        self.objective = objective

    def evaluate_default_start(self, evaluation: E) -> E | None:
        """Return the same problems evaluated at a default start, or None if there is none."""
        return None

    def explain_no_optimum(self, result: SolverResult[E]) -> list[str | None]:
        """Return, for each member, why it has no optimum, or None if `result` reached one."""
        cause = "The solver stopped before it could confirm a minimum."
        return [None if is_converged else cause for is_converged in result.is_converged]

    def describe_boundary(self, optimum: E) -> list[tuple[str, ...]]:
        """Return, for each member, a phrase for each way in which it lies on the boundary."""
        return self.objective.parametrization.describe_boundary(optimum)

    def find_ridges(self, optimum: E, model: QuadraticModel) -> list[tuple[str, ...]]:
        """Return, for each member, the parameters that change along a ridge through `optimum`."""
        eigenvalues, eigenvectors = np.linalg.eigh(model.hessian)
        is_flat = eigenvalues[:, None, :] < _MAX_FLAT_CURVATURE
        is_on_ridge = (is_flat & (np.abs(eigenvectors) > _MIN_RIDGE_LOADING)).any(axis=2)
        return [tuple(f"x[{index}]" for index in np.flatnonzero(row)) for row in is_on_ridge]
