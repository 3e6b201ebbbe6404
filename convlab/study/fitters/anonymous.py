"""A model's matrices under generated names, so that no other program parses the user's formula."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from convlab.arrays import Indices, Matrix
from convlab.covariance.correlation import CORRELATIONS
from convlab.formula.design import RandomTerm
from convlab.models.model import Model


class RandomBlock(NamedTuple):
    """Correlated random `effects`, each a column name or "1", for the levels of `group`."""

    group: str
    effects: list[str]
    structure: str = "us"

    def format_term(self, has_hom_argument: bool) -> str:
        """Return the term in R. lme4 has the argument `hom`, and glmmTMB the names' prefixes."""
        bar = f"0 + {' + '.join(self.effects)} | {self.group}"
        if self.structure == "us":
            return f"({bar})"
        if not has_hom_argument:
            return f"{self.structure}({bar})"
        name, is_homogeneous = (
            self.structure.removeprefix("hom").removeprefix("het"),
            CORRELATIONS[self.structure][1],
        )
        return f"{name}({bar}, hom = {str(is_homogeneous).upper()})"


@dataclass(frozen=True, eq=False)
class AnonymousData:
    """The columns y, w (weights) and o (offset) where they apply, x… (predictors) and g… (groups).

    `blocks` keeps the order of the design's terms, with a block for each effect of a diagonal one.
    """

    table: pd.DataFrame
    fixed: list[str]
    blocks: list[RandomBlock]
    original_names: dict[str, str]

    @property
    def groups(self) -> list[str]:
        """The grouping columns, in ascending order of their number of levels."""
        return list(dict.fromkeys(block.group for block in self.blocks))[::-1]

    def format_formula(self, has_random_terms: bool = True, has_hom_argument: bool = False) -> str:
        """Return the model's formula in R, or its fixed part without the offset."""
        terms = ["0", *self.fixed]
        if has_random_terms:
            terms += ["offset(o)"] * ("o" in self.table)
            terms += [block.format_term(has_hom_argument) for block in self.blocks]
        return f"y ~ {' + '.join(terms)}"

    def is_nested(self, inner: str, outer: str) -> bool:
        """Return whether each level of the group `inner` occurs in one level of `outer`."""
        return self.table.groupby(inner)[outer].nunique().max() == 1

    @property
    def is_hierarchical(self) -> bool:
        """Whether each of `groups` is nested in the one before it."""
        return all(self.is_nested(inner, outer) for outer, inner in pairwise(self.groups))

    def describe_columns(self) -> list[str]:
        """Return comment lines, valid in R and Python, with each column's original name."""
        return [f"#   {name}: {original!r}" for name, original in self.original_names.items()]


def needs_visit_factor(term: RandomTerm) -> bool:
    """Return whether glmmTMB takes the columns of `term` only as the levels of one factor."""
    return term.structure.endswith("ar1") and len(term.columns) > 1


def build_anonymous_data(
    model: Model, row_order: Indices | None = None, has_visit_factors: bool = False
) -> AnonymousData:
    """Return the design rows of `model` that `row_order` indexes, by default each row once.

    With `has_visit_factors`, a column f… replaces those of a term that `needs_visit_factor`.
    """
    design, observations = model.design, model.likelihood.observations
    columns, original_names = {"y": observations.y}, {"y": design.response_name}
    if observations.weights is not None:
        columns["w"], original_names["w"] = observations.weights, "weights or trials"
    if design.offset is not None:
        columns["o"], original_names["o"] = design.offset, "offset"

    def add_column(prefix: str, original_name: str, values: np.ndarray) -> str:
        for name, known_name in original_names.items():
            if (name[0], known_name) == (prefix, original_name) and (columns[name] == values).all():
                return name
        name = f"{prefix}{1 + sum(name[0] == prefix for name in columns)}"
        columns[name], original_names[name] = values, original_name
        return name

    def add_predictors(names: tuple[str, ...], matrix: Matrix) -> list[str]:
        return [
            "1" if name == "(Intercept)" else add_column("x", name, column)
            for name, column in zip(names, matrix.T, strict=True)
        ]

    fixed, blocks = add_predictors(design.fixed_names, np.asarray(design.fixed)), []
    for term in design.terms:
        group = add_column("g", term.group, term.codes)
        if has_visit_factors and needs_visit_factor(term):
            effects = [add_column("f", f"the visit in {term.group}", term.values.argmax(axis=1))]
        else:
            effects = add_predictors(term.columns, term.values)
        if term.structure == "diag" or len(term.columns) == 1:
            blocks += [RandomBlock(group, [effect]) for effect in effects]
        else:
            blocks.append(RandomBlock(group, effects, term.structure))
    table = pd.DataFrame(columns)
    table = table if row_order is None else table.iloc[row_order].reset_index(drop=True)
    return AnonymousData(table, fixed, blocks, original_names)


def assemble_covariances(model: Model, block_covariances: list[Matrix]) -> list[Matrix]:
    """Return each term's covariance matrix, given one for each of `AnonymousData.blocks`."""
    remaining = iter(block_covariances)
    return [
        next(remaining)
        if term.structure != "diag"
        else np.diag([np.ravel(next(remaining))[0] for _ in term.columns])
        for term in model.design.terms
    ]
