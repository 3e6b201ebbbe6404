"""Encoding of new data with the transforms, levels and contrasts of the fitted data."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from convlab.arrays import Indices, Mask, Matrix, Vector
from convlab.errors import ConvlabError
from convlab.formula.aliasing import Aliasing
from convlab.formula.calls import Basis
from convlab.formula.columns import Columns
from convlab.formula.evaluate import Evaluator
from convlab.formula.factors import Labels, cross_factors
from convlab.formula.layout import Layout, Variable
from convlab.formula.limits import check_size
from convlab.formula.observed import ObservedValues
from convlab.formula.parse import list_columns
from convlab.formula.syntax import Node

_MAX_LISTED_LEVELS = 20


@dataclass(frozen=True, eq=False)
class FixedTerm:
    """A term of the fixed part, such as `recipe:temperature`."""

    name: str
    variables: tuple[str, ...]
    """Keys of `Encoder.variables`, such as `log(x)`; none for the intercept."""
    predictors: tuple[str, ...]
    """The data columns in those variables, such as `x`: keys of `Encoder.predictors`."""
    columns: tuple[int, ...]
    """The indices of its columns in `Design.fixed`, which has no aliased columns."""


@dataclass(frozen=True, eq=False)
class Grouping:
    """The grouping factor and the column layout of one random term."""

    group: str
    factors: tuple[Node, ...]
    levels: Labels
    layout: Layout


@dataclass(frozen=True, eq=False)
class EncodedTerm:
    """A random term evaluated on new data."""

    values: Matrix
    codes: Indices
    """Each row's index among the fitted levels, or -1 for a new group."""
    new_codes: Indices
    """Each row's index in `new_levels`, the groups that occur in the new data."""
    new_levels: Labels


@dataclass(frozen=True, eq=False)
class Encoded:
    """The model matrices for the complete rows of new data."""

    fixed: Matrix
    offset: Vector | None
    terms: tuple[EncodedTerm | None, ...]
    """In the order of `Design.terms`, with None for each term that was not requested."""
    rows: Indices | None
    """The indices in the table of the complete rows, or None if all are complete."""


