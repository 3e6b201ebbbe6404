"""The deviance and its gradient from quadrature over nested grouping factors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor, Vector
from convlab.covariance.evaluation import ScoreTerms, SpectralParameters
from convlab.errors import ConvlabError
from convlab.models.likelihood.expectation_propagation.exact_gradient import (
    PERTURBATIVE_STAGE_COUNT,
    GradientEstimates,
    generate_perturbative_estimates,
)
from convlab.models.likelihood.laplace import LaplaceEvaluation, LaplaceLikelihood
from convlab.models.likelihood.local_columns import (
    LocalColumns,
    RowProjection,
    build_local_columns,
    has_few_local_columns,
)
from convlab.models.likelihood.nested_quadrature.grid import (
    GaussHermiteGridIntegrator,
    TrapezoidGridIntegrator,
)
from convlab.models.likelihood.nested_quadrature.integrand import Integrand
from convlab.models.likelihood.nested_quadrature.integrator import (
    GaussHermiteIntegrator,
    Integrator,
)
from convlab.models.likelihood.nested_quadrature.nesting import (
    MAX_AXES,
    Nesting,
    build_nesting,
    supports_accurate_quadrature,
)
from convlab.models.likelihood.nested_quadrature.trapezoid import TrapezoidIntegrator
from convlab.models.likelihood.row_vectors import SparseVectors
from convlab.optimizers.batch import select_members
from convlab.optimizers.objective import MAX_DIFFERENCE_STEP, MIN_DIFFERENCE_STEP

_TOLERANCES = (1e-9, 1e-8, 1e-7)
"""The relative error of each one-dimensional integral, for 1, 2 and 3 axes. They are far below what
the optimum needs, so that the gradient can be differenced across a change of nodes."""
_MAX_MEAN_ERROR = 1e-4
"""With a larger mean error of the one-dimensional integrals, the deviance is reported as inf."""
_MAX_RECURSIVE_HESSIAN_ERROR = 1e-3
"""Without grids, each further gradient costs too much for a more accurate Hessian."""
_SCREENING_POINT_COUNTS: tuple[tuple[int, ...], ...] = ((5, 11), (3, 5, 9), (3, 5, 7))
"""The Gauss–Hermite points of the first estimates of the gradient, for 1, 2 and 3 axes."""
_SCREENING_TOLERANCE = 1e-4
"""The tolerance of the trapezoid rule in the next estimate."""
_GRID_SCREENING_BOUND = 0.04
"""On grids, that tolerance bounds the gradient's error by about this many standard errors."""
_MAX_SCREENING_RESIDUAL = 0.15
"""A Gauss–Hermite rule with a larger mean residual is too far from converged to bound its error."""

# These factors exceed the largest ratios of actual to reported error in 300 simulated fits.
_GAUSS_HERMITE_ERROR_FACTOR, _BOUNDED_ERROR_FACTOR, _TRAPEZOID_ERROR_FACTOR = 2.5, 10.0, 100.0
"""Bounds on the gradient's error, as multiples of the error that a rule reports. The second is for
Gauss–Hermite under a link with bounds."""
_CHANGE_FACTOR, _MIN_ERROR_FRACTION = 2.0, 0.1
"""The errors of the levels often cancel. So the bound is also at most this multiple of the change
from the Laplace gradient, plus this fraction of the first bound."""


class _Result(NamedTuple):
    """The deviance of a batch, with its derivatives."""

    value: Vector
    error: Vector
    """The sum of the relative errors of all one-dimensional integrals."""
    covariance_gradient: Tensor
    """(B, k, k) Λ'GΛ."""
    other_gradient: Matrix
    """The gradient in the whitened β, then in any dispersion."""


@dataclass(frozen=True, eq=False)
class AccurateQuadratureEvaluation(LaplaceEvaluation):
    """The Laplace modes and coordinates, with the value and gradient of the exact deviance."""

    integral: _Result
    gradient_noise: Vector
    """The part of `gradient_error` that is not a smooth function of the point."""

    @property
    def difference_step(self) -> Vector:
        return np.clip(np.sqrt(self.gradient_noise), MIN_DIFFERENCE_STEP, MAX_DIFFERENCE_STEP)

    @cached_property
    def score_terms(self) -> ScoreTerms:  # type: ignore[override]
        trace_term = self.factorization.compute_inverse_blocks().trace_term
        fixed_count, gradient = len(self.likelihood.fixed_values), self.integral.other_gradient
        quadratic_term = trace_term - self.integral.covariance_gradient
        terms = ScoreTerms(trace_term, quadratic_term, gradient[:, :fixed_count])
        if not self.likelihood.family.has_dispersion:
            return terms
        return self._append_dispersion(terms, gradient[:, -1])


def is_quadrature_within_budget(laplace: LaplaceLikelihood) -> bool:
    """Return whether quadrature supports `laplace`, and keeps a sparse X from becoming dense."""
    return supports_accurate_quadrature(laplace.design) and (
        _can_use_grids(laplace) or _has_few_local_columns(laplace)
    )


