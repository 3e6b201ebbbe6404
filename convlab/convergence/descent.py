"""Minimization of a function of unknown scaling: runs of the solver in measured coordinates."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.convergence.line_search import Ray
from convlab.convergence.local_function import LocalFunction
from convlab.convergence.local_model import LocalModel, fit_local_model
from convlab.convergence.local_objective import SIGNIFICANT_NOISE_MULTIPLE
from convlab.convergence.step_selection import MIN_TARGET_CHANGE, measure_noise

_MAX_ROUNDS = 60
_INITIAL_RADIUS = 0.5
_MAX_GROWTH = 1e12
"""The function counts as unbounded below once a parameter has grown, or its standard error has
shrunk, by this factor while the deviance kept falling."""
_MAX_DECREASE = 1e30
"""It does so too once it has fallen by this multiple of its initial size."""
_MAX_VERIFIED_CANDIDATES = 3
_MIN_EXTREME_VALUE = 10
"""Cancellation is looked for when a parameter grows beyond this, or shrinks below exp(−this). Its
exponential or its reciprocal then costs over four digits."""


class SearchError(Exception):
    """The search cannot locate a minimum. The message is a sentence that says why."""


class DivergenceError(SearchError):
    """The deviance has no lower bound."""


@dataclass(frozen=True)
class Thresholds:
    """The changes in the deviance that matter at a `tolerance` in standard errors."""

    tolerance: float

    def get_negligible_gap(self, noise: float) -> float:
        """Return the predicted decrease that is accepted without minimizing to verify it."""
        return max(self.tolerance**2 / 10, SIGNIFICANT_NOISE_MULTIPLE * noise)

    def get_min_decrease(self, noise: float) -> float:
        """Return the smallest decrease that is worth a move."""
        return max(self.tolerance**2 / 100, SIGNIFICANT_NOISE_MULTIPLE * noise)


class Move(NamedTuple):
    """An offset from a model's point, and the change in the deviance there."""

    offset: Vector
    change: float


class Descent(NamedTuple):
    """The model where a descent ended, and the pair of rays along each of its flat directions."""

    model: LocalModel
    rays: list[tuple[Ray, Ray]]


def apply_move(model: LocalModel, move: Move) -> LocalModel:
    """Return the model at the end of `move`."""
    function = model.function
    point = function.convert_to_points(move.offset[None])[0]
    moved = LocalFunction(function.evaluator, point, function.value + move.change)
    if abs(move.change) > abs(moved.value):  # the sum has lost digits to cancellation
        moved = LocalFunction(
            function.evaluator, point, function.evaluator.compute_values(point[None])[0]
        )
    return fit_local_model(moved, model)


def exceeds_noise(model: LocalModel, move: Move) -> bool:
    """Return whether the change by `move` is significant against the noise at its own end."""
    steps = np.vstack([model.axes.offsets[model.axes.is_regular], 1e-3 * move.offset])
    noise = measure_noise(model.function, steps, move.offset)
    return abs(move.change) > SIGNIFICANT_NOISE_MULTIPLE * noise


def crosses_noise(model: LocalModel, move: Move) -> bool:
    """Return whether `move` passes through points where the function is only noise.

    Far along a plateau, cancellation makes many likelihoods noisy. Further still they are smooth
    again, but wrong, so the noise at the end of a move does not show the fault.
    """
    function = model.function
    magnitudes = np.abs(function.convert_to_points(move.offset[None])[0])
    initial = np.abs(function.origin)
    is_huge = magnitudes > np.maximum(_MIN_EXTREME_VALUE, 1.2 * initial)
    is_tiny = magnitudes < np.minimum(math.exp(-_MIN_EXTREME_VALUE), initial / 2)
    is_tiny &= (function.nearest_bounds == 0) & (magnitudes > 0)
    if not (is_huge | is_tiny).any():
        return False
    if is_tiny.any():  # a calibrated step would leave the noisy region, which is next to the bound
        remaining = np.diag(np.where(is_tiny, move.offset - function.bound_offsets, 0.0))[is_tiny]
        noise = measure_noise(function, remaining, move.offset)
        if noise > max(model.noise, abs(move.change) / SIGNIFICANT_NOISE_MULTIPLE):
            return True
    ray = Ray(function, move.offset)
    ray.samples[1.0] = move.change
    for level in (model.objective.difference_step**2, abs(move.change) / 30):
        if 3 * SIGNIFICANT_NOISE_MULTIPLE * model.noise < level < abs(move.change):
            multiple = ray.find_crossing(level, locates_falls=True) or 1.0
            if not exceeds_noise(model, Move(ray.get_offset(multiple), ray.evaluate(multiple))):
                return True
    return False


def is_verified(model: LocalModel, move: Move) -> bool:
    """Return whether the decrease by `move` is real, and no artefact of rounding."""
    return exceeds_noise(model, move) and not crosses_noise(model, move)


