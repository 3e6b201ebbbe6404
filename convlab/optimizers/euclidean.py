"""An ordinary function of a vector, as an `Objective`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from convlab.arrays import EPSILON, Indices, Matrix, Tensor, Vector
from convlab.optimizers.objective import Evaluation, Objective, Parametrization, QuadraticModel


@dataclass(frozen=True, eq=False)
class EuclideanParametrization(Parametrization[Evaluation]):
    """Unconstrained (B, d) points. Steps and coordinates are changes in units of `scales`."""

    scales: Vector | float = 1.0

    def apply_step(self, evaluation: Evaluation, step: Matrix) -> Matrix:
        return evaluation.point + self.scales * step

    def pull_back(self, evaluation: Evaluation, hessian: Tensor) -> QuadraticModel:
        return QuadraticModel(evaluation.gradient, hessian)

    def perturb_coordinate(
        self, evaluation: Evaluation, coordinate: Indices, size: Vector
    ) -> Matrix:
        step = np.zeros(evaluation.point.shape)
        step[np.arange(len(step)), coordinate] = size
        return self.apply_step(evaluation, step)

    def compute_displacement(self, origin: Evaluation, target: Evaluation) -> Matrix:
        return (target.point - origin.point) / self.scales

    def transport_gradient(self, source: Evaluation, target: Evaluation) -> Matrix:
        return source.gradient

    def build_transport(self, source: Evaluation, target: Evaluation) -> Tensor:
        return np.eye(source.point.shape[1])[None]


@dataclass(frozen=True, eq=False)
class FunctionEvaluation(Evaluation):
    """An evaluation whose gradient was computed together with its value."""

    point: Matrix
    value: Vector
    value_error: Vector
    gradient_error: Vector
    scaled_gradient: Matrix

    @property
    def gradient(self) -> Matrix:
        return self.scaled_gradient


class FunctionObjective(Objective[Evaluation]):
    """A function with an exact gradient, both taking one point at a time.

    Parameters
    ----------
    function
        Returns the value on the deviance scale, or a non-finite number where it is undefined. It is
        assumed to be accurate to a few units in the last place.
    gradient
        Returns the gradient. It is called only where the value is finite.
    scales
        For each parameter, the change over which the function is roughly quadratic.
    """

    def __init__(
        self,
        function: Callable[[Vector], float],
        gradient: Callable[[Vector], Vector],
        scales: Vector | float = 1.0,
    ) -> None:
        self.function, self.gradient_function, self.scales = function, gradient, scales
        self.parametrization = EuclideanParametrization(scales)

    def evaluate(self, points: Matrix, warm_start: Evaluation | None = None) -> FunctionEvaluation:
        values, gradients = np.full(len(points), np.inf), np.full(points.shape, np.nan)
        for index, point in enumerate(points):
            if math.isfinite(value := self.function(point)):
                values[index], gradients[index] = value, self.scales * self.gradient_function(point)
        relative_error = np.full(len(points), 4 * EPSILON)
        value_error = relative_error * (1 + np.abs(values))
        return FunctionEvaluation(points, values, value_error, relative_error, gradients)
