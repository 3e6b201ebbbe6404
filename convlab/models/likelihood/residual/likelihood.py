"""The profiled deviance of a Gaussian model with a residual covariance, and its derivatives.

Let Q be D = [X, y − Xβ̂], made orthonormal under V⁻¹, so that its last column q is the residual with
r² = 1. Along a change V̇, the deviance has the derivative

    tr(V⁻¹V̇) − Σⱼ Qⱼ'V⁻¹V̇V⁻¹Qⱼ − ν q'V⁻¹V̇V⁻¹q,

where the sum is over the columns of X under REML, and is absent under ML.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from convlab.arrays import EPSILON, Indices, Mask, Matrix, Tensor, Vector
from convlab.covariance.evaluation import ZERO_SINGULAR_VALUE, Basis, ScoreTerms, SpectralParameters
from convlab.covariance.residual import ResidualStructure
from convlab.families import Family
from convlab.formula.design import Design
from convlab.linalg.dense import compute_cholesky
from convlab.models.likelihood.base import MAX_VARIANCE_RATIO
from convlab.models.likelihood.profiled import ProfiledEvaluation, ProfiledLikelihood
from convlab.models.likelihood.random_effects import RandomEffects
from convlab.models.likelihood.residual.blocks import BlockLayout
from convlab.models.likelihood.residual.correlation_scan import (
    POINT_COUNT,
    CorrelationScan,
    scan_correlation,
)
from convlab.models.likelihood.residual.marginal import MarginalCovariance, Regression
from convlab.models.likelihood.residual.moments import estimate_residual_parameters
from convlab.models.likelihood.residual.planning import (
    CovariancePlan,
    plan_covariance,
    plan_residual_blocks,
)
from convlab.models.likelihood.residual.steps import ResidualParametrization, extend_parametrization
from convlab.optimizers.batch import take_members
from convlab.optimizers.objective import LOCATION_SAFETY_FACTOR

_MAX_BATCH_VALUES = 500_000
"""The vectors of one batch are limited to about this many numbers, to stay in the cache."""
_MAX_SINGLE_PASS_CANCELLATION = 1e3
"""Orthonormalization by a Cholesky factor loses this factor in accuracy, unless it is repeated."""
_MAX_CANCELLATION = 1e12
"""Beyond this ratio of a row's variance to its conditional variance, V counts as singular."""
_INTERPOLATION_RADIUS = 2.0
"""In standard errors of the unconstrained ρ, each of which is about 1/√rows."""
_CURVATURE_SHARE = 0.5
"""A polynomial whose minimum has a zero gradient is accurate to far better than this factor."""
_MARGIN_MULTIPLE, _MIN_UNBOUNDED_SLOPE = 10, 0.05
"""Within this multiple of a parameter's margin, the deviance is unbounded if it still has this
slope in the logarithm of the distance to the bound. That slope is then at least 1 in theory."""


class Information(NamedTuple):
    """The average information, with what follows from it for the residual's parameters."""

    matrix: Tensor
    """(B, d, d) in the coordinates of Σ and in the residual's parameters."""
    parameter_scales: Matrix
    """(B, parameters) the change in each over which the deviance is roughly quadratic."""


