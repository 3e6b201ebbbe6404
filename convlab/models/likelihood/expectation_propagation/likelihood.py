"""The EP deviance as an objective, and estimates of the exact deviance's gradient."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from convlab.arrays import Indices, Mask, Vector
from convlab.covariance.evaluation import ScoreTerms, SpectralParameters
from convlab.linalg.design_pattern import Grouping
from convlab.models.likelihood.expectation_propagation.approximation import (
    Approximation,
    count_corrections,
)
from convlab.models.likelihood.expectation_propagation.exact_gradient import (
    ESTIMATE_TOLERANCE,
    GradientEstimates,
    generate_gradient_estimates,
    generate_perturbative_estimates,
)
from convlab.models.likelihood.expectation_propagation.fixed_point import (
    SITE_TOLERANCE,
    FixedPoint,
    SiteState,
    build_initial_state,
    solve_fixed_point,
)
from convlab.models.likelihood.expectation_propagation.regions import (
    Hub,
    Region,
    build_regions,
    list_hub_coefficients,
)
from convlab.models.likelihood.laplace import LaplaceEvaluation, LaplaceLikelihood
from convlab.models.likelihood.random_effects import RandomEffects
from convlab.optimizers.batch import concatenate_batches, take_members

_MAX_HUB_SIZE = 2
"""Each further coefficient would multiply the number of nodes by 5 to 50."""
_MIN_STAR_BENEFIT = 0.1
"""Without stars, J levels of m rows bias an estimate by well under √J / m standard errors, unless a
level's likelihood is one-sided. A factor gets stars if that ratio exceeds this."""


@dataclass(frozen=True, eq=False)
class ExpectationPropagationEvaluation(LaplaceEvaluation):
    """The EP deviance at a batch of points. `modes` and `factorization` are Laplace's."""

    likelihood: ExpectationPropagationLikelihood
    fixed_point_terms: ScoreTerms
    sites: SiteState

    @property
    def score_terms(self) -> ScoreTerms:  # type: ignore[override]
        return self.fixed_point_terms