def descend(model: LocalModel, thresholds: Thresholds) -> Descent:
    """Minimize from `model` until neither the solver nor a line search finds a lower point.

    Raises
    ------
    SearchError
        If the deviance is still falling after `_MAX_ROUNDS` rounds, or diverges.
    """
    first, radius = model, _INITIAL_RADIUS
    for _ in range(_MAX_ROUNDS):
        move, rays = _search_flat_directions(model, thresholds)
        objective, min_decrease = model.objective, thresholds.get_min_decrease(model.noise)
        negligible_gap = (
            thresholds.get_negligible_gap(model.noise) if model is first else min_decrease
        )
        if objective.predicted_gap > max(negligible_gap, -move.change):
            if math.isfinite(objective.predicted_gap):
                radius = max(radius, min(math.sqrt(objective.predicted_gap) / 2, 1e3 * radius))
            objective = replace(objective, centre=move.offset if move.change else None)
            start = objective.evaluate_centre().evaluation
            move = _shorten_to_accurate_region(
                model, Move(*objective.minimize(start, radius, min_decrease / 10))
            )
            # A finite-difference step needs no smoothness to find a decrease.
            step = select_lowest_step(model.steps.offsets, model.steps.changes)
            if step.change < move.change and not crosses_noise(model, step):
                move = step
        else:  # the rest of a plateau's tail is not worth another model
            min_decrease = thresholds.get_negligible_gap(model.noise)
        if move.change > -min_decrease:
            return Descent(model, rays)
        if -move.change > _MAX_DECREASE * max(abs(first.function.value), 1.0):
            raise DivergenceError("The deviance keeps falling without any sign of a lower bound.")
        moved = apply_move(model, move)
        _require_bounded(first, moved)
        if -move.change < SIGNIFICANT_NOISE_MULTIPLE * moved.noise:
            return Descent(model, rays)
        moved.function.evaluator.record_iterate(moved.function.origin, moved.function.value)
        model, radius = moved, max(_INITIAL_RADIUS, min(math.sqrt(-move.change) / 4, 1e3 * radius))
    raise SearchError("The deviance was still falling when the search reached its step limit.")


def _shorten_to_accurate_region(model: LocalModel, move: Move) -> Move:
    while crosses_noise(model, move):
        offset = move.offset / 2
        move = Move(offset, float(model.function.compute_changes(offset[None])[0]))
    return move


def select_lowest_step(steps: Matrix, changes: Matrix) -> Move:
    """Return the best of `steps` and their opposites, whose `changes` are the two rows."""
    side, index = np.unravel_index(changes.argmin(), changes.shape)
    return Move((1 - 2 * int(side)) * steps[index], float(changes[side, index]))


def _search_flat_directions(
    model: LocalModel, thresholds: Thresholds
) -> tuple[Move, list[tuple[Ray, Ray]]]:
    """Search both ways along each flat direction in turn, from the lowest point so far."""
    move, pairs = Move(np.zeros(len(model.function.origin)), 0.0), []
    min_decrease = thresholds.get_min_decrease(model.noise)
    for direction in model.flat_directions:
        rays = Ray(model.function, direction, *move), Ray(model.function, -direction, *move)
        pairs.append(rays)
        for ray in rays:
            crossing = ray.find_crossing(min_decrease)
            if crossing is None or ray.evaluate(crossing) > 0:
                continue
            ray.minimize(crossing, min_decrease)
            ranking = ray.rank_decreases(min_decrease)
            # The nearest decrease is tried too, in case the best ones are rounding error.
            for multiple in dict.fromkeys(
                [*ranking[:_MAX_VERIFIED_CANDIDATES], *sorted(ranking)[:1]]
            ):
                trial = Move(ray.get_offset(multiple), ray.start_change + ray.evaluate(multiple))
                if trial.change < move.change and is_verified(model, trial):
                    move = trial
                    break
    return move, pairs


def _require_bounded(first: LocalModel, current: LocalModel) -> None:
    """Raise DivergenceError if the parameters or their scales have run away since `first`."""
    names, start = first.function.evaluator.problem.names, first.function.origin
    sizes = np.where(first.is_regular_axis, first.axis_sizes, 0.0)
    growth = np.abs(current.function.origin) / np.maximum(np.abs(start), np.maximum(sizes, 1.0))
    if growth.max() > _MAX_GROWTH:
        index = int(growth.argmax())
        sign = "+" if current.function.origin[index] > 0 else "-"
        raise DivergenceError(
            f"The deviance keeps falling as {names[index]} tends to {sign}infinity."
        )
    # A step also shrinks at the edge of the domain, but the deviance then hardly changes over it.
    changes = np.abs(current.axes.changes).min(axis=0)
    is_steep = np.isfinite(changes) & (changes > MIN_TARGET_CHANGE / 100)
    has_steep_axis = current.axes.offsets[is_steep].any(axis=0)
    if (has_collapsed := has_steep_axis & (_MAX_GROWTH * current.axis_sizes < sizes)).any():
        raise DivergenceError(
            "The deviance keeps falling towards a singular point, where the standard error of "
            f"{names[int(has_collapsed.argmax())]} is 0."
        )
