"""The trapezoid rule on a lattice that is extended and refined until it meets a tolerance.

For an integrand that is analytic and decays, the rule's error falls geometrically with the
frequency ω = 2π/step. By Poisson summation that error is the real part of the integrand's Fourier
transform at ω. The residuals of Stein's identities are its imaginary part times ω and its real part
times ω², so together they measure the error wherever the nodes happen to fall.
"""

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Vector
from convlab.models.likelihood.nested_quadrature.integrals import Integrals
from convlab.models.likelihood.nested_quadrature.integrand import Integrand
from convlab.models.likelihood.nested_quadrature.integrator import Integrator
from convlab.models.likelihood.nested_quadrature.moments import NodeSums

MAX_FREQUENCY = 7.0
"""The largest ω, in reciprocal posterior SDs, by which a residual is divided. It is about that of a
Gaussian integrand. Derivatives magnify an error of higher frequency, so it must be smaller."""
_MAX_TOLERANCE = 1e-2
"""The loosest tolerance, for integrals at outer nodes of negligible weight."""
_STEP_SAFETY_FACTOR = 0.95
"""The first step is this fraction of that at which the predicted error equals the tolerance."""
_MAX_SHARPNESS = 3.0
"""Limits the sharpness, in reciprocal posterior SDs, that the first step allows for. A sharper
transition may lie outside the range of the posterior, so it is left to step halving."""
_GAUSSIAN_SHARPNESS, _GAUSSIAN_POINT_COUNT = 1e-2, 5
"""Below this sharpness, as for a variance near 0 or huge counts, Gauss–Hermite is tried first."""
_MAX_HALVINGS = 9
_BLOCK_SIZE_LIMITS = 3, 256
"""Limits of the number of nodes that are added to one end of a lattice at a time."""
_MAX_EXTENSIONS = 64


class TrapezoidIntegrator(Integrator):
    """Computes each one-dimensional integral of `integrand` to the relative `tolerance`."""

    def __init__(self, integrand: Integrand, tolerance: float) -> None:
        super().__init__(integrand)
        self.tolerance = tolerance

    def _get_sharpness(self, integrals: Integrals) -> Vector:
        """Return the sharpness in reciprocal posterior SDs."""
        return self.integrand.levels[integrals.axis].sharpness[integrals.levels] * integrals.sds

    def _has_work_left(self, integrals: Integrals) -> Mask:
        members = self.integrand.levels[integrals.axis].members[integrals.levels]
        return self.remaining_work[members] > 0

    def _choose_steps(self, integrals: Integrals) -> Vector:
        return integrals.sds * choose_steps(self._get_sharpness(integrals), integrals.tolerances)

    def _predict_node_counts(self, integrals: Integrals) -> Indices:
        steps = self._choose_steps(integrals)
        half_widths = _predict_half_widths(integrals.sds / steps, integrals.tolerances)
        return 2 * np.ceil(half_widths).astype(np.int16) + 1

    def _apply_rule(self, integrals: Integrals) -> tuple[NodeSums, Vector]:
        if self._get_sharpness(integrals).max() < _GAUSSIAN_SHARPNESS:
            sums = self._sum_gauss_hermite(integrals, _GAUSSIAN_POINT_COUNT)
            errors, is_inaccurate = _estimate_errors(integrals, sums, MAX_FREQUENCY)
            if not is_inaccurate.any():
                return sums, errors
        steps = self._choose_steps(integrals)
        sums = self._sum_lattices(integrals, np.zeros(len(steps)), steps, integrals.sds)
        halving_count = 0
        while True:
            frequencies = np.minimum(2 * np.pi * integrals.sds / steps, MAX_FREQUENCY)
            errors, is_inaccurate = _estimate_errors(integrals, sums, frequencies)
            indices = np.flatnonzero(is_inaccurate & self._has_work_left(integrals))
            if not len(indices) or halving_count == _MAX_HALVINGS:
                return sums, errors
            # Add the midpoints, outwards from the posterior mean as estimated so far.
            (means, sds), old_steps = sums.describe_offsets(indices), steps[indices]
            origins = (np.floor(means / old_steps) + 0.5) * old_steps
            midpoints = self._sum_lattices(integrals.select(indices), origins, old_steps, sds)
            sums.accumulate(indices, midpoints)
            sums.log_scale[indices] -= np.log(2)
            steps[indices] /= 2
            halving_count += 1

    def _sum_lattices(
        self, integrals: Integrals, origins: Vector, steps: Vector, sds: Vector
    ) -> NodeSums:
        """Sum over the offsets `origins` + k `steps`, for all integers k whose terms matter."""
        tolerances, log_steps = integrals.tolerances, np.log(steps)
        predicted = _predict_half_widths(sds / steps, tolerances).mean()
        half_width = int(np.clip(np.ceil(predicted), 1, _BLOCK_SIZE_LIMITS[1]))
        distances = np.arange(-half_width, half_width + 1)[:, None] * steps
        # The nodes' weights are not known yet. Allow for a posterior twice as wide as predicted.
        log_ratios = (distances / (2 * np.maximum(sds, steps))) ** 2 / 2
        inner_tolerances = _loosen_tolerances(tolerances, log_ratios)
        sums, log_terms = self._sum_nodes(
            integrals, origins + distances, log_steps, inner_tolerances
        )
        # For the lower and the upper end: the last node's |k|, and the log of the next term.
        ends = np.full((2, len(steps)), half_width)
        next_terms = _extrapolate_log_terms(log_terms[[1, -2]], log_terms[[0, -1]])
        for _ in range(_MAX_EXTENSIONS):
            log_ratios = sums.log_scale - next_terms.max(axis=0)
            is_open = (log_ratios < -np.log(tolerances)) & self._has_work_left(integrals)
            if not len(indices := np.flatnonzero(is_open)):
                break
            sides = next_terms[:, indices].argmax(axis=0)
            block_size = int(np.clip(ends[sides, indices].mean() / 2, *_BLOCK_SIZE_LIMITS))
            multiples = ends[sides, indices] + np.arange(1, block_size + 1)[:, None]
            block, log_terms = self._sum_nodes(
                integrals.select(indices),
                origins[indices] + multiples * ((2 * sides - 1) * steps[indices]),
                log_steps[indices],
                _loosen_tolerances(tolerances[indices], log_ratios[indices]),
            )
            sums.accumulate(indices, block)
            ends[sides, indices] += block_size
            next_terms[sides, indices] = _extrapolate_log_terms(log_terms[-2], log_terms[-1])
        return sums


