"""Polynomial and spline bases as R defines them, with frequencies counted as repeated rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from convlab.arrays import Matrix, Vector


def compute_quantiles(x: Vector, probabilities: ArrayLike, frequencies: Vector | None) -> Vector:
    """Return R's default (type 7) quantiles of `x`, with each value repeated by `frequencies`."""
    if frequencies is None:
        return np.quantile(x, np.asarray(probabilities, dtype=float))
    order = np.argsort(x)
    cumulative_counts = np.cumsum(frequencies[order])
    rank, fraction = np.divmod(np.asarray(probabilities) * (cumulative_counts[-1] - 1), 1)
    lower = x[order[np.searchsorted(cumulative_counts, rank, side="right")]]
    upper = x[
        order[
            np.searchsorted(
                cumulative_counts, np.minimum(rank + 1, cumulative_counts[-1] - 1), side="right"
            )
        ]
    ]
    return lower + fraction * (upper - lower)


def compute_root_mean_square(x: Vector, frequencies: Vector | None) -> np.float64:
    """Return √(Σx² / (n - 1)), which is the standard deviation if `x` is centered."""
    total = x @ x if frequencies is None else frequencies @ x**2
    count = len(x) if frequencies is None else frequencies.sum()
    return np.float64(np.sqrt(total / (count - 1)))


@dataclass(frozen=True, eq=False)
class OrthonormalPolynomials:
    """Orthonormal polynomials, defined by a three-term recurrence.

    norms[k+1] p[k+1] = (x - center - shifts[k]) p[k] - norms[k] p[k-1].
    """

    center: float
    shifts: Vector
    norms: Vector

    @classmethod
    def fit_recurrence(
        cls, x: Vector, degree: int, frequencies: Vector | None
    ) -> OrthonormalPolynomials:
        """Return the polynomials up to `degree` that are orthonormal over `x` (Stieltjes)."""
        weights = np.ones(len(x)) if frequencies is None else frequencies
        center = float(np.average(x, weights=weights))
        x = x - center
        shifts, norms = [], [np.sqrt(weights.sum())]
        previous, current = np.zeros(len(x)), np.full(len(x), 1 / norms[0])
        for _ in range(degree):
            shifts.append(weights @ (x * current**2))
            unnormalized = (x - shifts[-1]) * current - norms[-1] * previous
            norms.append(np.sqrt(weights @ unnormalized**2))
            previous, current = current, unnormalized / norms[-1]
        return cls(center, np.array(shifts), np.array(norms))

    def __call__(self, x: Vector) -> Matrix:
        """Evaluate the polynomials at `x`, with one column for each degree from 1."""
        x = x - self.center
        basis = np.empty((len(x), len(self.shifts)), order="F")
        previous, current = np.zeros(len(x)), np.full(len(x), 1 / self.norms[0])
        for k, shift in enumerate(self.shifts):
            basis[:, k] = ((x - shift) * current - self.norms[k] * previous) / self.norms[k + 1]
            previous, current = current, basis[:, k]
        return basis


def evaluate_spline_basis(
    x: Vector, knots: Vector, degree: int, intercept: bool, natural: bool
) -> Matrix:
    """Evaluate a B-spline basis, as R's `bs` and `ns` do.

    Parameters
    ----------
    x
        The evaluation points.
    knots
        The sorted knots, of which the first and last are the boundary.
    degree
        The degree of each polynomial piece.
    intercept
        Whether the basis spans the constant function.
    natural
        Whether the second derivative is zero at the boundary. Natural splines are extrapolated
        linearly, and others by their outermost polynomial piece.

    Returns
    -------
    numpy.ndarray
        Points × basis functions.
    """
    from scipy.interpolate import BSpline

    padded = np.pad(knots, degree, mode="edge")
    coefficients = np.eye(len(padded) - degree - 1)[:, 0 if intercept else 1 :]
    if not natural:
        return BSpline(padded, coefficients, degree)(x)
    second_derivatives = BSpline(padded, coefficients, degree)(knots[[0, -1]], nu=2)
    null_space = np.linalg.qr(second_derivatives.T, mode="complete")[0][:, 2:]
    spline = BSpline(padded, coefficients @ null_space, degree)
    clipped = np.clip(x, knots[0], knots[-1])
    basis = spline(clipped)
    outside = np.flatnonzero(x != clipped)
    basis[outside] += (x - clipped)[outside, None] * spline(clipped[outside], nu=1)
    return basis
