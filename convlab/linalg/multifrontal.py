"""Traversals of the fronts for the factorization, the triangular solves and the selected inverse.

The package docstring gives the formulas. A front's frontal matrix is a dense square over its pivot
columns and boundary, in the workspace. `panels` holds R_pp and U in panel storage,
`covariance_factor` is Λ, and `leaf_size` is the coefficient count of a leaf. `fronts` is a range
of nodes that consists of whole trees.
"""

import numpy as np

from convlab.arrays import IndexRange, Indices, Matrix, Vector
from convlab.linalg import dense_panels, off_diagonal_blocks
from convlab.linalg.indexing import view
from convlab.linalg.jit import jit_inline, jit_internal
from convlab.linalg.layout import Layout, get_boundary_size, get_pivot_count, view_boundary
from convlab.linalg.precision import add_product, divide
from convlab.linalg.vector_ops import add_multiple, clear, dot, set_multiple, sparse_dot


@jit_inline
def _view_panel(layout: Layout, node: int, storage: Vector) -> Matrix:
    pivot_count = get_pivot_count(layout, node)
    width = pivot_count + get_boundary_size(layout, node)
    return view(storage, layout.panel_offsets[node], (pivot_count, width))


@jit_inline
def _view_frontal_matrix(layout: Layout, node: int, workspace: Vector) -> Matrix:
    width = get_pivot_count(layout, node) + get_boundary_size(layout, node)
    return view(workspace, layout.front_offsets[node - layout.leaf_count], (width, width))


@jit_inline
def _view_factor_blocks(layout: Layout, node: int) -> Indices:
    """Return the rows of `layout.factor_blocks` from the first pivot column of `node`."""
    first_front_column = layout.pivot_offsets[layout.leaf_count]
    return layout.factor_blocks[layout.pivot_offsets[node] - first_front_column :]


@jit_inline
def _view_child_leaves(layout: Layout, node: int) -> Indices:
    start = layout.leaf_offsets[node - layout.leaf_count]
    stop = layout.leaf_offsets[node - layout.leaf_count + 1]
    return view(layout.leaves_by_parent, start, stop - start)


@jit_internal
def _scale_vector(
    factor_blocks: Indices, covariance_factor: Matrix, vector: Vector, workspace: Vector
) -> None:
    """Overwrite `vector`, which holds the coefficients of consecutive levels, with Λ' times it."""
    start = 0
    while start < len(vector):
        offset, size = factor_blocks[start, 0], factor_blocks[start, 1]
        if size == 1:
            vector[start] = add_product(0.0, vector[start], covariance_factor[offset, offset])
        else:
            coefficients = vector[start:]
            for i in range(size):
                workspace[i] = coefficients[i]
            for i in range(size):
                total = add_product(0.0, workspace[0], covariance_factor[offset, offset + i])
                for j in range(1, size):
                    total = add_product(
                        total, workspace[j], covariance_factor[offset + j, offset + i]
                    )
                coefficients[i] = total
        start += size


@jit_internal
def _scale_panel(
    factor_blocks: Indices, covariance_factor: Matrix, panel: Matrix, workspace: Vector
) -> None:
    """Overwrite the upper trapezoid of `panel` = [F_pp F_pr] with [Λ'F_pp Λ  Λ'F_pr]."""
    (pivot_count, width), row = panel.shape, 0
    while row < pivot_count:
        offset, size = factor_blocks[row, 0], factor_blocks[row, 1]
        original = view(workspace, 0, (size, width - row))
        for i in range(size):
            for j in range(i):  # complete the level's symmetric diagonal block
                panel[row + i, row + j] = panel[row + j, row + i]
            set_multiple(original[i], 1.0, panel[row + i, row:])
        for i in range(size):
            set_multiple(panel[row + i, row:], covariance_factor[offset, offset + i], original[0])
            for j in range(1, size):
                add_multiple(
                    panel[row + i, row:], covariance_factor[offset + j, offset + i], original[j]
                )
        for i in range(row, row + size):
            _scale_vector(
                factor_blocks[row:], covariance_factor, panel[i, row:pivot_count], workspace
            )
        row += size


@jit_internal
def _clear_upper_triangle(front: Matrix) -> None:
    for row in range(len(front)):
        clear(front[row, row:])


