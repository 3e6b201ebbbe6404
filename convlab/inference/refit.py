"""Preparation of refits: by ML, with frequencies expanded, or to a new response."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from convlab.arrays import Indices, Matrix, Vector
from convlab.covariance.evaluation import SpectralParameters
from convlab.errors import ConvlabError, NoOptimumError
from convlab.families import apply_weights
from convlab.families.validation import is_count
from convlab.formula.design import Design
from convlab.formula.factors import format_label
from convlab.formula.limits import check_size
from convlab.formula.sparsity import select_submatrix
from convlab.models.diagnostics.verdict import Verdict, assess_estimate
from convlab.models.estimate import Estimate
from convlab.models.fitting import run_optimizer
from convlab.models.model import Model


def require_optimum(verdict: Verdict) -> Estimate:
    """Return the optimum of `verdict`, or raise `NoOptimumError` with the cause."""
    if verdict.optimum is None:
        formula = verdict.estimate.model.design.formula
        raise NoOptimumError(f"{formula} has no optimum. {verdict.cause or ''}".strip())
    return verdict.optimum


def find_optimum(model: Model, start: SpectralParameters) -> Estimate:
    """Optimize `model` from `start` and return the verified optimum, or raise `NoOptimumError`."""
    return require_optimum(assess_estimate(run_optimizer(model, start=start).estimate))


def find_ml_optimum(verdict: Verdict) -> Estimate:
    """Return the maximum-likelihood estimate, refitting if `verdict` is for a REML fit."""
    optimum = require_optimum(verdict)
    if not optimum.model.reml:
        return optimum
    return find_optimum(optimum.model.with_settings(reml=False), optimum.evaluation.point)


def compute_expanded_indices(model: Model) -> Indices:
    """Return the index of each row that `model` uses, repeated according to its frequency."""
    design = model.design
    if design.frequencies is None:
        return np.arange(len(design.fixed))
    column_count = len(design.fixed_names) + sum(len(term.columns) for term in design.terms) + 4
    check_size(
        "The data, with each row repeated by its frequency,",
        int(model.likelihood.observation_count),
        column_count,
    )
    return np.repeat(np.arange(len(design.fixed)), design.frequencies.astype(np.intp))


def expand_frequencies(estimate: Estimate) -> tuple[Model, SpectralParameters]:
    """Return the model and parameters of `estimate` with rows repeated instead of frequencies."""
    model, design = estimate.model, estimate.model.design
    if design.frequencies is None:
        return model, estimate.evaluation.point
    row_indices = compute_expanded_indices(model)
    terms = [
        replace(term, values=term.values[row_indices], codes=term.codes[row_indices])
        for term in design.terms
    ]
    expanded_design = replace(
        design,
        response=design.response[row_indices],
        fixed=select_submatrix(design.fixed, row_indices),
        terms=tuple(terms),
        offset=None if design.offset is None else design.offset[row_indices],
        weights=None if design.weights is None else design.weights[row_indices],
        frequencies=None,
        residual=design.residual and design.residual.select_rows(row_indices),
        rows=row_indices if design.rows is None else design.rows[row_indices],
    )
    return replace_design(model, estimate.evaluation.point, expanded_design)


def replace_design(
    model: Model, point: SpectralParameters, design: Design
) -> tuple[Model, SpectralParameters]:
    """Return `model` for a `design` with other rows or weights, and `point` in its whitening."""
    new_model = model.with_design(design)
    parameters = model.likelihood.convert_to_parameters(point)[0]
    return new_model, new_model.likelihood.convert_to_points(parameters)


def convert_weights_to_frequencies(estimate: Estimate) -> tuple[Estimate, Vector | None]:
    """Return `estimate` with weights that multiply the log-likelihood converted to frequencies.

    A fractional weight is rounded up. The second result is then the probability with which to keep
    each repeated row, which is the fraction for a row's last copy and 1 for the others. Data
    simulated in that way carry, on average, as much information as the fitted data.
    """
    model, design = estimate.model, estimate.model.design
    if design.weights is None or not model.family.weights_multiply_log_likelihood(design):
        return estimate, None
    counts = apply_weights(design.weights, design.frequencies)
    is_whole = is_count(counts) & (np.rint(counts) > 0)
    frequencies = np.where(is_whole, np.rint(counts), np.ceil(counts))
    new_model, point = replace_design(
        model, estimate.evaluation.point, replace(design, weights=None, frequencies=frequencies)
    )
    converted = Estimate(new_model, new_model.likelihood.evaluate(point))
    if is_whole.all():
        return converted, None
    probabilities = np.ones(len(compute_expanded_indices(new_model)))
    last_copies = frequencies.cumsum().astype(np.intp) - 1
    probabilities[last_copies] = np.where(is_whole, 1, counts - (frequencies - 1))
    return converted, probabilities


def replace_response(estimate: Estimate, response: Any) -> tuple[Model, SpectralParameters]:
    """Return the model of `estimate` with a new `response`, and the start for refitting it.

    `response` has one value for each used row, each row of the table, or each repeated row. A
    Series whose index contains all the row labels is aligned by label.
    """
    values = convert_response(response, estimate.model.design.response_levels)
    labels = response.index if isinstance(response, pd.Series | pd.DataFrame) else None
    model, start, row_indices = match_response_rows(estimate, len(values), labels)
    return model.with_response(complete_response(model, values[row_indices])), start


def match_response_rows(
    estimate: Estimate, row_count: int, labels: pd.Index | None
) -> tuple[Model, SpectralParameters, Indices | slice]:
    """Return the model and start for a new response, and which of its rows that model uses."""
    model, start, design = estimate.model, estimate.evaluation.point, estimate.model.design
    used_count, expanded_count = len(design.fixed), round(model.likelihood.observation_count)
    table_count = used_count + design.missing_rows + design.weightless_rows
    is_expanded = row_count == expanded_count != used_count
    if is_expanded and expanded_count == table_count:
        if labels is None:
            raise ConvlabError(
                f"{table_count:,} values could be for the table's rows or for the repeated rows. "
                "Pass a Series with the index of the table or of the result of simulate."
            )
        is_expanded = labels.equals(model.row_labels[compute_expanded_indices(model)])
    if is_expanded:
        return *expand_frequencies(estimate), slice(None)
    if (order := align_by_label(labels, model.row_labels)) is not None:
        return model, start, order
    if row_count == table_count != used_count:
        assert design.rows is not None
        return model, start, design.rows
    if row_count != used_count:
        lengths = " or ".join(
            f"{length:,}" for length in sorted({used_count, table_count, expanded_count})
        )
        raise ConvlabError(f"The response needs {lengths} values, and has {row_count:,}.")
    return model, start, slice(None)


def complete_response(model: Model, values: Vector | Matrix) -> Vector | Matrix:
    """Validate a new response for `model`, and add the failures to a number of successes."""
    design = model.design
    if not (finite := np.isfinite(values)).all():
        row = model.row_labels[np.argwhere(~finite)[0, 0]]
        raise ConvlabError(f"The response is missing or infinite at index {row}.")
    if values.ndim < design.response.ndim:
        values = np.array([values, np.add(*design.response.T) - values]).T
    if values.shape != design.response.shape:
        raise ConvlabError(f"The response has {values.shape[1]} columns, unlike the fitted one.")
    return values


def align_by_label(labels: pd.Index | None, required_labels: pd.Index) -> Indices | None:
    """Return the indices of `required_labels` in `labels`; None if missing or ambiguous."""
    if labels is not None and labels.equals(required_labels):
        return np.arange(len(labels))
    if labels is None or not (labels.is_unique and required_labels.is_unique):
        return None
    order = labels.get_indexer(required_labels)
    return order if (order >= 0).all() else None


def convert_response(response: Any, levels: tuple[str, ...]) -> Vector | Matrix:
    """Convert `response` to floats, coding text by its index in `levels` and NaN if absent."""
    values = response.to_numpy() if isinstance(response, pd.Series) else np.asarray(response)
    if levels and values.ndim == 1 and values.dtype.kind in "OU":
        codes = pd.Index(levels).get_indexer(pd.Index([format_label(value) for value in values]))
        return np.where(codes < 0, np.nan, codes)
    try:
        numbers = np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise ConvlabError(f"The response must be numbers: {error}.") from None
    if numbers.ndim not in (1, 2):
        raise ConvlabError("The response must have a value for each row.")
    return numbers[:, 0] if numbers.shape[1:] == (1,) else numbers
