"""The residuals of rows to predict, in a model with a residual covariance."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from convlab.arrays import Indices, Vector
from convlab.errors import ConvlabError
from convlab.formula.columns import Columns, convert_levels_to_numbers
from convlab.formula.design import ResidualTerm
from convlab.formula.evaluate import Evaluator
from convlab.formula.factors import Factor, Labels
from convlab.formula.limits import check_size
from convlab.formula.parse import list_columns
from convlab.formula.residual import evaluate_combinations, parse_residual
from convlab.formula.syntax import Node
from convlab.models.fitted_residual import FittedResidual
from convlab.models.likelihood.residual.effects import rank_within_groups

_GRID_TOLERANCE = 1e-3
"""A new time may miss the grid of the fitted ones by this fraction of a step."""
_MAX_LISTED_LEVELS = 10


class ResidualRegression(NamedTuple):
    """The regression of new residuals on those of the fitted rows, in a model without weights."""

    coefficients: sparse.csr_array
    """New rows × fitted rows."""
    variances: Vector
    """The variance that it leaves unexplained."""
    df: Vector | float = np.inf
    """The df of that variance, if each visit has a regression of its own on the other visits."""


class NewResiduals:
    """The residuals of the rows of `table`, or of the fitted rows if it is None."""

    def __init__(self, fitted: FittedResidual, table: pd.DataFrame | None) -> None:
        self.fitted, self._table, self._term = fitted, table, fitted.structure.term
        self._specification = parse_residual(self._term.text)

    def _evaluate(self, nodes: tuple[Node, ...]) -> tuple[Factor, Columns]:
        assert self._table is not None
        columns = Columns(self._table, list_columns(nodes))
        if columns.missing_masks:
            name, mask = next(iter(columns.missing_masks.items()))
            raise ConvlabError(
                f"'{name}' is missing at index {self._table.index[int(mask.argmax())]}, and "
                f"residual={self._term.text!r} needs it for this prediction."
            )
        return evaluate_combinations(Evaluator(columns), nodes), columns

    def locate_levels(self, is_required: bool) -> Indices:
        """Return each row's index among the fitted levels: −1 if new, unless that `is_required`."""
        term = self._term
        if self._table is None:
            return term.codes
        factor, columns = self._evaluate(self._specification.variables)
        codes = _find_levels(term.levels, factor)
        if is_required and (is_new := codes < 0).any():
            listed = ", ".join(term.levels[:_MAX_LISTED_LEVELS])
            raise ConvlabError(
                f"'{term.variable}' is {factor.levels[factor.codes[is_new.argmax()]]} in "
                f"{columns.describe_first_row(is_new)}, for which residual={term.text!r} has no "
                f"estimate. Its levels are: {listed}"
                + (", ..." if len(term.levels) > _MAX_LISTED_LEVELS else ".")
            )
        return codes

    def compute_variances(self, row_count: int) -> tuple[Vector, Vector]:
        """Return each row's variance for a weight of 1, and the degrees of freedom behind it."""
        likelihood = self.fitted.likelihood
        codes: Indices = np.zeros(row_count, np.intp)
        if likelihood.structure.sd_count > 1:
            codes = self.locate_levels(is_required=True)
        share = 1 - len(likelihood.design.fixed_names) / likelihood.observation_count
        df = np.maximum(share * likelihood.parameter_row_counts[codes], 1.0)
        return self.fitted.compute_variances(codes), df

    def regress_on_fitted_rows(self, row_count: int) -> ResidualRegression:
        """Regress each new residual on the fitted residuals of its subject, if it has any."""
        fitted, term = self.fitted, self._term
        (variances, df), shape = self.compute_variances(row_count), (row_count, len(term.codes))
        if not fitted.structure.is_correlated:
            return ResidualRegression(sparse.csr_array(shape), variances)
        subjects, sizes = self._locate_subjects(row_count), np.bincount(term.group_codes)
        longest = int(sizes.max())
        check_size("The conditional prediction", row_count, longest, limit=longest)
        counts = np.where(subjects >= 0, sizes[subjects], 0)
        new_rows = np.arange(row_count).repeat(counts)
        rows = term.order[
            (sizes.cumsum() - sizes)[subjects[new_rows]] + rank_within_groups(new_rows)
        ]
        scales = np.sqrt(variances[new_rows] * fitted.compute_variances(term.codes[rows]))
        covariances = scales * self._compute_correlations(new_rows, term.codes[rows])
        # Subjects are independent, so one solve serves a new row of each.
        ranks, coefficients = rank_within_groups(subjects)[new_rows], np.empty(len(rows))
        order = np.argsort(ranks, kind="stable")
        for entries in np.split(order, np.flatnonzero(np.diff(ranks[order])) + 1):
            vector = np.zeros((1, len(term.codes)))
            vector[0, rows[entries]] = covariances[entries]
            coefficients[entries] = fitted.solve(vector)[0, rows[entries]]
        explained = np.bincount(new_rows, coefficients * covariances, row_count)
        matrix = sparse.csr_array((coefficients, (new_rows, rows)), shape)
        remaining_df = np.maximum(df - counts, 1.0) if term.structure == "us" else np.inf
        return ResidualRegression(matrix, np.maximum(variances - explained, 0.0), remaining_df)

    def _locate_subjects(self, row_count: int) -> Indices:
        """Return each row's index among the fitted subjects, or −1."""
        if self._table is None:
            return self._term.group_codes
        if not self._specification.groups:
            return np.zeros(row_count, np.intp)
        return _find_levels(self._term.group_levels, self._evaluate(self._specification.groups)[0])

    def _compute_correlations(self, new_rows: Indices, level_codes: Indices) -> Vector:
        """Return the correlation of each of `new_rows` with the fitted level beside it."""
        term, parameters = self._term, self.fitted.parameters
        codes = self.locate_levels(is_required=term.structure not in ("ar1", "homcs"))
        if term.structure == "ar1" and (codes < 0).any():
            assert term.positions is not None
            lags = np.abs(self._locate_times()[new_rows] - term.positions[level_codes])
            return parameters[-1] ** lags
        correlations = self.fitted.structure.compute_correlations(
            parameters, codes[new_rows], level_codes
        )
        if np.isnan(correlations).any():
            raise ConvlabError(
                f"A new row is further from a fitted row of its {term.group} than the longest "
                f"fitted lag, {term.max_lag}, so residual={term.text!r} has no correlation for it."
            )
        return correlations

    def _locate_times(self) -> Indices:
        """Return the position of each row's time on the grid of the fitted ones."""
        term, (factor, columns) = self._term, self._evaluate(self._specification.variables)
        assert term.positions is not None and isinstance(term.levels, Labels)
        fitted, new = (
            _convert_to_times(Factor(codes, levels, source=factor.source), columns, term)
            for codes, levels in ((term.codes, term.levels), (factor.codes, factor.levels))
        )
        step = (fitted[-1] - fitted[0]) / term.positions[-1]
        positions, fitted_positions = ((each - fitted[0]) / step for each in (new, fitted))
        is_on_grid = np.abs(positions - np.rint(positions)) <= _GRID_TOLERANCE
        if not (is_on_grid.all() and np.allclose(fitted_positions, term.positions, 0, 0.01)):
            self.locate_levels(is_required=True)
        return np.rint(positions).astype(np.intp)[factor.codes]


def _find_levels(levels: object, factor: Factor) -> Indices:
    assert isinstance(levels, Labels)
    return levels.find_indices(factor.levels)[factor.codes]


def _convert_to_times(factor: Factor, columns: Columns, term: ResidualTerm) -> Vector:
    """Return the number or date of each level, or NaN for a word."""
    return convert_levels_to_numbers(columns.parse_text_dates(factor, term.variable))