def _can_use_grids(laplace: LaplaceLikelihood) -> bool:
    """Return whether the rules of `grid` apply."""
    has_one_factor = len(laplace.random.symbolic.groupings) == 1
    return has_one_factor and laplace.family.has_canonical_rows(laplace.observations)


def _has_few_local_columns(laplace: LaplaceLikelihood) -> bool:
    outermost = min(laplace.random.symbolic.groupings, key=lambda each: each.level_count)
    return has_few_local_columns(laplace.fixed_values, outermost.codes)


class AccurateQuadratureLikelihood(LaplaceLikelihood):
    """The likelihood of a model with one grouping factor or nested ones, by iterated quadrature.

    The nodes are chosen for each level at each point, from an estimate of the error. The deviance
    is inf where that error cannot be met within the work limit of `TrapezoidIntegrator`.

    Parameters
    ----------
    laplace
        Its design, whitening and symbolic factorization are shared, so a point means the same in
        both likelihoods, and an evaluation of either can be the warm start of the other.

    Raises
    ------
    ConvlabError
        Unless `supports_accurate_quadrature` is true of the design.
    """

    integration_method: ClassVar[str] = "quadrature"
    needs_exact_modes: ClassVar[bool] = False

    def __init__(self, laplace: LaplaceLikelihood) -> None:
        if not supports_accurate_quadrature(laplace.design):
            groups = ", ".join(dict.fromkeys(term.group for term in laplace.design.terms))
            raise ConvlabError(
                f"Quadrature needs nested grouping factors with at most {MAX_AXES} random "
                f"coefficients in all, unlike those of {groups}."
            )
        vars(self).update(vars(laplace))

    @cached_property
    def nesting(self) -> Nesting:
        """The axes of integration."""
        return build_nesting(self.random.symbolic.groupings)

    @cached_property
    def _local_columns(self) -> LocalColumns | RowProjection:
        if self._uses_grids and isinstance(self.fixed_values, SparseVectors):
            return RowProjection(self.fixed_values)
        return build_local_columns(self.fixed_values, self.nesting.axes[0].grouping.codes)

    @property
    def _uses_grids(self) -> bool:
        return _can_use_grids(self)

    @property
    def max_hessian_error(self) -> float:  # type: ignore[override]
        """Standard errors are right to four digits on grids, and otherwise to three."""
        return super().max_hessian_error if self._uses_grids else _MAX_RECURSIVE_HESSIAN_ERROR

    @property
    def _trapezoid_class(self) -> type[TrapezoidIntegrator]:
        return TrapezoidGridIntegrator if self._uses_grids else TrapezoidIntegrator

    @property
    def _integral_count(self) -> int:
        return self.random.symbolic.column_count

    def evaluate_responses(
        self,
        points: SpectralParameters,
        response_indices: Indices,
        warm_start: LaplaceEvaluation | None = None,
    ) -> AccurateQuadratureEvaluation:
        laplace = super().evaluate_responses(points, response_indices, warm_start)
        tolerance = _TOLERANCES[len(self.nesting.axes) - 1]
        rule = partial(self._trapezoid_class, tolerance=tolerance)
        result = self._integrate(laplace, self._build_integrand(laplace), rule)
        mean_error = result.error / self._integral_count
        rule_error = 10 * np.maximum(mean_error, tolerance)
        # Each level has its own grid, so a small move changes the nodes of few integrals at once.
        noise = rule_error / self._integral_count if self._uses_grids else rule_error
        fields: dict[str, Any] = {
            "value": np.where(mean_error <= _MAX_MEAN_ERROR, result.value, np.inf),
            # Each integral may also have lost a tail of about the tolerance.
            "value_error": laplace.value_error
            + 2 * (result.error + tolerance * self._integral_count),
            "gradient_error": laplace.gradient_error + rule_error,
            "gradient_noise": laplace.gradient_error + noise,
        }
        return AccurateQuadratureEvaluation(**vars(laplace) | fields, integral=result)

    @property
    def can_estimate_batches(self) -> bool:
        """Whether `estimate_exact_gradients` takes more than one member."""
        return len(self.nesting.axes) < MAX_AXES

    def estimate_exact_gradients(
        self, laplace: LaplaceEvaluation, is_pending: Mask, first_stage: int = 0
    ) -> Iterator[GradientEstimates]:
        """Estimate the gradient of the exact deviance, with increasing accuracy and cost.

        Parameters
        ----------
        laplace
            A finite Laplace evaluation.
        is_pending
            The members that need an estimate. The caller clears entries between estimates.
        first_stage
            Estimates of an earlier stage are omitted, like those that cannot be computed.
        """
        if not self.can_estimate_batches:
            # Even the smallest rule costs more than these.
            yield from generate_perturbative_estimates(laplace, first_stage)
        members: Indices = np.empty(0, int)
        for stage, (rule, factor, max_residual) in enumerate(
            self._list_rules(), PERTURBATIVE_STAGE_COUNT
        ):
            if stage < first_stage or not is_pending.any():
                continue
            if len(members) != is_pending.sum():
                members, pending = np.flatnonzero(is_pending), select_members(laplace, is_pending)
                integrand = self._build_integrand(pending)
                information = np.linalg.eigh(self.compute_information(pending))
            result = self._integrate(pending, integrand, rule)
            is_usable = np.isfinite(result.value) & (
                result.error < max_residual * self._integral_count
            )
            if is_usable.any():
                usable = select_members((pending, result, information), is_usable)
                yield GradientEstimates(
                    stage, members[is_usable], *self._bound_gradient(*usable, factor)
                )

    def _list_rules(self) -> list[tuple[Callable[[Integrand], Integrator], float, float]]:
        """Return rules of increasing cost, each with its error factor and its largest residual."""
        index, is_bounded = len(self.nesting.axes) - 1, self.family.requires_positive_eta
        factor = _BOUNDED_ERROR_FACTOR if is_bounded else _GAUSS_HERMITE_ERROR_FACTOR
        gauss_hermite = GaussHermiteGridIntegrator if self._uses_grids else GaussHermiteIntegrator
        point_counts, tolerance = _SCREENING_POINT_COUNTS[index], _SCREENING_TOLERANCE
        if self._uses_grids:  # The trapezoid rule then costs little more than the later counts.
            point_counts = point_counts[:1]
            tolerance = _GRID_SCREENING_BOUND / _TRAPEZOID_ERROR_FACTOR / self._integral_count**0.5
        return [
            (partial(gauss_hermite, point_count=count), factor, _MAX_SCREENING_RESIDUAL)
            for count in point_counts
        ] + [
            (partial(self._trapezoid_class, tolerance=each), _TRAPEZOID_ERROR_FACTOR, np.inf)
            for each in (tolerance, _TOLERANCES[index])
        ]

    def _bound_gradient(
        self,
        laplace: LaplaceEvaluation,
        result: _Result,
        information: tuple[Matrix, Tensor],
        error_factor: float,
    ) -> tuple[Matrix, Matrix]:
        """Return the gradient of `result` in the coordinates of `laplace`, and its error."""
        eigenvalues, eigenvectors = information
        # The gradient along each eigenvector at one standard error from a minimum.
        scales = np.sqrt(2 * np.maximum(eigenvalues, np.finfo(float).eps * eigenvalues[:, -1:]))
        unit = np.matvec(eigenvectors, scales) / scales.shape[1] ** 0.5
        shared = {field.name: getattr(laplace, field.name) for field in fields(LaplaceEvaluation)}
        evaluation = AccurateQuadratureEvaluation(
            **shared, integral=result, gradient_noise=laplace.gradient_error
        )
        gradient = laplace.scale_gradient(
            evaluation.covariance_gradient, evaluation.score_terms.unconstrained
        )
        change = np.linalg.norm(
            np.vecmat(gradient - laplace.gradient, eigenvectors) / scales, axis=1
        )
        # The errors of the levels may share a sign, but their scores are independent.
        bound = error_factor * result.error / self._integral_count**0.5
        bound = np.minimum(bound, _CHANGE_FACTOR * change + _MIN_ERROR_FRACTION * bound)
        return gradient, bound[:, None] * unit

    def _build_integrand(self, laplace: LaplaceEvaluation) -> Integrand | None:
        """Return the integrand of the members of `laplace` whose modes were found, if any."""
        is_finite = np.isfinite(laplace.value)
        return (
            Integrand(select_members(laplace, is_finite), self.nesting, self._local_columns)
            if is_finite.any()
            else None
        )

    def _integrate(
        self,
        laplace: LaplaceEvaluation,
        integrand: Integrand | None,
        build_integrator: Callable[[Integrand], Integrator],
    ) -> _Result:
        """Integrate the result of `_build_integrand`. The other members of `laplace` get inf."""
        count, members = len(laplace), np.isfinite(laplace.value)
        size, other_count = (
            len(self.nesting.axes),
            len(self.fixed_values) + self.family.has_dispersion,
        )
        value, error = np.full((2, count), np.inf)
        covariance, other = np.zeros((count, size, size)), np.zeros((count, other_count))
        if integrand is not None:
            log_likelihood, derivatives = build_integrator(integrand).integrate_members()
            value[members], error[members] = -2 * log_likelihood, derivatives.error
            covariance[members] = derivatives.covariance_gradient.T
            other[members] = -2 * derivatives.score[size:].T
        axes = np.argsort(self.nesting.coefficient_indices)
        covariance = ((covariance + covariance.mT) / 2)[:, axes[:, None], axes]
        is_defined = np.isfinite(value + error + covariance.sum(axis=(1, 2)) + other.sum(axis=1))
        return _Result(np.where(is_defined, value, np.inf), error, covariance, other)
