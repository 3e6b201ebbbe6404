"""The response and model matrices: the only view of a formula and table in higher layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from convlab.arrays import Indices, Matrix, Vector
from convlab.formula.encoder import Encoder
from convlab.formula.sparsity import ModelMatrix


@dataclass(frozen=True, eq=False)
class Series:
    """The *cells* of a long AR(1) term: the visits that occur, in order of group and time."""

    group: str
    group_codes: Indices
    positions: Indices
    """Each cell's time, in lags."""

    @property
    def gaps(self) -> Indices:
        """The lag from each cell's predecessor, or 0 for the first cell of a group."""
        return np.diff(self.positions, prepend=0) * (np.diff(self.group_codes, prepend=-1) == 0)

    def select_cells(self, indices: Indices) -> Series:
        """Return the series with only the cells at the increasing `indices`."""
        return Series(self.group, self.group_codes[indices], self.positions[indices])


@dataclass(frozen=True, eq=False)
class RandomTerm:
    """A random-effects term, such as `(columns | group)`, evaluated on the data."""

    group: str
    columns: tuple[str, ...]
    values: Matrix
    """Rows × columns. An intercept-only term is a read-only broadcast of 1."""
    codes: Indices
    """Each row's level, as int32. Every level occurs; terms with one group share one array."""
    levels: Sequence[str]
    structure: str = "us"
    """The name of the covariance structure: "us" for `|`, "diag" for `||`, or as written. An
    argument `hom` that is not the default adds the prefix "hom" or "het"."""
    lag_description: str = ""
    """If the columns are visits, a sentence that states how their lags are counted."""
    series: Series | None = None
    """Set for a long AR(1) term. Its levels are then the cells, and its two columns stand for a
    cell's effect and that of the next visit, so they hold 1 and 0."""


@dataclass(frozen=True, eq=False)
class ResidualTerm:
    """A residual covariance, such as `structure(variable | group)`, evaluated on the data."""

    text: str
    structure: str
    """Its name, which includes a value of `hom` other than the default, as in "homcs"."""
    variable: str
    levels: Sequence[str]
    codes: Indices
    """Each row's index in `levels`. Every level occurs."""
    positions: Indices | None
    """For ar1 and toep, increasing integers whose differences are the lags between `levels`."""
    group: str
    group_levels: Sequence[str]
    group_codes: Indices
    """Each row's index in `group_levels`. Rows of different groups are independent."""
    lag_description: str = ""
    """A sentence that states how lags are counted, if they are."""

    def select_rows(self, indices: Indices) -> ResidualTerm:
        """Return the term for the rows at `indices`, among which every level must occur."""
        return replace(self, codes=self.codes[indices], group_codes=self.group_codes[indices])

    @cached_property
    def order(self) -> Indices:
        """The rows, sorted by group and then by level."""
        return np.argsort(self.group_codes * len(self.levels) + self.codes, kind="stable")

    @cached_property
    def max_lag(self) -> int:
        """The longest lag between two rows of one group."""
        assert self.positions is not None
        positions, sizes = self.positions[self.codes[self.order]], np.bincount(self.group_codes)
        stops = sizes.cumsum()
        return int((positions[stops - 1] - positions[stops - sizes]).max())


@dataclass(frozen=True, eq=False)
class Design:
    """A model's data, without rows that have a missing value, zero weight or no trials."""

    formula: str
    response_name: str
    response: Vector | Matrix
    """A vector, or the two columns of `cbind`. A two-level factor or a boolean is 0 and 1."""
    fixed: ModelMatrix
    """Rows × columns, of full column rank. It is column-major, or sparse if it is large."""
    fixed_names: tuple[str, ...]
    terms: tuple[RandomTerm, ...]
    """In lme4's order."""
    offset: Vector | None = None
    weights: Vector | None = None
    frequencies: Vector | None = None
    response_levels: tuple[str, ...] = ()
    """The labels coded 0 and 1, if the response was a factor."""
    aliased: tuple[str, ...] = ()
    """Fixed columns that were dropped as linear combinations of earlier ones."""
    rows: Indices | None = None
    """The indices in the table of the rows in use, or None if all are in use."""
    missing_rows: int = 0
    missing_columns: tuple[str, ...] = ()
    """The columns that have missing values."""
    weightless_rows: int = 0
    """The number of rows dropped for a zero weight, a zero frequency or zero trials."""
    summary_rows: int = 0
    """The number of rows of totals or means that were dropped when the file was read."""
    encoder: Encoder | None = None
    """Encodes new data in the same way; None if the design was not built from a formula."""
    residual: ResidualTerm | None = None
    """The residual covariance of a Gaussian model, unless that is σ²I."""
    solver: str = "auto"
    """The method for the random effects' equations: "auto", "cholesky" or "iterative"."""
