"""The rows of a batch of integrands, and the Laplace approximation to each level's posterior.

The members of a batch are concatenated, as if they were further levels of the outermost factor.
Rows and levels are on the last axis of every array.

Derivatives are taken along Q *directions*: first the mean of the spherical effect on each of the D
axes, then the `LocalColumns` of X, then any dispersion.
"""

from typing import NamedTuple, Self

import numpy as np

from convlab.arrays import Indices, Matrix, Tensor, Vector
from convlab.families import Family, Observations
from convlab.families.base import Dispersion
from convlab.linalg.parallel import map_rows
from convlab.models.likelihood.laplace import LaplaceEvaluation
from convlab.models.likelihood.local_columns import LocalColumns, RowProjection
from convlab.models.likelihood.nested_quadrature.nesting import Nesting

_SYMMETRIC_LINK_STRIP, _EXPONENTIAL_LINK_STRIP = 2.6, 1.5
"""The usable half-width of the strip around the real η axis in which a row's likelihood is analytic
and bounded: a little under π for the logit, and under π/2 where the mean or hazard is exp(η)."""


class Children(NamedTuple):
    """The children of some levels, concatenated."""

    indices: Indices
    starts: Indices
    counts: Indices

    @classmethod
    def from_counts(cls, counts: Indices) -> Self:
        """Return the children of all levels, given the number that each has."""
        ends = counts.cumsum()
        return cls(np.arange(ends[-1]), ends - counts, counts)

    def select(self, levels: Indices) -> Children:
        """Return the children of `levels`, which may repeat, from those of all levels."""
        indices, starts, counts = self.from_counts(self.counts[levels])
        return Children(indices + (self.starts[levels] - starts).repeat(counts), starts, counts)

    def sum_by_parent(self, values: Tensor) -> Tensor:
        """Sum the last axis of `values` over each level's children."""
        if len(self.indices) == len(self.starts):
            return values
        return np.add.reduceat(values, self.starts, axis=-1)

    def repeat_for_children(self, values: Tensor) -> Tensor:
        """Repeat the last axis of `values` for each level's children."""
        if len(self.indices) == len(self.starts):
            return values
        return values.repeat(self.counts, axis=-1)


class AxisLevels(NamedTuple):
    """The L levels on one axis, with the inner axes eliminated from the Laplace approximation."""

    children: Children
    """On the next axis, or the rows if this axis is the last."""
    rows: Children
    members: Indices
    modes: Vector
    sds: Vector
    """The SD of the level's spherical effect, given those on the outer axes."""
    mode_derivatives: Matrix
    """(Q, L) the derivative of the conditional mode along each direction."""
    sharpness: Vector
    """The reciprocal half-width of the strip in which the integrand is expected to be analytic."""


