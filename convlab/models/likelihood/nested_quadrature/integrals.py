"""A set of one-dimensional integrals, with the centre and the range of each.

Under a link that needs η > 0 the integrand ends at a bound, where it may have a jump or an infinite
derivative. A change of variable then maps the real line onto the range, so that the integrand is
analytic again. It is the identity more than a few posterior SDs inside the bounds.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from convlab.arrays import Indices, Matrix, Vector
from convlab.models.likelihood.nested_quadrature.integrand import Integrand

_MAX_INNER_DEVIATION = 10.0
"""A spherical effect further than this from its mode has a negligible posterior density."""
_MAX_BOUND_DISTANCE = 7.0
"""The integrand is negligible at a bound that is more posterior SDs than this from the centre."""


class Integrals(NamedTuple):
    """I integrals on one axis, each for one level and fixed effects on the outer axes.

    A *deviation* is a spherical effect minus its mode.
    """

    levels: Indices
    outer_deviations: Matrix
    """(axis, I)."""
    tolerances: Vector
    centers: Vector
    """The deviation of the conditional mode, in the Laplace approximation."""
    sds: Vector
    """The conditional SD, in the Laplace approximation."""
    velocities: Matrix
    """(Q, I) the vector a of `moments`: the derivative along each direction of the conditional
    mode, or of a nearby bound. Nodes that move with the bound leave no boundary term."""
    bounds: Matrix
    """(2, I) the range of the deviation, or (0, I) if the link has no bounds."""

    @property
    def axis(self) -> int:
        return len(self.outer_deviations)

    def select(self, indices: Indices) -> Integrals:
        """Return the integrals at `indices`."""
        return Integrals(self.levels[indices], *(each.take(indices, axis=-1) for each in self[1:]))

    def map_offsets(self, offsets: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """Map (K, I) `offsets` from the centres into `bounds`, by a difference of two softpluses.

        Returns the deviations, the log of the Jacobian, and its derivative in the offset.
        """
        (lower, upper), unbounded = self.bounds, self.centers + offsets
        above, below = (unbounded - lower) / self.sds, (upper - unbounded) / self.sds
        log_above, log_below = log_expit(above), log_expit(below)
        return (
            unbounded + self.sds * (log_below - log_above),
            log_above + log_below + np.log(-np.expm1((lower - upper) / self.sds)),
            (expit(-above) - expit(-below)) / self.sds,
        )


def build_integrals(
    integrand: Integrand, levels: Indices, outer_deviations: Matrix, tolerances: Vector
) -> Integrals:
    """Return the integrals for `levels` of the axis that follows those of `outer_deviations`."""
    axis = len(outer_deviations)
    velocities = integrand.levels[axis].mode_derivatives.take(levels, axis=1)
    centers = (velocities[:axis] * outer_deviations).sum(axis=0)
    sds, bounds = integrand.levels[axis].sds[levels], np.empty((0, len(levels)))
    integrals = Integrals(levels, outer_deviations, tolerances, centers, sds, velocities, bounds)
    if integrand.family.requires_positive_eta:
        return _apply_bounds(integrand, integrals)
    return integrals


def _apply_bounds(integrand: Integrand, integrals: Integrals) -> Integrals:
    """Restrict `integrals` to the range in which the inner axes can make every η positive."""
    axis = integrals.axis
    rows = integrand.levels[axis].rows.select(integrals.levels)
    directions = integrand.directions.take(rows.indices, axis=1)
    eta = integrand.eta[rows.indices]
    eta += (directions[:axis] * rows.repeat_for_children(integrals.outer_deviations)).sum(axis=0)
    eta += _MAX_INNER_DEVIATION * np.abs(directions[axis + 1 : integrand.axis_count]).sum(axis=0)
    loadings = directions[axis]
    roots = -eta / loadings
    lower = np.maximum.reduceat(np.where(loadings > 0, roots, -np.inf), rows.starts)
    upper = np.minimum.reduceat(np.where(loadings < 0, roots, np.inf), rows.starts)
    centers = np.clip(integrals.centers, lower, upper)

    nearest = np.where(centers - lower < upper - centers, lower, upper)
    is_near = np.abs(nearest - centers) < _MAX_BOUND_DISTANCE * integrals.sds
    is_binding = roots == rows.repeat_for_children(nearest)
    binding_rows = np.maximum.reduceat(is_binding * np.arange(len(roots)), rows.starts)[is_near]
    velocities = np.where(is_near, 0.0, integrals.velocities)
    velocities[: len(directions), is_near] = -directions[:, binding_rows] / loadings[binding_rows]
    bounds = np.array([lower, upper])
    return integrals._replace(centers=centers, velocities=velocities, bounds=bounds)
