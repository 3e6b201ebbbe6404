"""The quadratic model of a function at a point, in coordinates that are found by measurement.

The axes are calibrated first. An axis that is nearly collinear with the others under the Hessian is
then replaced by its conjugate direction, which is calibrated in turn. So an ill-conditioned Hessian
is measured as accurately as any other, and a direction without curvature is set aside as *flat*.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convlab.arrays import Mask, Matrix, Vector
from convlab.convergence.derivatives import compute_hessian_rows, compute_slopes
from convlab.convergence.local_function import LocalFunction
from convlab.convergence.local_objective import LocalObjective
from convlab.convergence.step_selection import (
    MIN_TARGET_CHANGE,
    Steps,
    calibrate_steps,
    compute_target_change,
    measure_noise,
)

_INITIAL_RELATIVE_STEP = 2e-3
"""It is calibrated already for a parameter that is 2 to 8 standard errors from zero."""
_MAX_AXIS_MULTIPLE, _MAX_SCALED_AXIS_MULTIPLE = 1e15, 4.0
"""Limits on a step, relative to max(|x|, 1): in general, and for a parameter of order 1."""
_MAX_CONJUGATE_MULTIPLE = 1e7
"""The limit on a step along a conjugate direction, relative to the axes' steps. It resolves a
Hessian whose correlation matrix has a condition number of 1e14."""
_MIN_PIVOT = 0.01
"""A direction with a smaller share of its curvature left, given the others, is conjugated."""
_MAX_CONJUGATIONS = 4
_MAX_NOISE_PASSES = 3
_MAX_STEP_CHANGE = 100
"""The noise is measured again if a calibrated step exceeds the initial one by this factor."""


@dataclass(frozen=True, eq=False)
class LocalModel:
    """What the values and derivatives near one point show.

    Attributes
    ----------
    function, noise
        The function around the point, and the SD of its noise.
    axes
        The calibrated steps along the axes of the parameters that are not fixed.
    steps
        The calibrated steps that span the regular directions.
    slopes, hessian
        The derivatives with respect to multiples of `steps`.
    flat_directions
        The other directions, which are flat on one side or both, or meet the edge of the domain.
    """

    function: LocalFunction
    noise: float
    axes: Steps
    steps: Steps
    slopes: Vector
    hessian: Matrix
    flat_directions: Matrix

    @cached_property
    def objective(self) -> LocalObjective:
        """The function in whitened coordinates, where a unit step is one standard error."""
        if not len(self.slopes):  # the solver needs a coordinate, so it gets one that moves nothing
            basis = np.zeros((1, len(self.function.origin)))
            return LocalObjective(self.function, self.noise, basis, np.zeros(1), 2 * np.eye(1))
        scales = _compute_scales(self.hessian, self.noise)
        eigenvalues, eigenvectors = np.linalg.eigh(self.hessian * np.outer(scales, scales))
        roots = np.sqrt(2 / np.maximum(np.abs(eigenvalues), _MIN_PIVOT / len(scales)))
        # The symmetric root keeps each coordinate as close as possible to one of `steps`.
        whitening = (eigenvectors * roots) @ eigenvectors.T * scales
        return LocalObjective(
            self.function,
            self.noise,
            whitening @ self.steps.offsets,
            whitening @ self.slopes,
            whitening @ self.hessian @ whitening.T,
        )

    @cached_property
    def axis_sizes(self) -> Vector:
        """The calibrated offset of each parameter; 0 if it is fixed."""
        return self.axes.offsets.sum(axis=0)

    @cached_property
    def is_regular_axis(self) -> Mask:
        """Whether the function is regular along each parameter's own axis."""
        return self.axes.offsets[self.axes.is_regular].any(axis=0)

    def compute_covariance(self) -> Matrix:
        """Return the parameters' covariance, 2H⁻¹, with the flat directions held fixed."""
        objective, function = self.objective, self.function
        basis = objective.basis * function.compute_jacobian(np.zeros(len(function.origin)))
        return 2 * basis.T @ np.linalg.pinv(objective.hessian, hermitian=True) @ basis


