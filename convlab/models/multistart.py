"""Minimization from further starting points, since a deviance can have several local minima."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from convlab.arrays import Indices, Mask
from convlab.covariance.evaluation import SpectralParameters
from convlab.models.guard_starts import Starts, choose_guard_starts, draw_random_factors
from convlab.models.likelihood.base import LikelihoodEvaluation
from convlab.models.likelihood.residual.likelihood import ResidualLikelihood
from convlab.models.residual_starts import randomize_residual
from convlab.optimizers.batch import replace_members, select_members, split_range, take_members
from convlab.optimizers.solver import SolverResult, SolverSettings, minimize

MIN_DEVIANCE_DIFFERENCE = 1e-6
"""Minima whose deviances differ by less than this and their rounding errors count as the same."""
_ERROR_MARGIN = 10
"""Multiplies a deviance's rounding error, to allow for two of them and for inexact minimization."""
_BASIN_RADIUS, _MAX_BASIN_EXCESS = 0.2, 1.0
"""A search stops this near a known minimum, in coordinates and in deviance, because it would end
there. The deviance is roughly quadratic over a unit of the coordinates."""
_CONSTRAINED_BASIN_RADIUS = 0.03
"""A curved structure can have two minima within a fraction of that unit."""


def build_random_starts(reference: LikelihoodEvaluation, count: int) -> SpectralParameters:
    """Return `count` covariances of random orientation, the same in every run.

    `reference` is a batch of one, whose unconstrained parameters are kept.
    """
    factors = draw_random_factors(reference, np.zeros(1, int), count)
    unconstrained = reference.point.unconstrained.repeat(count, axis=0)
    starts = reference.likelihood.parametrization.project_point(factors, unconstrained)
    if isinstance(reference.likelihood, ResidualLikelihood):
        return randomize_residual(reference.likelihood, starts)
    return starts


def minimize_from_starts[E: LikelihoodEvaluation](
    reference: E, starts: SpectralParameters, settings: SolverSettings
) -> Iterator[SolverResult[E]]:
    """Yield each confirmed minimum that is reached from one of `starts`.

    `reference` is the warm start. It and each result are batches of one.
    """
    members = np.zeros(len(starts.singular_values), int)
    for _, start in _evaluate_starts(reference, Starts(members, starts), settings):
        result = minimize(reference.likelihood, start, settings)
        for index in np.flatnonzero(result.is_converged):
            yield take_members(result, index[None], len(start))


def _evaluate_starts[E: LikelihoodEvaluation](
    reference: E, starts: Starts, settings: SolverSettings
) -> Iterator[tuple[Indices, E]]:
    """Yield batches of the `starts` whose deviance is finite, each with its `Starts.members`."""
    likelihood, start_count = reference.likelihood, len(starts.members)
    for chunk in split_range(start_count, likelihood.max_batch_size):
        members, points = take_members(starts, chunk, start_count)
        start = likelihood.evaluate(points, take_members(reference, members, len(reference)))
        if settings.callback is not None:
            settings.callback(start)
        if (is_finite := np.isfinite(start.value)).any():
            yield select_members((members, start), is_finite)


def run_multistart[E: LikelihoodEvaluation](
    result: SolverResult[E], settings: SolverSettings
) -> SolverResult[E]:
    """The guard: replace each minimum by the lowest that heuristic starts reach, if that is lower.

    `result` itself is returned if none is lower. Members that have not converged are left alone.
    """
    if not result.is_converged.any():
        return result
    minimum = select_members(result.evaluation, result.is_converged)
    if (starts := choose_guard_starts(minimum)) is None:
        return result
    thresholds = minimum.value - MIN_DEVIANCE_DIFFERENCE - minimum.value_error
    positions = np.arange(len(result.is_converged))
    for members, start in _evaluate_starts(minimum, starts, settings):
        limits, is_redundant = thresholds[members], partial(_is_near_minimum, minimum, members)
        own_settings = replace(settings, confirm_below=limits, is_redundant=is_redundant)
        found = minimize(minimum.likelihood, start, own_settings)
        values = np.where(found.is_converged, found.evaluation.value, np.inf)
        for index in np.flatnonzero(values < limits):
            if values[index] < thresholds[member := members[index]]:
                thresholds[member] = values[index] - MIN_DEVIANCE_DIFFERENCE
                is_replaced = positions == positions[result.is_converged][member]
                lower = take_members(found, index[None], len(start))
                result = replace_members(result, is_replaced, lower)
    return result


def _is_near_minimum[E: LikelihoodEvaluation](
    minimum: E, members: Indices, current: E, indices: Indices
) -> Mask:
    """Return whether each iterate is near its own member of `minimum`, and is no lower."""
    own = members[indices]
    excess = current.value - minimum.value[own]
    if not (is_near := (excess >= 0) & (excess < _MAX_BASIN_EXCESS)).any():
        return is_near
    target: Any = SimpleNamespace(point=take_members(minimum.point, own, len(minimum)))
    displacement = minimum.likelihood.parametrization.compute_displacement(current, target)
    radius = _CONSTRAINED_BASIN_RADIUS if minimum.parametrization.is_constrained else _BASIN_RADIUS
    return is_near & (np.abs(displacement).max(axis=1) < radius)


def find_distinct_minima[E: LikelihoodEvaluation](
    result: SolverResult[E], settings: SolverSettings, starts: SpectralParameters | None = None
) -> list[SolverResult[E]]:
    """Return one minimum and the other confirmed minima that are reached from `starts`.

    Parameters
    ----------
    result : SolverResult
        A confirmed minimum, as a batch of one. It represents every minimum with the same deviance.
    settings : SolverSettings
        Applied to each minimization.
    starts : SpectralParameters, optional
        By default those of the guard.

    Returns
    -------
    list of SolverResult
        Batches of one with distinct deviances, lowest first.
    """
    minima = [result]
    if starts is None:
        if (guard_starts := choose_guard_starts(result.evaluation)) is None:
            return minima
        starts = guard_starts.points
    for candidate in minimize_from_starts(result.evaluation, starts, settings):
        value, error = candidate.evaluation.value[0], candidate.evaluation.value_error[0]
        resolution = MIN_DEVIANCE_DIFFERENCE + _ERROR_MARGIN * error
        if all(abs(value - each.evaluation.value[0]) > resolution for each in minima):
            minima.append(candidate)
    return sorted(minima, key=lambda each: each.evaluation.value[0])
