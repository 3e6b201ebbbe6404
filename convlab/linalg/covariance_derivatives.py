"""Kernels for second derivatives of a deviance with respect to the covariance Σ = ΛΛ'.

A direction is an entry (i, j) of the k × k covariance, given by the index arrays `rows` and
`columns` of length d. It stands for the change ΛDΛ' in Σ, with D = E_ij + E_ji. Other shapes are as
in `convlab.linalg.design_pattern`, and an argument with one member is broadcast.
"""

import numpy as np

from convlab.arrays import IndexRange, Indices, Matrix, Vector
from convlab.linalg.batch import get_batch_size, require_shape
from convlab.linalg.block_diagonal import TILE_SIZE, add_kronecker_products
from convlab.linalg.dense import compute_inner_products
from convlab.linalg.design_pattern import DesignPattern
from convlab.linalg.indexing import unpack, view
from convlab.linalg.jit import jit_no_alloc
from convlab.linalg.parallel import sum_over_rows
from convlab.linalg.vector_ops import add_multiple


def apply_directions(
    symbolic: DesignPattern, rows: Indices, columns: Indices, vectors: Matrix
) -> np.ndarray:
    """Multiply the coefficients of every level by E_ij + E_ji, for each direction (i, j).

    Parameters
    ----------
    symbolic
        The pattern of Z.
    rows, columns : (d,)
        i and j, which must be coefficients of the same grouping factor.
    vectors : (B, q)

    Returns
    -------
    (B, d, q)
    """
    vectors = require_shape(vectors, 2, symbolic.column_count)
    out = np.zeros((len(vectors), len(rows), symbolic.column_count))
    rows, columns = require_shape(rows, 1), require_shape(columns, 1, len(rows))
    _add_directions(symbolic.grouping_table, rows, columns, vectors, out)
    return out


def sum_kronecker_products(
    level_blocks: np.ndarray, vectors: np.ndarray, weights: Matrix
) -> np.ndarray:
    """Compute Σ_j vec(M_j) vec(B_j)', which holds the entries of Σ_j M_j ⊗ B_j.

    The sum is over the levels j of a single grouping factor, and B_j = Σ_x w_x u_xj u_xj' − M_j.

    Parameters
    ----------
    level_blocks : (B, k, k, levels)
        The symmetric blocks M_j of I − C⁻¹.
    vectors : (B, m, q)
        The vectors u_x.
    weights : (B, m)
        The weights w_x.

    Returns
    -------
    (B, k², k²)
    """
    level_blocks = require_shape(level_blocks, 4)
    _, size, _, level_count = level_blocks.shape
    vectors = require_shape(vectors, 3, size * level_count)
    weights = require_shape(weights, 2, vectors.shape[1])
    shape = get_batch_size(level_blocks, vectors, weights), size * size, size * size

    def sum_levels(levels: slice) -> np.ndarray:
        sums, bounds = np.zeros(shape), (levels.start, levels.stop)
        _add_kronecker_products(bounds, level_blocks, vectors, weights, np.empty(TILE_SIZE), sums)
        return sums

    return sum_over_rows(sum_levels, level_count, width=size * size)


