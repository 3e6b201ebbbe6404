"""Amalgamation of levels into fronts, and allocation of the frontal matrices in the workspace."""

from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices
from convlab.linalg.jit import jit_internal, jit_no_alloc
from convlab.linalg.ordering import EliminationTree

# A rough model of the time to factorize and invert a front, in nanoseconds.
_COST_PER_FRONT = 400
_COST_PER_ENTRY = 3
_FLOPS_PER_NANOSECOND = 30


class AssemblyTree(NamedTuple):
    """The nodes are the leaves, followed by the fronts in postorder."""

    level_nodes: Indices
    """The node of each level. The other fields have one entry for each node."""
    pivot_counts: Indices
    boundary_sizes: Indices
    parent: Indices
    """-1 for a root."""


def amalgamate_levels(tree: EliminationTree, level_sizes: Indices) -> AssemblyTree:
    """Form relaxed supernodes: merge a level into its parent if one front costs less than two.

    Parameters
    ----------
    tree
        The elimination tree of the levels.
    level_sizes
        The coefficient count of each level.

    Returns
    -------
    AssemblyTree
    """
    pivot_counts = level_sizes.copy()
    is_merged, level_nodes = np.zeros((2, len(level_sizes)), np.int64)
    workspace = np.zeros((2, len(level_sizes) + 1), np.int64)
    _merge_and_number(*tree, *workspace, pivot_counts, is_merged, level_nodes)
    top_levels = np.empty(level_nodes.max() + 1, np.int64)  # the last level of each node
    top_levels[level_nodes[is_merged == 0]] = np.flatnonzero(is_merged == 0)
    parent = np.where(tree.parent[top_levels] < 0, -1, level_nodes[tree.parent[top_levels]])
    return AssemblyTree(
        level_nodes, pivot_counts[top_levels], tree.boundary_sizes[top_levels], parent
    )


@jit_internal
def _estimate_cost(pivot_count: int, boundary_size: int) -> float:
    width = pivot_count + boundary_size
    flops = pivot_count * (pivot_count * pivot_count + 3 * boundary_size * width)
    return _COST_PER_FRONT + _COST_PER_ENTRY * width * width + flops / _FLOPS_PER_NANOSECOND


@jit_no_alloc
def _merge_and_number(
    order: Indices,
    parent: Indices,
    boundary_sizes: Indices,
    subtree_sizes: Indices,
    number_limits: Indices,
    pivot_counts: Indices,
    is_merged: Indices,
    level_nodes: Indices,
) -> None:
    """Write `is_merged` and `level_nodes`, and add merged levels' `pivot_counts` to their parents'.

    The workspace `subtree_sizes` counts the fronts in each level's subtree, and `number_limits` is
    1 plus the highest unassigned number below each node. Its last entry is for a virtual root.
    """
    virtual_root, leaf_count = len(level_nodes), len(level_nodes) - len(order)
    number_limits[virtual_root] = leaf_count
    for index in range(len(order)):
        level = order[index]
        parent_level = parent[level]
        if parent_level >= 0:
            pivot_count, parent_pivot_count = pivot_counts[level], pivot_counts[parent_level]
            separate_cost = _estimate_cost(pivot_count, boundary_sizes[level])
            separate_cost += _estimate_cost(parent_pivot_count, boundary_sizes[parent_level])
            merged_count = pivot_count + parent_pivot_count
            merged_cost = _estimate_cost(merged_count, boundary_sizes[parent_level])
            is_merged[level] = merged_cost < separate_cost
            pivot_counts[parent_level] += is_merged[level] * pivot_count
            subtree_sizes[parent_level] += subtree_sizes[level] + 1 - is_merged[level]
        subtree_sizes[level] += 1 - is_merged[level]
        number_limits[virtual_root] += 1 - is_merged[level]

    for leaf in range(leaf_count):
        level_nodes[leaf] = leaf
    # Root first, each subtree takes the highest numbers that remain under its parent: a postorder.
    for index in range(len(order) - 1, -1, -1):
        level = order[index]
        parent_node = level_nodes[parent[level]] if parent[level] >= 0 else virtual_root
        if is_merged[level]:
            level_nodes[level] = parent_node
        else:
            node = number_limits[parent_node] - 1
            number_limits[parent_node] -= subtree_sizes[level]
            level_nodes[level] = number_limits[node] = node


def allocate_frontal_matrices(parent: Indices, sizes: Indices) -> tuple[Indices, Indices]:
    """Assign the frontal matrices to a double-ended stack, so that no two live ones overlap.

    A frontal matrix is live from the elimination of its first child to its own. It can therefore
    share memory with the descendants of its first child, but not with its other descendants. A
    front and its parent are at opposite ends of the stack. Inversion visits the fronts in reverse
    order, so the same allocation is valid for it.

    Parameters
    ----------
    parent
        The parent of each front, or a negative number. Fronts are numbered from 0 in postorder.
    sizes
        The number of entries of each frontal matrix.

    Returns
    -------
    first_child
        The first child of each front among the fronts, or -1.
    offsets
        The offset of each frontal matrix, followed by the size of the stack.
    """
    front_count, children = len(parent), np.flatnonzero(parent >= 0)
    first_child = np.full(front_count, front_count)
    np.minimum.at(first_child, parent[children], children)
    ends, depths = np.zeros(front_count, np.int64), np.zeros((front_count, 2), np.int64)
    stack_size = _compute_stack_depths(parent, first_child, sizes, ends, depths)
    offsets = np.where(ends, stack_size - depths[:, 1] - sizes, depths[:, 0])
    return np.where(first_child < front_count, first_child, -1), np.append(offsets, stack_size)


@jit_no_alloc
def _compute_stack_depths(
    parent: Indices, first_child: Indices, sizes: Indices, ends: Indices, depths: Indices
) -> int:
    """Write each front's end of the stack, 0 or 1, and the `depths` that its live ancestors occupy.

    Returns the peak total size.
    """
    stack_size = 0
    for front in range(len(parent) - 1, -1, -1):
        parent_front, new_parent_size = parent[front], 0
        if parent_front >= 0:
            ends[front] = 1 - ends[parent_front]
            depths[front, 0], depths[front, 1] = depths[parent_front, 0], depths[parent_front, 1]
            if first_child[parent_front] == front:
                new_parent_size = sizes[parent_front]
            else:
                depths[front, ends[parent_front]] += sizes[parent_front]
        live_size = depths[front, 0] + depths[front, 1] + sizes[front] + new_parent_size
        stack_size = max(stack_size, live_size)
    return stack_size
