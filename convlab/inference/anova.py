"""Type II and type III tests of the fixed-effects terms, as SAS defines them."""

import numpy as np
import pandas as pd

from convlab.arrays import Matrix
from convlab.formula.encoder import Encoder, FixedTerm
from convlab.formula.rank import find_independent_columns
from convlab.inference.cells import CLEANUP_THRESHOLD, CellCoding
from convlab.inference.distributions import check_choice
from convlab.inference.lookup import get_encoder
from convlab.inference.wald import FTest, WaldInference

_BASIS_FUNCTIONS = ("poly", "bs", "ns", "scale")
"""Functions with an arbitrary origin. Type II containment treats them as factors, like lmerTest."""
_RANK_TOLERANCE = 1e-9
"""Singular values below this are rounding error. The coding matrices have entries of order 1."""
_CONTRAST_THRESHOLD = 1e-10
"""Smaller entries are set to 0, so that rounding error is not taken for an independent column."""
_SEPARATED_PRECISION = 1e-6
"""The relative 1/SE that stands for zero along a separating direction. Its square is negligible."""


def build_anova_table(wald: WaldInference, test_type: int) -> pd.DataFrame:
    """Return an F test of type `test_type`, 2 or 3, for each fixed-effects term."""
    check_choice("type", test_type, (2, 3))
    encoder = get_encoder(wald.estimate.model.design)
    terms = [term for term in encoder.fixed_terms if term.variables]
    index, tests = pd.Index([term.name for term in terms], name="term"), []
    cells, information_factor = CellCoding(encoder), None
    if terms and test_type == 2:
        information_factor = _compute_information_factor(wald)
    for term_index, term in enumerate(terms):
        functions = _BASIS_FUNCTIONS if test_type == 2 else ()
        containing_terms = [
            k for k, other in enumerate(terms) if _contains_term(encoder, other, term, functions)
        ]
        loadings = cells.to_sum_coding[list(term.columns)]
        if not containing_terms and np.count_nonzero(loadings) == len(loadings) == 1:
            # The term is one coefficient that is invariant to recoding: test that it is 0.
            hypothesis = np.eye(1, len(cells.to_sum_coding), term.columns[0])
        elif information_factor is None:
            hypothesis = _build_type_3_hypothesis(cells, term_index, containing_terms)
        else:
            hypothesis = _build_type_2_hypothesis(
                cells, term_index, containing_terms, information_factor
            )
        tests.append(wald.compute_f_test(hypothesis))
    return pd.DataFrame(tests, index, FTest._fields)


def _contains_term(
    encoder: Encoder, outer: FixedTerm, inner: FixedTerm, functions: tuple[str, ...] = ()
) -> bool:
    """Return whether `outer` is `inner` crossed with further factors or calls of `functions`."""
    extra_names = set(outer.variables) - set(inner.variables)
    extra_variables = (encoder.variables[name] for name in extra_names)
    are_factors = all(
        variable.levels is not None or variable.node.function in functions
        for variable in extra_variables
    )
    return are_factors and set(inner.variables) < set(outer.variables)


def _compute_information_factor(wald: WaldInference) -> Matrix:
    """Return R such that R'R is the metric in which type II hypotheses are orthogonalized.

    That is X'X in a Gaussian model, as in lmerTest, and otherwise the information matrix of β.
    """
    model = wald.estimate.model
    design, forward = model.design, model.likelihood.fixed_basis.forward
    if model.family.is_linear:
        return find_independent_columns(design.fixed, design.frequencies, tolerance=0.0)[1]
    # The complete QR factor of the separating directions ends with the estimable ones.
    separating = wald.limit.directions if wald.limit else np.empty((len(forward), 0))
    estimable = np.linalg.qr(separating, mode="complete")[0][:, separating.shape[1] :].T @ forward
    eigenvalues, eigenvectors = np.linalg.eigh(wald.compute_covariance(estimable))
    factor = (eigenvectors / np.sqrt(np.abs(eigenvalues))).T @ estimable
    scale = _SEPARATED_PRECISION / np.sqrt(np.abs(eigenvalues).max())
    return np.vstack([factor, scale * separating.T @ forward])


def _build_type_2_hypothesis(
    cells: CellCoding, term_index: int, containing_terms: list[int], information_factor: Matrix
) -> Matrix:
    """Return the hypothesis matrix of a term, adjusted for all terms that do not contain it.

    The columns are ordered as other terms, this term, then `containing_terms`. The hypothesis is
    this term's rows of the R factor of their QR decomposition, mapped back to the fitted coding.
    """
    column_terms, is_tested = cells.column_terms, cells.is_tested_column
    is_term = is_tested & (column_terms == term_index)
    is_containing = is_tested & np.isin(column_terms, containing_terms)
    adjusted_for = cells.to_sum_coding[:, is_tested & ~is_term & ~is_containing]
    original = cells.to_original_coding
    columns = np.hstack([adjusted_for, original[:, is_term], original[:, is_containing]])
    independent = find_independent_columns(columns)[0]
    term_columns = adjusted_for.shape[1] + np.arange(is_term.sum())
    row_indices = np.flatnonzero(np.isin(independent, term_columns))
    recoded = columns[:, independent]
    if containing_terms:
        r_factor = np.linalg.qr(information_factor @ recoded)[1]
    else:
        r_factor = np.eye(len(information_factor))
    hypothesis = r_factor[row_indices] / r_factor[row_indices, row_indices][:, None]
    return np.linalg.solve(recoded.T, hypothesis.T).T


def _build_type_3_hypothesis(
    cells: CellCoding, term_index: int, containing_terms: list[int]
) -> Matrix:
    """Return the type III hypothesis matrix of a term, which is invariant to the contrasts.

    In the model with an indicator for every cell, it spans the estimable functions of the term and
    `containing_terms` that are orthogonal to those of `containing_terms` alone. Without empty cells
    these compare unweighted marginal means.
    """
    indicators = cells.to_indicator_coding
    is_unrelated_column = ~np.isin(cells.column_terms, [term_index, *containing_terms])
    is_containing_cell = np.isin(cells.cell_terms, containing_terms)
    estimable = _compute_left_null_space(cells.to_sum_coding[:, is_unrelated_column])
    higher_order = _compute_left_null_space(indicators[:, ~is_containing_cell])
    inner_products = estimable @ indicators @ (higher_order @ indicators).T
    hypothesis = _compute_left_null_space(inner_products) @ estimable
    # The degrees of freedom depend on the basis: take differences from the first level.
    is_term_cell = (cells.cell_terms == term_index) & cells.is_treatment_cell
    level_contrasts = hypothesis @ indicators[:, is_term_cell]
    level_contrasts[np.abs(level_contrasts) < _CONTRAST_THRESHOLD] = 0
    rank = len(hypothesis)
    if rank and len(independent := find_independent_columns(level_contrasts, None)[0]) == rank:
        hypothesis[:] = np.linalg.solve(level_contrasts[:, independent], hypothesis)
    return np.where(np.abs(hypothesis) < CLEANUP_THRESHOLD, 0.0, hypothesis)


def _compute_left_null_space(matrix: Matrix) -> Matrix:
    """Return orthonormal rows that span the left null space of `matrix`."""
    if matrix.size == 0 or np.abs(matrix).max() < _RANK_TOLERANCE:
        return np.eye(len(matrix))
    left_vectors, singular_values, _ = np.linalg.svd(
        matrix, full_matrices=len(matrix) > matrix.shape[1]
    )
    return left_vectors.T[(singular_values > _RANK_TOLERANCE * singular_values[0]).sum() :]
