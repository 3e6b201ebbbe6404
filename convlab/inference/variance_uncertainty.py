"""The error that is due to estimating the variance parameters θ.

The plug-in variance v(θ̂) of a prediction η(θ̂) is too small, most of all where θ̂ is on a bound. If
the variance of a term or of the residual is estimated as zero, a fitted level's own error vanishes
from it, and an expansion about θ̂ fails. So v(θ) + (η(θ) − η(θ̂))² is averaged over the posterior of
θ, under the weak prior of `variance_shares`. In those coordinates the posterior has its mode in
the interior. The average is taken along each principal axis through a centre near that mode, and
the changes are summed. With precise estimates that is the second-order correction of Kackar and
Harville (1984).
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.inference.variance_shares import ShareCoordinates
from convlab.models.estimate import Estimate
from convlab.models.likelihood.base import LikelihoodEvaluation
from convlab.optimizers.objective import QuadraticModel

_MIN_TOTAL_VARIANCE = 0.01
"""Axes with less posterior variance in all add under 1% to the variance of a level's effect."""
_MAX_NORMAL_SD = 0.3
"""Along an axis with a smaller posterior SD, the posterior is close to normal."""
_NORMAL_NODES = np.array([-1.0, 0.0, 1.0]) * 3**0.5
_NORMAL_WEIGHTS = np.array([1, 4, 1]) * np.exp(_NORMAL_NODES**2 / 2)
"""The Gauss–Hermite rule, with weights that multiply the density. Nodes are in posterior SDs."""
_GRID = np.linspace(-1.8, 1.8, 9)
_HEAVY_TAIL_NODES, _HEAVY_TAIL_WEIGHTS = 2 * np.sinh(_GRID), np.cosh(_GRID)
"""The trapezoidal rule after a substitution, for the exponential tails that lead to the bounds."""
_MIN_WEIGHT = 1e-3
"""No prediction is made at a node with a smaller share of its axis's posterior probability."""
_START_LIMITS = (1.0, 3.0, 6.0, 12.0, 24.0)
"""The search for the mode starts from the best of the estimate clipped to each ±limit."""
_MAX_ITERATIONS, _MAX_STEP, _MIN_DECREASE = 30, 2.0, 1e-3
"""Limits of that search. It ends within about 0.03 posterior SDs of the mode."""
_STEP_FRACTIONS = 0.5 ** np.arange(6)
_MAX_SHIFT = 2.0
"""The centre is within this many SDs of the mode on each axis, as its expansion is local."""
_DIFFERENCE_STEP = 1e-5


def average_over_posterior(
    estimate: Estimate, compute: Callable[[Estimate], np.ndarray], is_exhaustive: bool = False
) -> np.ndarray:
    """Return the posterior mean of `compute`, a squared error for known variance parameters.

    Precisely estimated parameters cost no evaluation, unless `is_exhaustive`. That is for an error
    which is of the same order as theirs however large the data are.
    """
    model = estimate.model
    posterior = VariancePosterior(estimate, 0.0 if is_exhaustive else _MIN_TOTAL_VARIANCE)
    if not len(posterior.compute_axes(posterior.origin)[1]):
        return compute(estimate)
    if model.family.is_linear and not model.reml:  # The restricted likelihood integrates β out.
        model = model.with_settings(reml=True)
        restricted = Estimate(model, model.likelihood.evaluate(estimate.evaluation.point))
        return average_over_posterior(restricted, compute, is_exhaustive)
    centre = posterior.find_centre()
    at_centre = compute(posterior.build_estimate(centre))
    return at_centre + sum(
        weight * (compute(posterior.build_estimate(node)) - at_centre)
        for weight, node in posterior.integrate_axes(centre)
    )


class _Node(NamedTuple):
    """A value of the variance parameters."""

    coordinates: Vector
    evaluation: LikelihoodEvaluation
    value: float
    """−2 log posterior density, up to a constant."""


