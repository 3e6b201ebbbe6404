"""A user's Python function, validated and converted to a `DevianceProblem`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from convlab.arrays import Matrix, Vector
from convlab.convergence.function import DevianceProblem
from convlab.errors import ConvlabError

type Scale = Literal["deviance", "negative_log_likelihood", "log_likelihood"]
type Function = Callable[[Vector], Any]

DEVIANCE_FACTORS = {"deviance": 1.0, "negative_log_likelihood": 2.0, "log_likelihood": -2.0}


def build_problem(
    objective: Function,
    x: Any,
    scale: Scale | None = None,
    gradient: Function | None = None,
    hessian: Function | None = None,
    bounds: Any = None,
    names: Sequence[str] | None = None,
    **unknown: Any,
) -> tuple[DevianceProblem, Vector]:
    """Return the problem and the point that the arguments of `check_objective` describe.

    Raises
    ------
    ConvlabError
        If an argument is invalid, or a function fails or returns the wrong shape at `x`.
    """
    if unknown:
        raise ConvlabError(f"{next(iter(unknown))} is not an option for a function.")
    if not isinstance(scale, str) or scale not in DEVIANCE_FACTORS:
        raise ConvlabError(
            f"scale is 'deviance', 'negative_log_likelihood' or 'log_likelihood', not {scale!r}."
        )
    if hessian is not None and gradient is None:
        raise ConvlabError("hessian is used only together with gradient: supply both or neither.")
    point = _read_point(x)
    labels = _read_names(
        x.index if names is None and isinstance(x, pd.Series) else names, len(point)
    )
    if not (is_finite := np.isfinite(point)).all():
        index = int(is_finite.argmin())
        raise ConvlabError(f"x must be finite, but {labels[index]} is {point[index]}.")
    lower, upper = _read_bounds(bounds, labels)
    if (is_outside := (point < lower) | (point > upper)).any():
        index = int(is_outside.argmax())
        raise ConvlabError(
            f"{labels[index]} is {point[index]:g}, outside its bounds of {lower[index]:g} and "
            f"{upper[index]:g}."
        )
    factor, size = DEVIANCE_FACTORS[scale], len(point)
    compute_hessians = hessian and _wrap_function(hessian, "hessian", point, (size, size), factor)
    problem = DevianceProblem(
        _wrap_function(objective, "objective", point, (), factor),
        labels,
        _wrap_function(gradient, "gradient", point, (size,), factor)
        if gradient is not None
        else None,
        (lambda point: compute_hessians(point[None])[0]) if compute_hessians else None,
        lower,
        upper,
    )
    return problem, point


def _read_point(x: Any) -> Vector:
    try:
        point = np.array(x, float, ndmin=1)
    except (TypeError, ValueError) as error:
        raise ConvlabError(f"x must be a vector of numbers: {error}.") from error
    if point.ndim != 1 or not point.size:
        raise ConvlabError(f"x must be a vector of numbers, but its shape is {point.shape}.")
    return point


def _read_names(names: Any, size: int) -> tuple[str, ...]:
    labels = tuple(map(str, (f"x[{index}]" for index in range(size)) if names is None else names))
    if len(labels) != size:
        raise ConvlabError(f"There are {len(labels)} names for {size} parameters.")
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise ConvlabError(f"Several parameters are called {repeated[0]!r}.")
    return labels


def _read_bounds(bounds: Any, names: tuple[str, ...]) -> tuple[Vector, Vector]:
    """Read a `scipy.optimize.Bounds`, or a (lower, upper) pair for each parameter."""
    size = len(names)
    expected = f"bounds must have a (lower, upper) pair for each of the {size} parameters"
    try:
        if bounds is None:
            bounds = [(None, None)] * size
        elif hasattr(bounds, "lb"):
            bounds = zip(
                np.broadcast_to(bounds.lb, size), np.broadcast_to(bounds.ub, size), strict=True
            )
        pairs = np.array(
            [
                (-np.inf if low is None else low, np.inf if high is None else high)
                for low, high in bounds
            ],
            float,
        )
    except (TypeError, ValueError) as error:
        raise ConvlabError(f"{expected}: {error}.") from error
    if pairs.shape != (size, 2):
        raise ConvlabError(f"{expected}, but has {len(pairs)}.")
    if not (is_ordered := pairs[:, 0] <= pairs[:, 1]).all():
        index = int(is_ordered.argmin())
        low, high = pairs[index]
        raise ConvlabError(f"The bounds of {names[index]}, {low:g} and {high:g}, are not in order.")
    return pairs[:, 0], pairs[:, 1]


def _wrap_function(
    function: Function, role: str, x: Vector, shape: tuple[int, ...], factor: float
) -> Callable[[Matrix], Matrix]:
    """Return `factor` × `function` for a batch, with NaN at each point where it raises.

    A failure at `x` itself is reported, since it is usually a mistake in the function.
    """
    if not callable(function):
        raise ConvlabError(f"{role} must be a function, not a {type(function).__name__}.")

    def evaluate_point(point: Vector) -> Matrix:
        result = np.asarray(function(point.copy()))
        if result.dtype.kind == "c":
            result = np.where(result.imag == 0, result.real, np.nan)
        return result.astype(float).reshape(shape)

    def evaluate_batch(points: Matrix) -> Matrix:
        results = np.full((len(points), *shape), np.nan)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            for index, point in enumerate(points):
                try:
                    results[index] = evaluate_point(point)
                except MemoryError:
                    raise
                except Exception as error:
                    if np.array_equal(point, x):
                        expected = f"an array of shape {shape}" if shape else "one number"
                        raise ConvlabError(
                            f"{role} must return {expected}, but it failed at x with "
                            f"{type(error).__name__}: {error}"
                        ) from error
        return factor * results

    return evaluate_batch
