"""Product rules over all effects of a level at once, for one grouping factor and a canonical link.

They give the same integrals as the recursion in `integrator`, at a small fraction of its cost. The
effects are u = mode + Rx, where S = RR' is their covariance in the Laplace approximation. The
derivatives are those of `moments`, with all axes integrated out together: the vector a becomes the
matrix A of the derivatives of the mode, and T is I + A.
"""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Matrix, Tensor, Vector
from convlab.linalg.parallel import map_tasks, split_evenly
from convlab.models.likelihood.nested_quadrature.grid_kernels import (
    Grids,
    GridSums,
    LevelRows,
    sum_grids,
)
from convlab.models.likelihood.nested_quadrature.integrand import Integrand
from convlab.models.likelihood.nested_quadrature.integrator import (
    LOG_SQRT_TWO_PI,
    GaussHermiteIntegrator,
    build_gauss_hermite_rule,
)
from convlab.models.likelihood.nested_quadrature.moments import Derivatives
from convlab.models.likelihood.nested_quadrature.trapezoid import (
    MAX_FREQUENCY,
    TrapezoidIntegrator,
    choose_steps,
    convert_residuals,
)

_MIN_TASK_VALUES = 500_000
"""A thread's task has at least about this many nodes × rows, which take a millisecond."""
_TAIL_EXPONENTS = 1.6, 3.0
"""The log-integrand is assumed to fall as these powers of the distance, beyond the measured point
and before it. Both give a wider range than the power 2 of a Gaussian."""
_MIN_RANGE_FACTOR = 0.6
"""The shortest range, relative to that of a Gaussian."""
_STEP_FACTOR, _RANGE_FACTOR = 0.7, 1.3
"""The changes to an axis whose error or whose tail exceeds the tolerance."""
_MAX_ATTEMPTS, _MAX_HALF_WIDTH, _MAX_NODES = 4, 256, 100_000
"""A level that needs more attempts, or more nodes on one side or in all, is left to the recursion,
which refines only where the integrand requires it."""
_LATTICE = np.arange(-_MAX_HALF_WIDTH, _MAX_HALF_WIDTH + 1.0)

_multiply = partial(np.einsum, "ijl,jkl->ikl")
_multiply_transposed = partial(np.einsum, "ijl,kjl->ikl")
"""AB and AB' for matrices that have the levels on their last axis."""


class _GridIntegrals(NamedTuple):
    """The result of a product rule for I levels."""

    log_values: Vector
    derivatives: Derivatives
    """Its error is that of rounding alone."""
    residuals: Tensor
    """(D, 1 + 2D, I) those of E[s] = 0, E[sx'] = −I and E[ss'] = R'E[M + I]R, for s = R'g."""
    face_masses: Tensor
    """(2, D, I) the posterior mass of the lowest and of the highest abscissa of each axis."""


