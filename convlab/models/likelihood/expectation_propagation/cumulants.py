"""Row-wise EP near a Gaussian posterior, and the leading term that it omits.

Row-wise EP omits the products of the higher cumulants of different rows (Opper, Paquet and Winther,
2013). If two rows are correlated only through a hub, with correlations r and s, the term of order l
is κ_l κ'_l (rs)^l / l!. The sum over all pairs in a level then takes one pass over the rows.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from convlab.arrays import Vector
from convlab.models.likelihood.expectation_propagation.approximation import (
    Approximation,
    GaussianPosterior,
)
from convlab.models.likelihood.expectation_propagation.regions import Hub, Sites
from convlab.models.likelihood.expectation_propagation.tilted import TiltedDistribution

_MIN_RELATIVE_HUB_VARIANCE = 1e-8
"""Keeps correlations finite at a singular Σ, where the omitted term vanishes."""
_MAX_VARIANCE_CHANGE = 0.5
"""A larger relative change in a hub's variance is beyond the range of the expansion."""


class RowCumulants(NamedTuple):
    """The standardized third and fourth cumulants of each row's tilted distribution."""

    skewness: Vector
    kurtosis: Vector


class RowState(NamedTuple):
    """Row-wise sites and their posterior, for an `approximation` that has no stars."""

    approximation: Approximation
    sites: Sites
    posterior: GaussianPosterior

    @classmethod
    def from_sites(cls, approximation: Approximation, sites: Sites) -> Self | None:
        """Return the state for `sites`, or None if they have no proper posterior."""
        posterior = approximation.compute_posterior([sites])
        return None if posterior is None else cls(approximation, sites, posterior)

    def build_tilted(self, node_count: int) -> TiltedDistribution:
        """Return the tilted distribution, with a rule of `node_count` nodes."""
        marginals = self.approximation.compute_marginals(self.posterior, None)
        rows = self.approximation.rows
        return TiltedDistribution(rows, None, self.sites, marginals, node_count, 1)

    def update_sites(self, node_count: int) -> tuple[Sites, RowCumulants]:
        """Return the sites after one undamped sweep, and the cumulants that it found."""
        tilted = self.build_tilted(node_count)
        log_normalizer, (mean, second, third, fourth) = tilted.compute_row_moments(4)
        update = tilted.match_row_moments(log_normalizer, mean, second).update
        square = mean * mean
        variance = second - square
        central_third = third - mean * (3 * variance + square)
        central_fourth = fourth - mean * 4 * central_third - square * (6 * variance + square)
        sites = Sites(self.sites.shift + update.shift, self.sites.precision + update.precision)
        skewness = central_third / (variance * np.sqrt(variance))
        return sites, RowCumulants(skewness, central_fourth / variance**2 - 3)

    def compute_gradient(self, dispersion_gradient: float) -> Vector:
        """Return the gradient that the sites imply, in the coordinates of the evaluation."""
        approximation = self.approximation
        terms = approximation.compute_score_terms(self.posterior, [self.sites], dispersion_gradient)
        return approximation.convert_to_gradient(terms)[0]

    def compute_gradient_change(self, other: RowState) -> Vector:
        """Return the gradient of `other` minus this one's, with the dispersion's to first order."""
        dispersion_change = 0.0
        if self.approximation.likelihood.family.has_dispersion:
            _, score, information = self.approximation.dispersion_derivatives
            old, new = (
                information @ (each.eta_variance + each.eta_change**2) - 2 * score @ each.eta_change
                for each in (self.posterior, other.posterior)
            )
            dispersion_change = float(new - old)
        return other.compute_gradient(dispersion_change) - self.compute_gradient(0.0)

    def compute_pair_correction(self, cumulants: RowCumulants, hubs: Sequence[Hub]) -> Vector:
        """Return the change in the gradient due to pairs of rows that share one of `hubs`.

        The pairs change each hub's variance, and each row's score. Sites impose those changes, and
        the Gaussian posterior carries them to the other effects. The result is NaN on failure.
        """
        approximation, likelihood = self.approximation, self.approximation.likelihood
        symbolic, values = likelihood.random.symbolic, likelihood.random_values
        products = symbolic.compute_cross_products(values, self.sites.precision[None])
        row_shift, hub_shifts = self.sites.shift, np.zeros((1, 1, symbolic.column_count))
        for hub in hubs:
            shift, precision = self._compute_pair_sites(cumulants, hub)
            row_shift = row_shift + shift
            products[0, hub.block_indices] += precision
            hub_mean = hub.select_effects(self.posterior.effect_change)
            hub.select_effects(hub_shifts)[...] += precision * hub_mean
        projection = symbolic.project_vectors(values, row_shift[None, None]) + hub_shifts
        if (corrected := approximation.solve_posterior(products, projection)) is None:
            return np.full(approximation.laplace.gradient.shape[1], np.nan)
        sites = self.sites._replace(shift=row_shift)
        return self.compute_gradient_change(RowState(approximation, sites, corrected))

    def _compute_pair_sites(self, cumulants: RowCumulants, hub: Hub) -> tuple[Vector, Vector]:
        """Return ν for each row and λ for each level, for a `hub` with one coefficient.

        ν is the derivative in the row's η of the pairs' term of order 3. That acts through the
        row's own skewness, and through the hub's variance.
        """
        posterior, codes = self.posterior, hub.codes
        blocks, (covariance,) = hub.compute_covariances(posterior.covariance)
        variance = blocks[0, 0] + _MIN_RELATIVE_HUB_VARIANCE / np.mean(hub.loadings**2)
        inverse_sd = np.where(posterior.eta_variance > 0, posterior.eta_variance**-0.5, 0.0)
        correlation = np.clip(covariance * inverse_sd * (variance**-0.5)[codes], -1, 1)
        square = correlation * correlation
        skewness, kurtosis = cumulants.skewness * square, cumulants.kurtosis * square * correlation
        third, fourth = skewness * correlation, kurtosis * correlation
        third_sum, fourth_sum = hub.sum_by_level(third), hub.sum_by_level(fourth)
        # Each square of a sum, less its diagonal, is a sum over ordered pairs of distinct rows.
        diagonal = hub.sum_by_level(3 * third**2 + fourth**2)
        variance_change = (3 * third_sum**2 + fourth_sum**2 - diagonal) / 6
        variance_change = np.clip(variance_change, -_MAX_VARIANCE_CHANGE, _MAX_VARIANCE_CHANGE)
        shift = kurtosis * (third_sum[codes] - third) / 6 + skewness * variance_change[codes] / 2
        return shift * inverse_sd, -variance_change / ((1 + variance_change) * variance)