@dataclass(frozen=True, eq=False)
class ResidualEvaluation(ProfiledEvaluation):
    """The deviance at a batch of points, whose unconstrained values are the residual's.

    A point's Σ and R share an arbitrary scale. Every result in the units of the data is unaffected.
    """

    likelihood: ResidualLikelihood
    parameters: Matrix
    """(B, parameters) the residual's."""
    marginal: MarginalCovariance
    regression: Regression
    """That of whitened vectors A with the span of D."""
    regression_cholesky: Tensor
    """The Cholesky factor of A'Ṽ⁻¹A."""

    @cached_property
    def orthonormal(self) -> Regression:
        """The regression of the whitened Q."""
        return self.regression.divide(self.regression_cholesky)

    @cached_property
    def _gradient_terms(self) -> tuple[Tensor, Tensor, Matrix]:
        """The trace term and the quadratic term for Σ, and the gradient in `parameters`."""
        likelihood, marginal, orthonormal = self.likelihood, self.marginal, self.orthonormal
        if not likelihood.random.terms:  # without Σ, one contraction serves all three terms
            vectors = orthonormal.residuals[:, (0 if likelihood.is_restricted else -1) :].copy()
            vectors[:, -1] *= likelihood.df**0.5
            empty = self.point.eigenvectors
            return empty, empty, marginal.blocks.differentiate_deviance(vectors)
        fixed = orthonormal.select_vectors(slice(-1 if likelihood.is_restricted else 0))
        trace_term, gradient = marginal.differentiate_deviance(fixed)
        residual = marginal.contract_derivatives(orthonormal.select_vectors(slice(-1, None)))
        return trace_term, likelihood.df * residual[0], gradient - likelihood.df * residual[1]

    @property
    def parameter_gradient(self) -> Matrix:
        """(B, parameters) the gradient in `parameters`."""
        return self._gradient_terms[2]

    @cached_property
    def constraint_derivatives(self) -> tuple[Matrix, Matrix]:
        """See `ResidualStructure.differentiate_constraint`."""
        return self.likelihood.structure.differentiate_constraint(self.point.unconstrained)

    @cached_property
    def score_terms(self) -> ScoreTerms:  # type: ignore[override]
        trace_term, quadratic_term, gradient = self._gradient_terms
        return ScoreTerms(trace_term, quadratic_term, gradient * self.constraint_derivatives[0])

    @cached_property
    def gradient(self) -> Matrix:  # type: ignore[override]
        if self.likelihood.random.terms:
            return super().gradient
        return self.score_terms.unconstrained * self.unconstrained_scales

    def _build_directions(self) -> Tensor:
        """Return the change in the variables along each coordinate of Σ and each parameter."""
        (count, size), parameter_count = self.point.singular_values.shape, self.parameters.shape[1]
        own_count = len(self.parametrization.coordinate_level_counts)
        directions = np.zeros((count, own_count + parameter_count, size**2 + parameter_count))
        directions[:, own_count:, size**2 :] = np.eye(parameter_count)
        if not size:
            return directions
        axes = self.point.eigenvectors * self.natural_scales[:, None, :]
        if self.parametrization.is_constrained:
            changes = axes[:, None] @ self.frame.directions @ axes.mT[:, None]
        else:
            rows, columns, _ = self.pattern
            products = axes.mT[:, rows, :, None] * axes.mT[:, columns, None, :]
            changes = products + products.mT
        directions[:, :own_count, : size**2] = changes.reshape(count, own_count, -1)
        return directions

    @cached_property
    def information(self) -> Information:
        """ν wₐ'Pwᵦ, where wₐ = V̇ₐV⁻¹q, and P is V⁻¹ with D projected out."""
        likelihood, residual = self.likelihood, self.orthonormal.residuals[:, -1:]
        changes = self.marginal.apply_derivatives(self._build_directions(), residual)[:, :, 0]
        explained = changes @ self.orthonormal.residuals.mT
        products = self.marginal.regress(changes).compute_products()
        matrix = likelihood.df * (products - explained @ explained.mT)
        own = matrix.diagonal(axis1=1, axis2=2)[:, -self.parameters.shape[1] :]
        return Information(matrix, np.fmax(own / likelihood.parameter_row_counts, 1.0) ** -0.5)

    @property
    def parameter_scales(self) -> Matrix:
        """See `Information`."""
        return self.information.parameter_scales

    @cached_property
    def unconstrained_scales(self) -> Matrix:
        """(B, parameters) the change in each unconstrained value that moves it by its scale."""
        scales, slopes = self.parameter_scales, self.constraint_derivatives[0]
        structure = self.likelihood.structure
        is_linear = structure.is_sd & (not structure.is_correlated)
        return np.where(is_linear, scales, scales / np.sqrt(slopes**2 + scales))

    @cached_property
    def unconstrained_basis(self) -> Basis:  # type: ignore[override]
        scales = self.unconstrained_scales[:, None, :]
        identity = np.eye(scales.shape[2])
        return Basis(identity * scales, identity / scales)

    @property
    def location_error(self) -> Vector:
        count = self.likelihood.observation_count
        return LOCATION_SAFETY_FACTOR * count**0.5 * self.gradient_error

    @property
    def hessian_error(self) -> Matrix:
        """A second derivative in the residual's parameters is a sum of terms for its rows."""
        error = super().hessian_error
        counts = self.likelihood.parameter_row_counts
        error[:, -len(counts) :] = self.difference_step[:, None] * counts
        return error

    @property
    def is_unbounded(self) -> Mask:
        """(B, parameters) whether the deviance falls without limit towards a parameter's bound."""
        structure = self.likelihood.structure
        offsets = structure.compute_bound_offsets(self.parameters)
        is_near = np.abs(offsets) <= _MARGIN_MULTIPLE * structure.margins
        if not is_near.any():
            return is_near
        return is_near & (offsets * self.parameter_gradient > _MIN_UNBOUNDED_SLOPE)

    @cached_property
    def has_diverged(self) -> Mask:  # type: ignore[override]
        """Whether V is singular, or tends to a singular matrix with a deviance of −∞."""
        is_extreme = (self.point.singular_values > MAX_VARIANCE_RATIO**0.5).any(axis=1)
        is_singular = self.marginal.blocks.cancellation > _MAX_CANCELLATION
        return is_extreme | is_singular | self.is_unbounded.any(axis=1)

    @property
    def has_zero_dispersion(self) -> Mask:
        return np.zeros(len(self), bool)

    @cached_property
    def row_marginal(self) -> MarginalCovariance:
        """V on the rows of `ResidualLikelihood.plan`, which are not compressed."""
        likelihood = self.likelihood
        if likelihood.plan.layout is likelihood.reduced_plan.layout:
            return self.marginal
        return likelihood.plan.factorize(self.point.factor, self.parameters)

    def solve(self, vectors: Tensor) -> Tensor:
        """Return V⁻¹ `vectors` over the design's rows, for V on the scale of the point."""
        layout, marginal = self.likelihood.plan.layout, self.row_marginal
        regression = marginal.regress(marginal.blocks.whiten(layout.arrange(vectors)))
        return layout.restore(marginal.blocks.whiten(regression.residuals, True), 1)

    def convert_to_effects(self, vectors: Tensor) -> Tensor:
        """Return ΣZ' `vectors`, for Σ on the scale of the point."""
        random, factor = self.likelihood.random, self.point.factor
        symbolic = random.symbolic
        projections = symbolic.project_vectors(random.compute_values(), vectors)
        return symbolic.apply_factor(factor, symbolic.apply_factor(factor.mT, projections))

    @cached_property
    def effects(self) -> Matrix:  # type: ignore[override]
        likelihood = self.likelihood
        if not likelihood.random.terms:
            return np.empty((len(self), 0))
        responses = likelihood.centred_responses[self.response_indices]
        residuals = responses - self.fixef @ likelihood.design.fixed.T
        return self.convert_to_effects(self.solve(residuals[:, None]))[:, 0]


