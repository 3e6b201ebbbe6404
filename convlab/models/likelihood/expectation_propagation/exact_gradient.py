"""Estimates of the exact deviance's gradient, each with a vector that measures its error.

In order of cost they are two sweeps of row-wise EP with a cumulant correction, the EP fixed point,
and Monte Carlo. The errors of the first two are multiples of the last terms that they include. The
multiples were calibrated against long Monte Carlo runs, and are estimates and not bounds.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Matrix, Vector
from convlab.covariance.evaluation import ScoreTerms
from convlab.models.likelihood.expectation_propagation.approximation import Approximation
from convlab.models.likelihood.expectation_propagation.cumulants import RowCumulants, RowState
from convlab.models.likelihood.expectation_propagation.fixed_point import (
    build_initial_state,
    solve_fixed_point,
)
from convlab.models.likelihood.expectation_propagation.regions import (
    Hub,
    Region,
    Sites,
    build_regions,
    list_hub_coefficients,
)
from convlab.models.likelihood.expectation_propagation.sampling import PosteriorSampler
from convlab.models.likelihood.expectation_propagation.tilted import NODE_COUNTS
from convlab.models.likelihood.laplace import LaplaceEvaluation

type GradientEstimate = tuple[Vector, Vector]
"""A gradient and its error, in the coordinates of an evaluation."""

ESTIMATE_TOLERANCE = 1e-5
"""The site tolerance for a gradient that is compared with a fraction of a standard error."""
_MAX_PERTURBATIVE_VARIANCE = 1.0
"""Above this root mean square of the posterior variances of η, in the link's units, a small rule
and a truncated expansion can agree with Laplace while all are wrong, so they are not tried."""
_LIMITED_RANGE_VARIANCE_FACTOR = 25.0
"""Under a link that needs η > 0, the expansion needs an SD below a fifth of η."""
_SWEEP_ERROR_FACTORS = 2.0, 0.6
"""The error after each sweep, as a multiple of that sweep's change plus the pair correction."""
PERTURBATIVE_STAGE_COUNT = _FIXED_POINT_STAGE = len(_SWEEP_ERROR_FACTORS)
_STAR_ERROR_FRACTION = 0.3
"""The error that stars leave, as a fraction of the change that they make to row-wise EP."""
_TOTAL_ERROR_FRACTION = 0.1
"""The error from rows that share no level, as a fraction of the change from Laplace to EP."""
_MONTE_CARLO_ERROR_FACTOR = 2.5
"""The multiple of the root mean square Monte Carlo error that is reported."""


class GradientEstimates(NamedTuple):
    """Estimates of the exact gradient for some members of an evaluation, in its coordinates."""

    stage: int
    """Identifies the method. A later one is more accurate, and costs more."""
    members: Indices
    gradient: Matrix
    error: Matrix
    """Its inverse-Hessian norm is a conservative estimate of that of the error in `gradient`."""
    draw_count: int = 0
    """The draws of each Monte Carlo chain, or 0 for a deterministic method."""


def _build_estimates(
    stage: int, estimate: GradientEstimate, draw_count: int = 0
) -> GradientEstimates:
    """Return the `estimate` for one member as a batch."""
    gradient, error = estimate
    return GradientEstimates(stage, np.zeros(1, int), gradient[None], error[None], draw_count)


def generate_perturbative_estimates(
    laplace: LaplaceEvaluation, first_stage: int
) -> Iterator[GradientEstimates]:
    """Yield an estimate after each of two sweeps. A sweep costs about 10 passes over the rows.

    The first settles the precisions, and the second the shifts, to the next order after Laplace.

    Parameters
    ----------
    laplace
        A finite evaluation with one member.
    first_stage
        The sweeps are stages 0 and 1. One before this stage yields no estimate.
    """
    state = _build_first_order_state(laplace) if first_stage < PERTURBATIVE_STAGE_COUNT else None
    if state is None:
        return
    hubs, whitening = _list_hubs(laplace), _compute_whitening(laplace)
    for stage, error_factor in enumerate(_SWEEP_ERROR_FACTORS):
        with np.errstate(all="ignore"):
            previous, (sites, cumulants) = state, state.update_sites(NODE_COUNTS[0])
            state = RowState.from_sites(previous.approximation, sites)
            if state is None:
                return
            if stage < first_stage:
                continue
            gradient, errors = _correct_for_pairs(previous, state, cumulants, hubs)
            error = _combine_errors(whitening, errors)
        if np.isfinite([gradient, error]).all():
            yield _build_estimates(stage, (gradient, error_factor * error))


@np.errstate(all="ignore")
def _build_first_order_state(laplace: LaplaceEvaluation) -> RowState | None:
    """Return sites that reproduce the Laplace gradient to first order, if the expansion applies."""
    approximation = Approximation(laplace, build_regions([]))
    family = approximation.rows.family
    variance, information = approximation.laplace_variance, approximation.information
    scaled_variance = variance * approximation.unit_precision
    if family.requires_positive_eta:
        scaled_variance *= _LIMITED_RANGE_VARIANCE_FACTOR
    if not np.mean(scaled_variance**2) <= _MAX_PERTURBATIVE_VARIANCE**2:
        return None
    skew = family.compute_information_derivative(
        *laplace.family_arguments, laplace.modes.iterate.expansion
    )[0]
    sites = Sites(approximation.score - skew * variance / 2, information)
    return RowState.from_sites(approximation, sites)


