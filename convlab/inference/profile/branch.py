"""One side of one parameter's profile, traced by continuation from the optimum."""

import bisect
import math
from typing import NamedTuple

import numpy as np

from convlab.covariance.evaluation import SpectralParameters
from convlab.inference.profile.constraints import BOUND_TOLERANCE, Constraint
from convlab.inference.profile.minimization import ConstrainedProblem, Task, compute_tangent
from convlab.inference.profile.objective import Iterate
from convlab.optimizers.batch import concatenate_batches, take_members

MAX_ZETA_STEP = 1.2
"""The largest increase in ζ that one extrapolation aims for."""
ZETA_RESOLUTION = 1e-3
"""A smaller difference in ζ is within the error of the constrained minima."""
_NEWTON_THRESHOLD = 4e-3
"""From this near a limit in ζ, one Newton step leaves an error of about the square."""
_MIN_RELATIVE_BRACKET = 1e-6
"""A limit that is bracketed this tightly is at a discontinuity of the profile."""
_MAX_KNOTS, _MAX_STEP_HALVINGS = 80, 12
_MAX_DISTANCE, _MIN_LOG_SLOPE = 1e4, 1e-4
"""ζ counts as bounded beyond this distance, or once dζ/d log distance is below this."""
_MAX_BOUND_FRACTION, _MAX_ZETA_TO_BOUND = 0.6, 0.4
"""A step covers at most this fraction of the distance to a bound, unless ζ is predicted to increase
by less than this on the way there."""
_MIN_DEVIANCE_DECREASE = 1e-4
"""A point must be this far below the optimum, besides rounding error, to disprove it."""


class LowerOptimumError(Exception):
    """The deviance at `point` is below that of the optimum from which the profile started."""

    def __init__(self, point: SpectralParameters) -> None:
        self.point = point


class Knot(NamedTuple):
    """A computed point of a profile."""

    distance: float
    """The absolute difference in t from the optimum."""
    zeta: float
    """The square root of the increase in deviance."""
    slope: float
    """dζ/d distance."""
    iterate: Iterate
    """The constrained minimum, as a batch of one."""


