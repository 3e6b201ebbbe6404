"""The noise of a function, and finite-difference steps that suit its noise and its scaling.

A step h is *calibrated* if the even part of the change, (f(x + h) + f(x − h)) / 2 − f(x), is far
above the noise and otherwise small. No step needs to be known in advance, so the parameters' units
do not matter.
"""

import math
from typing import NamedTuple

import numpy as np

from convlab.arrays import EPSILON, Mask, Matrix, Vector
from convlab.convergence.local_function import LocalFunction

MIN_TARGET_CHANGE = 5e-5
"""The even part for a function without noise: a step of 0.007 standard errors. The truncation error
of the derivatives is of the same order."""
_SIGNAL_TO_NOISE = 500
_TARGET_RANGE = 5
"""An even part within this factor of the target is accepted."""
_MAX_SLOPE_RATIO = 2e5
"""Where the function is linear, the odd part limits the step, at this multiple of the target."""
_MAX_PASSES = 40
_MAX_STEP_FACTOR = 1e3
_MIN_BRACKET_RATIO, _MIN_UNDEFINED_BRACKET_RATIO = 1.002, 1.3
"""A narrower bracket holds a discontinuity, or the edge of the function's domain."""
_MIN_RELATIVE_STEP = 1e-14
"""A shorter step, as a fraction of the first one that was tried, is not sought."""
_LONG_STEP_FRACTION = 1 / 16
"""A step is long if it moves a parameter x by this share of max(|x|, 1)."""
_MIN_END_SIGNAL_TO_NOISE = 30
_MIN_SHORTFALL = 0.75
"""See `_detect_plateaus`. A quadratic has 0, and an exponential tail at least 1."""

_NOISE_NODES = np.random.default_rng(0).uniform(-0.1, 0.1, 24) + np.tile(np.linspace(-1, 1, 8), 3)
"""Uneven spacing, because rounding errors at even steps can fall into a smooth pattern."""
_NOISE_SPAN = 0.03
"""The half-width of the sampled line, in steps. A cubic then fits to 1e-7 of the target change."""
_NOISE_DEGREE = 3


class Steps(NamedTuple):
    """Calibrated steps along several directions.

    Attributes
    ----------
    offsets : (k, n)
        The steps.
    changes : (2, k)
        The change in the deviance after each step, and after its opposite.
    is_regular : (k,)
        Whether the function is smooth and measurably changing on both sides. If not, the direction
        is flat on at least one side, or meets the edge of the function's domain.
    """

    offsets: Matrix
    changes: Matrix
    is_regular: Mask

    def select(self, mask: Mask) -> Steps:
        """Return the steps for which `mask` is true."""
        return Steps(self.offsets[mask], self.changes[:, mask], self.is_regular[mask])


def compute_target_change(noise: float) -> float:
    """Return the even part of the change that steps should cause, given the SD of the noise."""
    return max(MIN_TARGET_CHANGE, _SIGNAL_TO_NOISE * noise)


def measure_noise(function: LocalFunction, steps: Matrix, centre: Vector | float = 0.0) -> float:
    """Estimate the SD of the noise near the offset `centre`, from values along a short line.

    As in Moré and Wild's ECnoise, the line is lengthened while the values repeat, which shows that
    they are rounded. The estimate is the SD of the residuals from a cubic. It uses 8 values, or 24
    if the noise is large enough to decide the steps.
    """
    floor = EPSILON * abs(function.value)
    if not len(steps):
        return floor
    weights = np.random.default_rng(0).uniform(0.5, 1, len(steps)) * (-1) ** np.arange(len(steps))
    direction = _NOISE_SPAN * weights @ steps / math.sqrt(len(steps))
    first, others = _NOISE_NODES[:8, None], _NOISE_NODES[8:, None]
    # Values also repeat on a plateau, and a line that leaves it would measure the function's shape.
    length, max_length = (
        1.0,
        max(float(function.compute_typical_multiples(direction)) / 4, 1 / _NOISE_SPAN),
    )
    while True:
        changes = function.compute_changes(centre + first * direction)
        if 2 * len(np.unique(changes)) > len(changes) or np.isinf(changes).any():
            break
        if (length := 10 * length) > max_length:
            break
        direction = 10 * direction
    noise = _compute_residual_sd(changes)
    if not compute_target_change(10 * noise) <= MIN_TARGET_CHANGE or math.isnan(noise):
        changes = np.concatenate([changes, function.compute_changes(centre + others * direction)])
        noise = _compute_residual_sd(changes)
    if length > 1:  # rounding errors are smaller than any gap between two rounded values
        noise = min(noise, np.diff(np.unique(changes)).min(initial=math.inf))
    return floor if math.isnan(noise) else max(float(noise), floor)


def _compute_residual_sd(changes: Vector) -> float:
    is_defined = np.isfinite(changes)
    if (residual_df := np.count_nonzero(is_defined) - _NOISE_DEGREE - 1) < 3:
        return math.nan
    design = np.vander(_NOISE_NODES[: len(changes)][is_defined], _NOISE_DEGREE + 1)
    centred = changes[is_defined] - changes[is_defined][0]
    residuals = centred - design @ np.linalg.lstsq(design, centred)[0]
    return math.sqrt(residuals @ residuals / residual_df)


