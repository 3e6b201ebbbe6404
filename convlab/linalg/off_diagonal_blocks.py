"""Kernels for the leaves' off-diagonal panels U = R_pp⁻ᵀΛ'A_pr, where A = Z'WZ.

A leaf's panel is `size` × boundary, and its boundary lies within its parent's frontal matrix. A
leaf takes one of three paths. In a dense layout, all panels form one matrix (`dense_off_diagonal`).
Otherwise, leaves whose boundary covers much of the front are gathered into dense rows for BLAS,
and the remaining leaves use indexed loops. Extended precision always uses the loops.
"""

import numpy as np

from convlab.arrays import IndexRange, Indices, Matrix, Vector
from convlab.linalg import dense_off_diagonal
from convlab.linalg.blas import call_fortran
from convlab.linalg.indexing import view
from convlab.linalg.jit import jit_inline, jit_internal
from convlab.linalg.layout import (
    BLAS_SPEEDUP,
    GATHER_ROW_COUNT,
    Layout,
    get_boundary_size,
    get_pivot_count,
    view_boundary,
)
from convlab.linalg.precision import add_product, is_extended
from convlab.linalg.vector_ops import clear, dot, set_multiple, sparse_dot

_MIN_GATHER_WIDTH = 24
"""A narrower front counts as this wide, to allow for the fixed cost of gathering a row."""
_MIN_VECTOR_LENGTH = 16
"""Up to this length, an inline loop is faster than a call to a vectorized kernel."""


@jit_inline
def _view_panel(layout: Layout, leaf: int, size: int, storage: Vector) -> Matrix:
    return view(storage, layout.panel_offsets[leaf], (size, get_boundary_size(layout, leaf)))


@jit_inline
def _view_all_panels(layout: Layout, size: int, storage: Vector) -> Matrix:
    """Return the panels of all leaves of a dense layout, as one matrix."""
    shape = layout.leaf_count * size, len(layout.front_columns)
    return view(storage, layout.panel_offsets[0], shape)


@jit_inline
def view_stored_update(layout: Layout, storage: Vector) -> Matrix:
    """Return the matrix after the panels of a dense layout, whose upper triangle holds −U'U."""
    width = len(layout.front_columns)
    return view(storage, layout.panel_offsets[layout.leaf_count + 1], (width, width))


@jit_inline
def _is_gathered(layout: Layout, leaf: int, front: Matrix) -> bool:
    """Return whether `leaf` takes the BLAS path."""
    is_eligible = not is_extended(front) and get_pivot_count(layout, leaf) <= GATHER_ROW_COUNT
    width = max(len(front), _MIN_GATHER_WIDTH)
    return is_eligible and BLAS_SPEEDUP * get_boundary_size(layout, leaf) > width


@jit_inline
def compute_panels(
    layout: Layout,
    leaves: IndexRange,
    cross_products: Vector,
    covariance_factor: Matrix,
    cholesky: np.ndarray,
    panels: Vector,
) -> None:
    """Write each leaf's U to `panels`. `cholesky` holds R_pp, as in `block_diagonal`."""
    size = len(cholesky)
    for i in range(size):
        for leaf in range(leaves[0], leaves[1]):
            source = _view_panel(layout, leaf, size, cross_products)
            panel = _view_panel(layout, leaf, size, panels)
            if size == 1 and panel.shape[1] > _MIN_VECTOR_LENGTH:
                multiple = add_product(0.0, covariance_factor[0, 0], cholesky[0, 0, leaf])
                set_multiple(panel[0], multiple, source[0])
                continue
            for a in range(panel.shape[1]):
                total = add_product(0.0, covariance_factor[0, i], source[0, a])
                for j in range(1, size):
                    total = add_product(total, covariance_factor[j, i], source[j, a])
                for j in range(i):
                    total = add_product(total, -cholesky[j, i, leaf], panel[j, a])
                panel[i, a] = add_product(0.0, total, cholesky[i, i, leaf])


@jit_inline
def _gather_rows(
    layout: Layout, leaves: Indices, size: int, panels: Vector, front: Matrix, gathered: Vector
) -> tuple[int, int]:
    """Copy the panels of the `leaves` on the BLAS path to `gathered`, at the width of `front`.

    Stops before exceeding `GATHER_ROW_COUNT` rows. Returns the number of `leaves` that were
    examined, and the number of rows that were written.
    """
    row_count, width = 0, len(front)
    for index in range(len(leaves)):
        if not _is_gathered(layout, leaves[index], front):
            continue
        if row_count + size > GATHER_ROW_COUNT:
            return index, row_count
        panel = _view_panel(layout, leaves[index], size, panels)
        indices = view_boundary(layout, leaves[index], layout.relative_indices)
        for i in range(size):
            row = view(gathered, (row_count + i) * width, width)
            clear(row)
            for a in range(len(indices)):
                row[indices[a]] = panel[i, a]
        row_count += size
    return len(leaves), row_count


