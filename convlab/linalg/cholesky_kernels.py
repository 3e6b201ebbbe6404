"""Entry points for the factorization, the triangular solves and the selected inverse.

Each loops over the members of a batch. Factorization and forward substitution visit the leaves
(`block_diagonal`) and then the fronts (`multifrontal`); backward substitution and inversion go in
the opposite order. `layout` is None if C is block diagonal, and numba then compiles no code for
fronts. `grouping_table` is described in `design_kernels`. `covariance_factors` holds each member's
Λ, and the pivot of column i is R_ii². If C is block diagonal, `leaves` may be any range of leaves,
to which all outputs are then restricted. Otherwise it is all of them, unless the kernel also takes
`fronts`. A caller can then divide both, provided that it keeps the order of leaves and fronts.
"""

import math

import numpy as np

from convlab.arrays import EPSILON, IndexRange, Indices, Matrix, Vector
from convlab.linalg import block_diagonal, multifrontal, off_diagonal_blocks
from convlab.linalg.indexing import unpack, view
from convlab.linalg.jit import jit_inline, jit_internal, jit_no_alloc
from convlab.linalg.layout import Layout
from convlab.linalg.precision import is_extended
from convlab.linalg.vector_ops import clear, compute_sum, set_multiple

_OPERATIONS_PER_PIVOT = 10
"""An allowance for the number of rounding errors that accumulate in one pivot."""
_MIN_MEASURED_PIVOT = 500.0
"""Up to this largest pivot the relative error is at most 1e-12, and needs no sharper estimate."""
_MAX_PIVOT_PRODUCT = 1e100
"""Pivots are multiplied up to this size, far from overflow, so that many share one logarithm."""


@jit_inline
def _view_leaf_blocks(grouping_table: Indices, panels: Vector) -> np.ndarray:
    """Return the leaves' diagonal blocks in `panels`, as size × size × leaves."""
    _, size, _, leaf_count = unpack(grouping_table[0], 4)
    return view(panels, 0, (size, size, leaf_count))


@jit_internal
def _transpose_into_workspace(covariance_factor: Matrix, workspace: Vector) -> Matrix:
    """Return the transpose of `covariance_factor`, stored at the end of `workspace`."""
    transposed = view(workspace, len(workspace) - covariance_factor.size, covariance_factor.shape)
    for i in range(len(covariance_factor)):
        for j in range(len(covariance_factor)):
            transposed[i, j] = covariance_factor[j, i]
    return transposed


@jit_internal
def _summarize_pivots(pivot_minus_one: Vector) -> tuple[float, float]:
    """Return log |C| and the largest R_ii², or NaN and infinity if a pivot is not positive."""
    log_determinant, product, largest = 0.0, 1.0, 1.0
    for i in range(len(pivot_minus_one)):
        pivot = 1 + pivot_minus_one[i]
        if not pivot > 0:
            return np.nan, np.inf
        largest = pivot if pivot > largest else largest
        product *= pivot
        if not 1 / _MAX_PIVOT_PRODUCT < product < _MAX_PIVOT_PRODUCT:
            log_determinant, product = log_determinant + math.log(product), 1.0
    return log_determinant + math.log(product), largest


@jit_internal
def _measure_block_cancellation(
    leaves: IndexRange, blocks: np.ndarray, covariance_factor: Matrix, pivot_minus_one: Vector
) -> float:
    """Return the largest ratio of the terms that sum to a pivot to that pivot.

    C is block diagonal, with the block Λ'AΛ + I for each A in `blocks`. The terms of pivot i are at
    most 1 + size × Σ_j Λ_ji² |A_jj| in total, by the Cauchy–Schwarz inequality.
    """
    size, _, leaf_count = blocks.shape
    largest = 1.0
    for i in range(size):
        for leaf in range(leaves[0], leaves[1]):
            magnitude = 0.0
            for j in range(size):
                magnitude += (
                    covariance_factor[j, i] * covariance_factor[j, i] * abs(blocks[j, j, leaf].real)
                )
            magnitude, pivot = 1 + size * magnitude, 1 + pivot_minus_one[i * leaf_count + leaf]
            if magnitude > largest * pivot:
                largest = magnitude / pivot
    return largest


