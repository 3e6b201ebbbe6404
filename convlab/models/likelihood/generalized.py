"""The parameters of a generalized mixed model, whichever way its integral is approximated."""

from abc import ABC
from functools import cached_property
from typing import ClassVar

import numpy as np

from convlab.arrays import Indices, Matrix, Tensor, Vector
from convlab.covariance.evaluation import ScoreTerms, SpectralParameters
from convlab.covariance.parametrization import CovarianceBlock
from convlab.covariance.spectral import Diagonal
from convlab.covariance.tangent import build_parametrization
from convlab.errors import ConvlabError
from convlab.families import Family, apply_weights
from convlab.formula.design import Design
from convlab.formula.sparsity import compress_matrix
from convlab.models.likelihood.base import Likelihood, LikelihoodEvaluation
from convlab.models.likelihood.glm import GlmEstimate, GlmEstimates, fit_glm
from convlab.models.likelihood.random_effects import RandomEffects
from convlab.models.likelihood.row_vectors import check_dense_size, whiten_columns
from convlab.models.likelihood.threshold_model import ThresholdFit, fit_threshold_model
from convlab.models.likelihood.whitening import whiten_fixed_columns

_MAX_GRADIENT_ERROR = 1e-7
"""The residual variance is not reduced so far that the gradient's relative error exceeds this."""


