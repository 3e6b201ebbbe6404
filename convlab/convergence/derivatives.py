"""Derivatives along calibrated steps: from supplied functions once verified, or from values."""

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.convergence.local_function import LocalFunction
from convlab.convergence.step_selection import Steps

_RELATIVE_TOLERANCE = 0.01
"""A supplied derivative may differ from the finite difference by this share."""
_LOCATION_TOLERANCE = 2e-3
"""It may also differ by what would move the minimum by half this many standard errors."""
_NOISE_MULTIPLE = 10
_FINE_STEP_FRACTION = 1 / 16
"""A disagreement is confirmed at this fraction of the step, to rule out truncation error."""


def compute_slopes(
    function: LocalFunction,
    steps: Steps,
    noise: float,
    gradient: Vector | None = None,
    must_verify: bool = False,
) -> tuple[Vector, Vector | None]:
    """Return the derivatives along `steps`, and the supplied gradient if it is usable."""
    odd, evaluator = (steps.changes[0] - steps.changes[1]) / 2, function.evaluator
    if not (evaluator.has_gradient and len(odd)):
        return odd, None
    if gradient is None:
        gradient = evaluator.compute_gradients(function.origin[None])[0]
    slopes = steps.offsets @ (gradient * function.compute_jacobian(0 * function.origin))
    if not np.isfinite(slopes).all():
        return odd, None
    if must_verify and not _verify_slopes(function, steps, noise, 0.0, slopes, odd):
        return odd, None
    return slopes, gradient


def compute_hessian_rows(
    function: LocalFunction, steps: Steps, row_count: int, noise: float, gradient: Vector | None
) -> Matrix:
    """Return the first `row_count` rows of the Hessian with respect to multiples of `steps`.

    `gradient` is the supplied one at the origin, or None to use only values.
    """
    rows = None
    if gradient is not None and row_count:
        if function.evaluator.has_hessian:
            rows = _transform_hessian(function, steps, noise, gradient)
        if rows is None and function.evaluator.has_gradient:
            rows = _difference_gradients(function, steps, row_count, noise)
    is_complete = row_count == len(steps.offsets) > 1
    if rows is not None and is_complete and not _verify_cross_terms(function, steps, noise, rows):
        rows = None
    return _difference_values(function, steps, row_count) if rows is None else rows[:row_count]


def _compute_tolerances(slopes: Vector, even: Vector, noise: float) -> Vector:
    relative = _RELATIVE_TOLERANCE * (np.abs(slopes) + np.abs(even))
    return relative + _LOCATION_TOLERANCE * np.sqrt(np.abs(even)) + _NOISE_MULTIPLE * noise


def _verify_slopes(
    function: LocalFunction,
    steps: Steps,
    noise: float,
    position: float,
    slopes: Vector,
    expected: Vector,
) -> bool:
    """Compare the supplied `slopes`, at `position` × each step, with those `expected` from values.

    A confirmed disagreement is recorded, after which the gradient is not used.
    """
    even = steps.changes.mean(axis=0)[: len(slopes)]
    is_suspect = np.abs(slopes - expected) > _compute_tolerances(expected, even, noise)
    for index in np.flatnonzero(is_suspect):
        step = steps.offsets[index]
        changes = function.compute_symmetric_changes(
            _FINE_STEP_FRACTION * step[None], position * step
        )
        fine = (changes[0] - changes[1]) / (2 * _FINE_STEP_FRACTION)
        tolerance = _compute_tolerances(fine, even[index], noise / _FINE_STEP_FRACTION)
        truncation_error = np.abs(fine - expected[index])  # a bound, if the two steps disagree
        if np.abs(slopes[index] - fine) > tolerance + truncation_error:
            name = function.evaluator.problem.names[int(np.abs(step).argmax())]
            function.evaluator.derivative_errors["gradient"] = (
                f"disagrees with the differences of the values along {name}"
            )
            return False
    return True


