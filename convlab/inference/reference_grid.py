"""Marginal means, slopes and their differences as linear functions of the fixed effects."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from convlab.arrays import Indices, Mask, Matrix, Vector
from convlab.errors import ConvlabError
from convlab.formula.columns import Columns, suggest_name
from convlab.formula.design import Design
from convlab.formula.encoder import Encoder, compute_total_offset
from convlab.formula.evaluate import Evaluator
from convlab.formula.factors import format_label
from convlab.formula.limits import check_size
from convlab.formula.parse import list_columns
from convlab.formula.syntax import build_name_node
from convlab.inference.lookup import get_encoder
from convlab.inference.nested_factors import FactorNesting

type Names = str | Iterable[str]

_RELATIVE_STEP = 1e-5
"""The central-difference step of a slope, which balances truncation and rounding error."""
_MEAN_ROUNDING_ERROR = 1e-14
"""Bounds the relative rounding error of an average of the model matrix."""
_SLOPE_ROUNDING_ERROR = _MEAN_ROUNDING_ERROR / _RELATIVE_STEP


class Comparisons(NamedTuple):
    """Pairs of cells, each of which is compared as `first` minus `second`."""

    first: Indices
    second: Indices
    strata: Indices
    """The index of each pair's combination of `by`, in increasing order."""
    labels: pd.Index


@dataclass(frozen=True, eq=False)
class LinearFunctions:
    """The functions `matrix` β + `offsets` of the fixed effects β, one for each of `labels`."""

    encoder: Encoder
    full_matrix: Matrix
    """It has all columns of the encoder's layout, including aliased ones."""
    offsets: Vector
    labels: pd.Index
    step: float = 1.0
    """The finite-difference step, by whose reciprocal the rounding error of a slope has grown."""
    relative_error: float = _MEAN_ROUNDING_ERROR

    @property
    def matrix(self) -> Matrix:
        """The weights of the fixed effects, which are meaningful where `is_estimable`."""
        return self.encoder.select_kept_columns(self.full_matrix)

    @property
    def is_estimable(self) -> Mask:
        """Whether the model matrix determines each function."""
        return self.encoder.is_estimable(self.step * self.full_matrix)

    def subtract_pairs(self, pairs: Comparisons) -> LinearFunctions:
        """Return the differences `pairs`. One can be estimable although its two terms are not."""
        first = self.full_matrix[pairs.first]
        matrix = first - self.full_matrix[pairs.second]
        # A t statistic has no units, so pure rounding error could otherwise be significant.
        matrix[np.abs(matrix) <= self.relative_error * np.abs(first)] = 0
        offsets = self.offsets[pairs.first] - self.offsets[pairs.second]
        return replace(self, full_matrix=matrix, offsets=offsets, labels=pairs.labels)


