"""The functions that a formula may call. Each takes R's arguments as unevaluated nodes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from convlab.arrays import Vector
from convlab.formula.bases import (
    OrthonormalPolynomials,
    compute_quantiles,
    compute_root_mean_square,
    evaluate_spline_basis,
)
from convlab.formula.calls import Basis, Call
from convlab.formula.factors import Factor, Labels, build_text_factor, cross_factors, format_label
from convlab.formula.limits import check_size
from convlab.formula.syntax import Node

MAX_DEGREE = 25
_MIN_RELATIVE_SCALE = 1e-14
"""A standard deviation below this fraction of the mean is rounding error."""
_DISTINCT_SAMPLE_SIZE = 1000
"""This many leading rows usually contain enough distinct values, which avoids a full sort."""


def _evaluate_identity(call: Call, x: Node) -> Any:
    return call.scope.evaluate_expression(x)


def _concatenate_constants(call: Call, *parts: Node) -> tuple[Any, ...]:
    return tuple(value for part in parts for value in call.evaluate_constants(part))


def _bind_columns(call: Call, first: Node, *others: Node) -> Basis:
    check_size(call.node.text, call.scope.columns.row_count, 1 + len(others))
    return Basis(np.array([call.scope.evaluate_vector(part) for part in (first, *others)]).T)


def _compute_log(call: Call, x: Node, base: Node | None = None) -> Any:
    values = np.log(call.scope.evaluate_numbers(x))
    return values if base is None else values / np.log(call.scope.evaluate_numbers(base))


def _round_numbers(call: Call, x: Node, digits: Node | None = None) -> Any:
    """Round as R does: to the nearer candidate double, with ties to even. NumPy differs at 0.15."""
    values, multiplier = (
        call.scope.evaluate_numbers(x),
        10.0 ** call.evaluate_integer(digits, 0, -15, 15),
    )
    floor_index = np.floor(values * multiplier)
    down, up = floor_index / multiplier, np.ceil(values * multiplier) / multiplier
    distance_difference = (up - values) - (values - down)
    return np.where(
        (distance_difference > 0) | ((distance_difference == 0) & (floor_index % 2 == 0)), down, up
    )[()]


def _reduce_elementwise(operation: np.ufunc, call: Call, first: Node, *others: Node) -> Any:
    return reduce(operation, map(call.scope.evaluate_numbers, (first, *others)))


def _select_by_condition(call: Call, test: Node, yes: Node, no: Node) -> Any:
    scope = call.scope
    condition = scope.evaluate_vector(test) != 0
    texts = [scope.evaluate_expression(yes), scope.evaluate_expression(no)]
    if all(isinstance(text, str) and text.strip() for text in texts):
        return replace(build_text_factor(1 - condition, texts), source="declared")
    return np.where(condition, scope.evaluate_numbers(yes), scope.evaluate_numbers(no))


def _convert_to_numeric(call: Call, x: Node) -> Any:
    """Convert a factor to its level numbers, and a labelled column to its codes."""
    value = call.scope.evaluate_expression(x)
    is_factor = isinstance(value, Factor) and value.source == "declared"
    levels = call.get_or_fit_state(lambda: value.levels if is_factor else None)
    codes = None if levels is None else levels.value_codes
    if levels is None or (codes is not None and not isinstance(value, Factor)):
        return call.scope.evaluate_numbers(x)
    indices = _recode_factor(call, call.scope.evaluate_factor(x), levels)
    return indices + 1.0 if codes is None else codes[indices]


def _convert_to_integer(call: Call, x: Node) -> Any:
    return np.trunc(_convert_to_numeric(call, x))


def _compute_statistic(
    statistic: Callable[[Vector, Vector | None], Any], call: Call, x: Node
) -> float:
    return call.get_or_fit_state(
        lambda: float(statistic(call.scope.evaluate_vector(x), call.scope.frequencies))
    )


def _compute_mean(x: Vector, frequencies: Vector | None) -> float:
    return float(np.average(x, weights=frequencies))


def _compute_quantile(call: Call, x: Node, probs: Node) -> Any:
    probabilities, scope = call.evaluate_reals(probs), call.scope
    if ((probabilities < 0) | (probabilities > 1)).any():
        raise call.build_error("probs must lie between 0 and 1")
    quantiles = call.get_or_fit_state(
        lambda: tuple(compute_quantiles(scope.evaluate_vector(x), probabilities, scope.frequencies))
    )
    return quantiles[0] if len(quantiles) == 1 else quantiles


def _standardize_variable(
    call: Call, x: Node, center: Node | None = None, scale: Node | None = None
) -> Vector:
    values, frequencies = call.scope.evaluate_vector(x), call.scope.frequencies

    def resolve_option(node: Node | None, estimate: float, identity: float) -> float:
        if node is None or isinstance(node.value, bool):
            return estimate if node is None or node.value else identity
        if len(numbers := call.evaluate_reals(node)) != 1:
            raise call.build_error(f"{node.text} must be TRUE, FALSE or one number")
        return numbers[0]

    def fit_state() -> tuple[float, float]:
        origin = resolve_option(center, _compute_mean(values, frequencies), 0.0)
        deviation = compute_root_mean_square(values - origin, frequencies)
        divisor = resolve_option(
            scale, deviation if deviation > _MIN_RELATIVE_SCALE * abs(origin) else 0.0, 1.0
        )
        if divisor == 0:
            raise call.build_error(f"{x.label} does not vary, so it cannot be scaled")
        return origin, divisor

    origin, divisor = call.get_or_fit_state(fit_state)
    return (values - origin) / divisor


def _build_polynomial_basis(
    call: Call, x: Node, degree: Node | None = None, *, raw: Node | None = None
) -> Basis:
    values, max_degree = (
        call.scope.evaluate_vector(x),
        call.evaluate_integer(degree, 1, 1, MAX_DEGREE),
    )
    check_size(call.node.text, len(values), max_degree)
    if call.evaluate_flag(raw):
        return Basis(values[:, None] ** np.arange(1, max_degree + 1))

    def fit_state() -> OrthonormalPolynomials:
        if all(
            len(np.unique(rows)) <= max_degree for rows in (values[:_DISTINCT_SAMPLE_SIZE], values)
        ):
            raise call.build_error(
                f"the degree must be below the number of distinct values of {x.label}"
            )
        return OrthonormalPolynomials.fit_recurrence(values, max_degree, call.scope.frequencies)

    return Basis(call.get_or_fit_state(fit_state)(values))


def _build_spline_basis(
    natural: bool,
    call: Call,
    x: Node,
    df: Node | None = None,
    knots: Node | None = None,
    *,
    degree: Node | None = None,
    intercept: Node | None = None,
    boundary_knots: Node | None = None,
) -> Basis:
    values, frequencies = call.scope.evaluate_vector(x), call.scope.frequencies
    spline_degree = call.evaluate_integer(degree, 3, *((3, 3) if natural else (1, MAX_DEGREE)))
    has_intercept = call.evaluate_flag(intercept)
    min_df = (1 if natural else spline_degree) + has_intercept
    knot_count = (
        len(call.evaluate_reals(knots))
        if knots
        else call.evaluate_integer(df, min_df, min_df) - min_df
    )
    check_size(call.node.text, len(values), knot_count + min_df)

    def fit_state() -> Vector:
        boundary = (
            np.sort(call.evaluate_reals(boundary_knots))
            if boundary_knots
            else [values.min(), values.max()]
        )
        lower, upper = min(boundary, default=np.nan), max(boundary, default=np.nan)
        is_inside = (values >= lower) & (values <= upper)
        if len(boundary) != 2 or not is_inside.any():
            raise call.build_error("Boundary.knots must be two numbers with data between them")
        if knots:
            interior = np.sort(call.evaluate_reals(knots))
        else:
            weights = None if frequencies is None else frequencies[is_inside]
            interior = compute_quantiles(
                values[is_inside], np.arange(1, knot_count + 1) / (knot_count + 1), weights
            )
        if lower == upper or (interior <= lower).any() or (interior >= upper).any():
            raise call.build_error(
                f"the knots must lie strictly between {lower:g} and {upper:g}; "
                "lower df or give other knots"
            )
        return np.concatenate([[lower], interior, [upper]])

    all_knots = call.get_or_fit_state(fit_state)
    return Basis(evaluate_spline_basis(values, all_knots, spline_degree, has_intercept, natural))


def _recode_factor(call: Call, factor: Factor, levels: Labels) -> np.ndarray:
    """Return each row's index in `levels`, which must contain all values of `factor`."""
    codes = levels.find_indices(factor.levels)[factor.codes]
    if (is_unknown := codes < 0).any():
        level = factor.levels[factor.codes[np.argmax(is_unknown)]]
        row = call.scope.columns.describe_first_row(is_unknown)
        raise call.build_error(f"'{level}' in {row} is not one of the levels")
    return codes


