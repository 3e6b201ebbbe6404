"""The tree of levels that nested grouping factors form, and the axes of integration."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from convlab.arrays import Indices
from convlab.formula.design import Design
from convlab.linalg.design_pattern import Grouping

MAX_AXES = 3
"""Each axis multiplies the work by 10 or more."""


def supports_accurate_quadrature(design: Design) -> bool:
    """Test whether `AccurateQuadratureLikelihood` can integrate the random effects of a design.

    Parameters
    ----------
    design
        Nesting is read from its level codes, however the formula was written.

    Returns
    -------
    bool
        Whether each grouping factor is nested in the next coarser one, and the random terms have
        at most `MAX_AXES` columns in all.
    """
    if sum(len(term.columns) for term in design.terms) > MAX_AXES:
        return False
    if any(term.series for term in design.terms):
        return False
    terms = sorted(design.terms, key=lambda term: len(term.levels))
    return all(_is_nested(inner.codes, outer.codes) for outer, inner in pairwise(terms))


def _is_nested(inner_codes: Indices, outer_codes: Indices) -> bool:
    parent_codes = np.empty(inner_codes.max() + 1, outer_codes.dtype)
    parent_codes[inner_codes] = outer_codes
    return np.array_equal(parent_codes[inner_codes], outer_codes)


@dataclass(frozen=True, eq=False)
class Axis:
    """One coefficient of one grouping factor. Its levels are in the order of the sorted rows."""

    grouping: Grouping
    coefficient: int
    """The index among the coefficients of `grouping`."""
    level_codes: Indices
    row_counts: Indices
    child_counts: Indices
    """Each level's number of levels on the next axis, or of rows if this axis is the last."""


@dataclass(frozen=True, eq=False)
class Nesting:
    """The axes from outermost to innermost, and a row order in which every level is contiguous."""

    axes: tuple[Axis, ...]
    row_order: Indices

    @cached_property
    def _is_sorted(self) -> bool:
        return bool((self.row_order[1:] > self.row_order[:-1]).all())

    def sort_rows(self, array: np.ndarray) -> np.ndarray:
        """Return `array` with its last axis in `row_order`. The result may be `array` itself."""
        return array if self._is_sorted else array.take(self.row_order, axis=-1)

    @property
    def coefficient_indices(self) -> Indices:
        """The column of Λ for each axis."""
        return np.array([axis.grouping.coefficients.start + axis.coefficient for axis in self.axes])


def build_nesting(groupings: Sequence[Grouping]) -> Nesting:
    """Sort the rows by the nested `groupings`, and list the axes.

    A factor's first coefficient has its largest singular value. That axis needs most nodes and
    smooths the integrand of the axes outside it, so it is the factor's innermost.
    """
    groupings = sorted(groupings, key=lambda grouping: grouping.level_count)
    row_order = np.lexsort([grouping.codes for grouping in reversed(groupings)])
    axes, child_starts = [], np.arange(len(row_order) + 1)
    for grouping in reversed(groupings):
        codes = grouping.codes[row_order]
        starts = np.flatnonzero(np.diff(codes, prepend=-1, append=-1))
        for coefficient in range(grouping.coefficient_count):
            child_counts = np.diff(np.searchsorted(child_starts, starts))
            level_codes, row_counts = codes[starts[:-1]], np.diff(starts)
            axes.append(Axis(grouping, coefficient, level_codes, row_counts, child_counts))
            child_starts = starts
    return Nesting(tuple(reversed(axes)), row_order)