def calibrate_steps(
    function: LocalFunction, directions: Matrix, max_multiples: Vector, target: float
) -> Steps:
    """Scale each of `directions`, by at most `max_multiples`, to cause the `target` even part.

    All directions are evaluated in one batch for each pass. A quadratic needs at most two passes.
    """
    count = len(directions)
    typical = function.compute_typical_multiples(directions)
    multiples, changes = np.minimum(1.0, max_multiples), np.zeros((2, count))
    too_short, too_long = np.zeros(count), np.full(count, np.inf)
    min_ratios, has_failed = np.full(count, _MIN_BRACKET_RATIO), np.zeros(count, bool)
    is_regular, is_active = np.zeros(count, bool), np.ones(count, bool)
    for remaining_passes in reversed(range(_MAX_PASSES)):
        offsets = multiples[:, None] * directions
        changes[:, is_active] = function.compute_symmetric_changes(offsets[is_active])
        is_defined = np.isfinite(changes).all(axis=0)
        even, odd = changes.mean(axis=0), (changes[0] - changes[1]) / 2
        ratios = np.maximum(np.abs(even) / target, (odd / (_MAX_SLOPE_RATIO * target)) ** 2)
        ratios[~is_defined] = np.inf
        is_short, is_long = ratios < 1 / _TARGET_RANGE, ratios > _TARGET_RANGE

        smaller, larger = np.sort(np.abs(changes), axis=0)
        is_uneven = np.where(is_long, smaller < target, smaller < larger / 2)
        is_candidate = is_active & is_defined & ~is_short & is_uneven
        is_active &= ~_detect_plateaus(function, offsets, changes, is_candidate)
        is_regular |= is_active & ~is_short & ~is_long

        too_short = np.where(is_short, multiples, too_short)
        is_retried = is_active & ~is_defined & ~has_failed  # one failure may be an isolated point
        has_failed |= is_retried
        too_long = np.where(is_long & ~is_retried, multiples, too_long)
        min_ratios[is_long] = np.where(
            is_defined, _MIN_BRACKET_RATIO, _MIN_UNDEFINED_BRACKET_RATIO
        )[is_long]
        is_active &= ~is_regular & (too_short < max_multiples) & (too_long > _MIN_RELATIVE_STEP)
        is_active &= too_long > min_ratios * too_short
        if not (is_active.any() and remaining_passes):
            break
        proposals = _propose_multiples(multiples, ratios, too_short, too_long, typical)
        proposals[is_retried] = 0.8 * multiples[is_retried]
        multiples = np.where(is_active, np.minimum(proposals, max_multiples), multiples)
    for index in np.flatnonzero(is_regular & (multiples > _LONG_STEP_FRACTION * typical)):
        is_regular[index] = not _ends_in_noise(function, offsets[index], target)
    return Steps(offsets, changes, is_regular)


def _ends_in_noise(function: LocalFunction, step: Vector, target: float) -> bool:
    """Return whether the change after a long `step`, or its opposite, may be only noise.

    Far along a plateau, cancellation can make a function arbitrarily inaccurate.
    """
    noise = max(measure_noise(function, 0.01 * step[None], end) for end in (step, -step))
    return noise > target / _MIN_END_SIGNAL_TO_NOISE


def _propose_multiples(
    multiples: Vector, ratios: Vector, too_short: Vector, too_long: Vector, typical: Vector
) -> Vector:
    """Extrapolate as for a quadratic, or bisect the bracket where that leads close to its ends."""
    factors = np.clip(ratios**-0.5, 1 / _MAX_STEP_FACTOR, _MAX_STEP_FACTOR)
    proposals = multiples * np.where(np.isinf(ratios), 0.05, factors)
    # A plateau usually ends within `typical`, and far beyond that the function may be inaccurate.
    limits = np.where(
        multiples < 0.99 * typical,
        np.clip(4 * multiples, _LONG_STEP_FRACTION * typical, typical),
        multiples * np.maximum(4, multiples / typical),
    )
    proposals = np.minimum(proposals, limits)
    positions = np.log(proposals / too_short) / np.log(too_long / too_short)
    must_bisect = (too_short > 0) & np.isfinite(too_long) & ~(np.abs(positions - 0.5) < 0.35)
    return np.where(must_bisect, np.sqrt(too_short * too_long), proposals)


def _detect_plateaus(
    function: LocalFunction, offsets: Matrix, changes: Matrix, is_candidate: Mask
) -> Mask:
    """Return which candidates stay flat on the side that changed less.

    A quadratic also changes little on one side, if the step crosses its minimum. But at twice the
    step it changes by twice that plus twice the even part, which a plateau falls short of.
    """
    is_plateau = np.zeros(len(offsets), bool)
    if is_candidate.any():
        forward, backward = changes[:, is_candidate]
        is_forward = np.abs(forward) < np.abs(backward)
        smaller, even = np.where(is_forward, forward, backward), (forward + backward) / 2
        steps = np.where(is_forward, 1.0, -1.0)[:, None] * offsets[is_candidate]
        distant = [step * min(2, function.compute_multiple_to_bound(step)) for step in steps]
        shortfalls = (2 * smaller + 2 * even - function.compute_changes(np.array(distant))) / even
        is_plateau[is_candidate] = np.where(
            np.isfinite(shortfalls), shortfalls > _MIN_SHORTFALL, np.abs(smaller / even) < 0.01
        )
    return is_plateau
