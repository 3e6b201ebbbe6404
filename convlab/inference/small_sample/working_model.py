"""The linear mixed model that approximates a fit, as a function of its variance parameters.

Its marginal covariance is V = W⁻¹ + ZΣZ', where W is each row's expected information about η at
the conditional modes. For a Gaussian fit it is the model itself. V is linear in Σ and in any
dispersion φ, so the parameters are held as one block-diagonal matrix Ψ = diag(Σ, φ), for the
whitened Z. A gradient or a direction has the shape of Ψ. In a Gaussian model, V and Ψ are in units
of the estimated σ².

V is never formed: every operation is a pass over the rows, or uses the sparse Cholesky factor of
C = Λ'Z'WZΛ + I. Vectors are the rows of their matrices, and every result has a batch axis.
"""

from functools import cached_property

import numpy as np

from convlab.arrays import Matrix, Tensor, Vector
from convlab.families import apply_weights
from convlab.models.estimate_batch import EstimateBatch
from convlab.models.likelihood.laplace import LaplaceEvaluation
from convlab.models.likelihood.row_vectors import (
    RowVectors,
    add_effects,
    combine_vectors,
    project_on_effects,
    repeat_vectors,
    whiten_columns,
)

_MAX_DRAWN_VALUES, _DRAW_COUNT_RANGE = 1_000_000, (16, 500)
"""The draws for a simulated information. Longer data need fewer, as each holds more information."""
_MAX_UNREFINED_PIVOT = 1e4
"""A regression on the effects loses as many digits as the largest pivot of C has."""


class WorkingModel:
    """The working models of `estimates`.

    Attributes
    ----------
    values : (k, n)
        The whitened nonzero entries of Z.
    fixed : (p, n)
        The whitened X.
    counts : (n,)
        The number of observations that each row stands for.
    dispersion : (B,)
        The estimate of φ, in the units of Ψ.
    """

    def __init__(self, estimates: EstimateBatch) -> None:
        self.estimates, likelihood, evaluation = (
            estimates,
            estimates.model.likelihood,
            estimates.evaluation,
        )
        design, family = likelihood.design, likelihood.family
        self.random, self.has_dispersion = likelihood.random, family.has_dispersion
        self.values = self.random.compute_values()
        self.fixed = whiten_columns(likelihood.fixed_basis, design.fixed)
        if self.random.series:  # its iterative regression needs dense vectors
            self.fixed = np.asarray(self.fixed)
        self.counts = apply_weights(np.ones(len(design.fixed)), design.frequencies)
        if family.weights_multiply_log_likelihood(design):
            self.counts = apply_weights(self.counts, design.weights)
        if isinstance(evaluation, LaplaceEvaluation):
            eta, self.dispersion = evaluation.modes.iterate.eta, estimates.dispersion
        else:  # a linear model's weights do not depend on η
            eta, self.dispersion = (
                np.zeros((len(estimates), len(self.counts))),
                np.ones(len(estimates)),
            )
        observations, dispersion = (
            likelihood.observations.select(evaluation.response_indices),
            self.dispersion[:, None],
        )
        self._weights, _, derivatives = family.compute_expected_information(
            eta, observations, dispersion
        )
        # Relative to its value at the estimate, a row's 1/W is intercept + slope × φ.
        self._slopes = -derivatives / np.where(self._weights > 0, self._weights, np.inf)
        self._intercepts = np.maximum(1 - self._slopes * dispersion, 0)

    def compute_weights(self, dispersion: Vector) -> tuple[Matrix, Matrix]:
        """Return W at `dispersion`, and the derivative of −log W in the dispersion."""
        relative_variances = self._intercepts + self._slopes * dispersion[:, None]
        return self._weights / relative_variances, self._slopes / relative_variances