@jit_internal
def factorize(
    layout: Layout,
    fronts: IndexRange,
    leaf_size: int,
    cross_products: Vector,
    covariance_factor: Matrix,
    panels: Vector,
    pivot_minus_one: Vector,
    workspace: Vector,
) -> None:
    """Write the part of `panels` and `pivot_minus_one` for `fronts`, given the leaves' part.

    A frontal matrix accumulates only the updates −U'U of the front's descendants.
    """
    for node in range(fronts[0], fronts[1]):
        # Assemble: the child fronts have added their updates already, and the leaves add theirs.
        front = _view_frontal_matrix(layout, node, workspace)
        if layout.first_child[node - layout.leaf_count] < 0:
            _clear_upper_triangle(front)
        leaves = _view_child_leaves(layout, node)
        off_diagonal_blocks.update_front(layout, leaves, leaf_size, panels, front, workspace)
        panel, source = _view_panel(layout, node, panels), _view_panel(layout, node, cross_products)
        pivot_count = len(panel)
        for i in range(pivot_count):
            if layout.is_dense:
                stored_update = off_diagonal_blocks.view_stored_update(layout, panels)
                set_multiple(stored_update[i, i:], 1.0, front[i, i:])
            set_multiple(panel[i, i:], 1.0, source[i, i:])
            add_multiple(panel[i, i:], 1.0, front[i, i:])

        # Eliminate the pivot columns.
        _scale_panel(_view_factor_blocks(layout, node), covariance_factor, panel, workspace)
        dense_panels.cholesky_in_place(panel, 1.0, pivot_minus_one[layout.pivot_offsets[node] :])

        # Extend-add the update matrix into the parent's frontal matrix.
        parent = layout.parent[node]
        if parent < 0:
            continue
        dense_panels.update_boundary(panel, front)
        parent_front = _view_frontal_matrix(layout, parent, workspace)
        if layout.first_child[parent - layout.leaf_count] == node:
            _clear_upper_triangle(parent_front)
        indices = view_boundary(layout, node, layout.relative_indices)
        for a in range(len(indices)):
            update = front[pivot_count + a, pivot_count + a :]
            row, columns = parent_front[indices[a]], indices[a:]
            for b in range(len(columns)):
                row[columns[b]] = add_product(row[columns[b]], update[b], 1.0)


@jit_internal
def invert(
    layout: Layout,
    fronts: IndexRange,
    transposed_factor: Matrix,
    panels: Vector,
    pivot_minus_one: Vector,
    trace_term: Matrix,
    corrections: np.ndarray,
    inverse: Vector,
    workspace: Vector,
    stores_covariance: bool,
) -> None:
    """Compute S = ΛC⁻¹Λ' in each frontal matrix, root first.

    Adds the fronts' diagonal blocks of I − C⁻¹ to `trace_term`, and writes each leaf's U S_rr U' to
    `corrections`. If `stores_covariance`, `inverse` receives the fronts' panels of S.
    """
    for node in range(fronts[1] - 1, fronts[0] - 1, -1):
        front = _view_frontal_matrix(layout, node, workspace)
        panel, parent = _view_panel(layout, node, panels), layout.parent[node]
        pivot_count, indices = len(panel), view_boundary(layout, node, layout.relative_indices)
        if parent >= 0:  # gather S_rr
            parent_front = _view_frontal_matrix(layout, parent, workspace)
            for a in range(len(indices)):
                source, target = parent_front[indices[a]], front[pivot_count + a, pivot_count:]
                for b in range(len(indices)):
                    target[b] = source[indices[b]]

        dense_panels.invert(panel, front, view(workspace, 0, (pivot_count, len(indices))))
        factor_blocks = _view_factor_blocks(layout, node)
        pivots = pivot_minus_one[layout.pivot_offsets[node] :]
        _add_complement_blocks(factor_blocks, panel, front, pivots, trace_term)
        _scale_panel(factor_blocks, transposed_factor, front[:pivot_count], workspace)
        dense_panels.symmetrize(front, pivot_count)

        if stores_covariance:
            target = view(inverse, layout.panel_offsets[node], panel.size)
            set_multiple(target, 1.0, view(front, 0, panel.size))
        leaves = _view_child_leaves(layout, node)
        off_diagonal_blocks.compute_corrections(
            layout, leaves, panels, front, workspace, corrections, inverse, stores_covariance
        )


