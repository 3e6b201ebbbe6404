"""Construction of a `Design` from a formula and a table."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from convlab.arrays import Indices, Matrix, Vector
from convlab.errors import ConvlabError
from convlab.formula.aliasing import drop_aliased_columns
from convlab.formula.ambiguous import check_levels_are_categories, check_not_compact_dates
from convlab.formula.calls import Basis
from convlab.formula.columns import Columns, convert_levels_to_numbers, suggest_name
from convlab.formula.design import Design, RandomTerm, Series
from convlab.formula.encoder import Encoder, Grouping, compute_total_offset
from convlab.formula.evaluate import Evaluator
from convlab.formula.factors import Factor, build_numeric_factor, cross_factors
from convlab.formula.layout import Layout, Variable, build_layout, get_matrix_input
from convlab.formula.limits import MAX_COLUMNS, MAX_RANDOM_COLUMNS
from convlab.formula.observed import record_observed_values
from convlab.formula.parse import Formula, RandomTermSpecification, list_columns, parse_formula
from convlab.formula.residual import build_residual_term, parse_residual
from convlab.formula.sparsity import ModelMatrix
from convlab.formula.syntax import Node
from convlab.formula.visit_terms import (
    build_series,
    build_visit_layout,
    build_visit_variable,
    find_visit_variable,
    is_long_series,
    list_other_predictors,
    order_term_visits,
)
from convlab.linalg.parallel import copy_rows, run_concurrently

_ONE_BUFFER = np.float64(1).tobytes()


class _EvaluatedTerm(NamedTuple):
    """A random term with its layout, its group codes, and the last fields of `RandomTerm`."""

    specification: RandomTermSpecification
    grouping: Grouping
    codes: Indices
    lag_description: str = ""
    series: Series | None = None


def build_design(
    formula: str,
    data: pd.DataFrame,
    *,
    weights: str | None = None,
    frequencies: str | None = None,
    contrasts: Mapping[str, Any] | None = None,
    residual: str | None = None,
) -> Design:
    """Build the response and model matrices, with lme4's column names and term order.

    Parameters
    ----------
    formula
        The model, in lme4's syntax.
    data
        The table. Rows with a missing value, a zero weight or frequency, or no binomial trials
        are dropped before the predictors are evaluated.
    weights, frequencies
        The names of the columns of prior weights and of row multiplicities.
    contrasts
        Maps a factor to "treatment", "SAS", "sum", "helmert", "poly", or a matrix with a row for
        each level.
    residual
        The residual covariance, such as "us(visit | subject)". With one, `formula` needs no random
        term.

    Returns
    -------
    Design
        The matrices, and an encoder for new data.

    Raises
    ------
    ConvlabError
        If the formula or a value that it uses is invalid, or a matrix exceeds a size limit.
    """
    weight_columns = {"weights": weights, "frequencies": frequencies}
    for role, name in weight_columns.items():
        if not isinstance(name, str | None):
            raise ConvlabError(f"{role} must be a column's name, not {type(name).__name__}.")
    parsed = parse_formula(formula, (str(name) for name in data.columns if name != frequencies))
    specification = None if residual is None else parse_residual(residual)
    if not (parsed.random_terms or specification):
        raise ConvlabError(
            f"The formula {formula} has no random term. Add one, such as (1 | group), or give a "
            'residual covariance, such as residual="us(visit | subject)".'
        )
    names = parsed.columns + (specification.columns if specification else ())
    columns, missing_rows = _select_rows(names, data, weight_columns)
    scope = Evaluator(columns, _get_weights(columns, frequencies))
    response, response_levels = _evaluate_response(scope, parsed.response)
    if response.ndim == 2 and not (has_trials := response.any(axis=1)).all():
        if not has_trials.any():
            raise ConvlabError(f"No rows are left: {parsed.response.text} is zero in every row.")
        columns.filter_rows(has_trials)
        response = np.asfortranarray(response[has_trials])
        scope = Evaluator(columns, _get_weights(columns, frequencies))
    row_weights, row_count = _get_weights(columns, weights), columns.row_count
    variables, inputs = _evaluate_predictors(scope, parsed, {} if contrasts is None else contrasts)

    layout = build_layout(
        parsed.fixed,
        variables,
        row_count,
        "The fixed part",
        MAX_COLUMNS,
        allows_sparse=specification is None,
    )
    groupings = _build_groupings(scope, parsed, specification is None, variables, inputs)
    fixed = _build_matrix(layout, inputs, row_count)
    fixed, aliasing = drop_aliased_columns(fixed, layout, row_weights, scope.frequencies)
    fixed_names, unmoved_count = layout.names, len(layout.names)
    aliased_names: tuple[str, ...] = ()
    if aliasing is not None:
        fixed_names = tuple(layout.names[index] for index in aliasing.kept)
        aliased_names = tuple(layout.names[index] for index in aliasing.dropped)
        unmoved_count = aliasing.dropped[0]

    terms, matrices = [], {}
    for term, grouping, codes, lags, series in groupings:
        names = grouping.layout.names
        if term.columns not in matrices:
            # An intercept is a broadcast 1, and leading fixed columns are a view, to save memory.
            if not grouping.layout.terms:
                matrix = np.ndarray((row_count, 1), float, _ONE_BUFFER, strides=(0, 0))
            elif len(names) <= unmoved_count and grouping.layout.is_prefix_of(layout):
                matrix = np.asarray(fixed[:, : len(names)])
            else:
                matrix = _build_matrix(grouping.layout, inputs, row_count)
            matrices[term.columns] = matrix
        matrix = matrices[term.columns]
        terms.append(
            RandomTerm(
                grouping.group, names, matrix, codes, grouping.levels, term.structure, lags, series
            )
        )

    offset = compute_total_offset(scope, parsed.offsets)
    reference_values = _compute_reference_values(scope, parsed)
    encoder = Encoder(
        layout,
        aliasing,
        parsed.offsets,
        tuple(each.grouping for each in groupings),
        variables,
        reference_values,
        scope.transform_states,
        record_observed_values(scope, parsed, reference_values, aliasing is not None),
    )
    return Design(
        formula=formula,
        response_name=parsed.response.label,
        response=response,
        fixed=fixed,
        fixed_names=fixed_names,
        terms=tuple(terms),
        offset=offset,
        weights=row_weights,
        frequencies=scope.frequencies,
        response_levels=response_levels,
        aliased=aliased_names,
        rows=columns.row_indices,
        missing_rows=missing_rows,
        missing_columns=tuple(columns.missing_masks),
        weightless_rows=len(data) - missing_rows - row_count,
        summary_rows=data.attrs.get("summary_rows", 0),
        encoder=encoder,
        residual=None if specification is None else build_residual_term(specification, scope),
    )


def _select_rows(
    names: Sequence[str], data: pd.DataFrame, weight_columns: Mapping[str, str | None]
) -> tuple[Columns, int]:
    """Return the complete rows with positive weights, and the number of incomplete rows."""
    weight_names = [name for name in weight_columns.values() if name is not None]
    columns = Columns(data, dict.fromkeys([*names, *weight_names]))
    complete_count = columns.row_count
    for role, name in weight_columns.items():
        if (values := _get_weights(columns, name)) is None:
            continue
        invalid, requirement = (values < 0) | np.isinf(values), "finite and not negative"
        if role == "frequencies":
            invalid |= values != np.floor(values)
            requirement = "whole numbers and not negative"
        if invalid.any():
            raise ConvlabError(
                f"The {role} must be {requirement}, but '{name}' is {values[invalid][0]:.15g} "
                f"in {columns.describe_first_row(invalid)}."
            )
        if not values.all():
            columns.filter_rows(values > 0)
    if len(data) == 0:
        raise ConvlabError("The data have no rows.")
    if columns.row_count == 0:
        causes = [
            f"'{name}' is missing in {mask.sum():,}" for name, mask in columns.missing_masks.items()
        ]
        if complete_count:
            causes.append(f"{complete_count:,} have a weight or frequency of zero")
        raise ConvlabError(f"No rows are left of {len(data):,}: {'; '.join(causes)}.")
    return columns, len(data) - complete_count


def _get_weights(columns: Columns, name: str | None) -> Vector | None:
    if name is None:
        return None
    column = columns.values[name]
    return (
        columns.convert_to_numbers(column, name)
        if isinstance(column, Factor)
        else column.astype(float)
    )


def _evaluate_response(scope: Evaluator, node: Node) -> tuple[Vector | Matrix, tuple[str, ...]]:
    """Return the response, and the levels that 0 and 1 encode if it is a factor."""
    value = scope.evaluate_variable(node)
    if isinstance(value, Basis):
        if node.function != "cbind" or len(node.arguments) != 2:
            raise ConvlabError(
                f"The response {node.text} must be one column, or cbind(successes, failures)."
            )
        return value.values, ()
    if isinstance(value, Factor):
        observed = value.drop_unused_levels()
        if observed.source == "declared" or (
            observed.source == "text" and np.isnan(convert_levels_to_numbers(observed)).all()
        ):
            # Two declared levels identify the success even if only one of them occurs.
            factor = value if len(value.levels) == 2 else observed
            if len(factor.levels) == 2:
                return factor.codes.astype(float), tuple(factor.levels)
            if factor.levels.value_codes is None:
                raise ConvlabError(
                    f"The response '{node.label}' must be numbers or have two levels, but it has "
                    f"{len(factor.levels):,}: {', '.join(factor.levels[:5])}."
                )
    # A copy, so that later changes to the table cannot change a fit.
    values = scope.evaluate_vector(node)
    return copy_rows(values, np.empty_like(values)), ()


def _evaluate_predictors(
    scope: Evaluator, parsed: Formula, contrasts: Mapping[str, Any]
) -> tuple[dict[str, Variable], dict[str, np.ndarray]]:
    """Return each predictor's description, and its numbers or level codes."""
    if not isinstance(contrasts, Mapping):
        raise ConvlabError('contrasts must map factors to codings, as in {"dose": "sum"}.')
    variables, inputs, unused_contrasts = {}, {}, dict(contrasts)
    for node in list_other_predictors(scope, parsed):
        value = scope.evaluate_variable(node)
        if (
            isinstance(value, Factor)
            and scope.columns.parse_text_dates(value, node.label).source == "time"
        ):
            value = scope.evaluate_vector(node)
        is_logical = isinstance(value, np.ndarray) and value.dtype == bool
        if node.kind == "name" or not (is_logical or isinstance(value, Factor)):
            for name in list_columns([node]):
                check_not_compact_dates(scope.columns.values[name], name, node)
        if isinstance(value, Basis):
            variable = Variable(node, value.values.shape[1])
        elif isinstance(value, Factor) or value.dtype == bool:
            value = _prepare_predictor_factor(scope, node, value)
            coding = "poly" if value.ordered else "treatment"
            coding = unused_contrasts.pop(node.text, unused_contrasts.pop(node.label, coding))
            variable = Variable(node, len(value.levels), value.levels, coding)
        else:
            variable = Variable(node, 1)
        variables[node.text], inputs[node.text] = variable, get_matrix_input(value)
    if unused_contrasts:
        name = str(next(iter(unused_contrasts)))
        factors = [each.node.label for each in variables.values() if each.levels is not None]
        raise ConvlabError(
            f"Contrasts were given for '{name}', which is not a factor among the predictors. "
            + (suggest_name(name, factors) if factors else "The formula has none.")
        )
    return variables, inputs


