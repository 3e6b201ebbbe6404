"""The map between the variance parameters and unconstrained coordinates, and the prior on those."""

from collections.abc import Sequence

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.bayes.distributions import VariancePrior
from convlab.bayes.variances import VarianceParameters
from convlab.models.likelihood.base import Likelihood
from convlab.models.likelihood.random_effects import RandomEffects


def build_centred_whitening(random: RandomEffects) -> Matrix:
    """Return `random.whitening` for coefficients of mean-centred predictors in correlated terms.

    The matrix is triangular, so centring zeroes the slopes' entries in the intercept's row. Priors
    on the SDs and correlations of these coefficients do not depend on a predictor's origin.
    """
    whitening = random.whitening.copy()
    for layout in random.terms:
        if layout.term.columns[0] == "(Intercept)":
            whitening[layout.span.start, layout.span.start + 1 : layout.span.stop] = 0
    return whitening


class VarianceTransform:
    """Unconstrained *positions*: log SDs, log √dispersion, and atanh of partial correlations.

    With z_ij the partial correlation of i and j given those before j, the correlation matrix has
    the Cholesky factor L_ij = z_ij Π_{l<j} √(1 − z_il²), with z_ii = 1. Under LKJ(η) in k
    dimensions the z_ij are independent, and atanh z_ij has the density (1 − z²)^(η + (k − 2 − j)/2)
    for j from 0 (Lewandowski, Kurowicka and Joe, 2009).

    Parameters
    ----------
    likelihood
        The likelihood, which defines the covariance pattern.
    variance_priors
        The prior of each SD, in the order of `get_sd_names`.
    lkj
        The shape η.
    """

    def __init__(
        self, likelihood: Likelihood, variance_priors: Sequence[VariancePrior], lkj: float
    ) -> None:
        pattern = likelihood.random.pattern
        self._priors, self._whitening = variance_priors, build_centred_whitening(likelihood.random)
        is_off_diagonal = pattern.rows > pattern.columns
        self._rows, self._columns = pattern.rows[is_off_diagonal], pattern.columns[is_off_diagonal]
        self._lkj_exponents = np.empty(len(self._rows))
        for block in likelihood.random.parametrization.correlated_spans:
            in_block = (block.start <= self._columns) & (self._columns < block.stop)
            self._lkj_exponents[in_block] = lkj + (block.stop - 2 - self._columns[in_block]) / 2
        self._has_residual_variance = likelihood.family.dispersion_is_residual_variance
        self.dimension = len(variance_priors) + len(self._rows)

    def compute_log_prior(self, positions: Matrix) -> Vector:
        """Return the log prior of each row of `positions` with its Jacobian, up to a constant."""
        log_prior = np.zeros(len(positions))
        for log_sd, prior in zip(positions.T, self._priors, strict=False):
            log_prior += prior.log_density(log_sd)
        if len(self._rows):
            fisher_z = positions[:, len(self._priors) :]
            log_prior -= 2 * np.log(np.cosh(fisher_z)) @ self._lkj_exponents
        return log_prior

    def compute_boundary_avoiding_log_ratio(self, positions: Matrix) -> Vector:
        """Return log(|Ψ|^½ Π p(SD)) minus `compute_log_prior`, for each row of `positions`.

        |Ψ|^½ is the product of the SDs, which the Jacobian supplies, and of each √(1 − z²). A
        dispersion has no such factor, unless 0 is a boundary value for it.
        """
        fisher_z = positions[:, len(self._priors) :]
        log_ratio = np.log(np.cosh(fisher_z)) @ (2 * self._lkj_exponents - 1)
        if self._has_residual_variance:
            log_ratio -= positions[:, len(self._priors) - 1]
        return log_ratio

    def constrain(self, positions: Matrix) -> VarianceParameters:
        """Return the batch of variance parameters at the rows of `positions`."""
        count, size = len(positions), len(self._whitening)
        sds = np.exp(positions[:, : len(self._priors)])
        factor = self._whitening * sds[:, None, :size]
        if len(self._rows):
            fisher_z = positions[:, len(self._priors) :]
            partial_correlations = np.tile(np.eye(size), (count, 1, 1))
            partial_correlations[:, self._rows, self._columns] = np.tanh(fisher_z)
            residual_sds = np.ones((count, size, size))
            residual_sds[:, self._rows, self._columns + 1] = 1 / np.cosh(fisher_z)
            factor = factor @ (partial_correlations * residual_sds.cumprod(axis=2))
        dispersion = sds[:, -1] ** 2 if sds.shape[1] > size else np.ones(count)
        return VarianceParameters(factor, dispersion)

    def constrain_position(self, position: Vector) -> VarianceParameters:
        """Return the variance parameters at one `position`, with no batch axis."""
        batch = self.constrain(position[None])
        return VarianceParameters(batch.factor[0], np.asarray(batch.dispersion[0]))

    def unconstrain(self, covariance: Matrix, dispersion: float) -> Vector:
        """Return the position of a positive definite whitened `covariance` and a `dispersion`."""
        cholesky = np.linalg.solve(self._whitening, np.linalg.cholesky(covariance))
        cholesky = np.linalg.qr(cholesky.T).R.T
        cholesky *= np.sign(cholesky.diagonal())
        # Entry (i, j) is the SD of coefficient i given the coefficients before j.
        conditional_sds = np.sqrt(np.cumsum(cholesky[:, ::-1] ** 2, axis=1))[:, ::-1]
        sds = np.append(conditional_sds[:, 0], dispersion**0.5)[: len(self._priors)]
        rows, columns = self._rows, self._columns
        fisher_z = np.arcsinh(cholesky[rows, columns] / conditional_sds[rows, columns + 1])
        return np.concatenate([np.log(sds), fisher_z])