class MarginalCovariance:
    """V for `model` where Ψ has the diagonal blocks of `factor` `factor`'.

    A model with one member is broadcast against the batch `factor`.

    Attributes
    ----------
    fixed_cholesky : (B, p, p)
        The lower Cholesky factor of X'V⁻¹X. The *orthonormal* X has the identity in its place.
    """

    def __init__(self, model: WorkingModel, factor: Tensor) -> None:
        self.model, random, count = model, model.random, len(factor)
        self._symbolic, self._size = random.symbolic, len(model.values)
        self._point = random.parametrization.build_point(factor[:, : self._size], np.empty(0))
        dispersion = np.square(factor[:, self._size :]).sum(axis=(1, 2))
        weights, self._log_slopes = model.compute_weights(dispersion)
        products = self._symbolic.compute_cross_products(model.values, weights)
        self._weights = weights[:, None]
        self.factorization = random.solver.factorize(products, self._point.factor)

        residuals, information = self._regress_on_effects(repeat_vectors(model.fixed, count))
        self.fixed_cholesky = np.linalg.cholesky(information)
        self._orthonormalizer = np.linalg.inv(self.fixed_cholesky)
        self._residuals = combine_vectors(self._orthonormalizer, residuals)
        self._projections = self._project(self._residuals)  # Z'V⁻¹X

    @property
    def _tangent_factor(self) -> Tensor:
        """The Λ at which V is differentiated, which matters only for a long series."""
        return self._point.factor

    def _project(self, vectors: RowVectors) -> Tensor:
        """Return Z'W `vectors`."""
        return project_on_effects(self._symbolic, self.model.values, vectors * self._weights)

    def _add_effects(self, effects: Tensor, vectors: RowVectors) -> RowVectors:
        """Return `vectors` + Z `effects`. C-ordered `vectors` are updated in place."""
        return add_effects(self._symbolic, self.model.values, effects, vectors)

    def _regress_on_effects(self, vectors: RowVectors) -> tuple[RowVectors, Tensor]:
        """Return E = W⁻¹V⁻¹A and A'V⁻¹A, for A = `vectors`, which is overwritten.

        E = A − ZΛU is the residual of a ridge regression. It cancels where Σ is large, which a step
        of iterative refinement repairs. A'V⁻¹A = E'WE + U'U has no cancellation.
        """
        residuals = vectors
        spherical = np.zeros((*vectors.shape[:2], self._symbolic.column_count))
        needs_refinement = self.factorization.pivot_minus_one.max() > _MAX_UNREFINED_PIVOT
        for _ in range(2 if needs_refinement else 1):
            step = self.factorization.solve(self._project(residuals), -spherical)
            residuals = self._add_effects(-step.effects, residuals)
            spherical += step.spherical_effects
        return residuals, (residuals * self._weights) @ residuals.mT + spherical @ spherical.mT

    @property
    def restriction(self) -> Vector:
        """log|X'V⁻¹X|, which REML adds to the deviance."""
        return 2 * np.log(self.fixed_cholesky.diagonal(axis1=1, axis2=2)).sum(axis=1)

    @cached_property
    def restriction_gradient(self) -> Tensor:
        """The gradient of `restriction` in Ψ."""
        gradient = -self.model.random.products.sum_projected(self._point.factor, self._projections)
        if not self.model.has_dispersion:
            return gradient
        weighted = self._residuals * (self._weights * self._log_slopes[:, None])
        squares = (weighted @ self._residuals.mT).trace(axis1=1, axis2=2)
        return append_diagonal_entry(gradient, -squares)

    def compute_determinant_gradient(self) -> Tensor:
        """Return the gradient of log|V| in Ψ."""
        scaled_axes = self._point.eigenvectors / self._point.singular_values[:, None]
        if not self.model.has_dispersion:
            trace_term = self.factorization.compute_inverse_blocks().trace_term
            return scaled_axes @ trace_term @ scaled_axes.mT
        trace_term, panels = self.factorization.compute_conditional_covariance()
        variances = self._symbolic.compute_quadratic_forms(self.model.values, panels)
        derivative = np.vecdot(
            self._log_slopes, self.model.counts - self._weights[:, 0] * variances
        )
        return append_diagonal_entry(scaled_axes @ trace_term @ scaled_axes.mT, derivative)

    def _apply_direction(
        self, direction: Tensor, residuals: RowVectors | None = None
    ) -> RowVectors:
        """Return V̇V⁻¹A, where V̇ is the derivative of V along `direction`.

        `residuals` is W⁻¹V⁻¹A. By default A is the orthonormal X.
        """
        size, projections = (
            self._size,
            self._projections if residuals is None else self._project(residuals),
        )
        effects = self.model.random.products.apply_changes(
            self._tangent_factor, direction[:, :size, :size], projections
        )
        changes = direction[:, size:, size:].sum(axis=(1, 2))[:, None] * self._log_slopes
        vectors = (self._residuals if residuals is None else residuals) * changes[:, None]
        return self._add_effects(effects, vectors)

    def _compute_restricted_residuals(self, vectors: Tensor) -> Tensor:
        """Return W⁻¹P `vectors`, where P is V⁻¹ with X projected out."""
        explained = (vectors * self._weights) @ self._residuals.mT @ self._residuals
        return np.asarray(self._regress_on_effects(vectors.copy())[0]) - explained

    def _apply_to_draws(self, directions: Tensor, draws: Tensor) -> tuple[list[Tensor], ...]:
        """Return V̇Py along each of `directions`, for each side of `simulate_information`."""
        residuals = self._compute_restricted_residuals(draws)
        images = [
            np.asarray(self._apply_direction(each, residuals)) for each in directions.swapaxes(0, 1)
        ]
        return images, images

    def simulate_information(self, directions: Tensor) -> Tensor:
        """Return tr(PV̇ₐPV̇ᵦ) along (B, d) `directions`, as the mean of (V̇ₐPy)'P(V̇ᵦPy) over draws.

        A long series needs this, because its V is not linear in Ψ. The draws of y are the same in
        every run, and leave an error of a few percent in small degrees of freedom.
        """
        (count, _, row_count), rng = self._residuals.shape, np.random.default_rng(0)
        draw_count = int(np.clip(_MAX_DRAWN_VALUES // row_count, *_DRAW_COUNT_RANGE))
        sds = np.where(self._weights > 0, self._weights, np.inf) ** -0.5
        draws = np.broadcast_to(sds, (count, 1, row_count)) * rng.normal(
            size=(draw_count, row_count)
        )
        spherical = rng.normal(size=(1, draw_count, self._symbolic.column_count))
        self._add_effects(self._symbolic.apply_factor(self._point.factor, spherical), draws)
        images, right_images = self._apply_to_draws(directions, draws)
        solved = [self._weights * self._compute_restricted_residuals(each) for each in right_images]
        left, right = (
            np.stack(each, 1).reshape(count, len(images), -1) for each in (images, solved)
        )
        # The differences among the copies of a row inform only the dispersion.
        changes = directions[..., self._size :, self._size :].sum(axis=(2, 3))
        repeats = (self._log_slopes**2 @ (self.model.counts - 1))[:, None, None]
        return left @ right.mT / draw_count + repeats * changes[:, :, None] * changes[:, None, :]

    def differentiate_fixed_covariance(self, directions: Tensor) -> Tensor:
        """Return the derivatives of (X'V⁻¹X)⁻¹ along (B, d) `directions`, for the whitened X."""
        weighted = self._residuals * self._weights
        derivatives = (
            weighted @ self._apply_direction(each).mT for each in directions.swapaxes(0, 1)
        )
        return np.stack([self.convert_from_orthonormal(each) for each in derivatives], axis=1)

    def compute_inflation(self, directions: Tensor) -> Tensor:
        """Return Kenward and Roger's 2Λ, for (B, d) `directions` along which the information is I.

        Λ is the variance that β̂ gains from the error in Ψ. It is also, to first order, the amount
        by which the estimated (X'V⁻¹X)⁻¹ is too small. The result is for the whitened X.
        """
        variations = [self._compute_estimator_variation(each) for each in directions.swapaxes(0, 1)]
        # The estimate along each direction has the variance 2.
        return 2 * self.convert_from_orthonormal(2 * np.sum(variations, axis=0))

    def _compute_estimator_variation(self, direction: Tensor) -> Tensor:
        """Return the covariance of the derivative of β̂ along `direction`, for the orthonormal X.

        It is A'V⁻¹A − A'V⁻¹XX'V⁻¹A with A = V̇V⁻¹X, and is zero in a balanced design.
        """
        vectors = self._apply_direction(direction)
        explained = (self._residuals * self._weights) @ vectors.mT
        fitted = combine_vectors(explained.mT @ self._orthonormalizer, self.model.fixed)
        return self._regress_on_effects(vectors - fitted)[1]

    def convert_from_orthonormal(self, covariances: np.ndarray) -> Tensor:
        """Convert `covariances` of the orthonormal X's coefficients to those of the whitened X."""
        basis = self.model.estimates.sigma[:, None, None] * self._orthonormalizer
        return basis.mT @ covariances @ basis


def append_diagonal_entry(matrices: Tensor, entries: Vector | float) -> Tensor:
    """Return diag(matrix, entry) for each of `matrices` and `entries`."""
    result = np.zeros((len(matrices), *[matrices.shape[1] + 1] * 2))
    result[:, :-1, :-1], result[:, -1, -1] = matrices, entries
    return result
