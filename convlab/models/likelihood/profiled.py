"""What the Gaussian likelihoods share: β and σ² are profiled out, whatever the form of V.

With r² = (y − Xβ̂)'V⁻¹(y − Xβ̂), and ν = n (ML) or n − p (REML),

    deviance = log|V| + ν (1 + log(2π r²/ν)),

to which REML adds log|X'V⁻¹X|. Both r² and that determinant come from the Cholesky factor of
D'V⁻¹D, where D = [X, y − Xβ̂] and β̂ is the least-squares fit.
"""

import math
from abc import ABC
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.blas import idamax

from convlab.arrays import Matrix, Tensor, Vector
from convlab.covariance.evaluation import ZERO_SINGULAR_VALUE, SpectralParameters
from convlab.errors import ConvlabError, NoOptimumError
from convlab.families import Family, apply_weights
from convlab.formula.design import Design
from convlab.linalg.dense import solve_transposed_triangular
from convlab.models.likelihood.base import Likelihood, LikelihoodEvaluation
from convlab.models.likelihood.row_vectors import compute_row_products, transpose_matrix
from convlab.models.likelihood.whitening import whiten_fixed_columns

_MAX_PLATEAU_VARIANCE_RATIO = 1e10
"""A smaller residual variance than this allows would be lost in rounding."""
_EXACT_FIT_TOLERANCE = 1e-27
"""A residual sum of squares below this fraction of the fitted one is rounding error."""


@dataclass(frozen=True, eq=False)
class ProfiledEvaluation(LikelihoodEvaluation, ABC):
    """The profiled deviance at a batch of points."""

    likelihood: ProfiledLikelihood
    schur_cholesky: Tensor
    """(B, p + 1, p + 1) the upper Cholesky factor of D'V⁻¹D, where V is relative to σ²."""

    @property
    def residual_df(self) -> Vector:
        return self.likelihood.df - self.score_terms.trace_term.trace(axis1=1, axis2=2)

    def _invert_schur_cholesky(self) -> Tensor:
        """Return the transposed inverse of `schur_cholesky`."""
        identity = np.eye(self.schur_cholesky.shape[1])[None]
        return solve_transposed_triangular(self.schur_cholesky, identity)

    @cached_property
    def fixef(self) -> Matrix:  # type: ignore[override]
        correction = self.schur_cholesky[:, -1, -1:] * self._invert_schur_cholesky()[:, -1, :-1]
        whitened = self.likelihood.least_squares[self.response_indices] - correction
        return np.matvec(self.likelihood.fixed_basis.inverse, whitened)

    @property
    def penalized_squares(self) -> Vector:
        """r² = (y − Xβ)'V⁻¹(y − Xβ)."""
        return self.schur_cholesky[:, -1, -1] ** 2

    @property
    def dispersion(self) -> Vector:
        return self.penalized_squares / self.likelihood.df

    @property
    def fixed_cholesky(self) -> Tensor:
        """(B, p, p) the upper Cholesky factor of the whitened X'V⁻¹X."""
        return self.schur_cholesky[:, :-1, :-1]

    def compute_unscaled_covariance(self) -> Tensor:
        """Return (X'V⁻¹X)⁻¹ for the whitened X."""
        inverse = self._invert_schur_cholesky()[:, :-1, :-1]
        return inverse.mT @ inverse

    def compute_deviance_offset(self, fixef: Vector | None, dispersion: float | None) -> float:
        """Return the first member's increase in deviance if β or σ² is given, and not profiled."""
        df, relative_increase = self.likelihood.df, 0.0
        if fixef is not None:
            difference = self.likelihood.fixed_basis.forward @ (fixef - self.fixef[0])
            scaled = self.fixed_cholesky[0] @ difference
            relative_increase = float(scaled @ scaled / self.penalized_squares[0])
        offset = df * math.log1p(relative_increase)
        if dispersion is not None:
            log_ratio = math.log(self.dispersion[0] * (1 + relative_increase) / dispersion)
            offset += df * (math.expm1(log_ratio) - log_ratio)
        return offset


class ProfiledLikelihood[E: ProfiledEvaluation](Likelihood[E], ABC):
    """y ~ N(offset + Xβ, σ²V).

    Attributes
    ----------
    df
        ν, the degrees of freedom of σ².
    least_squares : (responses, p)
        The whitened β̂.
    """

    max_radius = 4.0
    refreshes_after_short_step = True

    def __init__(self, design: Design, family: Family, reml: bool) -> None:
        super().__init__(design, family)
        count, fixed_count = self.observation_count, len(design.fixed_names)
        if fixed_count >= count:
            raise ConvlabError(
                f"There are {fixed_count} fixed effects and only {count:.0f} observations, which "
                "leaves nothing to estimate a variance from."
            )
        self.is_restricted, self.df = reml, count - reml * fixed_count
        self.fixed_basis = whiten_fixed_columns(
            design.fixed, self.observations.total_weights, count
        )
        self._constant = 2 * reml * float(np.log(self.fixed_basis.forward.diagonal()).sum())
        if design.weights is not None:
            self._constant -= float(apply_weights(np.log(design.weights), design.frequencies).sum())

    def _fit_least_squares(self) -> Matrix:
        """Set `least_squares`, and return the responses less the offset."""
        design, y = self.design, np.atleast_2d(self.observations.y)
        y = y if design.offset is None else y - design.offset
        largest = abs(y.flat[idamax(y.ravel())])
        if largest and not 1e-140 < largest < 1e140:
            raise ConvlabError(
                f"'{design.response_name}' is of size {largest:.0e}, and its squares would be out "
                "of range. Give it in other units."
            )
        weighted = apply_weights(y, self.observations.total_weights)
        moments = compute_row_products(weighted, transpose_matrix(design.fixed))
        self.least_squares = np.vecmat(moments, self.fixed_basis.inverse) / self.observation_count
        return y

    def _reject_exact_fit(self, residual_squares: Vector) -> None:
        """Raise NoOptimumError if the least-squares `residual_squares` are rounding error."""
        fitted_squares = self.observation_count * np.vecdot(self.least_squares, self.least_squares)
        if (residual_squares <= _EXACT_FIT_TOLERANCE * fitted_squares).any():
            raise NoOptimumError(
                f"The fixed effects reproduce '{self.design.response_name}' exactly (is it "
                "constant?), so no variance is left to estimate."
            )

    def compute_deviance(self, log_determinants: Vector, penalized_squares: Vector) -> Vector:
        """Return the deviance from its determinant terms and r²."""
        variance = penalized_squares / self.df
        return log_determinants + self.df * (1 + np.log(2 * math.pi * variance))

    def _limit_shrinkage(self, evaluation: E) -> Vector:
        return evaluation.point.singular_values.max(axis=1) ** 2 / _MAX_PLATEAU_VARIANCE_RATIO

    def _scale_residual_variance(
        self, points: SpectralParameters, factor: Vector
    ) -> SpectralParameters:
        is_nonzero = points.singular_values > ZERO_SINGULAR_VALUE
        singular_values = is_nonzero * points.singular_values / np.sqrt(factor)[:, None]
        return points._replace(singular_values=np.maximum(singular_values, ZERO_SINGULAR_VALUE))