def _prepare_predictor_factor(scope: Evaluator, node: Node, value: np.ndarray | Factor) -> Factor:
    """Validate a categorical or logical predictor, and drop its unused levels."""
    if not isinstance(value, Factor):
        return build_numeric_factor(value)
    if value.source == "text":
        scope.columns.check_text_is_categorical(list_columns([node])[0])
    factor = value.drop_unused_levels()
    if node.kind == "name":
        check_levels_are_categories(factor, node.head)
    _check_level_count(factor, f"The factor '{node.label}'")
    level_count, frequencies = len(factor.levels), scope.frequencies
    if level_count == scope.columns.row_count and (frequencies is None or frequencies.max() == 1):
        raise ConvlabError(
            f"The factor '{node.label}' has a different level in each of the {level_count:,} rows, "
            "like an identifier, so it cannot be a predictor."
        )
    return factor


def _check_level_count(factor: Factor, subject: str) -> None:
    if len(factor.levels) < 2:
        raise ConvlabError(
            f"{subject} has only one level, '{factor.levels[0]}', in the rows used; it needs two."
        )


def _build_groupings(
    scope: Evaluator,
    parsed: Formula,
    allows_series: bool,
    variables: dict[str, Variable],
    inputs: dict[str, np.ndarray],
) -> list[_EvaluatedTerm]:
    """Return the random terms in lme4's order. Visits are added to `variables` and `inputs`.

    If `allows_series`, the first long ar1 term is stored as a series.
    """
    factors: dict[str, Factor] = {}
    groups: dict[str, Factor] = {}
    groupings: list[_EvaluatedTerm] = []
    for term in parsed.random_terms:
        if term.group not in groups:
            for each in term.factors:
                if each.text not in factors:
                    factors[each.text] = scope.evaluate_factor(each)
            group = cross_factors([factors[each.text] for each in term.factors])
            group = group.drop_unused_levels()
            groups[term.group] = Factor(group.codes.astype(np.int32, copy=False), group.levels)
        group, subject = groups[term.group], f"The random term for '{term.group}'"
        row_count = scope.columns.row_count
        if node := find_visit_variable(scope, term):  # a single series is informative
            visits = order_term_visits(scope, term, node, group.codes)
            key, variable = build_visit_variable(node, visits)
            variables[key], inputs[key] = variable, visits.codes
            if allows_series and is_long_series(term, visits):
                allows_series = False
                grouping, codes, series = build_series(term, node, visits, group)
                groupings.append(_EvaluatedTerm(term, grouping, codes, visits.description, series))
                continue
            layout, lags = build_visit_layout(node, visits, subject), visits.description
        else:
            _check_level_count(group, f"The grouping factor '{term.group}'")
            layout = build_layout(term.columns, variables, row_count, subject, MAX_RANDOM_COLUMNS)
            lags = ""
        grouping = Grouping(term.group, term.factors, group.levels, layout)
        groupings.append(_EvaluatedTerm(term, grouping, group.codes, lags))
    # lme4 sorts by decreasing level count only if necessary, and its sort reverses ties.
    counts = [len(groups[each.specification.group].levels) for each in groupings]
    if any(first < second for first, second in pairwise(counts)):
        return [groupings[index] for index in np.argsort(counts, kind="stable")[::-1]]
    return groupings


