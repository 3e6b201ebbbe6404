"""The prediction error variance of linear predictors that include fitted random effects."""

from collections.abc import Mapping
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse

from convlab.arrays import Indices, Matrix, Vector
from convlab.linalg.design_pattern import Grouping
from convlab.linalg.iterative.row_variances import estimate_row_variances
from convlab.linalg.iterative.solver import IterativeFactorization, IterativeSolver
from convlab.models.estimate import Estimate
from convlab.models.likelihood.residual.effects import compute_effect_covariance, regress_effects
from convlab.models.likelihood.residual.likelihood import ResidualEvaluation
from convlab.models.likelihood.row_vectors import project_on_effects, transpose_matrix
from convlab.optimizers.batch import split_range

_CHUNK_ELEMENT_COUNT = 2_000_000
"""Limits the right-hand sides that are solved together to 16 MB."""


class EffectRows(NamedTuple):
    """The part of each row's z that belongs to one `grouping`."""

    grouping: Grouping
    values: Matrix
    """Whitened coefficients × rows, for all groupings."""
    codes: Indices


class PredictionError:
    """var(x'β̂ + z'b̂ − x'β − z'b) = z'Pz + a' cov(β) a, with the variance parameters known.

    P = ΛC⁻¹Λ' is the conditional covariance of the random effects given β, and a = x − X'WZPz is
    the derivative of the prediction in β, allowing for the change in b̂. W is the observed or the
    expected information, as in the model's determinant. The methods take z as whitened `values`,
    coefficients × rows, and the level `codes` of each grouping, which are None for the fitted rows.
    """

    def __init__(self, estimate: Estimate) -> None:
        likelihood, eta = estimate.model.likelihood, estimate.linear_predictor
        self.symbolic, values = likelihood.random.symbolic, likelihood.random.compute_values()
        family, arguments = likelihood.family, (eta, likelihood.observations, estimate.dispersion)
        if estimate.model.information == "expected":
            weights = family.compute_expected_information(*arguments).information
        else:
            weights = family.expand_log_likelihood(*arguments).information
        factor = estimate.sigma * likelihood.random.build_whitened_factor(estimate.theta_values)
        products = self.symbolic.compute_cross_products(values, weights[None])
        self.factorization = likelihood.random.solver.factorize(products, factor[None])
        self._solver, self._values, self._weights = likelihood.random.solver, values, weights
        weighted_fixed = transpose_matrix(likelihood.design.fixed) * weights[None, None]
        projections = project_on_effects(self.symbolic, values, weighted_fixed)[0]
        self._effects_per_fixef = self._multiply_by_covariance(projections)

    def _multiply_by_covariance(self, vectors: Matrix) -> Matrix:
        """Return the product of P with each row of `vectors`."""
        return self.factorization.solve(vectors[None]).effects[0]

    @cached_property
    def _selected_inverse(self) -> Matrix:
        return self.factorization.compute_conditional_covariance()[1]

    def compute_adjusted_fixed(
        self, fixed: Matrix, values: Matrix, codes: Mapping[Grouping, Indices] | None
    ) -> Matrix:
        """Return a = x − X'WZPz for each row x of `fixed`."""
        adjusted = np.array(fixed)
        for grouping in self.symbolic.groupings:
            levels = grouping.codes if codes is None else codes[grouping]
            for k, value in enumerate(values[grouping.coefficients]):
                adjusted -= (
                    grouping.view_by_level(self._effects_per_fixef)[:, levels, k] * value
                ).T
        return adjusted

    def compute_effect_variances(
        self, values: Matrix, codes: Mapping[Grouping, Indices] | None
    ) -> Vector:
        """Return z'Pz for each row.

        New rows may combine levels that do not co-occur in the fitted data. Their blocks of P are
        not in the selected inverse, so they are computed by solves.
        """
        symbolic = self.symbolic
        if codes is None and isinstance(self.factorization, IterativeFactorization):
            return estimate_row_variances(self.factorization, values)
        if codes is None:
            return symbolic.compute_quadratic_forms(values, self._selected_inverse)[0]
        if isinstance(self._solver, IterativeSolver):
            return self._estimate_effect_variances(self._solver.append_rows(codes), values)
        total = np.zeros(values.shape[1])
        blocks = symbolic.extract_level_blocks(self._selected_inverse)
        for grouping, level_covariances in zip(symbolic.groupings, blocks, strict=True):
            z = values[grouping.coefficients]
            total += np.einsum("ir,rij,jr->r", z, level_covariances[0, codes[grouping]], z)
        parts = [EffectRows(each, values, codes[each]) for each in symbolic.groupings]
        for first, second in combinations(parts, 2):
            total += 2 * self.compute_cross_covariances(first, second)
        return total

    def _estimate_effect_variances(self, solver: IterativeSolver, values: Matrix) -> Vector:
        """Return z'Pz for the rows that `solver` appends to the fitted ones.

        With zero weights they leave C unchanged, but add their blocks of P to the estimated ones.
        That costs one evaluation, where solves would cost one for every few levels.
        """
        pattern, all_values = solver.symbolic, np.hstack([self._values, values])
        weights = np.pad(self._weights, (0, values.shape[1]))
        products = pattern.compute_cross_products(all_values, weights[None])
        factorization = solver.factorize(products, self.factorization.covariance_factor)
        return estimate_row_variances(factorization, all_values, len(self._weights))

    def compute_cross_covariances(self, first: EffectRows, second: EffectRows) -> Vector:
        """Return z₁'P₁₂z₂ for each row, where P₁₂ is the block of P between two groupings."""
        left, right = (each.values[each.grouping.coefficients] for each in (first, second))
        total, is_nonzero = np.zeros(left.shape[1]), left.any(axis=0) & right.any(axis=0)
        levels, size = np.unique(second.codes[is_nonzero]), len(right)
        chunk_size = max(_CHUNK_ELEMENT_COUNT // (size * self.symbolic.column_count), 1)
        for start in range(0, len(levels), chunk_size):
            chunk = levels[start : start + chunk_size]
            unit_vectors = np.zeros((len(chunk), size, self.symbolic.column_count))
            second.grouping.view_by_level(unit_vectors)[np.arange(len(chunk)), :, chunk] = np.eye(
                size
            )
            right_hand_sides = unit_vectors.reshape(-1, self.symbolic.column_count)
            columns = self._multiply_by_covariance(right_hand_sides).reshape(unit_vectors.shape)
            rows = np.flatnonzero(np.isin(second.codes, chunk))
            chunk_indices = np.searchsorted(chunk, second.codes[rows])
            blocks = first.grouping.view_by_level(columns)[chunk_indices, :, first.codes[rows]]
            total[rows] = np.einsum("ir,rij,jr->r", right[:, rows], blocks, left[:, rows])
        return total


class ResidualPredictionError:
    """The same variance in a model with a residual covariance, from the sparse matrix P."""

    def __init__(self, estimate: Estimate) -> None:
        evaluation = estimate.evaluation
        assert isinstance(evaluation, ResidualEvaluation)
        self._effects_per_fixef = regress_effects(evaluation, estimate.model.design.fixed.T)
        self._covariance = estimate.dispersion * compute_effect_covariance(evaluation)

    def compute_adjusted_fixed(self, fixed: Matrix, random: sparse.csr_array) -> Matrix:
        """Return a = x − X'V⁻¹ZΣz for each row x of `fixed` and z of `random`."""
        return fixed - random @ self._effects_per_fixef.T

    def compute_effect_variances(self, random: sparse.csr_array) -> Vector:
        """Return z'Pz for each row z of `random`."""
        longest = int(np.diff(self._covariance.indptr).max())
        chunks = split_range(random.shape[0], max(_CHUNK_ELEMENT_COUNT // longest, 1))
        parts = [((random[each] @ self._covariance) * random[each]).sum(axis=1) for each in chunks]
        return np.concatenate([np.empty(0), *parts])