def _evaluate_labels(call: Call, node: Node) -> Labels:
    texts = [format_label(value) for value in call.evaluate_constants(node)]
    if len(set(texts)) < len(texts):
        raise call.build_error(f"{node.text} repeats a level")
    return Labels(np.array(texts, dtype=object))


def _build_factor(
    call: Call,
    x: Node,
    levels: Node | None = None,
    labels: Node | None = None,
    *,
    ordered: Node | None = None,
) -> Factor:
    factor = call.scope.evaluate_factor(x)
    codes, names = factor.codes, factor.levels
    if levels or labels:
        names = call.get_or_fit_state(
            lambda: _evaluate_labels(call, levels) if levels else factor.drop_unused_levels().levels
        )
        codes = _recode_factor(call, factor, names)
    if labels:
        if len(call.evaluate_constants(labels)) != len(names):
            raise call.build_error(f"{len(names)} levels need {len(names)} labels")
        names = _evaluate_labels(call, labels)
    if names.value_codes is not None:
        names = Labels(np.array(list(names), dtype=object))  # as in R, a factor has no codes
    default_ordered = factor.ordered or call.node.head.endswith("ordered")
    return Factor(codes, names, call.evaluate_flag(ordered) if ordered else default_ordered)


def _set_reference_level(call: Call, x: Node, ref: Node) -> Factor:
    factor = call.scope.evaluate_factor(x)

    def fit_state() -> Labels:
        levels = factor.drop_unused_levels().levels
        reference = call.evaluate_constants(ref)
        may_be_level_number = isinstance(
            call.scope.evaluate_expression(x), Factor
        ) and not isinstance(ref.value, str)
        if may_be_level_number and ref.kind == "constant":
            first = call.evaluate_integer(ref, 1, 1, len(levels)) - 1
        elif len(reference) == 1 and format_label(reference[0]) in levels:
            first = levels.index(format_label(reference[0]))
        else:
            raise call.build_error(f"{ref.text} is not a level of {x.label}")
        return levels.take(np.r_[first, :first, first + 1 : len(levels)])

    levels = call.get_or_fit_state(fit_state)
    return Factor(_recode_factor(call, factor, levels), levels)