def _build_matrix(layout: Layout, inputs: Mapping[str, np.ndarray], row_count: int) -> ModelMatrix:
    build = layout.build_sparse_matrix if layout.is_sparse else layout.build_matrix
    try:
        return build(inputs, row_count)
    except MemoryError:
        raise ConvlabError(
            f"There is not enough memory for {row_count:,} rows of {len(layout.names):,} columns "
            f"({layout.names[0]} to {layout.names[-1]})."
        ) from None


def _compute_reference_values(
    scope: Evaluator, parsed: Formula
) -> dict[str, float | tuple[Any, ...]]:
    """Return the mean or the levels of each data column in the fixed terms and offsets."""
    reference_values: dict[str, float | tuple[Any, ...]] = {}
    covariates: dict[str, Vector] = {}
    for node, is_made_factor in parsed.fixed_inputs:
        value = scope.evaluate_expression(node)
        is_categorical = isinstance(value, Factor) or value.dtype == bool
        if is_made_factor or (
            is_categorical and node.head not in scope.columns.converted_to_numbers
        ):
            levels = scope.evaluate_factor(node).drop_unused_levels().levels
            reference_values[node.head] = tuple(levels.parts[0].tolist())
            continue
        x = scope.evaluate_vector(node) if isinstance(value, Factor) else value
        reference_values[node.head], covariates[node.head] = math.nan, x
    tasks = [partial(_compute_mean, x, scope.frequencies) for x in covariates.values()]
    means = run_concurrently(tasks, scope.columns.row_count)
    return reference_values | dict(zip(covariates, means, strict=True))


def _compute_mean(values: Vector, frequencies: Vector | None) -> float:
    if frequencies is None:
        return float(values.sum(dtype=float) / len(values))
    return float(values @ frequencies / frequencies.sum())