@jit_no_alloc
def factorize(
    layout: Layout | None,
    grouping_table: Indices,
    leaves: IndexRange,
    fronts: IndexRange,
    cross_products: Matrix,
    covariance_factors: np.ndarray,
    workspace: Vector,
    panels: Matrix,
    pivot_minus_one: Matrix,
    log_determinant: Vector,
    relative_error: Vector,
) -> None:
    """Write the fields of `CholeskyFactor` to the last four arguments.

    The relative error is the working precision times the cancellation in a pivot. With several
    grouping factors, elimination subtracts terms as large as the largest pivot to leave pivots as
    small as 1. With one factor, the cancellation is measured within each block. The error is at
    least that of rounding the result to double precision.
    """
    for member in range(len(panels)):
        products, covariance_factor = (
            cross_products[member % len(cross_products)],
            covariance_factors[member],
        )
        cholesky, pivots = panels[member], pivot_minus_one[member]
        leaf_cholesky = _view_leaf_blocks(grouping_table, cholesky)
        block_diagonal.factorize(
            leaves, products, covariance_factor, leaf_cholesky, pivots, workspace
        )
        (size, _, leaf_count), total, largest_pivot = leaf_cholesky.shape, 0.0, 1.0
        if layout is not None:
            off_diagonal_blocks.compute_panels(
                layout, leaves, products, covariance_factor, leaf_cholesky, cholesky
            )
            multifrontal.factorize(
                layout, fronts, size, products, covariance_factor, cholesky, pivots, workspace
            )
            start, stop = layout.pivot_offsets[fronts[0]], layout.pivot_offsets[fronts[1]]
            total, largest_pivot = _summarize_pivots(pivots[start:stop])
        for i in range(size):
            offset = i * leaf_count
            term, largest = _summarize_pivots(pivots[offset + leaves[0] : offset + leaves[1]])
            total, largest_pivot = total + term, max(largest_pivot, largest)
        log_determinant[member] = total
        cancellation = largest_pivot
        if layout is None and _MIN_MEASURED_PIVOT < largest_pivot < np.inf:
            blocks = _view_leaf_blocks(grouping_table, products)
            cancellation = _measure_block_cancellation(leaves, blocks, covariance_factor, pivots)
        if is_extended(panels):
            # The error is ε² × `cancellation`, plus ε for rounding the result to a double.
            cancellation = 1 + EPSILON * cancellation
        relative_error[member] = _OPERATIONS_PER_PIVOT * EPSILON * cancellation


@jit_no_alloc
def substitute_forward(
    layout: Layout | None,
    grouping_table: Indices,
    leaves: IndexRange,
    covariance_factors: np.ndarray,
    panels: Matrix,
    projections: np.ndarray,
    shifts: np.ndarray,
    workspace: Vector,
    z: np.ndarray,
    unshifted: np.ndarray,
) -> None:
    """Write z = R⁻ᵀ(Λ'g + c) and `unshifted` = R_ii z_i − c_i.

    `projections` is g and `shifts` is c. `shifts` and `unshifted` are ignored if they are empty.
    """
    for member in range(len(z)):
        covariance_factor, cholesky = (
            covariance_factors[member % len(covariance_factors)],
            panels[member % len(panels)],
        )
        g, c = projections[member % len(projections)], shifts[member % len(shifts)]
        out, out_unshifted = z[member], unshifted[member % len(unshifted)]
        leaf_cholesky = _view_leaf_blocks(grouping_table, cholesky)
        block_diagonal.substitute_forward(
            leaves, leaf_cholesky, covariance_factor, g, c, out, out_unshifted
        )
        if layout is not None:
            multifrontal.substitute_forward(
                layout,
                len(leaf_cholesky),
                covariance_factor,
                cholesky,
                g,
                c,
                out,
                out_unshifted,
                workspace,
            )


@jit_no_alloc
def substitute_backward(
    layout: Layout | None,
    grouping_table: Indices,
    leaves: IndexRange,
    covariance_factors: np.ndarray,
    panels: Matrix,
    workspace: Vector,
    vectors: np.ndarray,
) -> None:
    """Overwrite each z in `vectors` with u = R⁻¹z."""
    for member in range(len(vectors)):
        cholesky, z = panels[member % len(panels)], vectors[member]
        leaf_cholesky = _view_leaf_blocks(grouping_table, cholesky)
        if layout is not None:
            transposed = _transpose_into_workspace(
                covariance_factors[member % len(covariance_factors)], workspace
            )
            effects = view(workspace, len(transposed), z.shape[1])
            multifrontal.substitute_backward(
                layout, len(leaf_cholesky), transposed, cholesky, z, effects, workspace
            )
        block_diagonal.substitute_backward(leaves, leaf_cholesky, z)


