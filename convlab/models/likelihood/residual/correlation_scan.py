"""A search for ρ from one batch of deviances, where it is the only parameter.

The batch holds Chebyshev nodes around a moment estimate, whose polynomial locates the minimum, and
a grid over the whole range of ρ, which shows whether there is another.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from convlab.arrays import Vector

GRID_ANGLES = np.arcsin([-0.995, -0.9, -0.65, -0.3, 0.05, 0.4, 0.7, 0.9, 0.975, 0.997])
"""Unconstrained values of ρ at which the deviance is scanned for other local minima."""
_NODE_COUNT = 13
"""The polynomial then locates a minimum to the solver's tolerance, unless a bound is near."""
POINT_COUNT = _NODE_COUNT + len(GRID_ANGLES)
_NODES, _CURVE_POSITIONS = chebyshev.chebpts1(_NODE_COUNT), np.linspace(-1, 1, 2001)
_INTERPOLATION = np.linalg.solve(
    chebyshev.chebvander(_NODES, _NODE_COUNT - 1).T,
    chebyshev.chebvander(_CURVE_POSITIONS, _NODE_COUNT - 1).T,
)
"""Maps values at the nodes to those of their polynomial at `_CURVE_POSITIONS`."""


class CorrelationScan(NamedTuple):
    """The result of `scan_correlation`."""

    angle: float
    """The best unconstrained ρ near the moment estimate."""
    curvature: float
    """The deviance's second derivative at `angle`, or 0 if that is at an end of the interval."""
    unimodal_minimum: float
    """The lowest deviance of the scan if that has one local minimum, and otherwise −∞."""


def scan_correlation(
    compute_deviances: Callable[[Vector], Vector], centre: float, radius: float
) -> CorrelationScan:
    """Interpolate the deviance within `radius` of the angle `centre`, and scan all other angles."""
    angles = np.concatenate([centre + radius * _NODES, GRID_ANGLES])
    if not np.isfinite((values := compute_deviances(angles))[:_NODE_COUNT]).all():
        return CorrelationScan(centre, 0.0, -np.inf)
    ordered = values[np.sin(angles).argsort()]
    is_rising = ~(ordered[1:] < ordered[:-1])
    has_local_maximum = (is_rising[:-1] > is_rising[1:]).any()
    position, curvature = _interpolate_minimum(values[:_NODE_COUNT])
    minimum = -np.inf if has_local_maximum else values.min()
    return CorrelationScan(centre + radius * position, curvature / radius**2, minimum)


def _interpolate_minimum(values: Vector) -> tuple[float, float]:
    """Return the position and curvature of the minimum of the polynomial through `values`."""
    curve = (values - values[_NODE_COUNT // 2]) @ _INTERPOLATION
    position = float(_CURVE_POSITIONS[index := int(curve.argmin())])
    if not 0 < index < len(curve) - 1:
        return position, 0.0
    before, lowest, after = curve[index - 1 : index + 2].tolist()
    spacing, difference = _CURVE_POSITIONS[1] - _CURVE_POSITIONS[0], before - 2 * lowest + after
    return position + spacing * (before - after) / (2 * difference), difference / spacing**2