class Integrand:
    """The integrands of the members of `laplace`, which must be finite.

    Attributes
    ----------
    eta : (N,)
        The linear predictor at the conditional modes.
    directions : (D + p, N)
        The derivative of η along each direction but the dispersion.
    levels
        The `AxisLevels` of each axis.
    information : (Q, D, L)
        For each of the L innermost levels, minus the derivative of its score along each direction.
    log_kernels : (N,)
        The rows' log-kernels at the modes.
    row_scores : (N,)
        The posterior mean of each row's score, which only the rules of `grid` write.
    rounding_errors
        The rounding error in the log-likelihood of each level on the innermost axis.
    log_constants, dispersion_constants : (B,)
        The terms of each member's log-likelihood, and of its derivative in the dispersion, that
        the family's log-kernel omits.
    """

    def __init__(
        self, laplace: LaplaceEvaluation, nesting: Nesting, fixed: LocalColumns | RowProjection
    ) -> None:
        likelihood, iterate, sort_rows = (
            laplace.likelihood,
            laplace.modes.iterate,
            nesting.sort_rows,
        )
        self.nesting, self.fixed, self.member_count = nesting, fixed, len(laplace)
        self.family: Family = likelihood.family
        self.axis_count, self._dispersions = len(nesting.axes), laplace.dispersion
        self.eta = sort_rows(iterate.eta).ravel()
        self.row_scores = np.full(len(self.eta), np.nan)
        self.observations = laplace.observations.transform_rows(
            lambda array: np.broadcast_to(sort_rows(array), iterate.eta.shape).ravel()
        )
        factor = laplace.factorization.covariance_factor[:, :, nesting.coefficient_indices]
        directions = np.empty((self.axis_count + len(fixed.values), *iterate.eta.shape))
        loadings = factor.mT @ sort_rows(likelihood.random_values)
        directions[: self.axis_count] = loadings.swapaxes(0, 1)
        directions[self.axis_count :] = sort_rows(fixed.values)[:, None]
        self.directions = directions.reshape(len(directions), -1)

        (log_likelihood, score, information), arguments = (
            iterate.expansion,
            laplace.family_arguments,
        )
        log_kernels = self.family.compute_log_kernel(*arguments)
        self.log_kernels = sort_rows(log_kernels).ravel()
        self.log_constants = log_likelihood - log_kernels.sum(axis=1)
        self.dispersion_constants = np.zeros(len(laplace))
        weighted = map_rows(np.multiply, self.directions, sort_rows(information).ravel())
        if self.family.has_dispersion:
            derivatives = self.family.compute_dispersion_derivatives(*arguments)
            kernel_score = self.family.compute_kernel_dispersion_score(*arguments)
            self.dispersion_constants = (derivatives.log_density - kernel_score).sum(axis=1)
            weighted = np.vstack([weighted, -sort_rows(derivatives.score).ravel()])
        self.levels = self._eliminate_axes(weighted, iterate.spherical_effects)
        errors = map_rows(_estimate_rounding_errors, iterate.eta, score, information)
        self.rounding_errors = self.levels[-1].children.sum_by_parent(sort_rows(errors).ravel())

    def compute_fixed_scores(self, level_scores: Tensor) -> Matrix:
        """Return the (p, B) score in the whitened β, given each outermost level's along `fixed`."""
        if isinstance(self.fixed, LocalColumns):
            return self.fixed.sum_levels(level_scores, self.nesting.axes[0].level_codes)
        scores = np.empty((self.member_count, len(self.nesting.row_order)))
        scores[:, self.nesting.row_order] = self.row_scores.reshape(scores.shape)
        return self.fixed.fixed_values @ scores.T

    def select_rows(self, rows: Indices) -> tuple[Observations, Dispersion]:
        """Return the observations in `rows`, and the dispersion, as `Family` takes them."""
        observations = self.observations.transform_rows(lambda array: array.take(rows))
        if self.member_count == 1 or not self.family.has_dispersion:
            return observations, float(self._dispersions[0])
        return observations, self._dispersions[rows // len(self.nesting.row_order)]

    def _eliminate_axes(self, weighted: Matrix, spherical_effects: Matrix) -> list[AxisLevels]:
        """Apply Gaussian elimination to the information, from the innermost axis outwards.

        `weighted` holds minus the derivative of each row's score along each direction.
        """
        loadings = self.directions[: self.axis_count]
        levels: list[AxisLevels] = []
        sharpness, products = self._compute_row_sharpness(), np.empty(0)
        for index, axis in reversed(list(enumerate(self.nesting.axes))):
            children = Children.from_counts(np.tile(axis.child_counts, self.member_count))
            if levels:
                products = children.sum_by_parent(products)
            else:
                products = np.stack([children.sum_by_parent(weighted * z) for z in loadings], 1)
                self.information = products
            precisions = 1 + products[index, index]
            mode_derivatives = -products[:, index] / precisions
            products = products + mode_derivatives[:, None] * products[index]
            rows = Children.from_counts(np.tile(axis.row_counts, self.member_count))
            effects = axis.grouping.view_by_coefficient(spherical_effects)[:, axis.coefficient]
            levels.append(
                AxisLevels(
                    children,
                    rows,
                    np.arange(self.member_count).repeat(len(axis.level_codes)),
                    effects[:, axis.level_codes].ravel(),
                    precisions**-0.5,
                    mode_derivatives,
                    np.maximum.reduceat(sharpness[index], rows.starts),
                )
            )
        return levels[::-1]

    def _compute_row_sharpness(self) -> Matrix:
        """Return (D, N) `AxisLevels.sharpness` for single rows. Inner axes smooth outer ones."""
        loadings, link = self.directions[: self.axis_count], self.family.link
        variances = np.square(loadings / self.eta if link.eta_has_units else loadings)
        for index in range(self.axis_count - 1):
            variances[index] /= 1 + variances[index + 1 :].sum(axis=0)
        is_symmetric = getattr(link, "is_symmetric", False)
        strip = _SYMMETRIC_LINK_STRIP if is_symmetric else _EXPONENTIAL_LINK_STRIP
        return np.sqrt(variances) / strip


def _estimate_rounding_errors(eta: Matrix, score: Matrix, information: Matrix) -> Matrix:
    """Return the error in each row's log-likelihood that results from rounding `eta`."""
    return np.finfo(float).eps * (1 + np.abs(eta)) * (np.abs(score) + np.sqrt(np.abs(information)))
