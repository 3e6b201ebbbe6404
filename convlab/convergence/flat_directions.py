"""The analysis of a stationary point that tells a plateau from a boundary from a ridge.

Each flat or far-from-quadratic direction is followed both ways, while the other directions are
minimized over. A fall shows that the point is no minimum. A rise on one side only is a limit, so
the optimum is on the boundary. No change on either side is a ridge.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from convlab.arrays import Mask, Vector
from convlab.convergence.descent import (
    Descent,
    Move,
    SearchError,
    Thresholds,
    apply_move,
    descend,
    is_verified,
    select_lowest_step,
)
from convlab.convergence.line_search import Ray
from convlab.convergence.local_model import LocalModel
from convlab.convergence.local_objective import SIGNIFICANT_NOISE_MULTIPLE

_PROBE_MULTIPLE, _MAX_PROBE_LENGTH = 10, 2.0
"""The curvature is confirmed at this multiple of the difference step, up to 2 standard errors."""
_MAX_CURVATURE_RATIO = 3
"""A direction is far from quadratic if the curvature there differs by this factor."""
_INTERIOR_LEVEL = 0.05
"""The rise in the deviance at which a point counts as off the boundary."""
_MAX_RIDGE_CHANGE = 1e-8
"""Along a ridge the profile changes by less than this, apart from noise."""
_MAX_SCREENED_SHARE = 0.1
"""A rise is no ridge if a Newton step in the other directions would remove less of it than this."""
_MIN_LOADING = 0.01
"""A parameter is named if, in its own steps, it moves this share of the largest movement."""
_MIN_RIDGE_MOVE, _MIN_DIVERGING_MOVE = 0.02, 3.0
"""It must also move by this many standard errors, along a ridge and towards a limit, unless it
moves about as far as any other."""
_MAX_EDGE_DISTANCE = 1e-3
"""The point is at the edge of the domain if that is this much nearer than the interior."""


class _Probe(NamedTuple):
    """The two offsets at which a direction is tested, and the coordinate to hold fixed there."""

    offsets: list[Vector]
    fixed_index: int | None


@dataclass
class Degeneracies:
    """What the analysis found at a point.

    Attributes
    ----------
    lower
        The model at a lower point, if one was found. The other fields are then incomplete.
    limits
        The parameters that tend to a limit, each with the sign of its movement.
    bounds, edges
        The parameters that are at a bound, or at the edge of the function's domain.
    ridge
        The parameters that change along a ridge.
    """

    lower: LocalModel | None = None
    limits: dict[int, float] = field(default_factory=dict)
    bounds: list[int] = field(default_factory=list)
    edges: list[int] = field(default_factory=list)
    ridge: set[int] = field(default_factory=set)


class _LowerPointFoundError(Exception):
    def __init__(self, model: LocalModel) -> None:
        self.model = model


def analyze_degeneracies(descent: Descent, thresholds: Thresholds) -> Degeneracies:
    """Classify the flat directions at the end of `descent`, or find a lower point.

    Raises
    ------
    SearchError
        If the point is at an edge of the domain along which the search cannot move.
    """
    try:
        return _Analysis(descent, thresholds).run()
    except _LowerPointFoundError as found:
        return Degeneracies(lower=found.model)


class _Analysis:
    def __init__(self, descent: Descent, thresholds: Thresholds) -> None:
        self.model, self.rays, self.thresholds = descent.model, descent.rays, thresholds
        self.function, self.objective = self.model.function, self.model.objective
        self.min_decrease = thresholds.get_min_decrease(self.model.noise)
        self.max_ridge_change = (
            _MAX_RIDGE_CHANGE + 2 * SIGNIFICANT_NOISE_MULTIPLE * self.model.noise
        )
        self.interior_level = max(_INTERIOR_LEVEL, 10 * self.max_ridge_change)
        self.result = Degeneracies()
        self.interior = np.zeros(len(self.function.origin))
        """An offset that leaves every boundary."""
        self.ridges: list[tuple[_Probe, Mask]] = []

    def run(self) -> Degeneracies:
        self.find_active_bounds()
        for rays in self.rays:
            self.classify_flat_direction(rays)
        self.classify_curved_directions()
        if self.ridges:
            self.leave_bounds()
        if self.ridges or len(self.rays) > 1:
            self.restart_from_interior()
        for probe, is_involved in self.ridges:
            # A parameter that only the boundary makes irrelevant, such as the correlation of an
            # effect with no variance, is not a ridge of the model.
            if not self.interior.any() or self.is_flat_in_interior(probe):
                self.result.ridge.update(np.flatnonzero(is_involved).tolist())
        outward = self.function.origin * np.isin(range(len(self.interior)), list(self.result.ridge))
        if outward.any() and self.is_limit_of_scaling(outward):
            self.result.ridge.clear()
            self.record_limit(outward)
        return self.result

    def is_limit_of_scaling(self, outward: Vector) -> bool:
        """Return whether the deviance stays low as some parameters grow together, but not at 0.

        Separated data give a cone that is flat in every direction, far from its apex.
        """
        if np.isfinite(self.function.bound_offsets[outward != 0]).any():
            return False
        near, far, at_zero = self.function.compute_changes(np.outer([0.5, 2, -1], outward))
        if not (max(near, far) < self.min_decrease and at_zero > self.interior_level):
            return False
        self.accept_if_lower(Move(outward / 2, float(near)))
        return True

    def accept_if_lower(self, move: Move) -> None:
        is_lower = move.change < -self.thresholds.get_negligible_gap(self.model.noise)
        if is_lower and is_verified(self.model, move):
            raise _LowerPointFoundError(apply_move(self.model, move))

    def find_active_bounds(self) -> None:
        """Record the parameters that can be put on their bound at no cost."""
        offsets, sizes = self.function.bound_offsets, self.model.axis_sizes
        is_near = (-offsets < _PROBE_MULTIPLE * sizes) | ~self.model.is_regular_axis
        indices = np.flatnonzero(np.isfinite(offsets) & (sizes > 0) & is_near)
        steps = np.diag(np.where(np.isfinite(offsets), offsets, 0.0))[indices]
        changes = self.function.compute_changes(steps)
        # The function may be undefined on the bound itself, as a negative binomial's is at a
        # dispersion of 0. The parabola through the axis's steps then gives its limit there.
        axes = self.model.axes
        forward, backward = axes.changes[:, np.nonzero(axes.offsets.T[indices])[1]]
        multiples = offsets[indices] / sizes[indices]
        predicted = multiples * (forward - backward + multiples * (forward + backward)) / 2
        is_predicted = np.isinf(changes) & self.model.is_regular_axis[indices]
        changes = np.where(is_predicted, predicted, changes)
        self.result.bounds = indices[changes <= self.min_decrease].tolist()

    def minimize_others(
        self, offset: Vector, fixed_index: int | None, is_screened: bool = False
    ) -> Move:
        """Minimize from `offset` over the regular coordinates but `fixed_index`.

        If `is_screened`, stop at once where the gradient shows that most of the rise will remain.
        """
        objective = self.objective
        if fixed_index is not None:
            basis = objective.basis.copy()
            basis[fixed_index] = 0.0
            objective = replace(objective, basis=basis)
        identity = 2 * np.eye(len(objective.basis))
        objective = replace(
            objective,
            centre=offset,
            hessian=identity,
            slopes=objective.slopes * objective.basis.any(axis=1),
        )
        start = objective.evaluate_centre().evaluation
        move = Move(offset, float(start.value[0]))
        if math.isinf(move.change):
            return move
        predicted = float(start.gradient[0] @ start.gradient[0]) / 4
        is_rise_certain = is_screened and predicted < _MAX_SCREENED_SHARE * move.change
        if is_rise_certain or predicted < self.max_ridge_change / 100:
            return move
        radius = max(math.sqrt(abs(move.change)), 0.1)
        return Move(*objective.minimize(start, radius, self.max_ridge_change / 100, run_count=3))

    def find_involved(self, displacement: Vector, min_move: float = _MIN_RIDGE_MOVE) -> Mask:
        """Return the parameters that `displacement` moves by `min_move` SEs, given the others."""
        sizes = self.model.axis_sizes
        loadings = np.abs(displacement) / np.where(sizes > 0, sizes, np.inf)
        min_loading = min(min_move / self.objective.difference_step, loadings.max() / 2)
        return loadings > max(_MIN_LOADING * loadings.max(), min_loading)

    def record_limit(self, outward: Vector) -> None:
        """Record that the deviance tends to a limit along `outward`."""
        changes = self.function.convert_to_points(outward[None])[0] - self.function.origin
        for index in np.flatnonzero(self.find_involved(outward, _MIN_DIVERGING_MOVE)).tolist():
            if index not in self.result.bounds:
                self.result.limits[index] = float(np.sign(changes[index]))

    def classify_flat_direction(self, rays: tuple[Ray, Ray]) -> None:
        crossings = [ray.find_crossing(self.min_decrease) for ray in rays]
        rising_rays = [
            ray
            for ray, crossing in zip(rays, crossings, strict=True)
            if crossing is not None and 0 < ray.evaluate(crossing) < math.inf
        ]
        direction = rays[0].direction
        if not rising_rays:
            offsets = [ray.get_offset(_get_flat_multiple(ray, self.min_decrease)) for ray in rays]
            if not np.any(offsets):
                raise SearchError(
                    "The objective is undefined on both sides of the lowest point found."
                )
            self.ridges.append((_Probe(offsets, None), self.find_involved(direction)))
            return
        # Of two rises, the more distant one may be rounding error far along a plateau.
        inward = min(rising_rays, key=lambda ray: crossings[rays.index(ray)] or 0.0)
        outward = rays[1 - rays.index(inward)]
        multiple = self.find_interior_multiple(inward)
        offset = inward.get_offset(multiple)
        profile = self.minimize_others(offset, None, is_screened=True)
        self.accept_if_lower(profile)
        if profile.change < self.min_decrease < inward.evaluate(multiple) / 100:
            centre = self.minimize_others(0 * offset, None)
            if abs(profile.change - centre.change) < self.min_decrease:
                corrected = self.find_involved(profile.offset - offset) | self.find_involved(offset)
                self.result.ridge.update(np.flatnonzero(corrected).tolist())
                return
        if len(rising_rays) == 2 and self.is_rise_real(outward):
            return
        self.interior += offset
        undefined = [each for each, change in outward.samples.items() if math.isinf(change)]
        if undefined and min(undefined) < _MAX_EDGE_DISTANCE * multiple:
            self.require_parallel_edge(outward.get_offset(2 * min(undefined)), direction)
            self.result.edges += np.flatnonzero(self.find_involved(direction)).tolist()
        else:
            self.record_limit(-offset)

    def is_rise_real(self, ray: Ray) -> bool:
        """Return whether the rise along `ray` is significant against the noise where it occurs."""
        multiple = ray.find_crossing(self.min_decrease * 100) or max(ray.samples)
        move = Move(ray.get_offset(multiple), ray.evaluate(multiple))
        return 0 < move.change < math.inf and is_verified(self.model, move)

    def find_interior_multiple(self, ray: Ray) -> float:
        """Return a multiple at which the rise is about `interior_level`, or as large as it gets."""
        ray.find_crossing(self.interior_level)
        rises = {each: change for each, change in ray.samples.items() if 0 < change < math.inf}
        return min(rises, key=lambda each: abs(math.log(rises[each] / (3 * self.interior_level))))

    def require_parallel_edge(self, outside: Vector, direction: Vector) -> None:
        """Raise SearchError if moving another parameter returns from `outside` to the domain."""
        typical = self.function.convert_to_offsets(np.maximum(np.abs(self.function.origin), 1.0))
        sizes = np.where(
            self.model.is_regular_axis, self.model.axis_sizes * _PROBE_MULTIPLE, typical / 100
        )
        steps = np.diag(sizes)[(direction == 0) & (self.model.axis_sizes > 0)]
        is_oblique = np.isfinite(self.function.compute_symmetric_changes(steps, outside)).any()
        if is_oblique or np.count_nonzero(direction) > 1:
            raise SearchError(
                "The deviance falls towards points where the objective is undefined, and that "
                "region's edge depends on several parameters. Use parameters with simple bounds."
            )

    def classify_curved_directions(self) -> None:
        """Confirm each coordinate's curvature further away, and profile those that refute it."""
        objective = self.objective
        if not objective.basis.any():
            return
        length = min(_PROBE_MULTIPLE * objective.difference_step, _MAX_PROBE_LENGTH)
        steps = length * objective.basis
        changes = self.function.compute_symmetric_changes(steps)
        self.accept_if_lower(select_lowest_step(steps, changes))
        ratios = changes.min(axis=0) / length**2
        is_suspect = np.abs(np.log(np.maximum(ratios, 1e-300))) > math.log(_MAX_CURVATURE_RATIO)
        if is_suspect.any() and self.is_limit_of_scaling(self.function.origin):
            self.record_limit(self.function.origin)
            return
        centre = None
        for index in np.flatnonzero(is_suspect).tolist():
            probe = _Probe(
                [
                    self.shorten_step(sign * steps[index], change)
                    for sign, change in zip((1, -1), changes[:, index], strict=True)
                ],
                index,
            )
            profiles = [
                self.minimize_others(offset, index, is_screened=True) for offset in probe.offsets
            ]
            for profile in profiles:
                self.accept_if_lower(profile)
            lowest, highest = sorted(profiles, key=lambda each: each.change)
            if lowest.change > self.max_ridge_change:
                continue
            centre = centre or self.minimize_others(0 * steps[index], index)
            rises = np.array([lowest.change, highest.change]) - centre.change
            if np.abs(rises).max() < self.max_ridge_change:
                is_involved = self.find_involved(lowest.offset) | self.find_involved(highest.offset)
                self.ridges.append((probe, is_involved))
            elif rises[0] < self.max_ridge_change:
                self.record_limit(lowest.offset)

    def shorten_step(self, step: Vector, change: float) -> Vector:
        """Shorten `step` if its `change` is too large for a profile to be computed from there."""
        if change < 20 * self.interior_level:
            return step
        ray = Ray(self.function, step)
        ray.samples[1.0] = change
        return ray.get_offset(ray.find_crossing(self.interior_level) or 1.0)

    def leave_bounds(self) -> None:
        for index in self.result.bounds:
            if self.model.is_regular_axis[index]:
                ray = Ray(
                    self.function, self.model.axis_sizes * (np.arange(len(self.interior)) == index)
                )
                if (multiple := ray.find_crossing(self.interior_level)) is not None:
                    self.interior += ray.get_offset(multiple)

    def restart_from_interior(self) -> None:
        """Descend again from a point off the boundary and along the ridges.

        That finds a decrease that needs several flat parameters to move together, such as a zero SD
        and a correlation with the wrong sign.
        """
        origin, offset = self.function.origin, self.interior.copy()
        for probe, is_involved in self.ridges:
            is_unbounded = np.isinf(self.function.bound_offsets[is_involved]).all()
            if self.interior.any() and is_involved.sum() == 1 and is_unbounded:
                offset[is_involved] = -origin[is_involved]  # 0 is the centre of a usual transform
            elif probe.fixed_index is None:
                offset += max(probe.offsets, key=np.linalg.norm) / math.e
        if not offset.any():
            return
        change = float(self.function.compute_changes(offset[None])[0])
        if math.isinf(change):
            return
        end = descend(apply_move(self.model, Move(offset, change)), self.thresholds).model
        negligible_gap = self.thresholds.get_negligible_gap(max(self.model.noise, end.noise))
        if end.function.value < self.function.value - negligible_gap:
            raise _LowerPointFoundError(end)

    def is_flat_in_interior(self, probe: _Probe) -> bool:
        offsets = [self.interior + offset for offset in (0 * self.interior, *probe.offsets)]
        if probe.fixed_index is None:
            changes = self.function.compute_changes(np.array(offsets)).tolist()
        else:
            changes = [self.minimize_others(each, probe.fixed_index).change for each in offsets]
        return max(changes) - min(changes) < self.min_decrease


def _get_flat_multiple(ray: Ray, level: float) -> float:
    """Return the largest multiple up to 1 at which `ray` is known to be flat."""
    return max(each for each, change in ray.samples.items() if each <= 1 and abs(change) <= level)