def compute_one_factor_hessian(
    rows: Indices,
    columns: Indices,
    level_blocks: np.ndarray,
    vectors: np.ndarray,
    weights: Matrix,
    scales: Matrix,
) -> np.ndarray:
    """Compute the closed-form Hessian of a profiled Gaussian deviance with one grouping factor.

    Let D = (E_ij + E_ji) / (s_i s_j) for one direction, F the same for another, and
    ⟨x, y⟩_D = Σ_j u_xj' D u_yj. With M_j and B_j as in `sum_kronecker_products`, the entry is

        Σ_j tr(M_j D B_j F) − Σ_y w_y (⟨y, y⟩_D ⟨y, y⟩_F / 2 + Σ_{x<y} ⟨x, y⟩_D ⟨x, y⟩_F).

    Parameters
    ----------
    rows, columns : (d,)
        The directions (i, j).
    level_blocks : (B, k, k, levels)
        The blocks M_j of I − C⁻¹.
    vectors : (B, m, q)
        The spherical effects u_x of each fixed-effect column and, last, of the residual, after
        those columns are made orthonormal in the inner product V⁻¹.
    weights : (B, m)
        For the fixed-effect columns, 2 under REML and 0 under maximum likelihood. For the
        residual, twice the degrees of freedom.
    scales : (B, k)
        The divisors s.

    Returns
    -------
    (B, d, d)
    """
    kronecker_sums = sum_kronecker_products(level_blocks, vectors, weights)
    _, size, _, level_count = level_blocks.shape
    by_coefficient = vectors.reshape(len(vectors), vectors.shape[1] * size, level_count)
    gram = compute_inner_products(by_coefficient, by_coefficient)
    hessian = np.zeros((get_batch_size(kronecker_sums, scales), len(rows), len(rows)))
    _assemble_hessian(
        require_shape(rows, 1),
        require_shape(columns, 1, len(rows)),
        kronecker_sums,
        gram,
        require_shape(weights, 2),
        require_shape(scales, 2, size),
        np.empty(len(rows)),
        hessian,
    )
    return hessian


@jit_no_alloc
def _add_directions(
    grouping_table: Indices, rows: Indices, columns: Indices, vectors: Matrix, out: np.ndarray
) -> None:
    for member in range(len(out)):
        for index in range(len(grouping_table)):
            start, size, column, level_count = unpack(grouping_table[index], 4)
            source = view(vectors[member], column, (size, level_count))
            for direction in range(len(rows)):
                i, j = rows[direction] - start, columns[direction] - start
                if 0 <= i < size and 0 <= j < size:
                    target = view(out[member, direction], column, (size, level_count))
                    add_multiple(target[i], 1.0, source[j])
                    add_multiple(target[j], 1.0, source[i])


@jit_no_alloc
def _add_kronecker_products(
    levels: IndexRange,
    level_blocks: np.ndarray,
    vectors: np.ndarray,
    weights: Matrix,
    workspace: Vector,
    out: np.ndarray,
) -> None:
    _, size, _, level_count = level_blocks.shape
    for member in range(len(out)):
        blocks = level_blocks[member % len(level_blocks)]
        u = view(vectors[member % len(vectors)], 0, (vectors.shape[1], size, level_count))
        add_kronecker_products(
            levels, blocks, u, weights[member % len(weights)], workspace, out[member]
        )


@jit_no_alloc
def _assemble_hessian(
    rows: Indices,
    columns: Indices,
    kronecker_sums: np.ndarray,
    grams: np.ndarray,
    all_weights: Matrix,
    all_scales: Matrix,
    forms: Vector,
    out: np.ndarray,
) -> None:
    """Evaluate the formula of `compute_one_factor_hessian`. `forms` is workspace for ⟨x, y⟩."""
    size = all_scales.shape[1]
    for member in range(len(out)):
        hessian, sums = out[member], kronecker_sums[member % len(kronecker_sums)]
        gram, weights = grams[member % len(grams)], all_weights[member % len(all_weights)]
        scales = all_scales[member % len(all_scales)]
        for y in range(len(weights)):
            if weights[y] == 0:
                continue
            for x in range(y + 1):
                weight = weights[y] if x < y else weights[y] / 2
                for a in range(len(rows)):
                    i, j = rows[a], columns[a]
                    forms[a] = gram[x * size + i, y * size + j] + gram[x * size + j, y * size + i]
                    for b in range(a + 1):
                        hessian[a, b] -= weight * forms[a] * forms[b]
        for a in range(len(rows)):
            for b in range(a + 1):
                i, j, k, m = rows[a], columns[a], rows[b], columns[b]
                trace = sums[m * size + i, j * size + k] + sums[k * size + i, j * size + m]
                trace += sums[m * size + j, i * size + k] + sums[k * size + j, i * size + m]
                divisor = scales[i] * scales[j] * scales[k] * scales[m]
                hessian[a, b] = hessian[b, a] = (hessian[a, b] + trace) / divisor