class Branch:
    """The knots of a profile on one side of the optimum, in order of distance.

    Methods that add knots return a `Task` for `run_in_lockstep`.

    Parameters
    ----------
    constraint
        The parameter.
    sign
        The direction in which t moves, −1 or 1.
    plateau
        An upper bound on ζ that holds for every value of the parameter. For a correlation it is the
        ζ at which one of the two SDs is zero.

    Attributes
    ----------
    max_distance
        The distance to the parameter's bound.
    """

    def __init__(self, constraint: Constraint, sign: int, plateau: float = math.inf) -> None:
        self.constraint, self.sign, self.plateau = constraint, sign, plateau
        self.optimal_t, origin = constraint.optimal_t, constraint.objective.origin
        distance = abs(constraint.bounds[sign > 0] - self.optimal_t)
        self.max_distance = 0.0 if distance < BOUND_TOLERANCE else distance
        normal = constraint.build_hyperplane(self.optimal_t).normal
        standard_error = math.sqrt(2 * compute_tangent(origin.hessian.matrix, normal)[0] @ normal)
        derivative = constraint.differentiate_residual(self.optimal_t, origin.evaluation.point[0])
        self.knots = [Knot(0.0, 0.0, derivative / standard_error, origin)]

    def convert_to_parameter(self, distance: float) -> float:
        """Return the parameter's value at `distance`."""
        if distance >= self.max_distance:
            return self.constraint.convert_to_parameter(self.constraint.bounds[self.sign > 0])
        return self.constraint.convert_to_parameter(self.optimal_t + self.sign * distance)

    def find_limit(self, zeta: float) -> Task[float]:
        """Return the parameter's value at `zeta`: its bound if there is none, NaN on failure."""
        for _ in range(_MAX_KNOTS):
            nearest = min(self.knots, key=lambda knot: abs(knot.zeta - zeta))
            residual = zeta - nearest.zeta
            if abs(residual) < _NEWTON_THRESHOLD * min(1, nearest.slope * nearest.distance):
                return self.convert_to_parameter(nearest.distance + residual / nearest.slope)
            index = next((k for k, knot in enumerate(self.knots) if knot.zeta >= zeta), None)
            if index is None:
                if self.has_ended:
                    return self.convert_to_parameter(self.max_distance)
                is_added = yield from self._extrapolate_knot(
                    min(zeta, self.knots[-1].zeta + MAX_ZETA_STEP)
                )
            else:
                inner, outer = self.knots[index - 1 : index + 1]
                if outer.distance - inner.distance < _MIN_RELATIVE_BRACKET * outer.distance:
                    return self.convert_to_parameter(outer.distance)
                is_added = yield from self._add_knot(
                    inner, _interpolate_distance(inner, outer, zeta)
                )
            if not is_added:
                break
        return math.nan

    def extend_to(self, zeta: float, spacing: float) -> Task[bool]:
        """Add knots about `spacing` apart in ζ, up to `zeta` or the end; False on failure."""
        for _ in range(_MAX_KNOTS):
            if self.knots[-1].zeta >= zeta or self.has_ended:
                return True
            if not (yield from self._extrapolate_knot(self.knots[-1].zeta + spacing)):
                break
        return False

    @property
    def has_ended(self) -> bool:
        """Whether the last knot is at the bound, on the plateau, or on a horizontal asymptote."""
        last, coordinates = self.knots[-1], self.constraint.objective.coordinates
        if last.distance >= self.max_distance or last.zeta >= self.plateau:
            return True
        evaluation = last.iterate.evaluation.likelihood_evaluation
        if self.constraint.normal[coordinates.dispersion_index] and evaluation.is_on_plateau[0]:
            return (
                self.sign < 0
            )  # the profile of log σ is flat near σ = 0, but increases further up
        is_flat = last.distance > 1 and abs(last.slope) * last.distance < _MIN_LOG_SLOPE
        is_far = last.distance > _MAX_DISTANCE or bool(evaluation.has_diverged[0])
        return math.isinf(self.max_distance) and (is_flat or is_far)

    def _extrapolate_knot(self, zeta: float) -> Task[bool]:
        """Add a knot near `zeta`, with the distance extrapolated as a quadratic function of ζ."""
        last, increase = self.knots[-1], zeta - self.knots[-1].zeta
        step = increase / last.slope if last.slope > 0 else math.inf
        if len(self.knots) > 1:
            previous = self.knots[-2]
            width, height = last.distance - previous.distance, last.zeta - previous.zeta
            if last.slope > 0 and height > ZETA_RESOLUTION:
                curvature = (1 / last.slope - width / height) / height
                step = min(max(step + curvature * increase**2, step / 2), 2 * step)
            step = min(step, 2 * last.distance)
        remaining = self.max_distance - last.distance
        if step > _MAX_BOUND_FRACTION * remaining:
            is_bound_near = last.slope * remaining < _MAX_ZETA_TO_BOUND
            step = math.inf if is_bound_near else _MAX_BOUND_FRACTION * remaining
        return self._add_knot(last, min(last.distance + step, self.max_distance))

    def _add_knot(self, inner: Knot, distance: float) -> Task[bool]:
        """Add a knot at `distance`, halving the step from `inner` after each failure."""
        for _ in range(_MAX_STEP_HALVINGS):
            if knot := (yield from self._compute_knot(distance)):
                bisect.insort(self.knots, knot, key=lambda knot: knot.distance)
                return True
            distance = (inner.distance + distance) / 2
        return False

    def _compute_knot(self, distance: float) -> Task[Knot | None]:
        """Return the lowest constrained minimum at `distance`, or None if none is found.

        The starts are the nearest knot and the objective's alternative starts.
        """
        objective, t = self.constraint.objective, self.optimal_t + self.sign * distance
        nearest = min(self.knots, key=lambda knot: abs(knot.distance - distance))
        plateau_knot = Knot(distance, self.plateau, 0.0, nearest.iterate)
        starts = nearest.iterate
        if objective.alternative_starts is not None:
            starts = concatenate_batches([starts, objective.alternative_starts])
        result = yield ConstrainedProblem(self.constraint, t, starts)
        if result is None:
            return plateau_knot if nearest.zeta > self.plateau - ZETA_RESOLUTION else None

        increases = result.evaluation.value - objective.origin_evaluation.value
        if increases.min() >= self.plateau**2:
            return plateau_knot  # includes iterates that an SD of zero has blocked
        if not result.is_converged.any():
            return None
        best = np.where(result.is_converged, increases, np.inf).argmin(keepdims=True)
        minimum = take_members(Iterate(result.evaluation, result.hessian), best, len(increases))
        increase = float(increases[best[0]])
        if increase < -_MIN_DEVIANCE_DECREASE - 100 * minimum.evaluation.value_error[0]:
            evaluation = minimum.evaluation.likelihood_evaluation
            criterion = objective.coordinates.compute_criterion(evaluation)[0]
            if criterion > objective.origin_evaluation.value[0] - _MIN_DEVIANCE_DECREASE:
                return None  # the decrease is rounding error, so restarting would never end
            raise LowerOptimumError(evaluation.point)
        if (zeta := math.sqrt(max(increase, 0))) >= self.plateau:
            return plateau_knot
        slope = (
            self.sign * self._differentiate_profile(t, minimum) / (2 * max(zeta, ZETA_RESOLUTION))
        )
        return Knot(distance, zeta, slope, minimum)

    def _differentiate_profile(self, t: float, minimum: Iterate) -> float:
        """Return the derivative in `t` of the constrained minimum, by the envelope theorem.

        The gradient there is the normal times the Lagrange multiplier. Measuring both along the
        tangent cancels the error of the minimum to first order.
        """
        evaluation, normal = minimum.evaluation, self.constraint.build_hyperplane(t).normal
        tangent = compute_tangent(minimum.hessian.matrix, normal)[0]
        multiplier = float(tangent @ evaluation.gradient[0] / (tangent @ normal))
        return multiplier * self.constraint.differentiate_residual(t, evaluation.point[0])


def _interpolate_distance(inner: Knot, outer: Knot, zeta: float) -> float:
    """Return the distance at `zeta`, strictly between the knots, by monotone cubic interpolation.

    The Hermite cubic is monotone if its end slopes are at most 3 times its secant's (Fritsch and
    Carlson, 1980).
    """
    width, height = outer.distance - inner.distance, outer.zeta - inner.zeta
    first, last = (1 / max(knot.slope * width / height, 1 / 3) for knot in (inner, outer))
    u = (zeta - inner.zeta) / height
    fraction = u * (1 - u) * (first * (1 - u) - last * u) + u * u * (3 - 2 * u)
    return inner.distance + width * min(max(fraction, 1e-3), 1 - 1e-3)
