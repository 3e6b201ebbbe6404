"""A fill-reducing order for the levels that are not leaves, and its elimination tree.

Levels are numbered consecutively through all grouping factors, leaves first. Every row of the data
has a leaf, and eliminating a leaf joins all the levels that share a row with it. So the adjacency
between the leaves and the other levels determines the whole pattern of the Cholesky factor.
"""

from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices
from convlab.errors import ConvlabError
from convlab.linalg.jit import jit_no_alloc, jit_struct

MAX_ENTRIES = 150_000_000
"""The limit on the entries of the Cholesky factor. A fit uses about 50 bytes for each, and a full
crossing of 12,000 effects reaches the limit."""
_SMALL_LEVEL_COUNT = 100
"""Complete fill-in among this many levels costs less than computing an order."""


@jit_struct
class LeafAdjacency(NamedTuple):
    """The leaves that share a row with each later level, in compressed sparse column format."""

    leaf_count: int
    offsets: Indices
    """A level's leaves are `leaves[offsets[level] : offsets[level + 1]]`. A leaf has none."""
    leaves: Indices


class EliminationTree(NamedTuple):
    """The elimination tree of the levels."""

    order: Indices
    """The levels that are not leaves, in elimination order."""
    parent: Indices
    """For each level, the first level in its boundary, or -1 for a root."""
    boundary_sizes: Indices
    """For each level, the number of columns in its boundary."""


class FillLimitError(ConvlabError):
    """The Cholesky factor would have more than `MAX_ENTRIES` entries."""


def compute_elimination_tree(adjacency: LeafAdjacency, level_sizes: Indices) -> EliminationTree:
    """Order the levels and compute their elimination tree.

    The given order is kept if it causes little fill-in, as for nested factors and small crossings.
    Otherwise an approximate minimum degree order is used.

    Parameters
    ----------
    adjacency
        The leaves of each later level.
    level_sizes
        The coefficient count of each level.

    Returns
    -------
    EliminationTree

    Raises
    ------
    FillLimitError
        If the fill-in is too large in the minimum degree order too.
    """
    order: Indices = np.arange(adjacency.leaf_count, len(level_sizes))
    edge_count = len(adjacency.leaves)
    # A bound that is linear in the size of the input, which no other order could improve on much.
    negligible_fill = 2 * edge_count + 8 * len(order) + _SMALL_LEVEL_COUNT**2 // 2
    tree = _build_tree(adjacency, order, level_sizes, negligible_fill)
    if tree is None:
        order = adjacency.leaf_count + _compute_minimum_degree_order(adjacency)
        tree = _build_tree(adjacency, order, level_sizes, edge_count + MAX_ENTRIES // 2)
    if tree is None:
        raise FillLimitError
    return tree


def _build_tree(
    adjacency: LeafAdjacency, order: Indices, level_sizes: Indices, max_block_count: int
) -> EliminationTree | None:
    """Return the tree for `order`, or None if R has over `max_block_count` off-diagonal blocks."""
    parent = np.full(len(level_sizes), -1)
    boundary_sizes, last_visitor = np.zeros((2, len(level_sizes)), np.int64)
    is_complete = _traverse_row_subtrees(
        adjacency, order, level_sizes, max_block_count, last_visitor, parent, boundary_sizes
    )
    return EliminationTree(order, parent, boundary_sizes) if is_complete else None


@jit_no_alloc
def _traverse_row_subtrees(
    adjacency: LeafAdjacency,
    order: Indices,
    level_sizes: Indices,
    max_block_count: int,
    last_visitor: Indices,
    parent: Indices,
    boundary_sizes: Indices,
) -> bool:
    """Write `parent` and `boundary_sizes`, and return whether `max_block_count` was respected.

    A level is in the boundary of every level on the paths up the tree from its adjacent leaves.
    `last_visitor` marks the levels that have been counted for the current level.
    """
    block_count = 0
    for index in range(len(order)):
        level = order[index]
        last_visitor[level] = level
        for edge in range(adjacency.offsets[level], adjacency.offsets[level + 1]):
            descendant = np.int64(adjacency.leaves[edge])
            while last_visitor[descendant] != level:
                last_visitor[descendant] = level
                boundary_sizes[descendant] += level_sizes[level]
                block_count += 1
                if parent[descendant] < 0:
                    parent[descendant] = level
                descendant = parent[descendant]
        if block_count > max_block_count:
            break
    return block_count <= max_block_count


def _compute_minimum_degree_order(adjacency: LeafAdjacency) -> Indices:
    """Return SuperLU's COLAMD order of the later levels, numbered from 0.

    COLAMD orders the columns of a matrix A for the Cholesky factor of A'A without forming A'A, and
    here A is the leaves × levels adjacency matrix. SciPy exposes the order only through a
    factorization, so A is embedded in a unit triangular matrix, with entries so small that an
    incomplete LU factorization drops them all.
    """
    from scipy import sparse
    from scipy.sparse.linalg import spilu

    leaf_count = adjacency.leaf_count
    offsets = adjacency.offsets[leaf_count:]
    level_count, entries = len(offsets) - 1, np.full(len(adjacency.leaves), 1e-9)
    pattern = sparse.csc_array((entries, adjacency.leaves, offsets), (leaf_count, level_count))
    blocks = [[sparse.eye_array(level_count), None], [pattern, sparse.eye_array(leaf_count)]]
    matrix = sparse.block_array(blocks, format="csc")
    matrix.indices, matrix.indptr = matrix.indices.astype(np.intc), matrix.indptr.astype(np.intc)
    factorization = spilu(
        matrix,
        drop_tol=0.5,
        fill_factor=1,
        drop_rule="basic",
        permc_spec="COLAMD",
        diag_pivot_thresh=0,
        relax=1,
        panel_size=1,
        options={"SymmetricMode": True},
    )
    return np.argsort(factorization.perm_c[:level_count])