class VariancePosterior:
    """The posterior of the variance parameters of `estimate`, in `ShareCoordinates`.

    Axes whose variances sum to at most `negligible_variance` are ignored.
    """

    def __init__(self, estimate: Estimate, negligible_variance: float) -> None:
        self._model, self._likelihood = estimate.model, estimate.model.likelihood
        self._shares, self._negligible_variance = ShareCoordinates(estimate), negligible_variance
        self.origin = self._build_node(self._shares.origin, estimate.evaluation)

    def _build_node(self, coordinates: Vector, evaluation: LikelihoodEvaluation) -> _Node:
        log_prior = self._shares.shapes @ self._shares.compute_log_shares(coordinates)
        value = evaluation.value[0] - 2 * log_prior
        return _Node(coordinates, evaluation, value if np.isfinite(value) else np.inf)

    def _evaluate(self, coordinates: Vector, warm_start: _Node) -> _Node:
        point = self._shares.convert_to_points(coordinates[None])
        return self._build_node(
            coordinates, self._likelihood.evaluate(point, warm_start.evaluation)
        )

    def _differentiate(self, node: _Node) -> tuple[Vector, Matrix, Matrix]:
        """Return the gradient of `node.value`, and the Jacobians of its two terms' arguments.

        Those are the evaluation's own coordinates and the logarithms of the shares.
        """
        coordinates, evaluation, _ = node
        steps = _DIFFERENCE_STEP * np.eye(len(coordinates) + 1, len(coordinates))
        targets: Any = SimpleNamespace(point=self._shares.convert_to_points(coordinates + steps))
        displacements = self._likelihood.parametrization.compute_displacement(evaluation, targets)
        jacobian = (displacements[:-1] - displacements[-1]).T / _DIFFERENCE_STEP
        prior = self._shares.differentiate_log_shares(coordinates)
        return evaluation.gradient[0] @ jacobian - 2 * self._shares.shapes @ prior, jacobian, prior

    def _build_quadratic_model(self, node: _Node) -> QuadraticModel:
        """Return the gradient, and a positive definite Hessian from the average information."""
        gradient, jacobian, prior = self._differentiate(node)
        information = self._likelihood.compute_information(node.evaluation)[0]
        hessian = jacobian.T @ information @ jacobian + 2 * self._shares.shapes * prior.T @ prior
        return QuadraticModel(gradient, hessian)

    def _find_mode(self) -> _Node:
        """Return the mode, by Fisher scoring with step halving."""
        starts = np.unique([self.origin.coordinates.clip(-x, x) for x in _START_LIMITS], axis=0)
        current = min((self._evaluate(x, self.origin) for x in starts), key=lambda x: x.value)
        for _ in range(_MAX_ITERATIONS):
            gradient, hessian = self._build_quadratic_model(current)
            step = -np.linalg.solve(hessian, gradient)
            if not -gradient @ step / 2 > _MIN_DECREASE:
                break
            step /= max(np.abs(step).max() / _MAX_STEP, 1.0)
            for fraction in _STEP_FRACTIONS:
                trial = self._evaluate(current.coordinates + fraction * step, current)
                if trial.value < current.value + fraction * (gradient @ step) / 4:
                    current = trial
                    break
            else:
                break
        return current

    def compute_axes(self, node: _Node) -> tuple[Vector, Matrix]:
        """Return the gradient, and rows for the principal axes, each as long as its SD."""
        gradient, hessian = self._build_quadratic_model(node)
        curvatures, directions = np.linalg.eigh(hessian)
        variances = 2 / np.abs(curvatures)
        is_kept = variances[::-1].cumsum()[::-1] > self._negligible_variance
        return gradient, (directions * np.sqrt(variances)).T[is_kept]

    def find_centre(self) -> _Node:
        """Return the point at which each axis has about the mode of its marginal posterior.

        Integrating out the other axes adds the logarithms of their curvatures to `value`. That
        moves a variance upwards, for example, if it determines how precise a regression is.
        """
        mode = self._find_mode()
        gradient, axes = self.compute_axes(mode)
        if len(axes) < 2:
            return mode
        slopes = np.zeros(len(axes))
        for index, axis in enumerate(axes):
            nodes = [self._evaluate(mode.coordinates + x, mode) for x in (axis, -axis)]
            if all(node.value < np.inf for node in nodes):
                change = sum(self._differentiate(node)[0] - gradient for node in nodes)
                slopes += axes @ change / 2 * (np.arange(len(axes)) != index)
        shift = np.clip(-slopes / 2, -_MAX_SHIFT, _MAX_SHIFT) @ axes
        centre = self._evaluate(mode.coordinates + shift, mode)
        return centre if centre.value < np.inf else mode

    def integrate_axes(self, centre: _Node) -> Iterator[tuple[float, _Node]]:
        """Yield a quadrature rule for each axis's marginal posterior, without the node `centre`."""
        gradient, axes = self.compute_axes(centre)
        for axis in axes:
            offsets, weights = _HEAVY_TAIL_NODES, _HEAVY_TAIL_WEIGHTS
            if np.linalg.norm(axis) < _MAX_NORMAL_SD:
                offsets, weights = _NORMAL_NODES, _NORMAL_WEIGHTS
            nodes = [
                self._evaluate(centre.coordinates + x * axis, centre) if x else centre
                for x in offsets
            ]
            values = np.array([node.value for node in nodes]) - offsets * (gradient @ axis)
            weights = weights * np.exp((values.min() - values) / 2)
            for weight, node in zip(weights / weights.sum(), nodes, strict=True):
                if weight > _MIN_WEIGHT and node is not centre:
                    yield weight, node

    def build_estimate(self, node: _Node) -> Estimate:
        """Return the estimate at `node`, with the covariance of β̂ for known variance parameters."""
        estimate, evaluation = Estimate(self._model, node.evaluation), node.evaluation
        if not self._model.family.is_linear:
            count, basis = (
                len(self._model.design.fixed_names),
                evaluation.unconstrained_basis.matrix[0],
            )
            indices, basis = np.arange(count) - len(basis), basis[:count, :count]
            information = self._likelihood.compute_information(evaluation)[0][
                np.ix_(indices, indices)
            ]
            estimate.whitened_covariance = 2 * basis @ np.linalg.solve(information, basis.T)
        return estimate
