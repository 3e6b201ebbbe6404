"""Minimization of the deviance with one parameter fixed, by a predictor-corrector method.

The branches of several profiles advance in lockstep, so that their problems form batches.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor, Vector
from convlab.inference.profile.constraints import BOUND_TOLERANCE, Constraint
from convlab.inference.profile.objective import Iterate, ProfileEvaluation, ProfileObjective
from convlab.optimizers.batch import (
    concatenate_batches,
    replace_members,
    select_members,
    split_range,
)
from convlab.optimizers.euclidean import EuclideanParametrization
from convlab.optimizers.objective import Evaluation, Objective, QuadraticModel
from convlab.optimizers.quasi_newton import update_hessian
from convlab.optimizers.solver import SolverResult, SolverSettings, minimize

_FUNCTION_TOLERANCE = 1e-6
"""The predicted decrease at which to stop. It moves a 95% limit by 3e-7 standard errors."""
_MAX_STEPS = 150
_MIN_CURVATURE = 2.0
"""A floor on the Hessian's eigenvalues, which keeps a predictor step within about one unit."""
_MAX_DISPERSION_STEP = 3.0
"""Bounds a step in log σ or the log dispersion, in which the deviance becomes flat as σ → 0."""
_NEAR_SINGULAR_RATIO = 0.1
"""A singular value below this fraction of its natural scale may be at a saddle point, because the
gradient in L vanishes with it. Only the exact Hessian then shows whether a minimum is reached."""


class ConstrainedProblem(NamedTuple):
    """Minimization on the hyperplane of `constraint` for `t`, from each of `starts`."""

    constraint: Constraint
    t: float
    starts: Iterate


type Solution = SolverResult[ProfileEvaluation] | None
"""The result for each start that reached a feasible, defined point, or None if none did."""
type Task[Result] = Generator[ConstrainedProblem, Solution, Result]
"""A computation that yields each problem that it needs solved, and receives its solution."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _HyperplaneParametrization(EuclideanParametrization):
    """Steps are projected onto a hyperplane, whereas derivatives are kept in all coordinates.

    Attributes
    ----------
    projectors : (problems, d, d)
        The orthogonal projector for each problem.
    dispersion_floors : (problems,) or None
        Lower bounds on the coordinate `dispersion_index`, −∞ where a problem has none.
    """

    projectors: Tensor
    dispersion_index: int
    dispersion_floors: Vector | None

    def apply_step(self, evaluation: Any, step: Matrix) -> Matrix:
        step = np.matvec(self.projectors[evaluation.problem_indices], step)
        if self.dispersion_floors is not None:
            floors, index = (
                self.dispersion_floors[evaluation.problem_indices],
                self.dispersion_index,
            )
            min_step = np.minimum(floors - evaluation.point[:, index], 0)
            step[:, index] = step[:, index].clip(min_step, _MAX_DISPERSION_STEP)
        return evaluation.point + step

    def pull_back(self, evaluation: Any, hessian: Tensor) -> QuadraticModel:
        """Excluded directions get no gradient and unit curvature, so no step follows them."""
        projector = self.projectors[evaluation.problem_indices]
        if self.dispersion_floors is not None:
            floors, index = (
                self.dispersion_floors[evaluation.problem_indices],
                self.dispersion_index,
            )
            is_at_floor = evaluation.point[:, index] <= floors + BOUND_TOLERANCE
            projector[is_at_floor & (evaluation.gradient[:, index] > 0), index, index] = 0.0
        complement = np.eye(hessian.shape[-1]) - projector
        gradient = np.matvec(projector, evaluation.gradient)
        return QuadraticModel(gradient, projector @ hessian @ projector + complement)

    def perturb_coordinate(
        self, evaluation: Evaluation, coordinate: Indices, size: Vector
    ) -> Matrix:
        """Finite differences leave the hyperplane: the predictor needs the whole Hessian."""
        return EuclideanParametrization().perturb_coordinate(evaluation, coordinate, size)


class _ConstrainedObjective(Objective[ProfileEvaluation]):
    """The deviance on the hyperplanes of `problems`. It is infinite where they are infeasible."""

    max_secant_distance = math.inf

    def __init__(self, problems: Sequence[ConstrainedProblem]) -> None:
        self.deviance = deviance = problems[0].constraint.objective
        self.max_batch_size = deviance.max_batch_size
        hyperplanes = [constraint.build_hyperplane(t) for constraint, t, _ in problems]
        self.normals, self.offsets = (np.array(field) for field in zip(*hyperplanes, strict=True))
        self.inequalities = np.array([each.build_inequalities(t) for each, t, _ in problems])
        units = self.normals / np.linalg.norm(self.normals, axis=1, keepdims=True)
        index, floor = deviance.coordinates.dispersion_index, deviance.dispersion_floor
        floors = np.where(units[:, index], -np.inf, floor) if math.isfinite(floor) else None
        self.parametrization = _HyperplaneParametrization(
            projectors=np.eye(units.shape[1]) - units[:, :, None] * units[:, None, :],
            dispersion_index=index,
            dispersion_floors=floors,
        )

    def evaluate(
        self, points: Matrix, warm_start: ProfileEvaluation | None = None
    ) -> ProfileEvaluation:
        assert warm_start is not None
        slack = np.matvec(self.inequalities[warm_start.problem_indices], points)
        if (is_feasible := (slack >= 0).all(axis=1)).all():
            return self.deviance.evaluate(points, warm_start)
        undefined = replace(warm_start, point=points, value=np.full(len(points), np.inf))
        if not is_feasible.any():
            return undefined
        feasible = self.deviance.evaluate(*select_members((points, warm_start), is_feasible))
        return replace_members(undefined, is_feasible, feasible)


def compute_tangent(hessian: Tensor, normal: Vector) -> Matrix:
    """Return H⁻¹ `normal`, the direction in which a constrained minimum moves with its hyperplane.

    Each H is `hessian` with its eigenvalues made positive and at least `_MIN_CURVATURE`.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    curvatures = np.maximum(np.abs(eigenvalues), _MIN_CURVATURE)
    return np.matvec(eigenvectors, np.vecmat(normal, eigenvectors) / curvatures)