def _verify_cross_terms(
    function: LocalFunction, steps: Steps, noise: float, hessian: Matrix
) -> bool:
    """Return whether `hessian` predicts the values along a combination of all `steps`.

    A gradient that omits a cross term is right along every axis, so only this comparison finds it.
    """
    weights = np.random.default_rng(0).uniform(0.5, 1, len(hessian)) / np.sqrt(len(hessian))
    step = weights[None] @ steps.offsets
    changes = function.compute_symmetric_changes(step)
    even, magnitude = changes.mean(axis=0), weights @ np.abs(hessian) @ weights / 2
    tolerance = _RELATIVE_TOLERANCE * magnitude + _NOISE_MULTIPLE * noise
    if not np.isfinite(even[0]) or abs(even[0] - weights @ hessian @ weights / 2) <= tolerance:
        return True
    expected = (changes[0] - changes[1]) / 2 + 2 * even
    slopes = function.compute_gradients(step) @ step[0]
    _verify_slopes(function, Steps(step, changes, np.ones(1, bool)), noise, 1.0, slopes, expected)
    return False


def _difference_values(function: LocalFunction, steps: Steps, row_count: int) -> Matrix:
    """Compute Hᵢⱼ from the even parts along hᵢ, hⱼ and hᵢ + hⱼ: two more values for each pair."""
    offsets, even = steps.offsets, steps.changes.mean(axis=0)
    hessian = np.diag(2 * even)
    for row in range(min(row_count, len(offsets) - 1)):
        columns = np.arange(row + 1, len(offsets))
        # Where a point is undefined, the other diagonal is tried, and then shorter steps.
        for sign, fraction in ((1, 1.0), (-1, 1.0), (1, 0.5), (-1, 0.5), (1, 0.3)):
            pairs = fraction * (offsets[row] + sign * offsets[columns])
            pair_even = function.compute_symmetric_changes(pairs).mean(axis=0) / fraction**2
            entries = sign * (pair_even - even[row] - even[columns])
            is_defined = np.isfinite(entries)
            hessian[row, columns] = hessian[columns, row] = np.where(is_defined, entries, 0.0)
            if not len(columns := columns[~is_defined]):
                break
    return hessian[:row_count]


def _difference_gradients(
    function: LocalFunction, steps: Steps, row_count: int, noise: float
) -> Matrix | None:
    """Compute central differences of the gradient; None if it is undefined or wrong."""
    offsets = steps.offsets[:row_count]
    gradients = function.compute_gradients(np.vstack([offsets, -offsets])) @ steps.offsets.T
    if not np.isfinite(gradients).all():
        return None
    forward, backward = np.split(gradients, 2)
    rows, even = (forward - backward) / 2, steps.changes.mean(axis=0)
    if row_count == len(steps.offsets):
        expected = (steps.changes[0] - steps.changes[1]) / 2 + 2 * even
        if not _verify_slopes(function, steps, noise, 1.0, forward.diagonal(), expected):
            return None
    square = rows[:, :row_count]
    # The derivative of a gradient is symmetric. Values decide where it is not, at no loss.
    scales = 2 * np.sqrt(np.abs(np.outer(even[:row_count], even[:row_count])))
    if (np.abs(square - square.T) > 0.1 * (scales + np.abs(square))).any():
        return None
    rows[:, :row_count] = (square + square.T) / 2
    return rows


def _transform_hessian(
    function: LocalFunction, steps: Steps, noise: float, gradient: Vector
) -> Matrix | None:
    """Return the supplied Hessian, or None if the gradient's change over a step refutes it."""
    hessian = steps.offsets @ function.compute_hessian(gradient) @ steps.offsets.T
    even = steps.changes.mean(axis=0)
    weights = np.random.default_rng(0).uniform(0.5, 1, len(hessian)) / len(hessian)
    step = weights @ steps.offsets
    if not np.isfinite(function.compute_symmetric_changes(step[None])).all():
        return None
    forward, backward = function.compute_gradients(np.array([step, -step])) @ steps.offsets.T
    errors = np.abs((forward - backward) / 2 - hessian @ weights)
    is_consistent = errors <= _RELATIVE_TOLERANCE * np.abs(hessian) @ weights
    if not is_consistent.all():
        step = steps.offsets[is_consistent.argmin()]
        name = function.evaluator.problem.names[int(np.abs(step).argmax())]
        function.evaluator.derivative_errors["Hessian"] = (
            f"disagrees with the differences of the gradient along {name}"
        )
        return None
    tolerances = 0.1 * np.abs(even) + _NOISE_MULTIPLE * noise
    return hessian if (np.abs(hessian.diagonal() / 2 - even) <= tolerances).all() else None
