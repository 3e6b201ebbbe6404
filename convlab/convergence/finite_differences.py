"""Derivatives and rounding noise of any function, from its values alone.

Steps ignore bounds: a deviance is defined on both sides of them.
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.errors import ConvlabError

NUMDERIV_ZERO = float(np.sqrt(np.finfo(float).eps / 7e-7))  # numDeriv takes less than this as 0


@dataclass(frozen=True)
class HessianEstimate:
    """A Hessian, its eigenvalues in ascending order, and its cost."""

    matrix: Matrix
    eigenvalues: Vector
    evaluations: int
    seconds: float

    @classmethod
    def from_matrix(cls, matrix: Matrix, evaluations: int, seconds: float) -> HessianEstimate:
        """Wrap a symmetric `matrix`. Its eigenvalues are NaN unless it is finite."""
        finite = np.isfinite(matrix).all()
        eigenvalues = np.linalg.eigvalsh(matrix) if finite else np.full(len(matrix), np.nan)
        return cls(matrix, eigenvalues.astype(float), evaluations, seconds)


def compute_finite_differences(
    function: Callable[[Vector], float], x: Vector, step: float = 1e-4
) -> tuple[Vector, HessianEstimate]:
    """Compute the central-difference gradient and Hessian as lme4 does, from 2n² + 1 values.

    With f₊₋ for f(x + h eᵢ − h eⱼ), and so on: gᵢ = (f₊ − f₋) / 2h,
    Hᵢᵢ = (f₊ − 2f + f₋) / h² and Hᵢⱼ = (f₊₊ − f₊₋ − f₋₊ + f₋₋) / 4h².
    """
    difference = _CountingDifference(function, x)
    steps = step * np.eye(len(x))
    forward, backward = (
        np.array([difference(h) for h in steps]),
        np.array([difference(-h) for h in steps]),
    )
    hessian = np.diag((forward + backward) / step**2)
    for (i, a), (j, b) in combinations(enumerate(steps), 2):
        mixed = difference(a + b) - difference(a - b) - difference(b - a) + difference(-a - b)
        hessian[i, j] = hessian[j, i] = mixed / (4 * step**2)
    return (forward - backward) / (2 * step), difference.build_estimate(hessian)


def compute_richardson_hessian(function: Callable[[Vector], float], x: Vector) -> HessianEstimate:
    """Compute the Hessian by Richardson extrapolation, at the 4n(n + 1) + 1 points of R's numDeriv.

    The first step hᵢ is |xᵢ| / 10, plus 1e-4 where xᵢ is about zero, and is halved three times.
    Second derivatives Dᵢ along hᵢeᵢ and Dᵢⱼ along hᵢeᵢ + hⱼeⱼ are extrapolated to step zero; then
    Hᵢᵢ = Dᵢ / hᵢ² and Hᵢⱼ = (Dᵢⱼ − Dᵢ − Dⱼ) / 2hᵢhⱼ.
    """
    import numdifftools

    difference = _CountingDifference(function, x)
    sizes = 0.1 * np.abs(x) + 1e-4 * (np.abs(x) < NUMDERIV_ZERO)
    steps = np.diag(sizes)
    rows, columns = np.triu_indices(len(x), 1)
    directions = np.vstack([steps, steps[rows] + steps[columns]])
    second_derivatives = numdifftools.Derivative(
        lambda t: np.array([difference(t * direction) for direction in directions]),
        n=2,
        step=numdifftools.MaxStepGenerator(base_step=1.0, step_ratio=2, num_steps=4, step_nom=1),
        richardson_terms=3,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")  # the NaN in the result says it
        axes, pairs = np.split(np.ravel(second_derivatives(0.0)), [len(x)])
    scaled = np.diag(axes)
    scaled[rows, columns] = scaled[columns, rows] = (pairs - axes[rows] - axes[columns]) / 2
    return difference.build_estimate(scaled / np.outer(sizes, sizes))


def estimate_rounding_noise(
    function: Callable[[Vector], float], x: Vector, points: int = 32
) -> float:
    """Estimate the SD of the rounding error of `function` near `x`; NaN if it is not finite.

    It is that of the residuals from a quintic along a line that moves each xᵢ by up to 1e-4 of
    max(|xᵢ|, 0.01). With 32 points the estimate is good to about 15%.
    """
    degree = 5
    if points <= degree + 1:
        raise ConvlabError(f"Measuring noise takes at least {degree + 2} points, not {points}.")
    difference = _CountingDifference(function, x)
    half_width = 1e-4 * np.maximum(np.abs(x), 0.01)
    # Uneven spacing, because rounding errors at even steps can fall into a smooth pattern.
    line = np.polynomial.chebyshev.chebpts1(points)
    values = np.array([difference(t * half_width) for t in line])
    if np.isnan(values).any():
        return np.nan
    residuals = values - np.polynomial.Chebyshev.fit(line, values, degree)(line)
    return float(np.sqrt(residuals @ residuals / (points - degree - 1)))


class _CountingDifference:
    """Computes f(x + step) − f(x), and counts and times the calls.

    The result is NaN where either value is not finite. Subtracting first is exact for close values,
    so later sums add no rounding error of their own.
    """

    def __init__(self, function: Callable[[Vector], float], x: Vector) -> None:
        self.start_time = time.perf_counter()
        self.function, self.x = function, np.array(x, dtype=float)
        self.centre = float(function(self.x.copy()))
        self.evaluations = 1

    def __call__(self, step: Vector) -> float:
        if not step.any():
            return 0.0
        self.evaluations += 1
        difference = float(self.function(self.x + step)) - self.centre
        return difference if np.isfinite(difference) else np.nan

    def build_estimate(self, hessian: Matrix) -> HessianEstimate:
        return HessianEstimate.from_matrix(
            hessian, self.evaluations, time.perf_counter() - self.start_time
        )