def minimize_constrained(problems: Sequence[ConstrainedProblem]) -> list[Solution]:
    """Solve `problems`, which share an objective, as one batch.

    Each start moves along its tangent to its hyperplane, and the solver continues from there.
    """
    objective = _ConstrainedObjective(problems)
    previous, hessian = concatenate_batches([problem.starts for problem in problems])
    start_counts = [len(problem.starts.evaluation) for problem in problems]
    indices = np.arange(len(problems)).repeat(start_counts)
    previous, normals = replace(previous, problem_indices=indices), objective.normals[indices]
    tangents = compute_tangent(hessian.matrix, normals)
    residuals = objective.offsets[indices] - np.vecdot(normals, previous.point)
    steps = tangents * (residuals / np.vecdot(tangents, normals))[:, None]
    predicted = objective.evaluate(previous.point + steps, previous)
    if not (is_finite := np.isfinite(predicted.value)).any():
        return [None] * len(problems)

    previous, hessian, predicted = select_members((previous, hessian, predicted), is_finite)
    with np.errstate(over="ignore", invalid="ignore"):
        hessian = update_hessian(
            objective, hessian, previous, predicted, np.zeros(len(predicted), bool)
        )
    value_error = objective.deviance.origin_evaluation.value_error[0]
    settings = SolverSettings(
        initial_radius=0.5 * np.abs(predicted.point).max(axis=1, initial=1.0),
        max_steps=_MAX_STEPS,
        function_tolerance=max(_FUNCTION_TOLERANCE, 10 * value_error),
        can_skip_confirmation=is_far_from_singular,
    )
    result = minimize(objective, predicted, settings, hessian)
    masks = predicted.problem_indices == np.arange(len(problems))[:, None]
    return [select_members(result, mask) if mask.any() else None for mask in masks]


def run_in_lockstep[Result](tasks: Sequence[Task[Result]], max_batch_size: int) -> list[Result]:
    """Return the results of `tasks`, of which up to `max_batch_size` run at a time."""
    results: dict[int, Result] = {}
    for chunk in split_range(len(tasks), max_batch_size):
        solutions: dict[int, Solution] = dict.fromkeys(chunk.tolist())
        while solutions:
            batches: dict[ProfileObjective, dict[int, ConstrainedProblem]] = {}
            for index, solution in solutions.items():
                try:
                    problem = tasks[index].send(solution)
                except StopIteration as stop:
                    results[index] = stop.value
                else:
                    batches.setdefault(problem.constraint.objective, {})[index] = problem
            solutions = {}
            for batch in batches.values():
                solutions |= zip(batch, minimize_constrained(list(batch.values())), strict=True)
    return [results[index] for index in range(len(tasks))]


def is_far_from_singular(evaluation: ProfileEvaluation) -> Mask:
    """Return whether no SD is so near zero that a stationary point could be a saddle."""
    spectral = evaluation.likelihood_evaluation
    threshold = _NEAR_SINGULAR_RATIO * spectral.natural_scales
    return (spectral.point.singular_values >= threshold).all(axis=1)