@dataclass(frozen=True, eq=False)
class Encoder:
    """The layouts, levels and transform states of a design, without its rows."""

    layout: Layout
    """The fixed columns, aliased ones included."""
    aliasing: Aliasing | None
    offsets: tuple[Node, ...]
    groupings: tuple[Grouping, ...]
    variables: Mapping[str, Variable]
    """The predictors as the formula writes them, with their levels if they are factors."""
    predictors: Mapping[str, float | tuple[Any, ...]]
    """For each data column in the fixed terms and offsets, its mean or a tuple of its levels."""
    transform_states: Mapping[str, Any]
    """The state of each data-dependent transform, keyed by the text of its call."""
    observed: ObservedValues

    @property
    def fixed_terms(self) -> tuple[FixedTerm, ...]:
        """The terms of the fixed part in order, starting with the intercept if there is one."""
        layout = self.layout
        kept = np.arange(len(layout.names)) if self.aliasing is None else self.aliasing.kept
        bounds = np.searchsorted(kept, [int(layout.intercept), *layout.ends]).tolist()
        terms = [FixedTerm("(Intercept)", (), (), (0,))] if layout.intercept else []
        for parts, start, end in zip(layout.terms, bounds, bounds[1:], strict=False):
            texts = tuple(part.variable for part in parts)
            predictors = list_columns(self.variables[text].node for text in texts)
            terms.append(FixedTerm(":".join(texts), texts, predictors, tuple(range(start, end))))
        return tuple(terms)

    def encode(self, data: pd.DataFrame, groups: Collection[str] | None = None) -> Encoded:
        """Build the model matrices for new data.

        Parameters
        ----------
        data
            The new rows. Those with a missing value are dropped.
        groups
            The grouping factors whose terms are encoded, by default all. If it is empty, `data`
            needs only the columns of the fixed part.

        Returns
        -------
        Encoded
            The fixed-effects matrix, the offset and the random terms.

        Raises
        ------
        ConvlabError
            If a predictor has an unseen level, or a row is not estimable.
        """
        requested = [term for term in self.groupings if groups is None or term.group in groups]
        other_nodes = [*self.offsets, *(node for term in requested for node in term.factors)]
        scope, values = self._evaluate_inputs(
            data, [self.layout, *(term.layout for term in requested)], other_nodes
        )
        columns = scope.columns
        full = self.layout.build_matrix(values, columns.row_count)
        if not (estimable := self.is_estimable(full)).all():
            assert self.aliasing is not None
            dropped = [self.layout.names[index] for index in self.aliasing.dropped[:10]]
            raise ConvlabError(
                f"The prediction for {columns.describe_first_row(~estimable)} is not estimable: "
                "the fitted data do not determine that combination "
                f"(dropped columns: {', '.join(dropped)})."
            )
        terms = (
            _encode_term(term, scope, values) if term in requested else None
            for term in self.groupings
        )
        offset = compute_total_offset(scope, self.offsets)
        return Encoded(self.select_kept_columns(full), offset, tuple(terms), columns.row_indices)

    def build_full_matrix(self, data: pd.DataFrame) -> Matrix:
        """Build all columns of `layout` for `data`, whose rows need not be estimable."""
        scope, values = self._evaluate_inputs(data, [self.layout], [])
        if scope.columns.missing_masks:
            raise ConvlabError(f"'{next(iter(scope.columns.missing_masks))}' has a missing value.")
        return self.layout.build_matrix(values, scope.columns.row_count)

    def is_estimable(self, full: Matrix) -> Mask:
        """Return whether each row of `full`, which has all columns of `layout`, is estimable."""
        if self.aliasing is None:
            return np.ones(len(full), dtype=bool)
        return self.aliasing.is_estimable(full)

    def select_kept_columns(self, full: Matrix) -> Matrix:
        """Return the columns of `full` that are in `Design.fixed`."""
        return full if self.aliasing is None else full[:, self.aliasing.kept]

    def _evaluate_inputs(
        self, data: pd.DataFrame, layouts: list[Layout], other_nodes: list[Node]
    ) -> tuple[Evaluator, dict[str, np.ndarray]]:
        check_size("The new data's matrix", len(data), len(self.layout.names))
        parts = (part for layout in layouts for term in layout.terms for part in term)
        variables = {part.variable: self.variables[part.variable] for part in parts}
        nodes = [variable.node for variable in variables.values()]
        scope = Evaluator(
            Columns(data, list_columns(nodes + other_nodes)), None, dict(self.transform_states)
        )
        return scope, {
            text: _encode_variable(variable, scope) for text, variable in variables.items()
        }


def compute_total_offset(scope: Evaluator, offsets: Iterable[Node]) -> Vector | None:
    """Return the sum of `offsets` as a new array, or None if there are none."""
    values = [scope.evaluate_vector(node) for node in offsets]
    return np.sum(values, axis=0) if values else None


def _encode_variable(variable: Variable, scope: Evaluator) -> np.ndarray:
    """Evaluate `variable` to numbers, or to indices into its fitted levels."""
    node = variable.node
    if variable.levels is None:
        value = scope.evaluate_variable(node)
        return value.values if isinstance(value, Basis) else scope.evaluate_vector(node)
    factor = scope.evaluate_factor(node)
    codes = variable.levels.find_indices(factor.levels)[factor.codes]
    if (unseen := codes < 0).any():
        raise ConvlabError(
            f"'{node.label}' has the level '{factor.levels[factor.codes[np.argmax(unseen)]]}' in "
            f"{scope.columns.describe_first_row(unseen)}, which the fitted data did not have. "
            f"Their levels are: {', '.join(variable.levels[:_MAX_LISTED_LEVELS])}"
            + (", ..." if variable.width > _MAX_LISTED_LEVELS else ".")
        )
    return codes


def _encode_term(term: Grouping, scope: Evaluator, values: dict[str, np.ndarray]) -> EncodedTerm:
    group = cross_factors(
        [scope.evaluate_factor(node) for node in term.factors]
    ).drop_unused_levels()
    codes = term.levels.find_indices(group.levels)[group.codes]
    matrix = term.layout.build_matrix(values, len(codes))
    return EncodedTerm(matrix, codes, group.codes.astype(np.int32), group.levels)
