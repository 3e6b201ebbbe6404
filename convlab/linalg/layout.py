"""The index arrays that locate each entry of panel storage, which the package docstring describes.

The kernels' workspace holds scratch memory, then the stack of frontal matrices, then a copy of Λ'.
"""

from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices
from convlab.linalg.indexing import view
from convlab.linalg.jit import jit_inline, jit_no_alloc, jit_struct
from convlab.linalg.ordering import (
    MAX_ENTRIES,
    FillLimitError,
    LeafAdjacency,
    compute_elimination_tree,
)
from convlab.linalg.supernodes import AssemblyTree, allocate_frontal_matrices, amalgamate_levels

BLAS_SPEEDUP = 4
"""Rows in which over 1 / BLAS_SPEEDUP of the entries are nonzero are faster as dense, with BLAS."""
GATHER_ROW_COUNT = 256
"""The number of leaves' rows in one BLAS call: enough for full speed, in little workspace."""


@jit_struct
class Layout(NamedTuple):
    """The assembly tree and panel storage of a design with several grouping factors.

    The nodes are the leaves, followed by the fronts in postorder. Columns are numbered in
    elimination order. An array of offsets ends with the total length.
    """

    leaf_count: int
    is_dense: bool
    """Whether there is one front, whose columns are all in the boundary of every leaf."""
    parent: Indices
    """For each node, its parent, or -1."""
    pivot_offsets: Indices
    """For each node, its first column."""
    panel_offsets: Indices
    """For each node, the offset of its panel in panel storage."""
    boundary_offsets: Indices
    """For each node, the offset of its part of `boundary_columns` and of `relative_indices`."""
    boundary_columns: Indices
    """The columns in each node's boundary, in increasing order."""
    relative_indices: Indices
    """For each of `boundary_columns`, its index in the parent's frontal matrix."""
    leaves_by_parent: Indices
    """The leaves, sorted by their parent."""
    leaf_offsets: Indices
    """For each front, the offset of its children in `leaves_by_parent`."""
    first_child: Indices
    """For each front, the node of its first child that is a front, or -1."""
    front_offsets: Indices
    """For each front, the offset of its frontal matrix in the workspace."""
    factor_blocks: Indices
    """For each pivot column of a front, the offset and size of its level's diagonal block of Λ."""
    front_columns: Indices
    """For each pivot column of a front, its column of Z."""


@jit_struct
class LevelPositions(NamedTuple):
    """The node of each level, and its first column in elimination order."""

    node: Indices
    column: Indices


@jit_inline
def get_pivot_count(layout: Layout, node: int) -> int:
    return layout.pivot_offsets[node + 1] - layout.pivot_offsets[node]


@jit_inline
def get_boundary_size(layout: Layout, node: int) -> int:
    return layout.boundary_offsets[node + 1] - layout.boundary_offsets[node]


@jit_inline
def view_boundary(layout: Layout, node: int, indices: Indices) -> Indices:
    """Return the node's part of `indices`: `layout.boundary_columns` or `relative_indices`."""
    return view(indices, layout.boundary_offsets[node], get_boundary_size(layout, node))


