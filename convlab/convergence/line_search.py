"""Searches along a direction in which derivatives are useless, such as a plateau."""

import math

import numpy as np

from convlab.arrays import Vector
from convlab.convergence.local_function import LocalFunction

_MAX_BISECTIONS = 45
_MAX_MINIMIZATION_STEPS = 70
_LEVEL_RANGE = 10
"""A crossing is located once the change there is within this factor of the level."""
_MIN_MULTIPLE = 1e-12
_MAX_MULTIPLE, _MAX_TYPICAL_MULTIPLE = 4.0, 2.0
"""A side is flat if it is so for 4 steps, and until some parameter x has moved by 2 max(|x|, 1)."""


class Ray:
    """The change in the deviance from the offset `start`, at positive multiples of `direction`.

    Attributes
    ----------
    samples
        The change at each multiple that has been evaluated; +∞ where the function is undefined.
    """

    def __init__(
        self,
        function: LocalFunction,
        direction: Vector,
        start: Vector | float = 0.0,
        start_change: float = 0.0,
    ) -> None:
        self.function, self.direction = function, direction
        self.start, self.start_change = start, start_change
        self.samples = {0.0: 0.0}
        self._typical = float(function.compute_typical_multiples(direction))
        self._bound = function.compute_multiple_to_bound(direction)
        self._limit = min(max(_MAX_MULTIPLE, _MAX_TYPICAL_MULTIPLE * self._typical), self._bound)

    def get_offset(self, multiple: float) -> Vector:
        """Return the offset at `multiple`."""
        return self.start + multiple * self.direction

    def evaluate(self, multiple: float) -> float:
        """Return the change at `multiple`."""
        if multiple not in self.samples:
            change = self.function.compute_changes(self.get_offset(multiple)[None])[0]
            self.samples[multiple] = float(change) - self.start_change
        return self.samples[multiple]

    def find_crossing(self, level: float, locates_falls: bool = False) -> float | None:
        """Return about the first multiple at which |change| exceeds `level`, or None if none does.

        Bisecting back to that multiple finds a dip between a plateau and a steep rise. A fall
        ends the search at once, unless `locates_falls` is set.
        """
        lower, upper = 0.0, min(1.0, self._limit)
        while abs(self.evaluate(upper)) <= level:
            if upper >= self._limit:
                return None
            growth = 16 if 16 * upper < self._typical else 4
            # A parameter passes through 0 at `_typical`, and may be flat again on the other side.
            limit = min(self._typical, self._limit) if upper < self._typical else self._limit
            lower, upper = upper, min(growth * upper, limit)
        for _ in range(_MAX_BISECTIONS):
            change = abs(self.evaluate(upper)) if locates_falls else self.evaluate(upper)
            is_undefined = math.isinf(change)
            if change < _LEVEL_RANGE * level or upper < _MIN_MULTIPLE:
                break
            middle = upper / 16 if is_undefined and not lower else (lower + upper) / 2
            lower, upper = (
                (middle, upper) if abs(self.evaluate(middle)) <= level else (lower, middle)
            )
        if lower == self._typical and self.evaluate(upper) > 0:
            # The value at `lower` may equal the plateau's by coincidence, just beyond a dip.
            reflection = 2 * lower - upper
            if reflection > 0 and self.evaluate(reflection) < -level / 2:
                return reflection
        return upper

    def minimize(self, multiple: float, tolerance: float) -> None:
        """Sample towards the minimum, from a `multiple` at which the change is negative."""
        for _ in range(_MAX_MINIMIZATION_STEPS):
            further = min(2 * multiple, self._bound)
            if not self.evaluate(further) < self.evaluate(multiple) - tolerance:
                break
            multiple = further
        if not self.evaluate(further) > self.evaluate(multiple) + tolerance:
            return
        left, right = max(each for each in self.samples if each < multiple), further
        for _ in range(_MAX_MINIMIZATION_STEPS):
            lowest = self.evaluate(multiple)
            left_rise, right_rise = self.evaluate(left) - lowest, self.evaluate(right) - lowest
            is_left_wider = multiple - left > right - multiple
            if max(left_rise, right_rise) < -lowest / 2 or (
                left_rise < tolerance and is_left_wider
            ):
                break
            trial = (multiple + (left if is_left_wider else right)) / 2
            if self.evaluate(trial) < lowest:
                left, right = (left, multiple) if is_left_wider else (multiple, right)
                multiple = trial
            else:
                left, right = (trial, right) if is_left_wider else (left, trial)

    def rank_decreases(self, tolerance: float) -> list[float]:
        """Return the multiples that lower the deviance by over `tolerance`, from the best.

        The nearest of those within `tolerance` of the best comes first, which avoids going further
        onto a plateau than is needed.
        """
        lowest = min(self.samples.values())
        return sorted(
            (multiple for multiple, change in self.samples.items() if change < -tolerance),
            key=lambda multiple: (np.maximum(self.samples[multiple], lowest + tolerance), multiple),
        )