class ReferenceGrid:
    """The combinations of the predictors' values: factor levels, covariate means, or `at`.

    There is one cell for each combination of `names` within each combination of `by`. It weights
    the values of every other predictor equally. A nested factor takes only the levels that occur
    within its parents, which are added to `names` or `by` with it. A two-valued covariate in
    `names` or `by` takes both values.
    """

    def __init__(
        self, design: Design, names: Names, by: Names = (), at: Mapping[str, Any] | None = None
    ) -> None:
        self.encoder = encoder = get_encoder(design)
        self.names, by = list_names(names), list_names(by)
        if not isinstance(at, Mapping | None):
            raise ConvlabError(f'at maps predictors to values, as in {{"x": [0, 1]}}, not {at!r}.')
        at, requested = at or {}, by + self.names
        for name in [*requested, *at]:
            self._require_predictor(name)
        if len(set(requested)) < len(requested):
            raise ConvlabError("No predictor may occur twice in names and by.")
        self._nesting = FactorNesting(encoder)
        self.by = [name for name in self._nesting.include_parents(by) if name not in self.names]
        self._compared = [n for n in self._nesting.include_parents(self.names) if n not in self.by]
        self.index_names = self.by + self._compared
        binary_values = {
            name: [int(x) if x.is_integer() else x for x in (extent.minimum, extent.maximum)]
            for name, extent in encoder.observed.ranges.items()
            if extent.is_binary and name in requested
        }
        self.values = {
            name: _convert_values(name, value, encoder.predictors[name])
            for name, value in {**encoder.predictors, **binary_values, **at}.items()
        }
        # Selecting a nested factor's levels can remove levels of its parents from every average.
        self._restricted = [name for name in at if self._nesting.parents[name]]
        codes, _, cell_indices = self._cross_values([])
        self._cell_codes = codes.iloc[np.unique(cell_indices, return_index=True)[1]]
        self.cells = self._decode_values(self._cell_codes)[self.index_names]
        """The values of `by` and `names`, with one row for each cell."""

    def _require_predictor(self, name: str) -> None:
        if name not in self.encoder.predictors:
            advice = suggest_name(str(name), self.encoder.predictors)
            raise ConvlabError(f"'{name}' is not a predictor in the fixed part. {advice}")

    def build_means(self) -> LinearFunctions:
        """Return the marginal mean of the linear predictor in each cell."""
        if not self.names:
            raise ConvlabError("names needs at least one predictor.")
        return LinearFunctions(self.encoder, *self._average_rows(None), self._label_cells())

    def build_slopes(self, covariate: str) -> LinearFunctions:
        """Return the derivative of each cell's marginal mean with respect to `covariate`."""
        self._require_predictor(covariate)
        if covariate not in self.encoder.observed.ranges:
            raise ConvlabError(
                f"'{covariate}' is a factor, so it has no slope. Compare its levels with pairwise."
            )
        labels = self._label_cells() if self.index_names else pd.Index([covariate])
        values = _convert_to_numbers(self.values[covariate].to_frame(False, covariate), covariate)
        step = float(self._choose_steps(covariate, values).min())
        return LinearFunctions(
            self.encoder, *self._average_rows(covariate), labels, step, _SLOPE_ROUNDING_ERROR
        )

    def list_comparisons(self, control: Any = None, operator: str = "-") -> Comparisons:
        """Return all pairs of cells within each combination of `by`, or each cell with `control`.

        `control` is a value of the predictor in `names`, or a tuple with a value for each.
        `operator` separates the two cells in a label.
        """
        strata = _number_combinations(self._cell_codes, self.by)
        sizes = np.bincount(strata)
        if not self.names:
            raise ConvlabError("names needs at least one predictor.")
        if sizes.max() < 2:
            raise ConvlabError(
                f"'{self.names[0]}' has one value in "
                + ("each combination of by." if self.by else "the reference grid.")
                + " Specify more with at=."
            )
        pair_counts = sizes * (sizes - 1) // 2 if control is None else sizes - 1
        check_size("The comparisons", int(pair_counts.sum()), len(self.encoder.layout.names) + 16)
        if control is None:
            starts = np.cumsum(sizes) - sizes
            first, second = np.hstack(
                [
                    start + np.triu_indices(size, 1)
                    for start, size in zip(starts, sizes, strict=True)
                ]
            )
        else:
            controls = self._find_controls(control, strata)[strata]
            first = np.flatnonzero(controls != np.arange(len(strata)))
            second = controls[first]
        texts = [" ".join(key) for key in self._format_cells(self._compared)]
        contrasts = [
            f"{texts[i]} {operator} {texts[j]}" for i, j in zip(first, second, strict=True)
        ]
        keys: list[Any] = [*(self.cells[name].to_numpy()[first] for name in self.by), contrasts]
        labels = pd.MultiIndex.from_arrays(keys, names=[*self.by, "contrast"])
        return Comparisons(
            first, second, strata[first], labels if self.by else labels.get_level_values(0)
        )

    def _find_controls(self, control: Any, strata: Indices) -> Indices:
        """Return the index of the cell that matches `control` in each of `strata`."""
        key = tuple(map(format_label, control if isinstance(control, tuple | list) else [control]))
        keys = self._format_cells(self.names)
        matches = np.flatnonzero([each == key for each in keys])
        if not np.array_equal(strata[matches], np.arange(strata[-1] + 1)):
            example = keys[0] if len(self.names) > 1 else keys[0][0]
            raise ConvlabError(
                f"control={control!r} must match exactly one mean of {', '.join(self.names)}"
                f"{' in each combination of by' if self.by else ''}, as in control={example!r}."
            )
        return matches

    def _format_cells(self, names: list[str]) -> list[tuple[str, ...]]:
        return list(zip(*(map(format_label, self.cells[name]) for name in names), strict=True))

    def _label_cells(self) -> pd.Index:
        return self.cells.set_index(self.index_names).index

    def _cross_values(self, other_names: Iterable[str]) -> tuple[pd.DataFrame, Vector, Indices]:
        """Cross the cells with `other_names`.

        Returns each row's indices into `values`, its weight within its cell, and its cell's index.
        """
        nesting = self._nesting
        varied = list(dict.fromkeys([*self.index_names, *self._restricted, *other_names]))
        codes, weights = pd.DataFrame(index=range(1)), np.ones(1)
        for name in nesting.sort_outermost_first(nesting.include_parents(varied)):
            check_size("The reference grid", len(codes) * len(self.values[name]), 1)
            is_allowed = self._find_allowed_values(codes, name)
            column_count = len(self.encoder.layout.names) + 8 * len(self.values)
            check_size("The reference grid", int(is_allowed.sum()), column_count)
            rows, value_indices = np.nonzero(is_allowed)
            if not len(rows):
                raise ConvlabError(
                    f"'{name}' is nested in {', '.join(nesting.parents[name])}, and the levels in "
                    "at do not occur together."
                )
            codes = codes.iloc[rows].reset_index(drop=True)
            codes[name] = value_indices
            weights = weights[rows] / is_allowed.sum(axis=1)[rows]
        cell_indices = _number_combinations(codes, self.index_names)
        return codes, weights / np.bincount(cell_indices, weights)[cell_indices], cell_indices

    def _find_allowed_values(self, codes: pd.DataFrame, name: str) -> Mask:
        """Return a rows × values mask of the values of `name` that go with each row of `codes`."""
        parents, observed = self._nesting.parents[name], self._nesting.combinations
        if not parents or observed is None:
            return np.ones((len(codes), len(self.values[name])), bool)
        labels = {each: self.values[each].map(format_label) for each in [*parents, name]}
        parent_rows = pd.MultiIndex.from_frame(observed[parents])
        parent_keys, levels = parent_rows.unique(), pd.Index(observed[name].unique())
        # The last row is for empty cells of the parents, which stay in the grid as non-estimable.
        occurs = np.zeros((len(parent_keys) + 1, len(levels)), bool)
        occurs[
            parent_keys.get_indexer(parent_rows), levels.get_indexer(pd.Index(observed[name]))
        ] = True
        occurs[-1] = True
        keys = pd.MultiIndex.from_arrays([labels[each][codes[each]] for each in parents])
        return occurs[np.ix_(parent_keys.get_indexer(keys), levels.get_indexer(labels[name]))]

    def _decode_values(self, codes: pd.DataFrame) -> pd.DataFrame:
        """Return the rows that `codes` index, with all other predictors at their first value."""
        zeros = np.zeros(len(codes), int)
        columns = {name: values[codes.get(name, zeros)] for name, values in self.values.items()}
        return pd.DataFrame(columns, range(len(codes)))

    def _average_rows(self, covariate: str | None) -> tuple[Matrix, Vector]:
        """Average the model matrix and offset within cells, or their derivatives in `covariate`.

        Each term is averaged over its own predictors only, so the full grid is never built.
        """
        layout = self.encoder.layout
        terms = [term.predictors for term in self.encoder.fixed_terms if term.variables]
        bounds = [int(layout.intercept), *layout.ends, len(layout.names) + 1]
        averages = np.zeros((len(self.cells), len(layout.names) + 1))
        averages[:, : bounds[0]] = covariate is None
        for predictors, start, end in zip(
            [*terms, list_columns(self.encoder.offsets)], bounds[:-1], bounds[1:], strict=True
        ):
            if covariate is not None and covariate not in predictors:
                continue
            codes, weights, cell_indices = self._cross_values(predictors)
            rows = self._decode_values(codes)
            columns = (
                self._encode(rows) if covariate is None else self._differentiate(rows, covariate)
            )
            averaging = sparse.csr_array((weights, (cell_indices, np.arange(len(rows)))))
            averages[:, start:end] = averaging @ columns[:, start:end]
        return averages[:, :-1], averages[:, -1]

    def _encode(self, rows: pd.DataFrame) -> Matrix:
        """Return the full model matrix of `rows`, with the total offset as a last column."""
        encoder = self.encoder
        columns = Columns(rows, list_columns(encoder.offsets))
        scope = Evaluator(columns, None, dict(encoder.transform_states))
        offsets = compute_total_offset(scope, encoder.offsets)
        return np.column_stack(
            [encoder.build_full_matrix(rows), np.zeros(len(rows)) if offsets is None else offsets]
        )

    def _differentiate(self, rows: pd.DataFrame, covariate: str) -> Matrix:
        """Return the derivative of `_encode(rows)` in `covariate`, by central differences."""
        values = _convert_to_numbers(rows, covariate)
        steps = self._choose_steps(covariate, values)
        upper, lower = values + steps, values - steps
        forward, backward = (self._encode(rows.assign(**{covariate: x})) for x in (upper, lower))
        return (forward - backward) / (upper - lower)[:, None]

    def _choose_steps(self, covariate: str, values: Vector) -> Vector:
        """Return steps relative to the range, or to a smaller value of a positive covariate.

        A positive covariate may enter through a function that is singular at 0, such as log.
        """
        minimum, maximum, _ = self.encoder.observed.ranges[covariate]
        width = maximum - minimum or 1.0
        is_positive = (minimum > 0) & (values > 0)
        return _RELATIVE_STEP * np.where(is_positive, np.minimum(values, width), width)