class ResidualLikelihood(ProfiledLikelihood[ResidualEvaluation]):
    """y ~ N(offset + Xβ + Zb, σ²W^(-1/2) R W^(-1/2)) with b ~ N(0, σ²Σ), for the weights W.

    θ is that of the random terms, followed by that of `structure`.

    Attributes
    ----------
    structure
        The residual's covariance structure.
    plan, reduced_plan
        The split of V on the design's rows, and on rows that may be compressed.
    parameter_row_counts
        For each of the residual's parameters, the number of rows that inform it.
    """

    parametrization: ResidualParametrization  # type: ignore[mutable-override]

    def __init__(self, design: Design, family: Family, reml: bool) -> None:
        assert design.residual is not None
        super().__init__(design, family, reml)
        weights, count = self.observations.total_weights, self.observation_count
        self.structure = structure = ResidualStructure(design.residual)
        self.random = RandomEffects(design, weights, count, self.fixed_basis)
        self.parametrization = extend_parametrization(self.random.parametrization)
        self.plan = plan_covariance(design, structure, self.random)
        sd_counts = np.bincount(structure.locate_sds(structure.term.codes), design.frequencies)
        structure.validate_row_counts(sd_counts)
        correlation_count = structure.correlation.parameter_count
        per_correlation = count if correlation_count == 1 else count / len(structure.term.levels)
        self.parameter_row_counts = np.append(sd_counts, [per_correlation] * correlation_count)
        self._prepare_response()

    def _prepare_response(self) -> None:
        for name in ("_moment_estimates", "correlation_scan"):
            vars(self).pop(name, None)
        self.centred_responses = responses = self._fit_least_squares()
        layout, outer = self.plan
        fixed = self.fixed_basis.transform_columns(self.design.fixed)
        self._least_squares_residuals = responses - self.least_squares @ fixed
        data = np.empty((len(responses), len(fixed) + 1, len(layout.rows)))
        data[:, :-1], data[:, -1] = map(layout.arrange, (fixed, self._least_squares_residuals))
        self._reject_exact_fit(np.vecdot(data[:, -1], data[:, -1]))
        layout, self._data = layout.compress(data) if outer is None else (layout, data)
        self.reduced_plan = CovariancePlan(layout, outer)
        width = self._data.shape[1] + (0 if outer is None else outer.values.shape[1])
        state_size = self._data.shape[2] * (width + layout.values_per_row)
        self.has_flat_bounds = True
        self.max_batch_size = max(_MAX_BATCH_VALUES // state_size, 1)

    @cached_property
    def residual_layout(self) -> BlockLayout:
        """A layout whose blocks are those of R alone."""
        return plan_residual_blocks(self.design, self.structure)

    @np.errstate(over="ignore", invalid="ignore", divide="ignore")
    def evaluate_responses(
        self,
        points: SpectralParameters,
        response_indices: Indices,
        warm_start: ResidualEvaluation | None = None,
    ) -> ResidualEvaluation:
        parameters = self.structure.constrain(points.unconstrained)
        marginal = self.reduced_plan.factorize(points.factor, parameters)
        data = self._data if len(self._data) == 1 else self._data[response_indices]
        regression, regression_cholesky, cholesky, is_defined = _factorize_products(
            marginal.regress(marginal.blocks.whiten(data))
        )
        diagonal = cholesky.diagonal(axis1=1, axis2=2)
        log_determinants = marginal.log_determinant + self._constant
        if self.is_restricted:
            log_determinants += 2 * np.log(diagonal[:, :-1]).sum(axis=1)
        value = self.compute_deviance(log_determinants, diagonal[:, -1] ** 2)
        value[~(is_defined & np.isfinite(value))] = np.inf
        errors = marginal.value_error + 4 * EPSILON * np.abs(value), 10 * marginal.gradient_error
        relative_cholesky = cholesky * parameters[:, :1, None]
        # The sparse factorization is that of whitened outer terms, which no caller can use.
        return ResidualEvaluation(
            self,
            points,
            response_indices,
            value,
            *errors,
            None,  # type: ignore[arg-type]
            relative_cholesky,
            parameters,
            marginal,
            regression,
            regression_cholesky,
        )

    def compute_information(self, evaluation: ResidualEvaluation) -> Tensor:
        own = evaluation.unconstrained_scales * evaluation.constraint_derivatives[0]
        scales = np.ones(evaluation.information.matrix.shape[:2])
        scales[:, -own.shape[1] :] = own
        return evaluation.information.matrix * scales[:, :, None] * scales[:, None, :]

    def approximate_hessian(self, evaluation: ResidualEvaluation) -> Tensor:
        """Return the average information, plus the curvature that the constraints cause."""
        hessian = self.compute_information(evaluation)
        curvatures = evaluation.parameter_gradient * evaluation.constraint_derivatives[1]
        indices = np.arange(-curvatures.shape[1], 0)
        hessian[:, indices, indices] += curvatures * evaluation.unconstrained_scales**2
        return hessian

    def can_bound_hessian(self, evaluation: ResidualEvaluation) -> Mask:
        if self.responses is not None or not (scan := self.correlation_scan):
            return np.zeros(len(evaluation), bool)
        return (evaluation.point.unconstrained[:, -1] == scan.angle) & (scan.curvature > 0)

    def bound_hessian(self, evaluation: ResidualEvaluation, approximation: Tensor) -> Tensor:
        """The scan's polynomial gives the curvature in ρ, and the common SD has no effect."""
        assert self.correlation_scan is not None
        bound, curvature = np.zeros(approximation.shape), self.correlation_scan.curvature
        bound[:, -1, -1] = (
            _CURVATURE_SHARE * curvature * evaluation.unconstrained_scales[:, -1] ** 2
        )
        return bound

    def build_default_start(self) -> SpectralParameters:
        """Return moment estimates for R, and effects whose variance equals its largest."""
        start = self._moment_estimates
        unconstrained = start.unconstrained.copy()
        if self.correlation_scan:
            unconstrained[0, -1] = self.correlation_scan.angle
        return start._replace(unconstrained=unconstrained)

    @cached_property
    def _moment_estimates(self) -> SpectralParameters:
        weights, size = self.design.weights, self.parametrization.size
        residuals = self._least_squares_residuals[0] * (1.0 if weights is None else weights**0.5)
        parameters = estimate_residual_parameters(self.structure, residuals, has_effects=size > 0)
        return self.build_points(np.eye(size)[None], parameters[None])

    @cached_property
    def correlation_scan(self) -> CorrelationScan | None:
        """For the first response, if ρ is the only parameter and the data are small.

        It then replaces about three steps of the solver, and the guard's grid.
        """
        has_only_rho = self.structure.is_correlated and len(self.parameter_names) == 1
        if not has_only_rho or self.max_batch_size < POINT_COUNT:
            return None
        start = self._moment_estimates

        def compute_deviances(angles: Vector) -> Vector:
            points = take_members(start, indices := np.zeros(len(angles), int), 1)
            points.unconstrained[:, -1] = angles
            return self.evaluate_responses(points, indices).value

        radius = _INTERPOLATION_RADIUS / self.observation_count**0.5
        return scan_correlation(compute_deviances, start.unconstrained[0, -1], radius)

    def build_points(
        self, factor: Tensor, parameters: Matrix, theta: Matrix | None = None
    ) -> SpectralParameters:
        """Return the points for whitened factors of Σ and the residual's `parameters`.

        The random terms' `theta`, if it is known, supplies correlations that Σ does not determine.
        """
        structure = self.structure
        largest = np.abs(structure.split(parameters)[0]).max(axis=1, keepdims=True)
        scaled = np.where(structure.is_sd, np.abs(parameters) / largest, parameters)
        return self.parametrization.build_point(
            factor / largest[:, :, None], structure.unconstrain(scaled), theta
        )

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return self.random.theta_names + self.structure.theta_names

    @property
    def lower_bounds(self) -> Vector:
        random = [layout.structure.lower_bounds for layout in self.random.terms]
        return np.concatenate([*random, self.structure.lower_bounds])

    @property
    def upper_bounds(self) -> Vector:
        return np.append(
            super().upper_bounds[: len(self.random.theta_names)], self.structure.upper_bounds
        )

    def split_theta(self, theta: Matrix) -> tuple[Matrix, Matrix]:
        """Return the random terms' entries of `theta`, and the residual's parameters."""
        count = len(self.random.theta_names)
        return theta[..., :count], self.structure.build_parameters(theta[..., count:])

    def build_conventional_start(self) -> Vector:
        """Return lme4's start for the random terms, with independent residuals of one variance."""
        return np.append(super().build_conventional_start(), self.structure.is_sd[1:])

    def convert_to_points(self, parameters: Matrix) -> SpectralParameters:
        theta, own = self.split_theta(np.atleast_2d(parameters))
        return self.build_points(self.random.build_whitened_factor(theta), own, theta)

    def convert_to_parameters(self, points: SpectralParameters) -> Matrix:
        own = self.structure.constrain(points.unconstrained)
        singular_values = np.where(
            points.singular_values > ZERO_SINGULAR_VALUE, points.singular_values / own[:, :1], 0.0
        )
        random = self.random.extract_theta(points._replace(singular_values=singular_values))
        return np.concatenate([random, self.structure.extract_theta(own)], axis=1)

    def compute_parameter_gradient(
        self, evaluation: ResidualEvaluation, parameters: Vector
    ) -> Vector:
        theta, own = self.split_theta(parameters)
        sigma = 1 / np.abs(self.structure.split(own)[0]).max()
        random = theta
        if self.random.terms:
            random = super().compute_parameter_gradient(evaluation, theta) * sigma**2
        # θ is relative to σ, and a negative SD stands for its absolute value.
        slopes = np.where(self.structure.is_sd, np.copysign(sigma, own), 1.0)
        return np.append(random, (slopes * evaluation.parameter_gradient[0])[1:])

    def compute_parameter_scales(self, evaluation: ResidualEvaluation) -> Vector:
        sigma, is_sd = evaluation.parameters[0, 0], self.structure.is_sd
        own = evaluation.parameter_scales[0] / np.where(is_sd, sigma, 1.0)
        return np.append(super().compute_parameter_scales(evaluation) / sigma, own[1:])


def _factorize_products(regression: Regression) -> tuple[Regression, Tensor, Tensor, Mask]:
    """Return well-conditioned vectors with the same span, and Cholesky factors of products.

    The factors are those of the new vectors and of the given ones. The mask says where they exist.
    """
    products = regression.compute_products()
    cholesky, is_defined = compute_cholesky(products)
    cancellation = products.diagonal(axis1=1, axis2=2) / cholesky.diagonal(axis1=1, axis2=2) ** 2
    if not (cancellation[is_defined] > _MAX_SINGLE_PASS_CANCELLATION).any():
        return regression, cholesky, cholesky, is_defined
    regression = regression.divide(cholesky)
    second, is_still_defined = compute_cholesky(regression.compute_products())
    return regression, second, second @ cholesky, is_defined & is_still_defined
