"""The symbolic Cholesky factorization of C: an elimination order, and storage for the fill-in."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from convlab.arrays import Indices
from convlab.linalg.block_diagonal import TILE_SIZE
from convlab.linalg.design_pattern import (
    DesignPattern,
    Grouping,
    LevelPairs,
)
from convlab.linalg.layout import BLAS_SPEEDUP, Layout, locate_blocks, plan_layout
from convlab.linalg.ordering import MAX_ENTRIES, FillLimitError, LeafAdjacency

WIDE_FRONT_SIZE = 1500
"""The order of a frontal matrix from which multithreaded BLAS is faster than one thread, chosen
empirically. It is tested against the whole stack of frontal matrices, whose size is an upper bound
on that of the largest."""


def describe_fill_limit(groupings: Sequence[Grouping]) -> str:
    """Return the message for `groupings` whose Cholesky factor would exceed `MAX_ENTRIES`."""
    names = " and ".join(f"{each.name} ({each.level_count:,} levels)" for each in groupings)
    return (
        f"The grouping factors {names} are crossed too widely for the Cholesky solver, whose limit "
        f"is a full crossing of about {round(MAX_ENTRIES**0.5, -3):,.0f} effects besides those of "
        "the largest factor."
    )


class SymbolicFactorization(DesignPattern):
    """The pattern of Z, with the panel storage of the Cholesky factor of Λ'Z'WZΛ + I.

    Raises
    ------
    FillLimitError
        If the Cholesky factor would have more than `MAX_ENTRIES` entries.
    """

    @classmethod
    def from_pattern(cls, pattern: DesignPattern, level_pairs: LevelPairs) -> Self:
        """Analyse `pattern`, whose `level_pairs` are known already."""
        symbolic = object.__new__(cls)
        vars(symbolic).update(vars(pattern))
        symbolic.entry_count, symbolic.panel_indices = symbolic._plan_storage(level_pairs)
        return symbolic

    def _plan_storage(self, level_pairs: LevelPairs) -> tuple[int, Indices]:
        groupings = self.groupings
        self.layout: Layout | None = None
        self.front_columns: Indices = np.empty(0, np.int64)
        """The columns of Z after the first factor's, in elimination order."""
        self.inverse_workspace_size = self.leaf_block_entry_count
        """The entries of the selected inverse that the trace term needs to have stored."""
        self.workspace_size = TILE_SIZE * groupings[0].coefficient_count
        self.has_wide_front = False
        if self.is_block_diagonal:
            return super()._plan_storage(level_pairs)
        try:
            return self._plan_fronts(level_pairs)
        except FillLimitError:
            raise FillLimitError(describe_fill_limit(groupings)) from None

    def _plan_fronts(self, level_pairs: LevelPairs) -> tuple[int, Indices]:
        """Order the levels of the later factors, and set up panel storage and the workspace."""
        first, *others = self.groupings
        leaf_count, adjacency = first.level_count, None
        edges = [level_pairs[first, other] for other in others]
        nonzero_count = sum(
            len(pairs) * other.coefficient_count for pairs, other in zip(edges, others, strict=True)
        )
        # The layout is sparse if at most 1 / BLAS_SPEEDUP of the leaves' off-diagonal entries are
        # nonzero. Otherwise `adjacency` stays None, which selects the dense layout.
        if BLAS_SPEEDUP * nonzero_count <= leaf_count * (self.column_count - first.columns.stop):
            degrees = [np.zeros(leaf_count + 1, int)]
            degrees += [
                np.bincount(pairs[:, 1], minlength=other.level_count)
                for pairs, other in zip(edges, others, strict=True)
            ]
            adjacent_leaves = np.concatenate([pairs[:, 0] for pairs in edges])
            adjacency = LeafAdjacency(leaf_count, np.concatenate(degrees).cumsum(), adjacent_leaves)
        level_counts = self.grouping_table[:, 3]
        coefficient_offsets = self.grouping_table[:, 0].repeat(level_counts)
        level_sizes = self.grouping_table[:, 1].repeat(level_counts)
        columns = np.concatenate(
            [each.view_by_level(np.arange(self.column_count)).ravel() for each in others]
        )
        # `block_diagonal` needs a tile for each coefficient. `cholesky_kernels.substitute_backward`
        # needs the effects b, after k entries for `multifrontal._scale_vector`.
        scratch_size = max(self.workspace_size, self.column_count + self.coefficient_count)
        layout, positions = plan_layout(
            leaf_count, adjacency, level_sizes, coefficient_offsets, columns, scratch_size
        )
        self.layout, self.front_columns = layout, layout.front_columns
        self.tree_stops = np.flatnonzero(layout.parent < 0) + 1
        """For each tree of fronts, the node after its root."""
        entry_count = int(layout.panel_offsets[-1])
        if layout.is_dense:
            entry_count += len(columns) ** 2  # for the stored update matrix
        else:
            self.inverse_workspace_size = int(layout.panel_offsets[leaf_count])
        self.workspace_size = int(layout.front_offsets[-1]) + self.coefficient_count**2
        stack_size = np.ptp(layout.front_offsets)
        self.has_wide_front = bool(stack_size > WIDE_FRONT_SIZE**2)

        first_level = dict(zip(self.groupings, [0, *level_counts.cumsum().tolist()], strict=False))
        diagonal_pairs = {
            (each, each): np.arange(each.level_count, dtype=np.int32).repeat(2).reshape(-1, 2)
            for each in others
        }
        indices = np.empty(self.block_entry_count, np.int64)
        for index, ((left, right), pairs) in enumerate((diagonal_pairs | level_pairs).items(), 1):
            out = self._view_blocks(indices, index)
            locate_blocks(layout, positions, pairs, first_level[left], first_level[right], out)
        return entry_count, indices[self.leaf_block_entry_count :]
