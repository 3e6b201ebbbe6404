"""The Laplace approximation to a generalized mixed model's deviance, and its exact gradient.

    deviance = u'u − 2ℓ(η) + log|C̃|,  at the conditional modes u.

With score = ∂ℓ/∂η, W = −∂score/∂η is the observed information, and C = Λ'Z'WZΛ + I. The determinant
uses W̃ and C̃, which either equal W and C or, as in lme4, use the expected information.

The gradient follows by the adjoint method. The log-determinant depends on η through W̃, with the
derivative t = leverage × dW̃/dη for each row, where the leverages are the diagonal of ZΛC̃⁻¹Λ'Z'.
So the deviance's partial derivative in u is r = Λ'Z'(t − 2 score) + 2u. The modes respond to a
change in any parameter through C, never C̃, and a single solve for the adjoint λ = C⁻¹r accounts
for that response in all parameters at once. For the dispersion φ and G = ∂/∂Σ:

    ∂/∂β = X'(t − 2 score − WZΛλ),
    ∂/∂φ = the sum over rows of  leverage × ∂W̃/∂φ + ZΛλ × ∂score/∂φ − 2 ∂ℓ/∂φ,
    Λ'GΛ = the sum over levels j of  (I − C̃⁻¹)_jj − (u_j u_j' − (λ_j u_j' + u_j λ_j')/2).

Here u_j is the vector of level j, and (·)_jj is its diagonal block. To derive the last line, let
dΛ = ΛE, which changes the deviance by 2 tr(Λ'GΛ E). With u fixed, the change is 2 tr((I − C̃⁻¹)E)
through Λ in C̃, and (r − 2u)'Eu through η. The modes move by C⁻¹(E'u − (C − I)Eu). Adding r' times
that move to (r − 2u)'Eu leaves −2u'Eu + λ'Eu + u'Eλ.

At exact modes Λ'Z' score = u, and r reduces to Λ'Z't. The full form is used because it cancels, to
first order, the error in the computed modes, which large weights would magnify.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor, Vector
from convlab.covariance.evaluation import Basis, ScoreTerms, SpectralParameters
from convlab.families import Family, Observations
from convlab.formula.design import Design
from convlab.linalg.dense import compute_inner_products, compute_schur_complement
from convlab.linalg.iterative.solver import IterativeFactorization
from convlab.linalg.parallel import map_rows, sum_over_rows
from convlab.linalg.solver import Factorization
from convlab.models.likelihood.base import (
    MAX_VARIANCE_RATIO,
    LikelihoodEvaluation,
    estimate_difference_error,
)
from convlab.models.likelihood.determinant_curvature import (
    WeightDerivatives,
    compute_determinant_curvature,
)
from convlab.models.likelihood.generalized import GeneralizedLikelihood
from convlab.models.likelihood.modes import ConditionalModes, ConditionalModeSolver, ModeProblem
from convlab.models.likelihood.row_vectors import (
    RowVectors,
    SparseVectors,
    add_effects,
    compute_combinations,
    compute_row_products,
    multiply_vectors,
    project_on_effects,
    repeat_vectors,
)
from convlab.optimizers.objective import PredictedBlock

_MIN_GRADIENT_ERROR = 1e-12
"""A floor on `gradient_error`, for the sources that its estimate omits. Chosen empirically."""
_ROW_SUM_ERROR = 1e-13
"""The rounding error of the deviance, for each row and relative to its value. It is a few hundred
machine epsilons, chosen empirically."""
_MODE_ERROR = 1e-11
"""The error in log|C̃| from one inexact mode. The errors of q modes add up as √q. It is an
empirical typical value, a tenth of the worst case that the mode solver's step tolerance allows."""
_INFORMATION_RIDGE = 1e-13
"""Added, for each row, to the eigenvalues of X'V⁻¹X, which separation makes singular. It is
negligible beside a row's information, which is about 1 after whitening."""
_ETA_RELATIVE_ERROR = 1e-15
"""A few roundings: those of Xβ, of Zb and of the inverse link."""
_ETA_STEP = 1e-4
"""The step of a central difference in η, relative to η if it has units."""
_MAX_SUBTRACTED_PIVOT = 1e8
"""The Schur complement X'WX − zz' loses as many digits as the largest pivot of C has."""
_MIN_DIVERGING_GRADIENT = 0.25
"""A deviance that still falls this fast with the log of a negligible dispersion is unbounded. One
that has levelled out has a boundary there."""
_MIN_PIVOT = 0.05
"""A smaller pivot of C marks a mode that is about to merge with a saddle point. There log|C|, and
so the Laplace deviance, tends to −∞. Under a log-concave likelihood no pivot is below 1."""
_MAX_SD, _MAX_SCALAR_SD = 18.0, 25.0
"""The largest SDs of η for data that the modes do not separate. The deviance is nearly constant
beyond them, while the cost of integration grows with the SD."""
_MAX_SEPARATED_SD, _MAX_SEPARATED_SCALAR_SD = 15.0, 100.0
"""Beyond this SD of the random part of η, a binary response's own noise is under 2% of the latent
variance. A single scalar effect is cheap to integrate, so its likelihood is followed further."""


