"""Unbounded coordinates for the variance parameters of any model, and a weak prior for them.

Each variance has the coordinate log x, where x is its contribution to the variance of a row,
relative to the residual variance. The *shares* (1, x) / (1 + Σx) have a Dirichlet prior, which is
uniform in each variance near zero. A correlation parameter divides its range into two shares, with
a uniform prior, and its coordinate is the logarithm of their ratio.
"""

import numpy as np
from scipy.special import expit, log_expit

from convlab.arrays import Matrix, Vector
from convlab.covariance.evaluation import ZERO_SINGULAR_VALUE, SpectralParameters
from convlab.covariance.scaled_correlation import ScaledCorrelation
from convlab.covariance.spectral import Unstructured
from convlab.models.estimate import Estimate
from convlab.models.likelihood.generalized import GeneralizedLikelihood
from convlab.models.likelihood.random_effects import TermLayout

_BOUND_COORDINATE = 30.0
"""The magnitude of the coordinate of a parameter on its bound."""
_POSITIVE_RESIDUAL_SHAPE = 0.25
"""The Dirichlet shape of a residual variance that cannot be zero. With precise levels it gives
nearly the t interval of a level's own mean, and keeps a new level's within that of its df."""


class ShareCoordinates:
    """The coordinates of the variance parameters of `estimate`, whose other parameters are fixed.

    Attributes
    ----------
    origin
        The coordinates of `estimate`.
    shapes
        For each share, the coefficient of its logarithm in the log prior density.
    """

    def __init__(self, estimate: Estimate) -> None:
        self._likelihood = likelihood = estimate.model.likelihood
        self._parameters = parameters = estimate.parameter_values
        lower, upper = likelihood.lower_bounds, likelihood.upper_bounds
        units = np.ones(len(parameters))
        # A Cholesky factor is replaced by the SDs and partial correlations of the whitened term.
        self._unstructured_terms: list[tuple[TermLayout, slice, ScaledCorrelation]] = []
        spans = likelihood.parametrization.parameter_spans
        for layout, own in zip(likelihood.random.terms, spans, strict=False):
            structure, forward = layout.structure, layout.whitening.forward
            if isinstance(structure, Unstructured) and structure.size > 1:
                scaled = ScaledCorrelation("us", structure.size)
                factor = forward @ structure.build_factor(parameters[own])
                parameters[own] = scaled.extract_parameters(factor)
                lower[own], upper[own] = scaled.lower_bounds, scaled.upper_bounds
                self._unstructured_terms.append((layout, own, scaled))
            else:
                factors = forward @ structure.build_factor(np.eye(own.stop - own.start))
                units[own] = np.square(factors).sum(axis=(1, 2))
        if (
            isinstance(likelihood, GeneralizedLikelihood)
            and likelihood.family.dispersion_is_residual_variance
        ):
            units[-1] = 1 / likelihood.glm.dispersion
        self._is_correlation = is_correlation = np.isfinite(upper - lower)
        self._is_sd = is_sd = (lower == 0) & ~is_correlation & (units > 0)
        self._sd_count, self._units = np.count_nonzero(is_sd), units[is_sd]
        self._lower, self._widths = lower[is_correlation], (upper - lower)[is_correlation]
        positions = np.clip((parameters[is_correlation] - self._lower) / self._widths, 0, 1)
        with np.errstate(divide="ignore"):
            ratios = self._units * parameters[is_sd] ** 2, positions / (1 - positions)
            self.origin = np.log(np.concatenate(ratios)).clip(-_BOUND_COORDINATE, _BOUND_COORDINATE)
        self.shapes = np.ones(1 + self._sd_count + 2 * len(positions))
        if not _can_lack_residual_variance(estimate):
            self.shapes[0] = _POSITIVE_RESIDUAL_SHAPE

    def convert_to_points(self, coordinates: Matrix) -> SpectralParameters:
        """Return the likelihood's points for a batch of `coordinates`."""
        parameters, count = np.tile(self._parameters, (len(coordinates), 1)), self._sd_count
        parameters[:, self._is_sd] = np.sqrt(np.exp(coordinates[:, :count]) / self._units)
        positions = expit(coordinates[:, count:])
        parameters[:, self._is_correlation] = self._lower + self._widths * positions
        # The θ of an uncentred covariate loses digits. So these terms are converted as identity
        # matrices, which shows the scale of the point, and their blocks are then replaced.
        factors = []
        for layout, own, scaled in self._unstructured_terms:
            factors.append(scaled.build_factor(parameters[:, own]))
            parameters[:, own] = layout.structure.rows == layout.structure.columns
        points = self._likelihood.convert_to_points(parameters)
        for (layout, *_), factor in zip(self._unstructured_terms, factors, strict=True):
            span, norm = layout.span, np.linalg.norm(layout.whitening.forward)
            scales = np.linalg.norm(points.singular_values[:, span], axis=1, keepdims=True) / norm
            points.eigenvectors[:, span, span], singular_values, _ = np.linalg.svd(factor)
            points.singular_values[:, span] = (scales * singular_values).clip(ZERO_SINGULAR_VALUE)
        return points

    def compute_log_shares(self, coordinates: Vector) -> Vector:
        """Return the logarithms of the shares of the variances, and then of the correlations."""
        log_variances = np.append(0.0, coordinates[: self._sd_count])
        log_shares = log_variances - np.logaddexp.reduce(log_variances)
        logits = coordinates[self._sd_count :]
        return np.concatenate([log_shares, log_expit(logits), log_expit(-logits)])

    def differentiate_log_shares(self, coordinates: Vector) -> Matrix:
        """Return the Jacobian of `compute_log_shares`, as shares × coordinates."""
        count, identity = self._sd_count, np.eye(len(coordinates))
        shares = np.exp(self.compute_log_shares(coordinates))
        below, above = shares[count + 1 :].reshape(2, -1, 1)
        first = -shares[1 : count + 1] @ identity[:count]
        rows = first, identity[:count] + first, above * identity[count:], -below * identity[count:]
        return np.vstack(rows)


def _can_lack_residual_variance(estimate: Estimate) -> bool:
    """Return whether the effects could fit every row, or the residuals of one level of several."""
    design, fitted = estimate.model.design, estimate.fitted_residual
    if not estimate.model.family.is_linear:
        return False
    effect_count = sum(
        np.count_nonzero(np.bincount(term.codes, column != 0))
        for term in design.terms
        for column in term.values.T
    )
    has_several = fitted is not None and fitted.structure.sd_count > 1
    return has_several or estimate.n_observations <= int(effect_count) + len(design.fixed_names)