class _GridIntegrand:
    """The levels of `integrand`, in the form that the kernel takes."""

    def __init__(self, integrand: Integrand) -> None:
        self.integrand, axes, size = integrand, integrand.levels, integrand.axis_count
        rows = axes[0].rows
        roots = np.zeros((size, size, len(rows.starts)))
        for index, axis in enumerate(axes):
            roots[index] = (axis.mode_derivatives[:index, None] * roots[:index]).sum(axis=0)
            roots[index, index] = axis.sds
        self.rows = LevelRows(
            *integrand.family.build_canonical_rows(integrand.observations),
            np.require(integrand.eta, requirements="W"),
            integrand.directions,
            np.append(rows.starts, len(integrand.eta)),
            np.array([axis.modes for axis in axes]),
            roots,
            rows.sum_by_parent(integrand.log_kernels),
            integrand.row_scores,
        )

    def sum_grids(self, grids: Grids) -> GridSums:
        """Apply the kernel on several threads."""
        work = int(grids.counts.prod(axis=1) @ self.integrand.levels[0].rows.counts[grids.levels])
        if work < 2 * _MIN_TASK_VALUES:
            return sum_grids(self.rows, grids)
        count = len(grids.levels)
        parts = map_tasks(
            lambda own: sum_grids(self.rows, grids.select(own)),
            split_evenly(count, count * _MIN_TASK_VALUES // work),
        )
        return GridSums._make(np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))

    def integrate(self, grids: Grids) -> _GridIntegrals:
        """Apply the rules `grids`."""
        integrand, levels, size = self.integrand, grids.levels, self.integrand.axis_count
        sums, identity = self.sum_grids(grids), np.eye(size)[..., None]
        totals = sums.moments[0, 0]
        moments, score, information, face_masses = (each / totals for each in sums)
        modes, roots, mixed_information = (
            each.take(levels, axis=-1)
            for each in (self.rows.modes, self.rows.roots, integrand.information)
        )
        # g = F − u and s = R'g, as combinations of 1, x and F.
        unit = np.broadcast_to(identity, roots.shape)
        g = np.concatenate([-modes[:, None], -roots, unit], axis=1)
        transposed = roots.swapaxes(0, 1)
        s = _multiply(transposed, g)
        s_moments = _multiply(s, moments)
        curvature = _multiply(_multiply(transposed, information + identity), roots)
        residuals = s_moments.copy()
        residuals[:, 1 : 1 + size] += identity
        residuals[:, 1 + size :] = _multiply_transposed(s_moments, s) - curvature

        # A = −mixed_information RR', so Ag = velocities × s.
        velocities = -_multiply(mixed_information, roots)
        score += (velocities * s_moments[:, 0]).sum(axis=1)
        a = _multiply_transposed(velocities[:size], roots)
        v, transfer = _multiply(a, g), a + identity
        v[:, 1 + size :] = transfer
        gradient = _multiply_transposed(_multiply(transfer, information), transfer)
        gradient += _multiply_transposed(a, a) - _multiply_transposed(_multiply(v, moments), v)
        information = gradient + score[:size, None] * score[:size]

        volumes = (grids.scales * roots.diagonal()).prod(axis=1)
        log_values = self.rows.log_kernels[levels] - (modes**2).sum(axis=0) / 2
        log_values += np.log(totals * volumes) - size * LOG_SQRT_TWO_PI
        derivatives = Derivatives(score, information, gradient, integrand.rounding_errors[levels])
        return _GridIntegrals(log_values, derivatives, residuals, face_masses)

    def measure_decreases(self, distance: float) -> Tensor:
        """Return the (2, D, L) falls of the log-integrand at x = ∓`distance` along each axis."""
        integrand, rows = self.integrand, self.integrand.levels[0].rows
        steps = distance * self.rows.roots
        loadings = integrand.directions[: integrand.axis_count, None]
        changes = (loadings * rows.repeat_for_children(steps)).sum(axis=0)
        signs = np.array([-1.0, 1.0])[:, None, None]
        eta = integrand.eta + signs * changes
        log_kernels = integrand.family.compute_log_kernel(eta, integrand.observations, 1.0)
        prior_decreases = signs * (self.rows.modes[:, None] * steps).sum(axis=0)
        prior_decreases += (steps**2).sum(axis=0) / 2
        return self.rows.log_kernels - rows.sum_by_parent(log_kernels) + prior_decreases

    def build_common_grids(self, levels: Indices, abscissas: Vector, log_weights: Vector) -> Grids:
        """Return the same rule for every axis of `levels`."""
        shape = len(levels), self.integrand.axis_count
        ranges = np.zeros(shape, np.intp), np.full(shape, len(abscissas))
        return Grids(abscissas, log_weights, levels, *ranges, np.ones(shape))