def _correct_for_pairs(
    previous: RowState, state: RowState, cumulants: RowCumulants, hubs: Sequence[Hub]
) -> tuple[Vector, list[Vector]]:
    """Return the gradient of `state` with the pair correction, and its last terms."""
    approximation = state.approximation
    tilted = [state.build_tilted(NODE_COUNTS[0])]
    dispersion_gradient = approximation.compute_dispersion_gradient(state.posterior, tilted)
    correction = state.compute_pair_correction(cumulants, hubs)
    errors = [previous.compute_gradient_change(state), _count_slopes(hubs) * correction]
    gradient = state.compute_gradient(dispersion_gradient) + correction
    return gradient, errors


def generate_gradient_estimates(
    evaluation: LaplaceEvaluation,
    regions: Sequence[Region],
    terms: ScoreTerms,
    laplace_terms: ScoreTerms,
    first_stage: int,
) -> Iterator[GradientEstimates]:
    """Yield the EP gradient with an estimate of its error, and then Monte Carlo estimates.

    Parameters
    ----------
    evaluation
        A finite evaluation with one member, which defines the point and the coordinates.
    regions, terms
        The regions of EP, and its gradient at that point.
    laplace_terms
        The Laplace approximation's gradient there.
    first_stage
        Estimates of an earlier stage are omitted.
    """
    approximation = Approximation(evaluation, build_regions([]))
    start = build_initial_state(2 * len(approximation.score), 1)
    if (solution := solve_fixed_point(approximation, start, ESTIMATE_TOLERANCE)) is None:
        return
    (sites,) = approximation.unpack_sites(solution.state.corrections)
    state = RowState.from_sites(approximation, sites)
    assert state is not None

    gradient = approximation.convert_to_gradient(terms)[0]
    star_change = gradient - approximation.convert_to_gradient(solution.score_terms)[0]
    laplace_change = gradient - approximation.convert_to_gradient(laplace_terms)[0]
    errors = [_STAR_ERROR_FRACTION * star_change, _TOTAL_ERROR_FRACTION * laplace_change]
    included = {(hub.grouping, index) for hub, _ in regions if hub for index in hub.indices}
    hubs = _list_hubs(evaluation)
    if omitted := [hub for hub in hubs if (hub.grouping, hub.indices[0]) not in included]:
        with np.errstate(all="ignore"):
            _, cumulants = state.update_sites(NODE_COUNTS[solution.state.rule_indices[0, 0] + 1])
            correction = state.compute_pair_correction(cumulants, omitted)
        errors.append(2 * _count_slopes(hubs) * correction)
    if np.isfinite(errors).all() and first_stage <= _FIXED_POINT_STAGE:
        error = _combine_errors(_compute_whitening(evaluation), errors)
        yield _build_estimates(_FIXED_POINT_STAGE, (gradient, error))

    if evaluation.likelihood.random.is_iterative:  # The sampler needs a triangular factor.
        return
    # The sampler integrates by parts, so the likelihood must vanish at the limit of the link.
    family, observations, *_ = approximation.rows
    if family.requires_positive_eta and (observations.y == 0).any():
        return
    runs = PosteriorSampler(state).generate_chain_gradients()
    for stage, (draw_count, gradients) in enumerate(runs, _FIXED_POINT_STAGE + 1):
        if stage >= first_stage:
            yield _build_estimates(stage, _summarize_chains(evaluation, gradients), draw_count)


def _list_hubs(evaluation: LaplaceEvaluation) -> list[Hub]:
    """Return a hub for every coefficient of each factor that has a level with several rows."""
    random, values = evaluation.likelihood.random, evaluation.likelihood.random_values
    symbolic = random.symbolic
    return [
        Hub(symbolic, values, grouping, range(index, index + 1))
        for grouping in symbolic.groupings
        if grouping.level_count < symbolic.row_count
        for index in list_hub_coefficients(random, grouping)
    ]


def _count_slopes(hubs: Sequence[Hub]) -> int:
    """Return the most coefficients in a level: single hubs miss a share that grows with this."""
    return max((hub.indices.stop for hub in hubs), default=1)


def _compute_whitening(evaluation: LaplaceEvaluation) -> Matrix:
    """Return a matrix that maps gradients to vectors with the inverse-information norm."""
    information = evaluation.likelihood.compute_information(evaluation)[0]
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    return eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-10 * eigenvalues[-1]))


def _combine_errors(whitening: Matrix, errors: Sequence[Vector]) -> Vector:
    """Add `errors`, each with the sign that prevents cancellation."""
    total = errors[0]
    for error in errors[1:]:
        total = total + np.copysign(1.0, (total @ whitening) @ (error @ whitening)) * error
    return total


def _summarize_chains(evaluation: LaplaceEvaluation, gradients: Matrix) -> GradientEstimate:
    """Return the chains' mean, and its total error along the first principal direction."""
    mean, chain_count = gradients.mean(axis=0), len(gradients)
    deviations = (gradients - mean) / np.sqrt(chain_count * (chain_count - 1))
    left, sizes, _ = np.linalg.svd(deviations @ _compute_whitening(evaluation), full_matrices=False)
    total_ratio = np.linalg.norm(sizes) / max(sizes[0], np.finfo(float).tiny)
    return mean, _MONTE_CARLO_ERROR_FACTOR * total_ratio * (left[:, 0] @ deviations)
