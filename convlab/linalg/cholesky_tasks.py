"""The division of the Cholesky solver's work among threads, by the size of the problem alone."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from convlab.arrays import IndexRange
from convlab.linalg.parallel import split_evenly
from convlab.linalg.symbolic import SymbolicFactorization

_MIN_TASK_ENTRY_COUNT = 32_768
"""A kernel takes about 0.2 ms for this many entries of the leaves' blocks."""


class Nodes(NamedTuple):
    """The leaves and the fronts of one task."""

    leaves: IndexRange
    fronts: IndexRange


def split_leaves(symbolic: SymbolicFactorization) -> list[IndexRange]:
    """Return the ranges of leaves for kernels that cannot divide the fronts."""
    if symbolic.is_block_diagonal:
        return _divide_leaves(symbolic)
    return [(0, symbolic.groupings[0].level_count)]


def _divide_leaves(symbolic: SymbolicFactorization) -> list[IndexRange]:
    first = symbolic.groupings[0]
    if symbolic.entry_count < 2 * _MIN_TASK_ENTRY_COUNT:
        return [(0, first.level_count)]
    min_length = _MIN_TASK_ENTRY_COUNT // first.coefficient_count**2
    return [(each.start, each.stop) for each in split_evenly(first.level_count, min_length)]


def split_nodes(symbolic: SymbolicFactorization) -> list[list[Nodes]]:
    """Return the stages of a factorization, each with tasks that are independent.

    The fronts of a nested design form many trees, which are divided after the leaves.
    """
    if (layout := symbolic.layout) is None:
        return [[Nodes(leaves, (0, 0)) for leaves in _divide_leaves(symbolic)]]
    first, stop = layout.leaf_count, len(layout.parent)
    task_count = len(split_evenly(symbolic.entry_count, _MIN_TASK_ENTRY_COUNT))
    if task_count == 1 or len(symbolic.tree_stops) < task_count or symbolic.has_wide_front:
        return [[Nodes((0, first), (first, stop))]]
    targets = np.linspace(first, stop, task_count + 1)[1:]
    stops = symbolic.tree_stops[np.unique(symbolic.tree_stops.searchsorted(targets))].tolist()
    return [
        [Nodes(leaves, (first, first)) for leaves in _divide_leaves(symbolic)],
        [Nodes((0, 0), fronts) for fronts in pairwise([first, *stops])],
    ]


def split_solves(
    symbolic: SymbolicFactorization, vectors: np.ndarray
) -> list[tuple[IndexRange, slice]]:
    """Return the leaves and the vectors of each task in a triangular solve with `vectors`.

    With fronts, one member's vectors are divided instead of the leaves. Two halves keep most of the
    gain from applying each panel to several vectors at once.
    """
    ranges = split_leaves(symbolic)
    if symbolic.is_block_diagonal or len(vectors) > 1 or vectors.size < 4 * _MIN_TASK_ENTRY_COUNT:
        return [(leaves, slice(None)) for leaves in ranges]
    return [(ranges[0], each) for each in split_evenly(vectors.shape[1], 1, max_count=2)]
