"""One data set of a study, in the forms that models and fitters need."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from convlab.arrays import Indices, Matrix, Vector
from convlab.formula.parse import list_columns, list_names, parse_response
from convlab.models.model import Model
from convlab.study.settings import ModelOptions
from convlab.study.truth import Truth

_FREQUENCY_COLUMN = "(times drawn)"


@dataclass(frozen=True, eq=False)
class Sample:
    """A table, with the row counts or the response that were drawn for it."""

    table: pd.DataFrame
    counts: Indices | None = None
    """How often each row was drawn, if rows were resampled."""
    shuffle_rng: Generator | None = None
    response: Vector | Matrix | None = None
    """A simulated response, which replaces the table's."""
    truth: Truth | None = None
    frequency_column: str | None = None
    """The column of `table` whose frequencies `counts` replaces."""

    def attach_counts(self, settings: ModelOptions) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Return the table and the options of `Model`, with any `counts` as the frequencies."""
        table, options = self.table, settings.options
        if self.counts is not None:
            if settings.frequencies and settings.frequencies not in list_names(settings.formula):
                table = table.drop(columns=settings.frequencies)  # or `.` would include it
            table = table.assign(**{_FREQUENCY_COLUMN: self.counts})
            options["frequencies"] = _FREQUENCY_COLUMN
        return table, options

    def build_model(self, settings: ModelOptions) -> Model:
        """Build the model `settings` for this data set."""
        table, options = self.attach_counts(settings)
        model = Model(settings.formula, table, **options)
        if self.response is None:
            return model
        used_rows = model.design.rows
        return model.with_response(self.response if used_rows is None else self.response[used_rows])

    def build_table(self, formula: str) -> tuple[pd.DataFrame, str]:
        """Return the data set as a plain table in the order drawn, and the formula that fits it.

        The formula differs from `formula` only if a simulated response cannot be stored in the
        columns that it names, as for `log(y)`.
        """
        if self.counts is not None:
            table = self.table.iloc[self._drawn_indices].reset_index(drop=True)
            if self.frequency_column:
                table[self.frequency_column] = 1
            return table, formula
        if self.response is None:
            return self.table.copy(), formula
        return _insert_response(self.table, self.response, formula)

    @cached_property
    def _drawn_indices(self) -> Indices:
        """The table row of each draw. Given `counts`, all orders of the draws are equiprobable."""
        assert self.counts is not None and self.shuffle_rng is not None
        drawn_indices = np.repeat(_create_indices(len(self.table)), self.counts)
        self.shuffle_rng.shuffle(drawn_indices)
        return drawn_indices

    def compute_row_order(self, model: Model) -> Indices:
        """Return the index in the design of `model` of each observation, in the order drawn."""
        design = model.design
        indices = _create_indices(len(design.fixed))
        if self.counts is None:
            frequencies = design.frequencies
            return indices if frequencies is None else np.repeat(indices, frequencies.astype(int))
        if design.rows is None:
            return self._drawn_indices
        design_index = np.zeros(len(self.table), indices.dtype)
        is_used = np.zeros(len(self.table), bool)
        design_index[design.rows], is_used[design.rows] = indices, True
        return design_index[self._drawn_indices[is_used[self._drawn_indices]]]


def _create_indices(count: int) -> Indices:
    """Return 0 to `count` − 1 in the smallest integer type that holds them."""
    return np.arange(count, dtype=np.min_scalar_type(count))


def _insert_response(
    table: pd.DataFrame, response: Vector | Matrix, formula: str
) -> tuple[pd.DataFrame, str]:
    """Return `table` with `response` in it, and `formula` with a left side that refers to it."""
    node = parse_response(formula)
    if node.kind == "name":
        return table.assign(**{node.head: response}), formula
    if node.function == "cbind" and node.arguments[0].kind == "name":
        successes, failures = node.arguments
        if failures.kind == "name":
            columns = {successes.head: response[:, 0], failures.head: response[:, 1]}
            return table.assign(**columns), formula
        if failures.operator == "-" and failures.arguments[-1].text == successes.text:
            return table.assign(**{successes.head: response[:, 0]}), formula
    right_side = formula.partition("~")[2]
    stale_columns = set(list_columns([node])) - set(list_names(f"simulated ~{right_side}"))
    table = table.drop(columns=list(stale_columns), errors="ignore")
    if response.ndim == 1:
        return table.assign(simulated=response), f"simulated ~{right_side}"
    table = table.assign(simulated_successes=response[:, 0], simulated_failures=response[:, 1])
    return table, f"cbind(simulated_successes, simulated_failures) ~{right_side}"