def plan_layout(
    leaf_count: int,
    adjacency: LeafAdjacency | None,
    level_sizes: Indices,
    coefficient_offsets: Indices,
    z_columns: Indices,
    min_scratch_size: int,
) -> tuple[Layout, LevelPositions]:
    """Compute the symbolic factorization.

    Parameters
    ----------
    leaf_count
        The level count of the first grouping factor.
    adjacency
        The leaves of each later level, or None for a dense layout.
    level_sizes, coefficient_offsets
        For each level, its coefficient count and the offset of its diagonal block in Λ.
    z_columns
        The columns of Z of the levels that are not leaves, level by level.
    min_scratch_size
        A lower bound on the scratch memory at the start of the workspace.

    Returns
    -------
    layout : Layout
    positions : LevelPositions

    Raises
    ------
    FillLimitError
        If the panels would have more than `MAX_ENTRIES` entries.
    """
    level_count, leaf_size, fronts = len(level_sizes), int(level_sizes[0]), slice(leaf_count, None)
    if adjacency:
        elimination_tree = compute_elimination_tree(adjacency, level_sizes)
        order, tree = elimination_tree.order, amalgamate_levels(elimination_tree, level_sizes)
    else:
        order = np.arange(leaf_count, level_count)
        tree = _build_single_front_tree(leaf_count, leaf_size, level_count, len(z_columns))
    level_nodes, pivot_counts, boundary_sizes, parent = tree
    widths = pivot_counts + boundary_sizes
    widths[:leaf_count] = boundary_sizes[:leaf_count]  # the diagonal blocks are stored separately
    panel_offsets = leaf_count * leaf_size**2 + _compute_offsets(pivot_counts * widths)
    if panel_offsets[-1] > MAX_ENTRIES:
        raise FillLimitError

    if adjacency:
        front_parent = parent[fronts] - leaf_count
        first_child, front_offsets = allocate_frontal_matrices(front_parent, widths[fronts] ** 2)
    else:
        first_child, front_offsets = np.array([-1]), np.array([0, len(z_columns) ** 2])
    scratch_size = max(
        min_scratch_size,
        # `off_diagonal_blocks.compute_corrections` needs gathered rows and their product with S,
        # and `multifrontal._scale_panel` needs a copy of one level's rows.
        max(2 * GATHER_ROW_COUNT, int(level_sizes.max())) * widths[fronts].max(),
        # `dense_panels.invert` needs R_pp⁻¹U.
        (pivot_counts * boundary_sizes)[fronts].max(),
    )

    order = order[np.argsort(level_nodes[order], kind="stable")]
    first_columns = np.arange(level_count) * leaf_size
    first_columns[order] = leaf_count * leaf_size + _compute_offsets(level_sizes[order])[:-1]
    column_levels = np.repeat(order, level_sizes[order])
    column_order = np.argsort(first_columns[fronts].repeat(level_sizes[fronts]), kind="stable")
    leaf_counts = np.bincount(parent[:leaf_count] - leaf_count, minlength=len(parent) - leaf_count)
    boundary_offsets = _compute_offsets(boundary_sizes)
    layout = Layout(
        leaf_count=leaf_count,
        is_dense=adjacency is None,
        parent=parent,
        pivot_offsets=_compute_offsets(pivot_counts),
        panel_offsets=panel_offsets,
        boundary_offsets=boundary_offsets,
        boundary_columns=np.empty(boundary_offsets[-1], np.uint32),
        relative_indices=np.empty(boundary_offsets[-1], np.uint32),
        leaves_by_parent=np.argsort(parent[:leaf_count], kind="stable"),
        leaf_offsets=_compute_offsets(leaf_counts),
        first_child=np.where(first_child < 0, -1, first_child + leaf_count),
        front_offsets=scratch_size + front_offsets,
        factor_blocks=np.column_stack(
            [coefficient_offsets[column_levels], level_sizes[column_levels]]
        ),
        front_columns=z_columns[column_order],
    )
    positions = LevelPositions(level_nodes, first_columns)
    if adjacency:
        workspace = np.zeros((2, len(parent)), np.int64)
        _fill_boundaries(layout, positions, adjacency, order, level_sizes, *workspace)
    else:
        layout.relative_indices.reshape(leaf_count, -1)[:] = np.arange(len(z_columns))
        np.add(layout.relative_indices, int(leaf_count * leaf_size), out=layout.boundary_columns)
    return layout, positions


def _build_single_front_tree(
    leaf_count: int, leaf_size: int, level_count: int, front_size: int
) -> AssemblyTree:
    """Return the tree of a dense layout, in which one front is the parent of all leaves."""
    repeats = leaf_count, 1
    return AssemblyTree(
        level_nodes=np.minimum(np.arange(level_count), leaf_count),
        pivot_counts=np.repeat([leaf_size, front_size], repeats),
        boundary_sizes=np.repeat([front_size, 0], repeats),
        parent=np.repeat([leaf_count, -1], repeats),
    )