@dataclass(frozen=True, eq=False)
class LaplaceEvaluation(LikelihoodEvaluation):
    """The Laplace deviance at a batch of points. `factorization` is that of C̃."""

    likelihood: LaplaceLikelihood
    modes: ConditionalModes

    @property
    def observations(self) -> Observations:
        """The responses of the members."""
        return self.likelihood.observations.select(self.response_indices)

    @property
    def family_arguments(self) -> tuple[Matrix, Observations, Matrix]:
        """η, the observations and the dispersion, as the methods of `Family` take them."""
        return self.modes.iterate.eta, self.observations, self.dispersion[:, None]

    @property
    def fixef(self) -> Matrix:
        return self.likelihood.extract_fixef(self.point)

    @property
    def dispersion(self) -> Vector:
        return self.modes.dispersion

    @property
    def effects(self) -> Matrix:
        return self.modes.iterate.effects

    @property
    def residual_df(self) -> Vector:
        if not self.likelihood.family.dispersion_is_residual_variance:
            return super().residual_df
        effective_df = self.score_terms.trace_term.trace(axis1=1, axis2=2)
        return self.likelihood.observation_count - effective_df

    @property
    def is_noiseless(self) -> Mask:
        """Whether the model reproduces the response, but for rounding."""
        return self.likelihood.family.is_noiseless(self.observations, self.dispersion[:, None])

    @property
    def effect_sd(self) -> Vector:
        """The SD of the random part of η in a typical row, in units of `GlmEstimate.eta_unit`."""
        singular_values = self.point.singular_values[:, : len(self.likelihood.random_values)]
        return np.linalg.norm(singular_values, axis=1) / self.likelihood.whitened_eta_unit

    @property
    def has_degenerate_mode(self) -> Mask:
        """Whether the Laplace approximation is near a singularity, where C is singular."""
        is_degenerate = self.modes.factorization.pivot_minus_one.min(axis=1) < _MIN_PIVOT - 1
        return is_degenerate & (self.likelihood.integration_method == "laplace")

    @property
    def is_separated(self) -> Mask:
        """Whether the sign of η at the modes predicts every trial of a binomial response."""
        family = self.likelihood.family
        if not family.mean_is_probability:
            return np.zeros(len(self), bool)
        signs = family.compute_separation_signs(self.observations)
        return (signs * self.modes.iterate.eta).min(axis=1) > 0

    @property
    def radial_derivative(self) -> Vector:
        """The derivative of the deviance in the log of a common multiplier of β and Λ."""
        trace_term, quadratic_term, gradient = self.score_terms
        covariance_part = 2 * (trace_term - quadratic_term).trace(axis1=1, axis2=2)
        return covariance_part + np.vecdot(gradient, self.point.unconstrained)

    @property
    def exceeds_sd_limit(self) -> Mask:
        """Whether an accurate binomial deviance still falls at the largest SD that is searched."""
        is_scalar = len(self.likelihood.random_values) == 1
        is_large = self.effect_sd > (_MAX_SCALAR_SD if is_scalar else _MAX_SD)
        is_large &= self.likelihood.integration_method != "laplace"
        if not (is_large & self.likelihood.family.mean_is_probability).any():
            return np.zeros(len(self), bool)
        return is_large & ~self.is_separated & (self.radial_derivative < 0)

    @property
    def has_diverged(self) -> Mask:
        """Whether an SD is extreme, or the deviance is falling towards a limit that has no minimum.

        A whitened SD is in units of one row's sampling error, so it grows with the counts.
        """
        likelihood = self.likelihood
        max_sd = MAX_VARIANCE_RATIO**0.5 * max(likelihood.whitened_eta_unit, 1.0)
        has_diverged = (self.point.singular_values.max(axis=1) > max_sd) | self.has_degenerate_mode
        if likelihood.integration_method != "laplace" and likelihood.family.mean_is_probability:
            is_scalar = len(likelihood.random_values) == 1
            is_large = self.effect_sd > (
                _MAX_SEPARATED_SCALAR_SD if is_scalar else _MAX_SEPARATED_SD
            )
            if is_large.any():
                has_diverged |= is_large & self.is_separated & (self.radial_derivative < 0)
            has_diverged |= self.exceeds_sd_limit
        if self.likelihood.family.dispersion_is_residual_variance and self.is_noiseless.any():
            is_falling = self.score_terms.unconstrained[:, -1] > _MIN_DIVERGING_GRADIENT
            has_diverged |= self.is_noiseless & is_falling
        return has_diverged

    @cached_property
    def score_terms(self) -> ScoreTerms:  # type: ignore[override]
        return self._compute_score_terms(*self.factorization.compute_conditional_covariance())

    def generate_gradient_replicates(self) -> Iterator[Matrix]:
        assert isinstance(self.factorization, IterativeFactorization)
        singular_values = self.point.singular_values
        products = singular_values[:, :, None] * singular_values[:, None, :]
        for replicate in self.factorization.generate_replicates(includes_covariance=True):
            trace_term, quadratic_term, unconstrained = self._compute_score_terms(*replicate)
            yield self.scale_gradient((trace_term - quadratic_term) / products, unconstrained)

    def _compute_score_terms(self, trace_term: Tensor, covariance: Matrix) -> ScoreTerms:
        """Return the gradient, given the results of `compute_conditional_covariance` for C̃."""
        likelihood, family, iterate = self.likelihood, self.likelihood.family, self.modes.iterate
        symbolic, values = likelihood.random.symbolic, likelihood.random_values
        (_, score, information), arguments = iterate.expansion, self.family_arguments
        if likelihood.uses_expected_information:
            expected = family.compute_expected_information(*arguments)
            weight_derivative = expected.eta_derivative
        else:
            weight_derivative = family.compute_information_derivative(*arguments, iterate.expansion)
        leverage = symbolic.compute_quadratic_forms(values, covariance)
        eta_gradient = map_rows(lambda h, d, s: h * d - 2 * s, leverage, weight_derivative, score)

        spherical = iterate.spherical_effects[:, None]
        adjoint, adjoint_effects = self.modes.factorization.solve(
            symbolic.project_vectors(values, eta_gradient[:, None]), 2 * spherical
        )
        adjoint_eta = symbolic.add_effects(values, adjoint_effects[:, 0], np.zeros(score.shape))
        # The sum over levels of (u_j − λ_j)u_j', symmetrized.
        quadratic_term = likelihood.random.products.sum_spherical(
            self.factorization.covariance_factor, spherical - adjoint, spherical
        )
        quadratic_term = (quadratic_term + quadratic_term.mT) / 2
        eta_gradient = map_rows(lambda g, w, a: g - w * a, eta_gradient, information, adjoint_eta)
        fixed_gradient = compute_row_products(eta_gradient, likelihood.fixed_values)
        terms = ScoreTerms(trace_term, quadratic_term, fixed_gradient)
        if not family.has_dispersion:
            return terms

        derivatives = family.compute_dispersion_derivatives(*arguments)
        if likelihood.uses_expected_information:
            derivatives = derivatives._replace(information=expected.dispersion_derivative)
        by_row = leverage * derivatives.information + adjoint_eta * derivatives.score
        return self._append_dispersion(terms, (by_row - 2 * derivatives.log_density).sum(axis=1))

    def _append_dispersion(self, terms: ScoreTerms, derivative: Vector) -> ScoreTerms:
        return self.likelihood.append_dispersion_gradient(
            terms, derivative, self.dispersion_information, self.dispersion
        )

    @cached_property
    def dispersion_information(self) -> Vector:
        """Roughly the expected second derivative of the deviance in the dispersion."""
        return self.likelihood.family.approximate_dispersion_information(*self.family_arguments)

    @cached_property
    def fixed_products(self) -> tuple[Tensor, Tensor]:
        """X'WX and z = R⁻ᵀΛ'Z'WX, for the whitened X and the observed information W."""
        likelihood, fixed = self.likelihood, self.likelihood.fixed_values
        weighted = fixed * self.modes.iterate.expansion.information[:, None]
        projections = project_on_effects(
            likelihood.random.symbolic, likelihood.random_values, weighted
        )
        gram = multiply_vectors(weighted, fixed)
        return gram, self.modes.factorization.substitute_forward(projections)

    @property
    def min_conditional_information(self) -> Vector:
        """The smallest eigenvalue of X'WX, which tends to 0 if the data are separated."""
        return np.linalg.eigvalsh(self.fixed_products[0]).min(axis=1, initial=np.inf)

    @cached_property
    def marginal_information(self) -> tuple[Matrix, Tensor]:
        """The eigenvalues and eigenvectors of X'V⁻¹X, with V = W⁻¹ + ZΣZ'."""
        gram, z = self.fixed_products
        information = compute_schur_complement(gram, z, self.modes.factorization.compute_dual(z))
        pivots = self.modes.factorization.pivot_minus_one
        if (is_imprecise := pivots.max(axis=1) > _MAX_SUBTRACTED_PIVOT).any():
            information[is_imprecise] = self._sum_residual_products()[is_imprecise]
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        return eigenvalues, eigenvectors

    def _sum_residual_products(self) -> Tensor:
        """Return X'V⁻¹X without cancellation, as E'WE + U'U."""
        residuals, spherical = self._regress_fixed_on_effects()
        weighted = residuals * self.modes.iterate.expansion.information[:, None]
        return weighted @ residuals.mT + spherical @ spherical.mT

    def _regress_fixed_on_effects(self) -> tuple[RowVectors, Tensor]:
        """Return E = X − ZΛU, which is dη/dβ at the modes, and U = C⁻¹Λ'Z'WX, both transposed."""
        likelihood, factorization = self.likelihood, self.modes.factorization
        symbolic, fixed = (
            likelihood.random.symbolic,
            repeat_vectors(likelihood.fixed_values, len(self)),
        )
        spherical = factorization.substitute_backward(self.fixed_products[1])
        effects = symbolic.apply_factor(factorization.covariance_factor, spherical)
        return add_effects(symbolic, likelihood.random_values, -effects, fixed), spherical

    def predict_fixed_hessian(self) -> Matrix:
        """Return the Laplace deviance's Hessian in the whitened β, for one member and a sparse X.

        It is exact for one grouping factor; see `determinant_curvature`.
        """
        likelihood, (eta, observations, dispersion) = self.likelihood, self.family_arguments
        family, residuals = likelihood.family, self._regress_fixed_on_effects()[0]
        assert isinstance(residuals, SparseVectors)

        def differentiate_weights(eta: Matrix) -> Matrix:
            if likelihood.uses_expected_information:
                return family.compute_expected_information(
                    eta, observations, dispersion
                ).eta_derivative
            return family.compute_information_derivative(eta, observations, dispersion)

        step = _ETA_STEP * (eta if family.link.eta_has_units else 1.0)
        weights = WeightDerivatives(
            family.compute_information_derivative(eta, observations, dispersion),
            differentiate_weights(eta),
            (differentiate_weights(eta + step) - differentiate_weights(eta - step)) / (2 * step),
        )
        curvature = compute_determinant_curvature(
            likelihood.random.symbolic,
            likelihood.random_values,
            self.modes.factorization,
            self.compute_conditional_covariance(),
            residuals,
            weights,
        )
        (eigenvalues,), (eigenvectors,) = self.marginal_information
        return 2 * eigenvectors * eigenvalues @ eigenvectors.T + curvature[0]

    @cached_property
    def unconstrained_basis(self) -> Basis:  # type: ignore[override]
        """The coordinates of β follow the eigenvectors of its marginal information.

        With large counts, the information about a group-level effect is orders of magnitude below
        that about a row-level one. A unit is therefore one row's worth of marginal information,
        but at most the total SD of η. Finite differences then resolve every direction.
        """
        eigenvalues, eigenvectors = self.marginal_information
        singular_values = self.point.singular_values[:, : len(self.likelihood.random_values)]
        min_information = 1 / (1 + np.vecdot(singular_values, singular_values))[:, None]
        row_information = eigenvalues / self.likelihood.observation_count
        units = np.maximum(row_information, min_information) ** -0.5
        matrix, inverse = eigenvectors * units[:, None, :], eigenvectors.mT / units[:, :, None]
        if units.shape == self.point.unconstrained.shape:
            return Basis(matrix, inverse)
        padded = np.zeros((2, len(self), units.shape[1] + 1, units.shape[1] + 1))
        padded[..., :-1, :-1], padded[..., -1, -1] = (matrix, inverse), 1.0  # the log dispersion
        return Basis(*padded)


