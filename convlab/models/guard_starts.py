"""The guard's starts: points near which a deviance may have a lower minimum than a known one."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Tensor
from convlab.covariance.evaluation import ZERO_SINGULAR_VALUE, SpectralParameters
from convlab.linalg.precision import DOUBLE
from convlab.models.level_information import extract_level_information
from convlab.models.likelihood.base import MIN_RESIDUAL_DF, LikelihoodEvaluation
from convlab.models.likelihood.gaussian import GaussianEvaluation, GaussianLikelihood
from convlab.models.likelihood.laplace import LaplaceEvaluation
from convlab.models.likelihood.residual.likelihood import ResidualEvaluation
from convlab.models.residual_starts import choose_residual_starts
from convlab.models.structure_starts import find_structure_starts
from convlab.models.variance_scan import ScaleStarts, find_scan_starts, find_working_model_starts

_MAX_GUARDED_EFFECTS, _MAX_GUARDED_ROWS = 300, 5000
"""Weakly determined axes get starts only in designs up to this size."""
_MAX_DROPPED_EFFECTS, _MAX_EQUAL_SIZE_RATIO, _MAX_DROPPED_GAP = 5000, 2.0, 30.0
"""A coefficient is dropped in designs up to this size whose levels differ by more than this ratio,
and the result is a start if its deviance is within this gap. All were chosen empirically."""
_REGRESSION_FRACTIONS = 0.0, 1 / 3, 2 / 3, 1.0
"""A dropped coefficient keeps the best of these fractions of its regression on the others."""
_MAX_RANDOMIZED_LEVELS, _RANDOM_START_COUNT = 12, 24
"""In simulations, the other starts missed a minimum only with up to 10 levels. At least two of
this many random starts reached it."""
_MIN_SAFE_STRENGTH = 20
"""No second minimum was seen where every axis of Σ has a larger product of its level count and the
odds that the data resolve an effect. See experiments/local_optima.py."""
_ORTHOGONALITY_TOLERANCE = 1e-11
"""The relative rounding error that is allowed in the identities of an orthogonal design."""


class Starts(NamedTuple):
    """Starting points for the members of a batch of minima."""

    members: Indices
    """The member to which each point belongs."""
    points: SpectralParameters


def choose_guard_starts(minimum: LikelihoodEvaluation) -> Starts | None:
    """Return the guard's starts for a batch of minima, or None if it has none."""
    if isinstance(minimum, ResidualEvaluation):
        return Starts(*starts) if (starts := choose_residual_starts(minimum)) else None
    scales = list(_choose_guard_scales(minimum))
    if minimum.parametrization.is_constrained:
        return _build_starts(minimum, scales, find_structure_starts(minimum))
    if isinstance(minimum, LaplaceEvaluation):
        return _build_starts(minimum, chain(scales, find_working_model_starts(minimum)))
    assert isinstance(minimum, GaussianEvaluation)
    if scales and has_convex_deviance(minimum.likelihood):
        return None
    scales += find_scan_starts(minimum)
    factors = chain(_drop_coefficients(minimum), _list_random_factors(minimum))
    return _build_starts(minimum, scales, factors)


def draw_random_factors(reference: LikelihoodEvaluation, members: Indices, count: int) -> Tensor:
    """Return `count` factors of random orientation for each of `members`, the same in every run.

    Their singular values are log-uniform from 0.03 to 20 times the natural scales of `reference`.
    """
    parametrization, rng = reference.likelihood.parametrization, np.random.default_rng(0)
    factors = np.empty((count, parametrization.size, parametrization.size))
    for factor in factors:
        factor[:] = np.diag(10 ** rng.uniform(-1.5, 1.3, parametrization.size))
        for span in parametrization.correlated_spans:
            rotation = np.linalg.qr(rng.normal(size=factor[span, span].shape))[0]
            factor[span, span] = rotation @ factor[span, span]
    axes = reference.point.eigenvectors * reference.natural_scales[:, None]
    return np.concatenate(axes[members, None] @ factors)


def build_unbalanced_starts(minimum: LaplaceEvaluation) -> Starts | None:
    """Return only those starts of the guard that unequal levels or structures suggest, or None."""
    if minimum.parametrization.is_constrained:
        return _build_starts(minimum, (), find_structure_starts(minimum))
    return _build_starts(minimum, find_working_model_starts(minimum))


def has_convex_deviance(likelihood: GaussianLikelihood) -> bool:
    """Return whether the design is a balanced growth curve, whose only local minimum is global.

    That is one unstructured term with the same Z_j'WZ_j in every level, and an X whose span is
    invariant under V. β̂ then does not depend on Σ. The deviance is convex in the precision of the
    levels' least-squares effects and in 1/σ², and Σ ≥ 0 is a convex constraint on those.
    """
    layout, *others = likelihood.random.terms
    if others or layout.structure.name != "us":
        return False
    (blocks,) = extract_level_information(likelihood)
    if np.abs(blocks - blocks[0]).max() > _ORTHOGONALITY_TOLERANCE * np.abs(blocks[0]).max():
        return False
    # The span is invariant if ZΣZ'WX equals its projection on X, for a Σ in general position.
    size = len(blocks[0])
    covariance = np.cos(np.outer(*[np.arange(1, size + 1)] * 2) ** 0.5)
    mixed = layout.grouping.view_by_level(likelihood.get_cross_products(DOUBLE).mixed[0, :-1])
    effects = mixed @ covariance
    squares = np.vdot(effects @ blocks[0], effects)
    projected = np.square(np.tensordot(effects, mixed, ((1, 2), (1, 2)))).sum()
    return bool(
        projected / likelihood.observation_count >= (1 - _ORTHOGONALITY_TOLERANCE) * squares
    )