def _build_interaction(call: Call, first: Node, *others: Node) -> Factor:
    crossed = cross_factors([call.scope.evaluate_factor(part) for part in (first, *others)][::-1])
    parts = (map(format_label, part.tolist()) for part in crossed.levels.parts[::-1])
    texts = [".".join(key) for key in zip(*parts, strict=True)]
    if len(set(texts)) < len(texts):
        raise call.build_error("different combinations get the same label; join the columns with :")
    return Factor(crossed.codes, Labels(np.array(texts, dtype=object)))


ELEMENTWISE_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    name: getattr(np, name)
    for name in ("log2", "log10", "log1p", "exp", "expm1", "sqrt", "abs", "sign", "floor", "trunc")
} | {
    "ceiling": np.ceil,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "tanh": np.tanh,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "asinh": np.arcsinh,
    "atanh": np.arctanh,
    "qlogis": lambda p: np.log(p) - np.log1p(-p),
    "plogis": lambda x: 1 / (1 + np.exp(-x)),
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "I": _evaluate_identity,
    "offset": _evaluate_identity,
    "c": _concatenate_constants,
    "cbind": _bind_columns,
    "log": _compute_log,
    "round": _round_numbers,
    "pmin": partial(_reduce_elementwise, np.minimum),
    "pmax": partial(_reduce_elementwise, np.maximum),
    "ifelse": _select_by_condition,
    "as.numeric": _convert_to_numeric,
    "as.integer": _convert_to_integer,
    "mean": partial(_compute_statistic, _compute_mean),
    "sd": partial(
        _compute_statistic,
        lambda x, frequencies: compute_root_mean_square(
            x - _compute_mean(x, frequencies), frequencies
        ),
    ),
    "median": partial(
        _compute_statistic, lambda x, frequencies: compute_quantiles(x, 0.5, frequencies)
    ),
    "min": partial(_compute_statistic, lambda x, _: x.min()),
    "max": partial(_compute_statistic, lambda x, _: x.max()),
    "quantile": _compute_quantile,
    "scale": _standardize_variable,
    "poly": _build_polynomial_basis,
    "bs": partial(_build_spline_basis, False),
    "ns": partial(_build_spline_basis, True),
    "relevel": _set_reference_level,
    "interaction": _build_interaction,
    **dict.fromkeys(("factor", "as.factor", "ordered", "as.ordered"), _build_factor),
}