class LaplaceLikelihood(GeneralizedLikelihood[LaplaceEvaluation]):
    """The determinant uses the observed information, unless `uses_expected_information`."""

    needs_exact_modes: ClassVar[bool] = True
    """False for a subclass that uses the modes only to centre an error-controlled integration."""

    integration_method: ClassVar[str] = "laplace"

    def __init__(
        self, design: Design, family: Family, uses_expected_information: bool = False
    ) -> None:
        super().__init__(design, family)
        self.uses_expected_information = uses_expected_information

    @cached_property
    def whitened_eta_unit(self) -> float:
        """`GlmEstimate.eta_unit`, in units of one row's sampling error."""
        return self.glm.eta_unit * (self.glm.information.sum() / self.observation_count) ** 0.5

    @np.errstate(over="ignore", invalid="ignore", divide="ignore")
    def evaluate_responses(
        self,
        points: SpectralParameters,
        response_indices: Indices,
        warm_start: LaplaceEvaluation | None = None,
    ) -> LaplaceEvaluation:
        fixed_predictor = compute_combinations(
            points.unconstrained[:, : len(self.fixed_values)], self.fixed_values
        )
        if self.design.offset is not None:
            fixed_predictor += self.design.offset
        dispersion = self.extract_dispersion(points)
        problem = ModeProblem(
            self.extract_factor(points), fixed_predictor, dispersion, response_indices
        )
        solver = ConditionalModeSolver(
            self.random, self.random_values, self.family, self.observations, self.observation_count
        )
        solve = solver.solve if self.needs_exact_modes else solver.solve_inside_bounds
        modes = solve(problem, None if warm_start is None else warm_start.modes)
        factorization = self._factorize_determinant(problem, modes)
        value = modes.iterate.penalized_deviance + factorization.compute_log_determinant()
        value[~(np.isfinite(value) & (dispersion > 0))] = np.inf

        value_error, gradient_error = self._estimate_errors(problem, modes, value)
        errors = value_error + estimate_difference_error(factorization), gradient_error
        return LaplaceEvaluation(
            self, points, response_indices, value, *errors, factorization, modes
        )

    def _estimate_errors(
        self, problem: ModeProblem, modes: ConditionalModes, value: Vector
    ) -> tuple[Vector, Vector]:
        """Return `value_error` and `gradient_error`.

        Their sources are the sum over rows, the pivots, the tolerance of the modes, and the
        rounding of η. An error in η changes the value by its product with the score, and the score
        by its product with W, which is √W standard errors.
        """
        eta, fixed = modes.iterate.eta, problem.fixed_predictor
        _, score, information = modes.iterate.expansion

        def sum_rows(rows: slice) -> Matrix:
            squares = (np.vecdot(each[:, rows], each[:, rows]) for each in (eta, fixed, score))
            return np.array([*squares, information[:, rows].sum(axis=1)])

        eta_squares, fixed_squares, score_squares, total = sum_over_rows(sum_rows, eta.shape[1])
        mean_square = (eta_squares + fixed_squares) / eta.shape[1]
        eta_error = _ETA_RELATIVE_ERROR * np.sqrt(
            mean_square + (not self.family.link.eta_has_units)
        )
        shared_error = modes.factorization.relative_error
        shared_error = shared_error + eta_error * np.sqrt(score_squares)
        value_error = shared_error + _ROW_SUM_ERROR * (self.observation_count + np.abs(value))
        value_error += _MODE_ERROR * self.random.symbolic.column_count**0.5
        gradient_error = shared_error + eta_error * np.sqrt(np.abs(total))
        return value_error, np.fmax(gradient_error, _MIN_GRADIENT_ERROR)

    def _factorize_determinant(
        self, problem: ModeProblem, modes: ConditionalModes
    ) -> Factorization:
        if not self.uses_expected_information:
            return modes.factorization
        observations = self.observations.select(problem.response_indices)
        expected = self.family.compute_expected_information(
            modes.iterate.eta, observations, problem.dispersion[:, None]
        )
        products = self.random.symbolic.compute_cross_products(
            self.random_values, expected.information
        )
        return self.random.solver.factorize(products, problem.factor)

    def can_predict_block(self, free_count: int) -> bool:
        is_sparse = isinstance(self.fixed_values, SparseVectors) and not self.random.series
        return is_sparse and 2 * free_count > len(self.fixed_values)

    def predict_block(self, evaluation: LaplaceEvaluation) -> PredictedBlock:
        """Predict the block for β, whose differences would cost a gradient for each column."""
        basis, point = (
            evaluation.unconstrained_basis.matrix[0, :, : len(self.fixed_values)],
            evaluation.point,
        )
        own = basis[: len(self.fixed_values)]
        return PredictedBlock(
            self.locate_coordinates(fixef=True, dispersion=False),
            own.T @ evaluation.predict_fixed_hessian() @ own,
            lambda change: point._replace(unconstrained=point.unconstrained + basis @ change),
            self.max_hessian_error,
        )

    def compute_information(self, evaluation: LaplaceEvaluation) -> Tensor:
        """In Σ and β, return the average information of the working linear mixed model.

        That is the Gaussian model whose weights and response match the likelihood at the modes.
        """
        modes = evaluation.modes
        spherical = modes.iterate.spherical_effects
        directions = self.random.apply_coordinate_directions(evaluation, spherical)
        products, z = modes.factorization.compute_complement_products(directions)

        # In these coordinates X'V⁻¹X is diagonal. The ridge keeps it invertible under separation.
        fixed = slice(len(self.fixed_values))
        basis = evaluation.unconstrained_basis.matrix[:, fixed, fixed]
        ridge = _INFORMATION_RIDGE * self.observation_count
        eigenvalues = evaluation.marginal_information[0] + ridge
        fixed_diagonal = eigenvalues * np.vecdot(basis.mT, basis.mT)
        dual = modes.factorization.compute_dual(z)
        mixed = compute_inner_products(dual, evaluation.fixed_products[1]) @ basis
        # Eliminating β subtracts the second term twice. That leaves the average information of the
        # deviance profiled over β, so the whole matrix is positive semidefinite.
        sigma_block = products + (mixed / fixed_diagonal[:, None]) @ mixed.mT

        dimension = evaluation.gradient.shape[1]
        information = np.zeros((len(evaluation), dimension, dimension))
        entries = slice(directions.shape[1])
        indices = self.locate_coordinates(fixef=True, dispersion=False)
        information[:, entries, entries] = sigma_block
        information[:, entries, indices] = 2 * mixed
        information[:, indices, entries] = 2 * mixed.mT
        information[:, indices, indices] = 2 * fixed_diagonal
        if self.family.has_dispersion:
            (index,) = self.locate_coordinates(fixef=False, dispersion=True)
            # dφ/dx is φ for the coordinate x = log φ, and 2τ² if φ is a diagonal entry of Σ.
            jacobian = evaluation.dispersion
            if self.family.dispersion_can_vanish:
                jacobian = 2 * evaluation.entry_scales[:, -1]
            information[:, index, index] = jacobian**2 * evaluation.dispersion_information
        return information
