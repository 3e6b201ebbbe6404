"""The sampling distribution of the fixed effects when an AR(1) structure has very few series.

The variance of a mean or a trend then grows like a power of 1 / (1 − ρ), which no expansion about
the estimate follows. Its plug-in value is too small, and Satterthwaite's df tend to 0 as ρ tends to
1, where the series is a random walk. So the covariance is averaged over the posterior of the
variance parameters, and the df are at least those of one contrast.
"""

from dataclasses import replace

import numpy as np

from convlab.arrays import Matrix
from convlab.formula.design import Design
from convlab.inference.small_sample.level_df import count_level_df
from convlab.inference.small_sample.sampling import SamplingDistribution
from convlab.inference.variance_uncertainty import average_over_posterior
from convlab.models.estimate import Estimate

_MAX_FEW_SERIES = 4
"""With more series, the differences between their means give a mean at least 4 df whatever ρ is."""
MIN_SERIES_DF = 1.0
"""The df of a variance that is estimated from one contrast."""


def has_few_series(design: Design) -> bool:
    """Return whether `design` has few AR(1) series, and df left for its other terms."""
    series = [term for term in design.terms if term.structure.endswith("ar1")]
    counts = [
        int(term.series.group_codes.max()) + 1 if term.series else len(term.levels)
        for term in series
    ]
    if design.residual is not None and design.residual.structure.endswith("ar1"):
        counts.append(int(design.residual.group_codes.max()) + 1)
    return any(count <= _MAX_FEW_SERIES for count in counts) and all(
        count_level_df(design.fixed, term.codes) > 0
        for term in design.terms
        if not term.structure.endswith("ar1")
    )


def widen_distribution(
    estimate: Estimate, distribution: SamplingDistribution
) -> SamplingDistribution:
    """Return one member's `distribution`, with at least the posterior mean squared error."""

    def compute_squared_errors(other: Estimate) -> Matrix:
        shift = estimate.model.likelihood.fixed_basis.forward @ (
            other.fixef_values - estimate.fixef_values
        )
        return other.whitened_covariance + np.outer(shift, shift)

    covariance = distribution.covariance
    variances, axes = np.linalg.eigh(covariance)
    if len(variances) and (variances > 0).all():
        root, inverse = axes * variances**0.5, axes / variances**0.5
        averaged = average_over_posterior(estimate, compute_squared_errors)
        ratios, rotation = np.linalg.eigh(inverse.T @ averaged @ inverse)
        covariance = root @ rotation * np.maximum(ratios, 1) @ (root @ rotation).T
    return replace(distribution, covariance=covariance, min_df=MIN_SERIES_DF)