def _build_starts(
    minimum: LikelihoodEvaluation,
    scales: Iterable[ScaleStarts],
    other_factors: Iterable[tuple[Indices, Tensor]] = (),
) -> Starts | None:
    """Return points with `scales` along the eigenvectors of `minimum`, and then the others."""
    eigenvectors, _, unconstrained, _ = minimum.point
    parts = [(members, eigenvectors[members] * values[:, None, :]) for members, values in scales]
    parts = [part for part in chain(parts, other_factors) if len(part[0])]
    if not parts:
        return None
    members, factors = map(np.concatenate, zip(*parts, strict=True))
    points = minimum.likelihood.parametrization.project_point(factors, unconstrained[members])
    return Starts(members, points)


def _drop_coefficients(minimum: GaussianEvaluation) -> Iterator[tuple[Indices, Tensor]]:
    """Yield members with competitive factors in which a coefficient has no variation of its own.

    The variance scan cannot reach such a Σ, because it keeps the eigenvectors of `minimum`.
    """
    likelihood = minimum.likelihood
    spans, random = likelihood.parametrization.correlated_spans, likelihood.random
    if not spans or random.symbolic.column_count > _MAX_DROPPED_EFFECTS:
        return
    information = extract_level_information(likelihood)
    traces = [blocks.trace(axis1=1, axis2=2) for blocks in information]
    if all(each.max() <= _MAX_EQUAL_SIZE_RATIO * each.min() for each in traces):
        return
    data_factor, fraction_count = (
        random.compute_data_factor(minimum.point),
        len(_REGRESSION_FRACTIONS),
    )
    responses = minimum.response_indices.repeat(fraction_count)
    for index in (index for span in spans for index in range(span.start, span.stop)):
        others = np.delete(data_factor, index, axis=1)
        regression = data_factor[:, index, None] @ np.linalg.pinv(others) @ others
        candidates = np.repeat(data_factor[:, None], fraction_count, axis=1)
        candidates[:, :, index] = np.array(_REGRESSION_FRACTIONS)[:, None] * regression
        candidates = random.whitening @ candidates
        points = likelihood.parametrization.project_point(
            np.concatenate(candidates), minimum.point.unconstrained.repeat(fraction_count, axis=0)
        )
        values = likelihood.evaluate_responses(points, responses).value.reshape(-1, fraction_count)
        members = np.flatnonzero(values.min(axis=1) < minimum.value + _MAX_DROPPED_GAP)
        yield members, candidates[members, values[members].argmin(axis=1)]


def _list_random_factors(minimum: GaussianEvaluation) -> Iterator[tuple[Indices, Tensor]]:
    """Yield random factors for members in which a block with few levels and 3+ rows is singular.

    Such a deviance can have several singular minima, which differ in their orientation.
    """
    likelihood, is_singular = minimum.likelihood, np.zeros(len(minimum), bool)
    for block in likelihood.parametrization.blocks:
        is_large = block.structure.is_correlated and block.structure.size > 2
        if is_large and block.level_count <= _MAX_RANDOMIZED_LEVELS:
            is_singular |= (
                minimum.point.singular_values[:, block.span.stop - 1] <= ZERO_SINGULAR_VALUE
            )
    if is_singular.any() and likelihood.random.symbolic.column_count <= _MAX_GUARDED_EFFECTS:
        members, count = np.flatnonzero(is_singular), _RANDOM_START_COUNT
        yield members.repeat(count), draw_random_factors(minimum, members, count)


def _choose_guard_scales(minimum: LikelihoodEvaluation) -> Iterator[ScaleStarts]:
    """Yield singular values, along the eigenvectors of `minimum`, near which lower minima occur.

    They occur in small designs where some axis of Σ is weakly determined. The lower minimum has far
    larger effects, or has all its variance on the weakest axis. With as many effects as rows, it
    may also have no residual variance.
    """
    likelihood, scales = minimum.likelihood, minimum.natural_scales
    effect_count = likelihood.random.symbolic.column_count
    if effect_count > _MAX_GUARDED_EFFECTS or len(likelihood.design.fixed) > _MAX_GUARDED_ROWS:
        return
    effective_df = minimum.score_terms.trace_term.diagonal(axis1=1, axis2=2)
    pooled_df = effective_df.copy()
    for block in likelihood.parametrization.blocks:
        if block.structure.correlation_count:  # Its axes share their parameters.
            pooled_df[:, block.span] = effective_df[:, block.span].mean(axis=1, keepdims=True)
    level_counts = minimum.pattern.level_counts
    strengths, pooled = (
        level_counts * each / np.maximum(level_counts - each, 1e-9)
        for each in (effective_df, pooled_df)
    )
    if len(members := np.flatnonzero(pooled.min(axis=1) < _MIN_SAFE_STRENGTH)):
        # With a single axis there is none to move variance from, so the second start is Σ = 0.
        size = scales.shape[1]
        is_weakest = (np.arange(size) == strengths[members].argmin(axis=1)[:, None]) & (size > 1)
        yield ScaleStarts(members, 10 * scales[members])
        yield ScaleStarts(members, 3 * scales[members] * is_weakest)
    if effect_count >= likelihood.observation_count:
        residual_df = minimum.residual_df
        has_noise = (residual_df < likelihood.observation_count) & (residual_df > MIN_RESIDUAL_DF)
        yield ScaleStarts(np.flatnonzero(has_noise), 100 * scales[has_noise])