@jit_internal
def _add_complement_blocks(
    factor_blocks: Indices,
    panel: Matrix,
    front: Matrix,
    pivot_minus_one: Vector,
    trace_term: Matrix,
) -> None:
    """Add each level's block of I − X to `trace_term`, for X from `dense_panels.invert` in `front`.

    Takahashi's equation R_ii X_ii + s = 1 / R_ii, with s = Σ_{j>i} panel_ij X_ij, gives
    1 − X_ii = (R_ii² − 1 + R_ii s) / R_ii², which does not cancel as Λ tends to 0.
    """
    row = 0
    while row < len(panel):
        offset, size = factor_blocks[row, 0], factor_blocks[row, 1]
        for i in range(row, row + size):
            diagonal, inverse_row, index = panel[i, i], front[i, i + 1 :], offset + i - row
            numerator = pivot_minus_one[i] + diagonal * dot(panel[i, i + 1 :], inverse_row)
            trace_term[index, index] += numerator / (diagonal * diagonal)
            for j in range(row + size - i - 1):
                trace_term[index, index + 1 + j] -= inverse_row[j]
                trace_term[index + 1 + j, index] -= inverse_row[j]
        row += size


@jit_internal
def substitute_forward(
    layout: Layout,
    leaf_size: int,
    covariance_factor: Matrix,
    panels: Vector,
    projections: Matrix,
    shifts: Matrix,
    z: Matrix,
    unshifted: Matrix,
    workspace: Vector,
) -> None:
    """Write the fronts' entries of the outputs of `cholesky_kernels.substitute_forward`.

    The leaves' entries of `z` are given. Until a front is reached, its entries hold the updated g.
    """
    first_front_column = layout.pivot_offsets[layout.leaf_count]
    for index in range(len(z)):
        for i in range(len(layout.front_columns)):
            z[index, first_front_column + i] = projections[index, layout.front_columns[i]]
    off_diagonal_blocks.update_forward(layout, leaf_size, panels, z)
    for node in range(layout.leaf_count, len(layout.parent)):
        panel, start = _view_panel(layout, node, panels), layout.pivot_offsets[node]
        pivot_count, columns = len(panel), view_boundary(layout, node, layout.boundary_columns)
        for index in range(len(z)):
            vector = z[index]
            entries = vector[start : start + pivot_count]
            _scale_vector(_view_factor_blocks(layout, node), covariance_factor, entries, workspace)
            for i in range(pivot_count):
                if len(unshifted):
                    unshifted[index, start + i] = entries[i]
                if len(shifts):
                    shift = shifts[index, layout.front_columns[start + i - first_front_column]]
                    entries[i] = add_product(entries[i], shift, 1.0)
                entries[i] = divide(entries[i], panel[i, i])
                multiple, off_diagonal = -entries[i], panel[i, pivot_count:]
                add_multiple(entries[i + 1 :], multiple, panel[i, i + 1 :])
                for a in range(len(columns)):
                    vector[columns[a]] = add_product(vector[columns[a]], multiple, off_diagonal[a])


@jit_internal
def substitute_backward(
    layout: Layout,
    leaf_size: int,
    transposed_factor: Matrix,
    panels: Vector,
    vectors: Matrix,
    effects: Vector,
    workspace: Vector,
) -> None:
    """Solve for the fronts' entries of u = R⁻¹z, in place in `vectors`.

    Those entries are permuted to the order of the columns of Z, and the leaves' entries become
    z_p − U b_r. `effects` is workspace for b.
    """
    first_front_column = layout.pivot_offsets[layout.leaf_count]
    for index in range(len(vectors)):
        vector = vectors[index]
        for node in range(len(layout.parent) - 1, layout.leaf_count - 1, -1):
            panel, start = _view_panel(layout, node, panels), layout.pivot_offsets[node]
            pivot_count, columns = len(panel), view_boundary(layout, node, layout.boundary_columns)
            entries = vector[start : start + pivot_count]
            scaled = effects[start : start + pivot_count]
            for i in range(pivot_count - 1, -1, -1):
                total = entries[i] - sparse_dot(panel[i, pivot_count:], columns, effects)
                total -= dot(entries[i + 1 :], panel[i, i + 1 :])
                entries[i] = scaled[i] = total / panel[i, i]
            _scale_vector(_view_factor_blocks(layout, node), transposed_factor, scaled, workspace)
        off_diagonal_blocks.update_backward(layout, leaf_size, panels, vector, effects)

        spherical = effects[first_front_column:]  # b is no longer needed
        set_multiple(spherical, 1.0, vector[first_front_column:])
        for i in range(len(spherical)):
            vector[layout.front_columns[i]] = spherical[i]
