"""The sampling distribution of the estimated fixed effects, and the tests that follow from it."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from convlab.arrays import Matrix, Tensor, Vector
from convlab.optimizers.batch import BatchRecord

_MIN_DF = 1e-3
"""With fewer df the data do not estimate the variance at all, as with one cluster in each arm."""
_MAX_FINITE_DF = 1e9
"""Beyond this, the 95% critical value of t is the normal one to nine digits."""
_DF_TOLERANCE = 1e-4
"""Degrees of freedom that agree to this relative tolerance are treated as equal."""


@dataclass(frozen=True, eq=False)
class SamplingDistribution(BatchRecord):
    """The covariance of the whitened β̂, with the uncertainty that it inherits from the variances.

    Each method takes a hypothesis matrix L for the whitened β. The fields have a leading batch
    axis, which `get_member` removes, as `approximate_f` requires.
    """

    covariance: Matrix
    """The covariance from which standard errors are computed."""
    plugin_covariance: Matrix
    """Φ = (X'V⁻¹X)⁻¹, for the estimated V."""
    derivatives: Tensor
    """(d, p, p) the derivatives of Φ along directions in which the deviance has the Hessian I. The
    estimates of those coordinates are therefore uncorrelated, and each has the variance 2."""
    min_df: float = 0.0
    """If positive, it replaces fewer df, which could otherwise be NaN."""

    @classmethod
    def from_known_covariance(cls, covariance: Matrix) -> SamplingDistribution:
        """Return the normal distribution with this `covariance`, which has infinite df."""
        return cls(covariance, covariance, covariance[:, None][:, :0])

    def get_member(self, index: int) -> Self:
        """Return one member of a batch, without the batch axis."""
        return type(self)(
            self.covariance[index], self.plugin_covariance[index], self.derivatives[index]
        )

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_df(self, hypothesis: Matrix) -> Vector:
        """Return Satterthwaite's df, 2v² / var(v), for the variance v of each row of Lβ̂."""
        variances = compute_quadratic_forms(hypothesis, self.plugin_covariance)
        reciprocals = np.zeros(variances.shape)
        for derivative in np.moveaxis(self.derivatives, -3, 0):
            reciprocals += (compute_quadratic_forms(hypothesis, derivative) / variances) ** 2
        df = np.maximum(1 / reciprocals, self.min_df)
        return np.select([df > _MAX_FINITE_DF, df >= _MIN_DF], [math.inf, df], math.nan)

    def approximate_f(self, hypothesis: Matrix) -> tuple[float, float]:
        """Return λ and the denominator df for which λ × the Wald F statistic is approximately F.

        Following Fai and Cornelius (1996), F is the mean of the t² statistics along the
        eigenvectors of L cov(β̂) L', λ is 1, and the df match the expectation of F.
        """
        eigenvectors = np.linalg.eigh(hypothesis @ self.covariance @ hypothesis.T)[1]
        component_df = self.compute_df(eigenvectors.T @ hypothesis)
        if np.allclose(component_df, component_df[0], rtol=_DF_TOLERANCE):
            return 1.0, float(component_df.mean())
        if component_df.min() <= 2:
            return 1.0, 2.0
        return 1.0, 2 + len(hypothesis) / float((1 / (component_df - 2)).sum())


def compute_quadratic_forms(vectors: Matrix, matrix: Matrix) -> Vector:
    """Return v' `matrix` v for each row v of `vectors`. Leading axes of `matrix` are kept."""
    return np.einsum("...ij,ij->...i", vectors @ matrix, vectors)