def _compute_offsets(counts: Indices) -> Indices:
    """Return the cumulative sums of `counts`, starting from 0."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


@jit_no_alloc
def _fill_boundaries(
    layout: Layout,
    positions: LevelPositions,
    adjacency: LeafAdjacency,
    order: Indices,
    level_sizes: Indices,
    filled_counts: Indices,
    last_visitor: Indices,
) -> None:
    """Write `layout.boundary_columns` and `layout.relative_indices`.

    Each level in `order` is appended to the boundary of every node on the paths from its adjacent
    leaves up to its own node. `filled_counts` is the length of each node's boundary so far, and
    `last_visitor` is the last level that was appended to it.
    """
    for index in range(len(order)):
        level = order[index]
        level_node, column = positions.node[level], positions.column[level]
        size = level_sizes[level]
        for edge in range(adjacency.offsets[level], adjacency.offsets[level + 1]):
            node = np.int64(adjacency.leaves[edge])
            while node != level_node and last_visitor[node] != level:
                parent = layout.parent[node]
                if parent == level_node:
                    relative_index = column - layout.pivot_offsets[parent]
                else:
                    relative_index = get_pivot_count(layout, parent) + filled_counts[parent]
                    # If the path from an earlier leaf has already appended `level` to the parent's
                    # boundary, its columns are the last `size` there.
                    relative_index -= size if last_visitor[parent] == level else 0
                offset = layout.boundary_offsets[node] + filled_counts[node]
                for i in range(size):
                    layout.boundary_columns[offset + i] = column + i
                    layout.relative_indices[offset + i] = relative_index + i
                filled_counts[node] += size
                last_visitor[node] = level
                node = parent


@jit_no_alloc
def locate_blocks(
    layout: Layout,
    positions: LevelPositions,
    pairs: Indices,
    left_offset: int,
    right_offset: int,
    out: Indices,
) -> None:
    """Write the index in panel storage of each entry of the blocks between `pairs` of levels.

    The levels of pair n are `left_offset + pairs[n, 0]` and `right_offset + pairs[n, 1]`.
    `out[n, j, i]` is for coefficient i of the left level and coefficient j of the right level.
    """
    if layout.is_dense and left_offset == 0:  # the leaves' panels are the rows of one matrix
        width, first_column = get_boundary_size(layout, 0), layout.pivot_offsets[layout.leaf_count]
        columns, start = positions.column[right_offset:], layout.panel_offsets[0] - first_column
        for j in range(out.shape[1]):
            for i in range(out.shape[2]):
                for pair in range(len(pairs)):
                    row = pairs[pair, 0] * out.shape[2] + i
                    out[pair, j, i] = start + row * width + columns[pairs[pair, 1]] + j
        return
    for pair in range(len(pairs)):
        left, right = left_offset + pairs[pair, 0], right_offset + pairs[pair, 1]
        is_transposed = positions.column[right] < positions.column[left]
        row_level, column_level = (right, left) if is_transposed else (left, right)
        node, column = positions.node[row_level], positions.column[column_level]
        pivot_count = get_pivot_count(layout, node)
        boundary = view_boundary(layout, node, layout.boundary_columns)
        panel_column = column - layout.pivot_offsets[node]
        if panel_column >= pivot_count:
            low, remaining = np.intp(0), len(boundary)
            while remaining > 1:  # a branchless binary search
                half = remaining // 2
                low += half & -np.intp(boundary[low + half] <= column)
                remaining -= half
            panel_column = pivot_count + low
        width = pivot_count + len(boundary)
        if node < layout.leaf_count:
            width, panel_column = len(boundary), panel_column - pivot_count
        panel_row = positions.column[row_level] - layout.pivot_offsets[node]
        offset = layout.panel_offsets[node] + panel_row * width + panel_column
        for j in range(out.shape[1]):
            for i in range(out.shape[2]):
                out[pair, j, i] = offset + (j * width + i if is_transposed else i * width + j)
