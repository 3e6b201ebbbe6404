"""The `Objective` through which the solver and the verdict see another program's function."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.convergence.local_function import LocalFunction
from convlab.convergence.step_selection import compute_target_change
from convlab.optimizers.euclidean import EuclideanParametrization
from convlab.optimizers.objective import Evaluation, Objective, QuadraticModel
from convlab.optimizers.quasi_newton import HessianApproximation
from convlab.optimizers.solver import SolverResult, SolverSettings, minimize
from convlab.optimizers.trust_region import compute_newton_decrease

SIGNIFICANT_NOISE_MULTIPLE = 10
"""A difference of two values is real if it exceeds this multiple of the SD of the noise."""
_HESSIAN_ERROR = 1e-4
_BASE_STEP_COUNT = 12
"""After this many steps, plus half the dimension, the coordinates are measured again."""


@dataclass(frozen=True, eq=False)
class LocalEvaluation(Evaluation):
    """Changes in the deviance at a batch of points, whose gradients are computed on first use."""

    point: Matrix
    value: Vector
    value_error: Vector
    gradient_error: Vector
    objective: LocalObjective

    @cached_property
    def gradient(self) -> Matrix:  # type: ignore[override]
        pairs = zip(self.point, self.value, strict=True)
        return np.array([self.objective.compute_gradient(*pair) for pair in pairs])

    @property
    def hessian_error(self) -> Matrix:
        return np.full((len(self), 1), _HESSIAN_ERROR)

    @property
    def location_error(self) -> Vector:
        """The smallest distance that a difference of values can verify."""
        return np.full(len(self), self.objective.resolution)


@dataclass(frozen=True, eq=False)
class LocalObjective(Objective[LocalEvaluation]):
    """The change in the deviance at the offset `centre` + z `basis`, as a function of z.

    Attributes
    ----------
    function, noise
        The function of offsets, and the SD of its noise.
    basis
        Offsets of about one standard error.
    slopes, hessian
        The derivatives with respect to z at the offset 0.
    centre
        The offset at z = 0, if it is not 0.
    unexplained_gap
        A decrease that the derivatives predict, but that the solver could not realize.
    """

    function: LocalFunction
    noise: float
    basis: Matrix
    slopes: Vector
    hessian: Matrix
    centre: Vector | None = None
    unexplained_gap: float = 0.0
    parametrization: EuclideanParametrization = field(default=EuclideanParametrization())  # type: ignore[assignment]
    max_secant_distance: float = math.inf

    @property
    def resolution(self) -> float:
        """The smallest distance, in standard errors, that can be resolved."""
        return math.sqrt(max(SIGNIFICANT_NOISE_MULTIPLE * self.noise, self.unexplained_gap))

    @property
    def difference_step(self) -> float:
        """The length of a calibrated step."""
        return math.sqrt(compute_target_change(self.noise))

    @cached_property
    def predicted_gap(self) -> float:
        """The decrease by a Newton step from the offset 0; infinite at negative curvature."""
        model = QuadraticModel(self.slopes[None], self.hessian[None])
        return float(compute_newton_decrease(model)[0])

    def convert_to_offsets(self, points: Matrix) -> Matrix:
        """Return the offsets of `points`."""
        return points @ self.basis + (0.0 if self.centre is None else self.centre)

    def evaluate(self, points: Matrix, warm_start: Evaluation | None = None) -> LocalEvaluation:
        offsets = self.convert_to_offsets(points)
        changes = np.zeros(len(points))
        if (has_moved := offsets.any(axis=1)).any():
            changes[has_moved] = self.function.compute_changes(offsets[has_moved])
        errors = np.full(len(points), 2 * self.noise)
        step = self.difference_step
        return LocalEvaluation(points, changes, errors, errors / step + step**2, self)

    def compute_gradient(self, point: Vector, change: float) -> Vector:
        """Return the gradient at `point`, where the objective is `change`."""
        offset = self.convert_to_offsets(point)
        if not (offset.any() and self.basis.any()):
            return self.slopes
        if self.function.evaluator.has_gradient:
            gradient = self.basis @ self.function.compute_gradients(offset[None])[0]
            if np.isfinite(gradient).all():
                return gradient
        step = self.difference_step
        changes = self.function.compute_symmetric_changes(step * self.basis, offset) - change
        # Where one side is undefined, the known curvature corrects the other side's difference.
        one_sided = (changes - step**2 * self.hessian.diagonal() / 2) * [[1], [-1]] / step
        is_defined = np.isfinite(one_sided)
        return np.where(is_defined, one_sided, 0.0).sum(axis=0) / np.maximum(is_defined.sum(0), 1)

    def evaluate_centre(self) -> SolverResult[LocalEvaluation]:
        """Return the solver's state at z = 0."""
        hessian = HessianApproximation.from_matrix(self.hessian[None])
        return SolverResult(
            self.evaluate(np.zeros((1, len(self.basis)))), hessian, np.ones(1, bool)
        )

    def minimize(
        self, start: LocalEvaluation, radius: float, tolerance: float, run_count: int = 1
    ) -> tuple[Vector, float]:
        """Take quasi-Newton steps from `start`, and return the offset and the change at the end.

        The solver does not confirm the minimum: a model in new coordinates does that. The step
        limit is `run_count` times that of one run.
        """
        settings = SolverSettings(
            radius,
            max_steps=run_count * (_BASE_STEP_COUNT + len(self.basis) // 2),
            function_tolerance=tolerance,
            can_skip_confirmation=lambda current: np.ones(1, bool),
        )
        hessian = HessianApproximation.from_matrix(
            self.hessian[None], 0 if self.centre is None else math.inf
        )
        end = minimize(self, start, settings, hessian).evaluation
        return self.convert_to_offsets(end.point[0]), float(end.value[0])
