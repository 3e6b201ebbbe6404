"""The conditional covariance of the random effects, given the data and the fixed effects.

It is P = Σ − ΣZ'V⁻¹ZΣ. Effects that no chain of rows and subjects connects are independent, so one
solve gives a column of P for every connected component at once.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from convlab.arrays import Indices, Matrix
from convlab.formula.limits import check_size
from convlab.models.likelihood.residual.likelihood import ResidualEvaluation
from convlab.models.likelihood.row_vectors import build_sparse_design
from convlab.optimizers.batch import split_range

_CHUNK_VALUES = 2_000_000
"""Limits the vectors that are solved together to 16 MB."""


def rank_within_groups(codes: Indices) -> Indices:
    """Return each entry's position among those with the same value of `codes`."""
    order, ranks = np.argsort(codes, kind="stable"), np.empty(len(codes), np.intp)
    ranks[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return ranks


def regress_effects(evaluation: ResidualEvaluation, vectors: Matrix) -> Matrix:
    """Return ΣZ'V⁻¹ times each row of `vectors`, for a batch of one."""
    return evaluation.convert_to_effects(evaluation.solve(vectors[None]))[0]


def compute_effect_covariance(evaluation: ResidualEvaluation) -> sparse.csr_array:
    """Return P for the whitened effects, relative to σ², for a batch of one."""
    random, factor = evaluation.likelihood.random, evaluation.point.factor
    symbolic, values = random.symbolic, random.compute_values()
    components = _label_components(
        evaluation, build_sparse_design(symbolic.groupings, 1 + 0 * values)
    )
    ranks = rank_within_groups(components)
    check_size("The covariance of the random effects", len(ranks), int(ranks.max()) + 1)
    columns = np.empty((ranks.max() + 1, len(ranks)))
    for chunk in split_range(len(columns), max(_CHUNK_VALUES // symbolic.row_count, 1)):
        indicators = (ranks == chunk[:, None]).astype(float)
        prior = symbolic.apply_factor(factor @ factor.mT, indicators[None])[0]
        vectors = symbolic.add_effects(values, prior, np.zeros((len(chunk), symbolic.row_count)))
        columns[chunk] = prior - regress_effects(evaluation, vectors)
    membership = sparse.csr_array((np.ones(len(ranks)), (np.arange(len(ranks)), components)))
    rows, others = (membership @ membership.T).nonzero()
    entries = columns[ranks[others], rows] / evaluation.parameters[0, 0] ** 2
    return sparse.csr_array((entries, (rows, others)))


def _label_components(evaluation: ResidualEvaluation, pattern: sparse.csr_array) -> Indices:
    """Return the connected component of each effect, given the `pattern` of Z."""
    structure, row_count = evaluation.likelihood.structure, pattern.shape[0]
    if structure.is_correlated:
        subjects = (structure.term.group_codes, np.arange(row_count))
        pattern = sparse.csr_array((np.ones(row_count), subjects)) @ pattern
    graph = sparse.block_array([[None, pattern.T], [pattern, None]])
    return connected_components(graph, directed=False)[1][: pattern.shape[1]]