def list_names(names: Names) -> list[str]:
    """Return one name, or an iterable of names, as a list."""
    return [names] if isinstance(names, str) else list(names)


def _convert_values(name: str, value: Any, default: Any) -> pd.Index:
    """Return the grid values `value` of `name`. `default` is its mean or its tuple of levels."""
    values = list(value) if pd.api.types.is_list_like(value) else [value]
    if not values or pd.isna(values).any():
        raise ConvlabError(f"at needs one or more values for '{name}', none missing.")
    if isinstance(default, tuple):
        levels = dict.fromkeys(map(format_label, default))
        for label in map(format_label, values):
            if label not in levels:
                raise ConvlabError(
                    f"'{name}' has no level '{label}'. {suggest_name(label, levels)}"
                )
    return pd.Index(values)


def _convert_to_numbers(rows: pd.DataFrame, name: str) -> Vector:
    """Return the column `name` as formulas read it, with dates as days."""
    return Evaluator(Columns(rows, [name])).evaluate_vector(build_name_node(name, 0))


def _number_combinations(codes: pd.DataFrame, names: list[str]) -> Indices:
    """Return the rank of each row among the distinct combinations of the columns `names`."""
    return codes.groupby(names).ngroup().to_numpy() if names else np.zeros(len(codes), int)
