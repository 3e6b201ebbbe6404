"""A bounded function around one point, as an unconstrained function of an offset from it.

A parameter with one bound b is b ± u², and one with two is b ± (width) sin²u, where b is the nearer
bound. An *offset* is a change in u, or in the parameter itself if it has no bound. So every offset
is feasible, and a minimum on a bound is an ordinary minimum at u = 0.
"""

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.convergence.function import Evaluator


class LocalFunction:
    """The change in the deviance from `origin`, where it is `value`, as a function of offsets.

    Attributes
    ----------
    nearest_bounds
        The bound b of each parameter; infinite if it has none.
    bound_offsets
        The offset, −u, that takes each parameter to b; −∞ if it has no bound.
    """

    def __init__(self, evaluator: Evaluator, origin: Vector, value: float) -> None:
        self.evaluator, self.origin, self.value = evaluator, origin, value
        lower, upper = evaluator.lower, evaluator.upper
        self._signs = np.where(origin - lower <= upper - origin, 1.0, -1.0)
        self.nearest_bounds = np.where(self._signs > 0, lower, upper)
        self._is_bounded = np.isfinite(self.nearest_bounds)
        self._is_interval = np.isfinite(upper - lower) & (upper > lower)
        self._widths = np.where(self._is_interval, upper - lower, 1.0)
        self._distances = np.where(self._is_bounded, np.abs(origin - self.nearest_bounds), 0.0)
        self._u = self._invert(self._distances)
        self.bound_offsets = np.where(self._is_bounded, -self._u, -np.inf)

    def _invert(self, distances: Vector) -> Vector:
        roots = np.sqrt(distances / self._widths)
        return np.where(self._is_interval, np.arcsin(np.minimum(roots, 1.0)), roots)

    def convert_to_points(self, offsets: Matrix) -> Matrix:
        """Return the parameters at `offsets`, without the rounding error of a distant bound."""
        if not self._is_bounded.any():
            return self.origin + offsets
        total = 2 * self._u + offsets
        changes = np.where(self._is_interval, np.sin(offsets) * np.sin(total), offsets * total)
        changes = np.where(self._is_bounded, self._signs * self._widths * changes, offsets)
        points = np.where(offsets == self.bound_offsets, self.nearest_bounds, self.origin + changes)
        return np.clip(points, self.evaluator.lower, self.evaluator.upper)

    def convert_to_offsets(self, sizes: Vector) -> Vector:
        """Return the offsets that move each parameter by `sizes`, away from its nearest bound."""
        offsets = self._invert(self._distances + sizes) - self._u
        first_order = sizes / np.maximum(np.abs(self.compute_jacobian(0 * sizes)), 1e-300)
        return np.where(self._is_bounded & (sizes > 1e-6 * self._distances), offsets, first_order)

    def compute_jacobian(self, offsets: Matrix) -> Matrix:
        """Return the derivative of each parameter with respect to its own offset."""
        angles = 2 * (self._u + offsets)
        derivatives = np.where(self._is_interval, self._widths * np.sin(angles), angles)
        return np.where(self._is_bounded, self._signs * derivatives, 1.0)

    def compute_changes(self, offsets: Matrix) -> Vector:
        """Return the change in the deviance at each of `offsets`; +∞ where it is undefined."""
        return self.evaluator.compute_values(self.convert_to_points(offsets)) - self.value

    def compute_symmetric_changes(self, steps: Matrix, centre: Vector | float = 0.0) -> Matrix:
        """Return the (2, B) changes at `centre` + `steps` and at `centre` − `steps`."""
        return self.compute_changes(centre + np.vstack([steps, -steps])).reshape(2, -1)

    def compute_gradients(self, offsets: Matrix) -> Matrix:
        """Return the supplied gradient with respect to the offsets."""
        gradients = self.evaluator.compute_gradients(self.convert_to_points(offsets))
        return gradients * self.compute_jacobian(offsets)

    def compute_hessian(self, gradient: Vector) -> Matrix:
        """Return the supplied Hessian at the origin, given the `gradient` in the parameters."""
        jacobian = self.compute_jacobian(np.zeros(len(self.origin)))
        second = 2 * np.where(self._is_interval, self._widths * np.cos(2 * self._u), 1.0)
        correction = np.diag(self._is_bounded * self._signs * second * gradient)
        return (
            self.evaluator.compute_hessian(self.origin) * np.outer(jacobian, jacobian) + correction
        )

    def compute_typical_multiples(self, directions: Matrix) -> Vector:
        """Return the multiple of each direction that moves some parameter x by max(|x|, 1)."""
        typical = self.convert_to_offsets(np.maximum(np.abs(self.origin), 1.0))
        return 1 / np.abs(directions / typical).max(axis=-1)

    def compute_multiple_to_bound(self, direction: Vector) -> float:
        """Return the multiple at which a `direction` along one axis meets a bound, or else ∞."""
        if np.count_nonzero(direction) != 1:
            return np.inf
        index = int(np.flatnonzero(direction)[0])
        if direction[index] < 0:
            return float(self.bound_offsets[index] / direction[index])
        is_limited = self._is_interval[index]
        return float((np.pi / 2 - self._u[index]) / direction[index]) if is_limited else np.inf