def fit_local_model(function: LocalFunction, previous: LocalModel | None = None) -> LocalModel:
    """Measure the noise, the scaling and the derivatives at the origin of `function`.

    The steps of a `previous` model at a nearby point are tried first.
    """
    noise, axes = calibrate_axes(function, previous)
    flat = [_limit_length(function, axes.offsets[~axes.is_regular])]
    steps = axes.select(axes.is_regular)
    slopes, gradient = compute_slopes(function, steps, noise, must_verify=True)
    hessian = compute_hessian_rows(function, steps, len(slopes), noise, gradient)
    if gradient is not None and not function.evaluator.has_gradient:
        slopes, gradient = compute_slopes(function, steps, noise)

    sizes = axes.offsets.sum(axis=0)
    for remaining in reversed(range(_MAX_CONJUGATIONS + 1)):
        is_strong = _select_pivots(hessian, noise)
        if is_strong.all():
            break
        strong, block = steps.select(is_strong), hessian[np.ix_(is_strong, is_strong)]
        coupling = np.linalg.solve(block, hessian[np.ix_(is_strong, ~is_strong)])
        directions = steps.offsets[~is_strong] - coupling.T @ strong.offsets
        if not remaining:
            flat.append(_limit_length(function, directions))
            steps, slopes, hessian = strong, slopes[is_strong], block
            break
        lengths = np.abs(directions[:, sizes > 0] / sizes[sizes > 0]).max(axis=1)
        weak = calibrate_steps(
            function, directions, _MAX_CONJUGATE_MULTIPLE / lengths, compute_target_change(noise)
        )
        flat.append(_limit_length(function, weak.offsets[~weak.is_regular]))
        weak = weak.select(weak.is_regular)
        steps = Steps(
            np.vstack([weak.offsets, strong.offsets]),
            np.hstack([weak.changes, strong.changes]),
            np.concatenate([weak.is_regular, strong.is_regular]),
        )
        slopes = compute_slopes(function, steps, noise, gradient=gradient)[0]
        rows = compute_hessian_rows(function, steps, len(weak.offsets), noise, gradient)
        hessian = np.block([[rows], [rows[:, len(rows) :].T, block]])
    return LocalModel(function, noise, axes, steps, slopes, hessian, np.vstack(flat))


def calibrate_axes(
    function: LocalFunction, previous: LocalModel | None = None
) -> tuple[float, Steps]:
    """Return the noise and the axes' steps, each of which is needed to measure the other."""
    evaluator, magnitudes = function.evaluator, np.abs(function.origin)
    is_scaled = np.isin(evaluator.kinds, ["log_sd", "correlation"])
    magnitudes = np.where(is_scaled | (magnitudes == 0), np.maximum(magnitudes, 1), magnitudes)
    sizes = function.convert_to_offsets(_INITIAL_RELATIVE_STEP * magnitudes)
    if previous is not None:
        sizes = np.where(previous.is_regular_axis, previous.axis_sizes, sizes)
    is_free = evaluator.lower < evaluator.upper
    offsets = np.diag(sizes)[is_free]
    limits = np.where(is_scaled, _MAX_SCALED_AXIS_MULTIPLE, _MAX_AXIS_MULTIPLE)[is_free]

    initial = offsets
    noise = measure_noise(function, offsets)
    is_provisional = compute_target_change(noise) > MIN_TARGET_CHANGE
    if is_provisional and previous is None:  # steps that are far too long mistake shape for noise
        noise = min(noise, measure_noise(function, offsets / _MAX_STEP_CHANGE**2))
    for _ in range(_MAX_NOISE_PASSES):
        target = compute_target_change(noise)
        max_multiples = np.minimum(
            limits * function.compute_typical_multiples(offsets),
            [function.compute_multiple_to_bound(offset) for offset in offsets],
        )
        axes = calibrate_steps(function, offsets, max_multiples, target)
        growth = (axes.offsets.sum(axis=1) / offsets.sum(axis=1))[axes.is_regular]
        if not is_provisional and (growth < _MAX_STEP_CHANGE).all():
            break
        is_defined = np.isfinite(axes.changes).all(axis=0)
        noise = measure_noise(
            function, np.where(axes.is_regular[:, None], axes.offsets, initial)[is_defined]
        )
        if not abs(np.log(compute_target_change(noise) / target)) > 1:
            break
        offsets = np.where(axes.is_regular[:, None], axes.offsets, offsets)
    return noise, axes


def _limit_length(function: LocalFunction, directions: Matrix) -> Matrix:
    """Shorten the `directions` that move a parameter x by more than max(|x|, 1)."""
    return directions * np.minimum(function.compute_typical_multiples(directions), 1.0)[:, None]


def _compute_scales(hessian: Matrix, noise: float) -> Vector:
    """Return the scales that give `hessian` a unit diagonal, except where it has no curvature."""
    return np.maximum(np.abs(hessian.diagonal()), compute_target_change(noise) / 3) ** -0.5


def _select_pivots(hessian: Matrix, noise: float) -> Mask:
    """Return the directions that symmetric elimination with diagonal pivoting finds independent."""
    scales = _compute_scales(hessian, noise)
    schur, is_pivot = hessian * np.outer(scales, scales), np.zeros(len(hessian), bool)
    min_pivot = _MIN_PIVOT + 15 * noise / compute_target_change(noise)
    for _ in range(len(hessian)):
        index = int(np.where(is_pivot, 0.0, np.abs(schur.diagonal())).argmax())
        if is_pivot[index] or abs(schur[index, index]) < min_pivot:
            break
        is_pivot[index] = True
        schur = schur - np.outer(schur[index], schur[index]) / schur[index, index]
    return is_pivot