class GaussHermiteGridIntegrator(GaussHermiteIntegrator):
    """The same rule as its base class. The error is the norm of each axis's residuals."""

    def _integrate_levels(self, levels: Indices) -> tuple[Vector, Matrix]:
        integrand = _GridIntegrand(self.integrand)
        rule = (each.ravel() for each in build_gauss_hermite_rule(self.point_count))
        result = integrand.integrate(integrand.build_common_grids(levels, *rule))
        errors = result.derivatives.error + np.linalg.norm(result.residuals, axis=1).sum(axis=0)
        return result.log_values, result.derivatives._replace(error=errors).pack()


class TrapezoidGridIntegrator(TrapezoidIntegrator):
    """Sums each level on one rectangular lattice, which is replaced if it misses the tolerance."""

    @cached_property
    def _grid_integrand(self) -> _GridIntegrand:
        return _GridIntegrand(self.integrand)

    def _predict_ranges(self) -> Tensor:
        """Return the (2, D, L) distances in x at which the integrand falls to the tolerance."""
        limit = -np.log(self.tolerance)
        radius = np.sqrt(2 * limit)
        ratios = limit / self._grid_integrand.measure_decreases(radius)
        factors = ratios ** (1 / np.where(ratios > 1, *_TAIL_EXPONENTS))
        return radius * np.fmax(factors, _MIN_RANGE_FACTOR)

    def _integrate_levels(self, levels: Indices) -> tuple[Vector, Matrix]:
        size, tolerance = self.integrand.axis_count, self.tolerance
        sharpness = np.array([axis.sharpness * axis.sds for axis in self.integrand.levels])
        steps, ranges = (
            choose_steps(sharpness[:, levels], tolerance),
            self._predict_ranges()[..., levels],
        )
        log_values = np.full(len(levels), np.nan)
        packed = np.empty((len(self.integrand.directions) + 2 * size**2 + 1, len(levels)))
        pending = np.arange(len(levels))
        for _ in range(_MAX_ATTEMPTS):
            widths = np.ceil(ranges[..., pending] / steps[:, pending] - 0.5)
            counts = widths.sum(axis=0) + 1
            is_small = (widths.max(axis=(0, 1)) <= _MAX_HALF_WIDTH) & (counts.prod(0) <= _MAX_NODES)
            if not len(pending := pending[is_small]):
                break
            widths, own_steps = widths[..., is_small], steps[:, pending]
            grids = Grids(
                _LATTICE,
                np.zeros(len(_LATTICE)),
                levels[pending],
                (_MAX_HALF_WIDTH - widths[0]).T.astype(np.intp, order="C"),
                counts[:, is_small].T.astype(np.intp, order="C"),
                own_steps.T.copy(),
            )
            own_values, derivatives, residuals, masses = self._grid_integrand.integrate(grids)
            frequencies = np.minimum(2 * np.pi / own_steps, MAX_FREQUENCY)
            second = residuals[:, 1 + size :].diagonal().T
            errors = convert_residuals(residuals[:, 0], second, frequencies)
            # The integrand is log-concave, so the next node has less than this extrapolated mass.
            is_short = masses ** (1 + 1 / widths) > tolerance
            is_coarse = errors > tolerance + 2 * derivatives.error
            has_failed = (is_short.any(axis=0) | is_coarse).any(axis=0)
            total_errors = derivatives.error + errors.sum(axis=0)
            packed[:, pending] = derivatives._replace(error=total_errors).pack()
            log_values[pending] = np.where(has_failed, np.nan, own_values)
            if not has_failed.any():
                break
            ranges[..., pending] *= np.where(is_short, _RANGE_FACTOR, 1.0)
            steps[:, pending] *= np.where(is_coarse, _STEP_FACTOR, 1.0)
            pending = pending[has_failed]
        if len(failed := np.flatnonzero(~np.isfinite(log_values + packed.sum(axis=0)))):
            log_values[failed], packed[:, failed] = super()._integrate_levels(levels[failed])
            rows = self.integrand.levels[0].rows.select(levels[failed])
            self.integrand.row_scores[rows.indices] = np.nan
        return log_values, packed
