"""Hierarchical centring: group coefficients written as βⱼ = Wⱼγ + bⱼ (Gelfand and others, 1995)."""

from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Matrix, Vector
from convlab.formula.design import Design
from convlab.linalg.design_pattern import Grouping
from convlab.models.likelihood.random_effects import RandomEffects

_PROPORTIONALITY_TOLERANCE = 1e-9
"""Relative error up to which two columns are proportional: it allows for rounding only."""


class GroupLevelPredictor(NamedTuple):
    """A column of X that is a random-effects column times a value for each level."""

    fixed_index: int
    grouping: Grouping
    coefficient_index: int
    """The index of the random-effects column among those of `grouping`."""
    values: Vector

    @property
    def psi_index(self) -> int:
        """The index of the random-effects column among the rows of Ψ."""
        return self.grouping.coefficients.start + self.coefficient_index

    @property
    def z_columns(self) -> slice:
        start = self.grouping.columns.start + self.coefficient_index * self.grouping.level_count
        return slice(start, start + self.grouping.level_count)


class HierarchicalCentring:
    """The group-level design matrices Wⱼ of every grouping factor, in the units of the data."""

    def __init__(self, design: Design, random: RandomEffects) -> None:
        self._shape = len(design.fixed_names), random.symbolic.column_count
        self._coefficient_count = len(random.whitening)
        self.predictors: list[GroupLevelPredictor] = []
        for grouping in random.symbolic.groupings:
            terms = [term for term in design.terms if term.group == grouping.name]
            names = [name for term in terms for name in term.columns]
            columns = [column for term in terms for column in term.values.T]
            for index, name in enumerate(design.fixed_names):
                # The random-effects column with the same name is tried first.
                for k in sorted(range(len(names)), key=lambda k: names[k] != name):
                    values = _find_multipliers(
                        np.asarray(design.fixed[:, [index]])[:, 0], columns[k], grouping.codes
                    )
                    if values is not None:
                        self.predictors.append(GroupLevelPredictor(index, grouping, k, values))
                        break

    def compute_coefficients(self, fixef: Matrix, ranef: Matrix) -> Matrix:
        """Return Wⱼγ + bⱼ from γ = `fixef` and b = `ranef`, along the last axis."""
        coefficients = ranef.copy()
        for predictor in self.predictors:
            gamma = fixef[..., predictor.fixed_index, None]
            coefficients[..., predictor.z_columns] += gamma * predictor.values
        return coefficients

    def count_predictors(self) -> Indices:
        """Return the number of columns of Wⱼ that predict each coefficient, in the order of Ψ."""
        indices = [predictor.psi_index for predictor in self.predictors]
        return np.bincount(np.array(indices, dtype=int), minlength=self._coefficient_count)

    def build_matrix(self, variances: Vector) -> Matrix:
        """Return H, as fixed effects × columns of Z, such that b + H'γ is centred.

        A fixed effect can be centred in one grouping factor only. It is assigned to the factor
        that contributes most to its sampling variance, since that one would slow the sweeps most.
        `variances` is the diagonal of Ψ.
        """

        def compute_sampling_variance(predictor: GroupLevelPredictor) -> float:
            return variances[predictor.psi_index] / (predictor.values @ predictor.values)

        ascending = sorted(self.predictors, key=compute_sampling_variance)
        matrix = np.zeros(self._shape)
        for predictor in {candidate.fixed_index: candidate for candidate in ascending}.values():
            matrix[predictor.fixed_index, predictor.z_columns] = predictor.values
        return matrix


def _find_multipliers(x_column: Vector, z_column: Vector, codes: Indices) -> Vector | None:
    """Return w such that `x_column` = w[`codes`] × `z_column`, or None if there is none."""
    if np.array_equal(x_column, z_column):
        return np.ones(codes.max() + 1)
    squares = np.bincount(codes, z_column * z_column)
    multipliers = np.bincount(codes, x_column * z_column) / np.where(squares > 0, squares, 1)
    is_proportional = np.allclose(
        multipliers[codes] * z_column, x_column, rtol=_PROPORTIONALITY_TOLERANCE, atol=0
    )
    return multipliers if is_proportional else None