@jit_no_alloc
def prepare_complement_terms(
    front_columns: Indices,
    pivot_minus_one: Matrix,
    vectors: np.ndarray,
    unshifted: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
) -> None:
    """Write the factors of `CholeskyFactor.compute_complement_products`, in elimination order.

    For c in `vectors`, t in `unshifted` and e in `pivot_minus_one`: `left` = c / R_ii,
    `right` = (ce − t) / R_ii, and t is divided by R_ii in place.
    """
    first_front_column = left.shape[2] - len(front_columns)
    for member in range(len(left)):
        e, c = pivot_minus_one[member % len(pivot_minus_one)], vectors[member % len(vectors)]
        t, scaled, difference = unshifted[member], left[member], right[member]
        for i in range(len(e)):
            reciprocal = 1 / math.sqrt(1 + e[i])
            column = i if i < first_front_column else front_columns[i - first_front_column]
            for vector in range(len(c)):
                scaled[vector, i] = c[vector, column] * reciprocal
                t[vector, i] *= reciprocal
                difference[vector, i] = scaled[vector, i] * e[i] - t[vector, i]


@jit_no_alloc
def invert(
    layout: Layout | None,
    grouping_table: Indices,
    leaves: IndexRange,
    fronts: IndexRange,
    covariance_factors: np.ndarray,
    panels: Matrix,
    pivot_minus_one: Matrix,
    workspace: Vector,
    trace_terms: np.ndarray,
    leaf_blocks: Matrix,
    inverses: Matrix,
    stores_covariance: bool,
) -> None:
    """Add the diagonal blocks of I − C⁻¹ to `trace_terms`, and write the leaves' to `leaf_blocks`.

    If `stores_covariance`, `inverses` has the shape of `panels` and receives the input of
    `complete_covariance`. Otherwise it has rows of length `inverse_workspace_size`, and must be the
    same array as `leaf_blocks`.
    """
    for member in range(len(panels)):
        cholesky, pivots, trace_term = panels[member], pivot_minus_one[member], trace_terms[member]
        inverse = inverses[member % len(inverses)]
        blocks = _view_leaf_blocks(grouping_table, leaf_blocks[member % len(leaf_blocks)])
        corrections = _view_leaf_blocks(grouping_table, inverse)
        if layout is not None:
            transposed = _transpose_into_workspace(covariance_factors[member], workspace)
            multifrontal.invert(
                layout,
                fronts,
                transposed,
                cholesky,
                pivots,
                trace_term,
                corrections,
                inverse,
                workspace,
                stores_covariance,
            )
        # `inverse` now starts with each leaf's U S_rr U', which is zero without fronts. The next
        # kernel overwrites that with I − C⁻¹, so it gets a copy if `complete_covariance` follows.
        start, stop = leaves
        for i in range(len(blocks)):
            for j in range(len(blocks)):
                if layout is None:
                    clear(corrections[i, j, start:stop])
                if stores_covariance:
                    set_multiple(blocks[i, j, start:stop], 1.0, corrections[i, j, start:])
        block_diagonal.compute_complement_blocks(
            leaves, _view_leaf_blocks(grouping_table, cholesky), pivots, blocks
        )
        for i in range(len(blocks)):
            for j in range(len(blocks)):
                trace_term[i, j] += compute_sum(blocks[i, j, start:stop])


@jit_no_alloc
def complete_covariance(
    layout: Layout | None,
    grouping_table: Indices,
    leaves: IndexRange,
    covariance_factors: np.ndarray,
    panels: Matrix,
    workspace: Vector,
    inverses: Matrix,
) -> None:
    """Convert the leaves' rows of `inverses`, as `invert` wrote them, to those of ΛC⁻¹Λ'."""
    for member in range(len(panels)):
        covariance_factor, inverse = covariance_factors[member], inverses[member]
        leaf_cholesky = _view_leaf_blocks(grouping_table, panels[member])
        blocks = _view_leaf_blocks(grouping_table, inverse)
        block_diagonal.compute_covariance_blocks(
            leaves, leaf_cholesky, covariance_factor, blocks, workspace
        )
        if layout is not None:
            off_diagonal_blocks.compute_covariance_panels(
                layout, covariance_factor, leaf_cholesky, inverse, workspace
            )