class GeneralizedLikelihood[E: LikelihoodEvaluation](Likelihood[E], ABC):
    """The response follows `family`, with η = offset + Xβ + Zb and b ~ N(0, Σ).

    A point's unconstrained parameters are the whitened β, then the log of any dispersion. A
    dispersion that can be zero, like a variance, is instead an extra diagonal entry of Σ. The
    parameters that users see are θ, β and the square root of the dispersion.

    Attributes
    ----------
    random_values : (k, n)
        The whitened nonzero entries of Z.
    fixed_values : (p, n)
        The whitened X, transposed. For a sparse X it is never formed.
    """

    integration_method: ClassVar[str] = "laplace"

    def __init__(self, design: Design, family: Family) -> None:
        if compress_matrix(design.fixed) is None:
            check_dense_size(design.fixed, "It is not sparse, so a fit keeps several copies.")
        super().__init__(design, family)
        self._prepare_response()
        if not self.glm.information.any():
            raise ConvlabError(f"No row of '{design.response_name}' holds any information.")
        # Under these weights, a unit of a whitened effect is about one row's sampling error.
        weights = apply_weights(np.ones(len(design.fixed)), self.observations.total_weights)
        weights *= self.glm.information.sum() / weights.sum()
        self.fixed_basis = whiten_fixed_columns(design.fixed, weights, self.observation_count)
        self.random = RandomEffects(design, weights, self.observation_count, self.fixed_basis)
        self.random_values = self.random.compute_values()
        self.fixed_values = whiten_columns(self.fixed_basis, design.fixed)
        self.parametrization = self.random.parametrization
        if family.dispersion_can_vanish:
            size, phrases = self.parametrization.size, [family.zero_dispersion_description]
            span, count = slice(size, size + 1), self.observation_count
            block = CovarianceBlock(Diagonal(1), span, count, lambda _: phrases)
            self.parametrization = build_parametrization([*self.parametrization.blocks, block])
        self._configure_solver(values_per_row=4)

    def _prepare_response(self) -> None:
        if self.responses is None:
            vars(self).pop("glm", None)
        vars(self).pop("threshold_fits", None)

    @cached_property
    def glm(self) -> GlmEstimate:
        """An approximate fit to the design's own response, without the random effects."""
        observations = self.observations
        if self.responses is not None:
            observations = self.family.build_observations(self.design)
        return fit_glm(self.design, self.family, observations)

    @cached_property
    def threshold_fits(self) -> list[ThresholdFit | None]:
        """For each response, the limit of the model as β and an SD diverge, if it has one."""
        signs = np.atleast_2d(self.family.compute_separation_signs(self.observations))
        is_binary = signs.all(axis=1) & self.family.mean_is_probability
        return [
            fit_threshold_model(self.design, own > 0) if is_tested else None
            for own, is_tested in zip(signs, is_binary, strict=True)
        ]

    def build_threshold_start(self, fit: ThresholdFit, sd: float) -> SpectralParameters:
        """Return the point on the way to the limit `fit` whose inner intercept has this `sd`."""
        sds = np.zeros(len(self.random.whitening))
        for index, relative_sd in fit.sds.items():
            position = self.design.terms[index].columns.index("(Intercept)")
            sds[self.random.terms[index].span.start + position] = sd * relative_sd
        return self.build_points(
            (self.random.whitening * sds)[None], sd * fit.fixef[None], np.ones(1)
        )

    def build_default_start(self) -> SpectralParameters:
        """Return the GLM's estimates, with effects whose SD is half a unit of η."""
        return self.build_starts(GlmEstimates(*(np.asarray(each)[None] for each in self.glm)))

    def build_starts(self, glms: GlmEstimates) -> SpectralParameters:
        """Return the default start that goes with each of `glms`."""
        row_information = self.glm.information.sum() / self.observation_count
        scales = 0.5 * glms.eta_unit * row_information**0.5
        factor = scales[:, None, None] * np.eye(len(self.random.whitening))
        return self.build_points(factor, glms.fixef, glms.dispersion)

    def build_points(
        self, factor: Tensor, fixef: Matrix, dispersion: Vector, theta: Matrix | None = None
    ) -> SpectralParameters:
        """Return the points with the whitened Λ `factor`, and `fixef` in the units of the data.

        `theta` is as in `SpectralParametrization.build_point`.
        """
        unconstrained = fixef @ self.fixed_basis.forward.T
        if self.family.dispersion_can_vanish:
            factor = np.pad(factor, [(0, 0), (0, 1), (0, 1)])
            factor[:, -1, -1] = np.sqrt(dispersion)
        elif self.family.has_dispersion:
            with np.errstate(divide="ignore"):
                unconstrained = np.column_stack([unconstrained, np.log(dispersion)])
        return self.parametrization.build_point(factor, unconstrained, theta)

    def extract_factor(self, points: SpectralParameters) -> Tensor:
        """Return the whitened Λ of the random effects."""
        size = len(self.random.whitening)
        return points.eigenvectors[:, :size, :size] * points.singular_values[:, None, :size]

    def extract_fixef(self, points: SpectralParameters) -> Matrix:
        """Return β in the units of the data."""
        return np.matvec(
            self.fixed_basis.inverse, points.unconstrained[:, : len(self.fixed_values)]
        )

    def extract_dispersion(self, points: SpectralParameters) -> Vector:
        """Return the dispersion, which is 1 if the family has none."""
        if self.family.dispersion_can_vanish:
            return points.singular_values[:, -1] ** 2
        if self.family.has_dispersion:
            return np.exp(points.unconstrained[:, -1])
        return np.ones(len(points.unconstrained))

    def locate_coordinates(self, fixef: bool, dispersion: bool) -> Indices:
        """Return the indices of β and the dispersion, as requested, counted from the end."""
        fixed_count, family = len(self.fixed_values), self.family
        has_log_dispersion = family.has_dispersion and not family.dispersion_can_vanish
        indices = np.arange(-fixed_count if fixef else 0, 0) - has_log_dispersion
        if dispersion and family.has_dispersion:
            return np.append(indices, -1 if has_log_dispersion else -fixed_count - 1)
        return indices

    def append_dispersion_gradient(
        self, terms: ScoreTerms, derivative: Vector, information: Vector, dispersion: Vector
    ) -> ScoreTerms:
        """Extend the score `terms` in Σ and β by the deviance's `derivative` in the dispersion.

        A dispersion that is an entry of Σ has no trace term of its own. It is given an artificial
        one, for which `natural_scales` is τ² = √(n / `information`). That term is also added to the
        quadratic term, so it cancels in the gradient.
        """
        if not self.family.dispersion_can_vanish:
            unconstrained = np.column_stack([terms.unconstrained, dispersion * derivative])
            return terms._replace(unconstrained=unconstrained)
        size = self.parametrization.size
        trace_term, quadratic_term = np.zeros((2, len(dispersion), size, size))
        trace_term[:, :-1, :-1], quadratic_term[:, :-1, :-1] = terms[:2]
        total_precision = np.sqrt(self.observation_count * information)
        trace_term[:, -1, -1] = dispersion * total_precision
        quadratic_term[:, -1, -1] = dispersion * (total_precision - derivative)
        return ScoreTerms(trace_term, quadratic_term, terms.unconstrained)

    def _limit_shrinkage(self, evaluation: E) -> Vector:
        return evaluation.gradient_error / _MAX_GRADIENT_ERROR

    def _scale_residual_variance(
        self, points: SpectralParameters, factor: Vector
    ) -> SpectralParameters:
        unconstrained = points.unconstrained.copy()
        unconstrained[:, -1] += np.log(factor)
        return points._replace(unconstrained=unconstrained)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        dispersion = ("sqrt(dispersion)",) * self.family.has_dispersion
        return (*self.random.theta_names, *self.design.fixed_names, *dispersion)

    @property
    def lower_bounds(self) -> Vector:
        fixed = np.full(len(self.fixed_values), -np.inf)
        return np.concatenate([super().lower_bounds, fixed, [0.0] * self.family.has_dispersion])

    def build_conventional_start(self) -> Vector:
        dispersion = [self.glm.dispersion**0.5] * self.family.has_dispersion
        return np.concatenate([super().build_conventional_start(), self.glm.fixef, dispersion])

    def convert_to_points(self, parameters: Matrix) -> SpectralParameters:
        parameters, theta_count = np.atleast_2d(parameters), len(self.random.theta_names)
        factor = self.random.build_whitened_factor(parameters[:, :theta_count])
        fixef = parameters[:, theta_count : theta_count + len(self.fixed_values)]
        return self.build_points(factor, fixef, parameters[:, -1] ** 2, parameters)

    def convert_to_parameters(self, points: SpectralParameters) -> Matrix:
        dispersion = [self.extract_dispersion(points) ** 0.5] * self.family.has_dispersion
        theta = self.random.extract_theta(points)
        return np.column_stack([theta, self.extract_fixef(points), *dispersion])

    def compute_parameter_gradient(self, evaluation: E, parameters: Vector) -> Vector:
        unconstrained = evaluation.score_terms.unconstrained[0]
        parts = [super().compute_parameter_gradient(evaluation, parameters)]
        parts.append(unconstrained[: len(self.fixed_values)] @ self.fixed_basis.forward)
        if self.family.dispersion_can_vanish:
            parts.append(2 * parameters[-1:] * evaluation.covariance_gradient[0, -1, -1])
        elif self.family.has_dispersion:
            parts.append(2 * unconstrained[-1:] / parameters[-1])
        return np.concatenate(parts)

    def compute_parameter_scales(self, evaluation: E) -> Vector:
        parts = [super().compute_parameter_scales(evaluation)]
        fixed = slice(len(self.fixed_values))
        to_coordinates = evaluation.unconstrained_basis.inverse[0, fixed, fixed]
        parts.append(1 / np.linalg.norm(to_coordinates @ self.fixed_basis.forward, axis=0))
        if self.family.dispersion_can_vanish:
            parts.append(evaluation.natural_scales[0, -1:])
        elif self.family.has_dispersion:
            parts.append(evaluation.dispersion**0.5)
        return np.concatenate(parts)