class ExpectationPropagationLikelihood(LaplaceLikelihood):
    """The deviance of a generalized mixed model by expectation propagation on stars.

    The deviance is infinite where the conditional modes do not exist, and where the fixed point is
    not found within `fixed_point.MAX_SWEEPS` and `fixed_point.MAX_NODES_PER_ROW`.

    Parameters
    ----------
    laplace
        The likelihood whose design, whitening and symbolic factorization are shared.
    """

    integration_method: ClassVar[str] = "expectation_propagation"
    needs_exact_modes: ClassVar[bool] = False
    can_estimate_batches: ClassVar[bool] = False
    max_hessian_error: ClassVar[float] = 1e-3
    """Each further gradient costs a fixed point, so standard errors are right to three digits."""

    def __init__(self, laplace: LaplaceLikelihood) -> None:
        vars(self).update(vars(laplace))

    def _prepare_response(self) -> None:
        super()._prepare_response()
        if self.responses is None:
            vars(self).pop("regions", None)

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        """The regions, chosen from the design and its own response, and never from the point.

        A zero count under a link that needs η > 0 rules out stars: its likelihood jumps at η = 0,
        and so would the integrand in a hub.
        """
        symbolic, observations = self.random.symbolic, self.family.build_observations(self.design)
        if self.family.requires_positive_eta and (observations.y == 0).any():
            return build_regions([])
        signs = self.family.compute_separation_signs(observations)
        groupings = [each for each in symbolic.groupings if _needs_stars(each, signs)]
        indices = {each: _choose_hub(self.random, each) for each in groupings}
        values = self.random_values
        return build_regions([Hub(symbolic, values, *item) for item in indices.items() if item[1]])

    def evaluate_responses(
        self,
        points: SpectralParameters,
        response_indices: Indices,
        warm_start: LaplaceEvaluation | None = None,
    ) -> ExpectationPropagationEvaluation:
        """Members are solved in turn: each has its own rules, and enough nodes to vectorize."""
        laplace = super().evaluate_responses(points, response_indices, warm_start)
        states, members = self._get_compatible_states(warm_start), []
        for index in range(len(laplace)):
            member, start = take_members(laplace, np.array([index]), len(laplace)), None
            if states is not None:
                start = SiteState(*(field[index] for field in states))
            members.append(self._build_evaluation(member, self._solve(member, start)))
        return concatenate_batches(members)

    def estimate_exact_gradients(
        self, evaluation: LaplaceEvaluation, is_pending: Mask, first_stage: int = 0
    ) -> Iterator[GradientEstimates]:
        """Estimate the gradient of the exact deviance, with increasing accuracy and cost.

        Parameters
        ----------
        evaluation
            A finite evaluation with one member, by the Laplace approximation or by this class.
        is_pending
            Unused, because there is one member.
        first_stage
            Estimates of an earlier stage are omitted.

        Yields
        ------
        GradientEstimates
            The sequence ends at its work limit, and is empty if no method succeeds.
        """
        if isinstance(evaluation, ExpectationPropagationEvaluation):
            terms = evaluation.score_terms
            laplace = super().evaluate_responses(
                evaluation.point, evaluation.response_indices, evaluation
            )
        else:
            yield from generate_perturbative_estimates(evaluation, first_stage)
            if (solution := self._solve(evaluation, None, ESTIMATE_TOLERANCE)) is None:
                return
            terms, laplace = solution.score_terms, evaluation
        yield from generate_gradient_estimates(
            evaluation, self.regions, terms, laplace.score_terms, first_stage
        )

    def _get_compatible_states(self, evaluation: LaplaceEvaluation | None) -> SiteState | None:
        """Return the sites of `evaluation`, if it has sites for the same grouping factors."""
        if not isinstance(evaluation, ExpectationPropagationEvaluation):
            return None
        own, other = (
            [hub and hub.grouping.name for hub, _ in each.regions]
            for each in (self, evaluation.likelihood)
        )
        return evaluation.sites if own == other else None

    def _build_initial_state(self) -> SiteState:
        count = count_corrections(self.regions, self.random.symbolic.row_count)
        return build_initial_state(count, len(self.regions))

    def _solve(
        self, laplace: LaplaceEvaluation, start: SiteState | None, tolerance: float = SITE_TOLERANCE
    ) -> FixedPoint | None:
        """Solve from `start`, and where that fails from the Laplace approximation."""
        if not np.isfinite(laplace.value[0]):
            return None
        approximation = Approximation(laplace, self.regions)
        solution = None if start is None else solve_fixed_point(approximation, start, tolerance)
        return solution or solve_fixed_point(approximation, self._build_initial_state(), tolerance)

    def _build_evaluation(
        self, laplace: LaplaceEvaluation, solution: FixedPoint | None
    ) -> ExpectationPropagationEvaluation:
        if solution is None:
            point = laplace.point
            arrays = point.eigenvectors, point.eigenvectors, point.unconstrained
            terms = ScoreTerms(*(np.full(each.shape, np.nan) for each in arrays))
            solution = FixedPoint(np.inf, 0.0, 0.0, terms, self._build_initial_state())
        corrections, rule_indices, quadrature_error = solution.state
        return ExpectationPropagationEvaluation(
            self,
            laplace.point,
            laplace.response_indices,
            np.array([solution.deviance]),
            laplace.value_error + solution.value_error,
            laplace.gradient_error + solution.gradient_error,
            laplace.factorization,
            laplace.modes,
            solution.score_terms,
            SiteState(corrections[None], rule_indices[None], quadrature_error[None]),
        )


def _choose_hub(random: RandomEffects, grouping: Grouping) -> range:
    """Return the coefficients of the stars' hub. There may be none.

    The effect of one visit of a structured term is shared by few rows and determines their η, so
    it gains little as a hub and needs very fine rules. An intercept beside it is a good hub.
    """
    terms = [each for each in random.terms if each.grouping is grouping]
    starts = [t.level_span.start for t in terms if "(Intercept)" in t.term.columns]
    constrained = [t.term for t in terms if not (t.structure.has_free_entries or t.term.series)]
    if all("(Intercept)" in term.columns for term in constrained):
        return list_hub_coefficients(random, grouping)[:_MAX_HUB_SIZE]
    return range(starts[0], starts[0] + 1) if starts else range(0)


def _needs_stars(grouping: Grouping, separation_signs: Vector) -> bool:
    """Return whether the rows of a level of `grouping` should be integrated jointly."""
    row_counts = np.bincount(grouping.codes)
    is_shared = row_counts > 1
    is_one_sided = np.abs(np.bincount(grouping.codes, separation_signs)) == row_counts
    benefit = np.linalg.norm(1 / row_counts[is_shared])
    return bool(benefit > _MIN_STAR_BENEFIT or (is_shared & is_one_sided).any())