def choose_steps(sharpness: Matrix, tolerances: Vector | float) -> Matrix:
    """Return the first steps in posterior SDs, for a `sharpness` in their reciprocal.

    The error is 2 exp(−ω²/2) for a Gaussian, and about exp(−ω/sharpness) for a function that is
    analytic only in a strip.
    """
    exponents, sharpness = np.log(2 / tolerances), np.minimum(sharpness, _MAX_SHARPNESS)
    return _STEP_SAFETY_FACTOR * 2 * np.pi / np.sqrt(2 * exponents + (exponents * sharpness) ** 2)


def convert_residuals(first: Matrix, second: Matrix, frequencies: Matrix | float) -> Matrix:
    """Return the relative errors, given the residuals of Stein's `first` and `second` identity."""
    return np.fmin(np.hypot(first, second / frequencies) / frequencies, 1.0)


def _estimate_errors(
    integrals: Integrals, sums: NodeSums, frequencies: Vector | float
) -> tuple[Vector, Mask]:
    """Return the relative errors, and whether they exceed the tolerances and the inherited errors.

    `frequencies` are in reciprocal posterior SDs.
    """
    first, *others = sums.compute_residuals(integrals)
    errors = convert_residuals(first, others[-1], frequencies)
    return errors, errors > integrals.tolerances + 2 * sums.inner_errors


def _predict_half_widths(sds: Vector, tolerances: Vector) -> Vector:
    """Return the nodes on each side that a Gaussian needs, given its `sds` in steps."""
    return np.sqrt(-2 * np.log(tolerances)) * sds - 0.5


def _loosen_tolerances(tolerances: Vector, log_ratios: Matrix) -> Matrix:
    """Return the tolerances at nodes whose terms are exp(−`log_ratios`) times the largest."""
    return np.minimum(tolerances * np.exp(np.maximum(log_ratios, 0.0)), _MAX_TOLERANCE)


def _extrapolate_log_terms(previous: Matrix, last: Matrix) -> Matrix:
    """Bound the log of the term after `last`, if the integrand is log-concave."""
    return np.fmax(2 * last - previous, -np.inf)