@jit_inline
def update_front(
    layout: Layout, leaves: Indices, size: int, panels: Vector, front: Matrix, workspace: Vector
) -> None:
    """Subtract U'U of each of `leaves` from the upper triangle of their parent's `front`."""
    if layout.is_dense and not is_extended(front):
        dense_off_diagonal.update_front(_view_all_panels(layout, size, panels), front)
        return
    has_gathered_leaves, width = False, len(front)
    for leaf in leaves:
        if _is_gathered(layout, leaf, front):
            has_gathered_leaves = True
            continue
        panel = _view_panel(layout, leaf, size, panels)
        indices = view_boundary(layout, leaf, layout.relative_indices)
        for a in range(len(indices)):
            row, columns = front[indices[a]], indices[a:]
            for i in range(size):
                values = panel[i, a:]
                multiple = -values[0]
                for b in range(len(columns)):
                    row[columns[b]] = add_product(row[columns[b]], multiple, values[b])
    while has_gathered_leaves and len(leaves):
        examined_count, row_count = _gather_rows(layout, leaves, size, panels, front, workspace)
        call_fortran("dsyrk", "LN", (width, row_count, -1.0, workspace, width, 1.0, front, width))
        leaves = leaves[examined_count:]


@jit_inline
def compute_corrections(
    layout: Layout,
    leaves: Indices,
    panels: Vector,
    front: Matrix,
    workspace: Vector,
    corrections: np.ndarray,
    inverse: Vector,
    stores_covariance: bool,
) -> None:
    """Write U S_rr U' to `corrections` and U S_rr to the panels of `inverse`, for each of `leaves`.

    `front` holds S for their parent. Unless `stores_covariance`, only the trace term is
    required, and a dense layout writes only `corrections`, possibly as their mean.
    """
    size, width = len(corrections), len(front)
    if layout.is_dense and not stores_covariance:
        if size == 1 and dense_off_diagonal.are_all_equal(panels[: layout.leaf_count]):
            update, out = view_stored_update(layout, panels), view(corrections, 0, corrections.size)
            dense_off_diagonal.fill_mean_correction(update, front, out)
        else:
            all_panels = _view_all_panels(layout, size, panels)
            dense_off_diagonal.compute_corrections(all_panels, front, workspace, corrections)
        return
    product = view(workspace, GATHER_ROW_COUNT * width, (GATHER_ROW_COUNT, width))
    while len(leaves):
        examined_count, row_count = _gather_rows(layout, leaves, size, panels, front, workspace)
        if row_count:
            operands = (front, width, workspace, width, 0.0, product, width)
            call_fortran("dgemm", "NN", (width, row_count, width, 1.0, *operands))
        row = 0
        for leaf in leaves[:examined_count]:
            panel = _view_panel(layout, leaf, size, panels)
            result = _view_panel(layout, leaf, size, inverse)
            indices = view_boundary(layout, leaf, layout.relative_indices)
            is_gathered = _is_gathered(layout, leaf, front)
            for i in range(size):
                for a in range(len(indices)):
                    if is_gathered:
                        result[i, a] = product[row + i, indices[a]]
                    else:
                        result[i, a] = sparse_dot(panel[i], indices, front[indices[a]])
                for j in range(i + 1):
                    corrections[i, j, leaf] = corrections[j, i, leaf] = dot(result[i], panel[j])
            row += size * is_gathered
        leaves = leaves[examined_count:]


@jit_internal
def compute_covariance_panels(
    layout: Layout,
    covariance_factor: Matrix,
    cholesky: np.ndarray,
    inverse: Vector,
    workspace: Vector,
) -> None:
    """Overwrite each leaf's U S_rr in `inverse` with S_pr = −ΛR_pp⁻¹U S_rr, column by column."""
    size = len(cholesky)
    for leaf in range(layout.leaf_count):
        panel = _view_panel(layout, leaf, size, inverse)
        for a in range(panel.shape[1]):
            for i in range(size - 1, -1, -1):
                total = panel[i, a]
                for j in range(i + 1, size):
                    total -= cholesky[i, j, leaf] * workspace[j]
                workspace[i] = total * cholesky[i, i, leaf]
            for i in range(size):
                total = 0.0
                for j in range(size):
                    total -= covariance_factor[i, j] * workspace[j]
                panel[i, a] = total


@jit_inline
def update_forward(layout: Layout, size: int, panels: Vector, vectors: Matrix) -> None:
    """Subtract U'z_p from the boundary entries of each of `vectors`, for every leaf."""
    if layout.is_dense and not is_extended(vectors):
        dense_off_diagonal.update_forward(_view_all_panels(layout, size, panels), size, vectors)
        return
    for index in range(len(vectors)):
        vector = vectors[index]
        for i in range(size):
            leaf_entries = vector[i * layout.leaf_count :]
            for leaf in range(layout.leaf_count):
                row, multiple = _view_panel(layout, leaf, size, panels)[i], -leaf_entries[leaf]
                columns = view_boundary(layout, leaf, layout.boundary_columns)
                for a in range(len(columns)):
                    vector[columns[a]] = add_product(vector[columns[a]], multiple, row[a])


@jit_inline
def update_backward(
    layout: Layout, size: int, panels: Vector, vector: Vector, effects: Vector
) -> None:
    """Subtract U b_r from each leaf's entries of `vector`. `effects` is b in elimination order."""
    if layout.is_dense:
        all_panels = _view_all_panels(layout, size, panels)
        dense_off_diagonal.update_backward(all_panels, size, vector, effects)
        return
    for i in range(size):
        leaf_entries = vector[i * layout.leaf_count :]
        for leaf in range(layout.leaf_count):
            row = _view_panel(layout, leaf, size, panels)[i]
            columns = view_boundary(layout, leaf, layout.boundary_columns)
            leaf_entries[leaf] -= sparse_dot(row, columns, effects)
