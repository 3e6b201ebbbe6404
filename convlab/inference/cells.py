"""Recodings of the fixed-effects matrix that do not depend on the user's contrasts."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TypeGuard

import numpy as np

from convlab.arrays import Indices, Mask, Matrix
from convlab.formula.encoder import Encoder
from convlab.formula.layout import Part

CLEANUP_THRESHOLD = 1e-12
"""Entries of a recoding matrix are of order 1, so smaller ones are rounding error and set to 0."""


class CellCoding:
    """The cells of every term, and matrices M such that XM is the model matrix in another coding.

    M is solved from a synthetic data set. It has one row for each cell that has a column under
    treatment contrasts, with all other variables at their first level or 0.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, layout, variables = encoder, encoder.layout, encoder.variables
        cell_indices = [_compute_cell_indices(encoder, parts) for parts in layout.terms]
        treatment_masks = [
            indices[[_has_contrasts(part.coding) for part in parts]].all(axis=0)
            for parts, indices in zip(layout.terms, cell_indices, strict=True)
        ]
        intercept_count = int(layout.intercept)
        self.cell_terms = np.repeat(
            np.arange(-1, len(treatment_masks)),
            [intercept_count, *(mask.size for mask in treatment_masks)],
        )
        """The index of each cell's term, or −1 for the intercept."""
        self.column_terms = np.repeat(
            np.arange(-1, len(treatment_masks)), np.diff([0, intercept_count, *layout.ends])
        )
        """The index of each layout column's term, including aliased columns."""
        self.is_treatment_cell: Mask = np.concatenate(
            [np.ones(intercept_count, bool), *treatment_masks]
        )
        """Whether each cell has a column under treatment contrasts."""
        self._row_count = row_count = int(self.is_treatment_cell.sum())
        self._values = {
            name: np.zeros((row_count, variable.width))
            if variable.levels is None
            else np.zeros(row_count, int)
            for name, variable in variables.items()
        }
        for term_index, parts in enumerate(layout.terms):
            rows = np.flatnonzero(self.cell_terms[self.is_treatment_cell] == term_index)
            for (name, coding), level_indices in zip(
                parts, cell_indices[term_index][:, treatment_masks[term_index]], strict=True
            ):
                if coding is None:
                    self._values[name][rows, level_indices] = 1
                else:
                    self._values[name][rows] = level_indices

    @cached_property
    def is_tested_column(self) -> Mask:
        """The mask of the layout's columns that type II tests use.

        It includes aliased columns of terms that contain only factors, because which of those are
        dropped depends on the order of the levels.
        """
        layout, aliasing = self._encoder.layout, self._encoder.aliasing
        covariate_terms = [
            k for k, parts in enumerate(layout.terms) if any(part.coding is None for part in parts)
        ]
        is_tested = ~np.isin(self.column_terms, covariate_terms)
        is_tested[slice(None) if aliasing is None else aliasing.kept] = True
        return is_tested

    @cached_property
    def to_original_coding(self) -> Matrix:
        """M for the layout's own coding, including aliased columns."""
        return self._eliminate_aliased(np.eye(len(self.column_terms)))

    @cached_property
    def to_indicator_coding(self) -> Matrix:
        """M for one indicator per cell, projected onto the span of the factors' contrasts."""

        def compute_projection(coding: Matrix) -> Matrix:
            basis = np.column_stack([np.ones(len(coding)), coding])
            return basis @ np.linalg.pinv(basis)

        return self._compute_recoding(compute_projection)

    @cached_property
    def to_sum_coding(self) -> Matrix:
        """M for sum-to-zero contrasts, with one column for each column of the layout.

        If a term absorbs a missing margin, as the first factor does without an intercept, its test
        then averages over the other factors instead of using their first levels.
        """
        return self._compute_recoding(lambda coding: coding - coding.mean(axis=0))

    def _compute_recoding(self, transform: Callable[[Matrix], Matrix]) -> Matrix:
        """Return M for the coding in which `transform` is applied to every contrast matrix."""
        layout, variables = self._encoder.layout, self._encoder.variables
        terms = tuple(
            tuple(
                Part(name, transform(coding) if _has_contrasts(coding) else coding)
                for name, coding in parts
            )
            for parts in layout.terms
        )
        widths = [
            math.prod(
                variables[name].width if coding is None else coding.shape[1]
                for name, coding in parts
            )
            for parts in terms
        ]
        ends = (layout.intercept + np.cumsum(widths)).tolist()
        recoded = replace(layout, terms=terms, names=("",) * ends[-1], ends=tuple(ends))
        synthetic_data = self._values, self._row_count
        return self._eliminate_aliased(
            np.linalg.lstsq(
                layout.build_matrix(*synthetic_data), recoded.build_matrix(*synthetic_data)
            )[0]
        )

    def _eliminate_aliased(self, matrix: np.ndarray) -> Matrix:
        """Express the rows of aliased columns in the retained ones, and zero rounding error."""
        if (aliasing := self._encoder.aliasing) is not None:
            matrix = matrix[aliasing.kept] + aliasing.coefficients @ matrix[aliasing.dropped]
        return np.where(np.abs(matrix) < CLEANUP_THRESHOLD, 0.0, matrix)


def _compute_cell_indices(encoder: Encoder, parts: tuple[Part, ...]) -> Indices:
    """Return a variables × cells array of each variable's level or column index in a term."""
    shape = [encoder.variables[part.variable].width for part in parts]
    return np.array(np.unravel_index(np.arange(math.prod(shape)), shape, order="F"))


def _has_contrasts(coding: Matrix | None) -> TypeGuard[Matrix]:
    """Return whether `coding` is a contrast matrix, with fewer columns than levels."""
    return coding is not None and coding.shape[1] < len(coding)
