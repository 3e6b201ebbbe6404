"""The sparsity pattern of Z, and products with Z.

Shapes use B for the batch size, n for rows, q for columns of Z, k for the coefficients of all
grouping factors together, and m for a number of vectors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, combinations, pairwise
from math import prod

import numpy as np

from convlab.arrays import Indices, Matrix, Vector
from convlab.linalg import design_kernels
from convlab.linalg.batch import get_batch_size, require_output, require_shape
from convlab.linalg.level_pairs import enumerate_pairs
from convlab.linalg.parallel import (
    MIN_SPLIT_ROW_COUNT,
    add_in_place,
    copy_rows,
    map_rows,
    map_tasks,
    run_concurrently,
    split_evenly,
    split_rows,
    split_sum,
    sum_over_rows,
)
from convlab.linalg.precision import DOUBLE

type GroupingFactors = Sequence[tuple[str, Indices, int, int]]
"""The name, codes, level count and coefficient count of each grouping factor."""
type LevelPairs = dict[tuple[Grouping, Grouping], Indices]
"""For every two grouping factors, the pairs of levels that share a row, sorted by the second."""


@dataclass(frozen=True, eq=False)
class Grouping:
    """A grouping factor and its position in Z and Λ."""

    name: str
    codes: Indices
    """The level of each row."""
    level_count: int
    coefficient_count: int
    """The number of random effects for each level."""
    coefficients: slice
    """Its rows of the values of Z, and its diagonal block of the k × k covariance factor."""
    columns: slice
    """Its columns of Z: all levels of the first coefficient, then all levels of the next."""

    def view_by_coefficient(self, vectors: np.ndarray) -> np.ndarray:
        """Return `vectors` (..., q) at `columns`, as a view (..., coefficients, levels)."""
        shape = *vectors.shape[:-1], self.coefficient_count, self.level_count
        return vectors[..., self.columns].reshape(shape)

    def view_by_level(self, vectors: np.ndarray) -> np.ndarray:
        """Return `vectors` (..., q) at `columns`, as a view (..., levels, coefficients)."""
        return self.view_by_coefficient(vectors).swapaxes(-1, -2)


class DesignPattern:
    """The pattern of Z, and the storage of symmetric matrices with the pattern of Z'WZ.

    The nonzero entries of Z are passed to each method as `values` (k, n), which all members of a
    batch share. Panel storage has no fill-in here: after the leaves' diagonal blocks, it is block
    storage. A solver that needs another layout overrides `_plan_storage`.

    Parameters
    ----------
    grouping_factors
        The first is eliminated first, without fill-in among its levels, so it should have the most
        columns. The others should be in decreasing order of level count. Every level must occur in
        the codes.

    Attributes
    ----------
    groupings
        A `Grouping` for each of `grouping_factors`.
    row_count, column_count, coefficient_count
        n, q and k.
    entry_count
        The length of a matrix in panel storage.
    panel_indices
        The index in panel storage of each block entry after the leaves' diagonal blocks.
    is_block_diagonal
        Whether there is only one grouping factor.
    """

    def __init__(self, grouping_factors: GroupingFactors) -> None:
        groupings, self.coefficient_count, self.column_count = [], 0, 0
        for name, codes, level_count, size in grouping_factors:
            coefficients = slice(self.coefficient_count, self.coefficient_count + size)
            columns = slice(self.column_count, self.column_count + level_count * size)
            groupings.append(Grouping(name, codes, level_count, size, coefficients, columns))
            self.coefficient_count, self.column_count = coefficients.stop, columns.stop
        self.groupings = tuple(groupings)
        self.row_count = len(groupings[0].codes)
        self.is_block_diagonal = len(groupings) == 1

        # The remaining attributes are arguments of the kernels; see `design_kernels`.
        self.grouping_table = np.array(
            [
                (
                    each.coefficients.start,
                    each.coefficient_count,
                    each.columns.start,
                    each.level_count,
                )
                for each in groupings
            ]
        )
        self._row_blocks = split_rows(self.row_count)
        level_pairs = self._describe_blocks()
        self.leaf_block_entry_count = self._block_offsets[1]
        self.entry_count, self.panel_indices = self._plan_storage(level_pairs)

    def _plan_storage(self, level_pairs: LevelPairs) -> tuple[int, Indices]:
        """Return `entry_count` and `panel_indices`."""
        indices = np.arange(self.leaf_block_entry_count, self.block_entry_count)
        return self.block_entry_count, indices

    def _describe_blocks(self) -> LevelPairs:
        """Set up block storage, and return the level pairs that occur for every two factors."""
        groupings, count = self.groupings, len(self.groupings)
        self.codes = codes = np.empty((count * (count + 1) // 2, self.row_count), np.int32)
        for index, grouping in enumerate(groupings):
            copy_rows(grouping.codes, codes[index])
        block_counts = {(each, each): each.level_count for each in groupings}
        level_pairs = {}
        for (i, j), pair_codes in zip(combinations(range(count), 2), codes[count:], strict=True):
            left, right = groupings[i], groupings[j]
            pairs = enumerate_pairs(
                codes[i], left.level_count, codes[j], right.level_count, pair_codes
            )
            level_pairs[left, right], block_counts[left, right] = pairs, len(pairs)
        self._block_shapes = [
            (block_count, right.coefficient_count, left.coefficient_count)
            for (left, right), block_count in block_counts.items()
        ]
        self._block_offsets = [0, *accumulate(map(prod, self._block_shapes))]
        self.block_entry_count = self._block_offsets[-1]
        extents = {each: (each.coefficients.start, each.coefficient_count) for each in groupings}
        self.block_descriptors = np.array(
            [
                (*extents[left], *extents[right], offset)
                for (left, right), offset in zip(block_counts, self._block_offsets, strict=False)
            ]
        )
        return level_pairs

    def _view_blocks(self, blocks: np.ndarray, descriptor: int) -> np.ndarray:
        """Return the blocks of one descriptor, from block storage on the last axis of `blocks`."""
        start, stop = self._block_offsets[descriptor : descriptor + 2]
        return blocks[..., start:stop].reshape(blocks.shape[:-1] + self._block_shapes[descriptor])

    def _require_values(self, values: Matrix) -> Matrix:
        return require_shape(values, 2, self.row_count, self.coefficient_count)

    def compute_cross_products(
        self, values: Matrix, weights: Matrix, precision: np.dtype = DOUBLE
    ) -> Matrix:
        """Compute Z'WZ.

        Parameters
        ----------
        values : (k, n)
        weights : (B, n)
            The diagonal of W, of either sign.
        precision
            `DOUBLE` or `EXTENDED`, for the sums over rows.

        Returns
        -------
        (B, entry_count)
            Z'WZ in panel storage.
        """
        values, weights = self._require_values(values), require_shape(weights, 2, self.row_count)
        weighted_values = np.empty(values.shape)

        def sum_rows(rows: slice) -> Matrix:
            panels = np.zeros((len(weights), self.entry_count), precision)
            design_kernels.compute_cross_products(
                self.codes,
                self.grouping_table,
                self.block_descriptors,
                self.panel_indices,
                (rows.start, rows.stop),
                values,
                weights,
                weighted_values,
                np.empty(self.block_entry_count, precision),
                panels,
            )
            return panels

        if precision != DOUBLE:  # NumPy cannot add partial sums in extended precision
            return sum_rows(slice(0, self.row_count))
        return sum_over_rows(sum_rows, self.row_count, self.entry_count / len(values) ** 2)

    def project_vectors(self, values: Matrix, vectors: np.ndarray) -> np.ndarray:
        """Multiply vectors by Z'.

        Parameters
        ----------
        values : (k, n)
        vectors : (B, m, n)

        Returns
        -------
        (B, m, q)
        """
        values, vectors = self._require_values(values), require_shape(vectors, 3, self.row_count)
        batch_size, vector_count, _ = vectors.shape
        group_size = min(batch_size * vector_count, design_kernels.VECTOR_GROUP_SIZE)

        def sum_rows(rows: slice) -> np.ndarray:
            workspace = np.empty(group_size * self.column_count)
            out = np.empty((batch_size, vector_count, self.column_count))
            arguments = (rows.start, rows.stop), values, vectors, workspace, out
            design_kernels.project_vectors(self.codes, self.grouping_table, *arguments)
            return out

        return sum_over_rows(
            sum_rows, self.row_count, self.column_count / len(values), vector_count
        )

    def add_effects(
        self, values: Matrix, effects: Matrix, base: Matrix, overwrite: bool = True
    ) -> Matrix:
        """Add Zb to `base`.

        Parameters
        ----------
        values : (k, n)
        effects : (B, q)
            The random effects b.
        base : (B, n)
            C-contiguous. It is not broadcast.
        overwrite
            Whether the result replaces the contents of `base`, or is a new array.

        Returns
        -------
        (B, n)
        """
        values, effects = self._require_values(values), require_shape(effects, 2, self.column_count)
        require_output(base, get_batch_size(effects, base), self.row_count)
        out = base if overwrite else np.empty(base.shape)

        def add_rows(rows: slice) -> None:
            arguments = (rows.start, rows.stop), values, effects, base, out
            design_kernels.add_effects(self.codes, self.grouping_table, *arguments)

        map_tasks(add_rows, self._row_blocks)
        return out

    def compute_quadratic_forms(self, values: Matrix, panels: Matrix) -> Matrix:
        """Compute the diagonal of ZSZ'.

        Parameters
        ----------
        values : (k, n)
        panels : (B, entry_count)
            A symmetric S in panel storage.

        Returns
        -------
        (B, n)
        """
        out = np.zeros((len(panels), self.row_count))
        values, panels = self._require_values(values), require_shape(panels, 2, self.entry_count)

        def add_rows(rows: slice) -> None:
            design_kernels.add_quadratic_forms(
                self.codes,
                self.grouping_table,
                self.block_descriptors,
                self.panel_indices,
                (rows.start, rows.stop),
                values,
                panels,
                np.empty(self.block_entry_count),
                out,
            )

        map_tasks(add_rows, split_sum(self.row_count, self.block_entry_count / len(values) ** 2))
        return out

    def extract_level_blocks(self, panels: Matrix) -> list[np.ndarray]:
        """Extract the diagonal block of each level from a symmetric matrix.

        Parameters
        ----------
        panels : (B, entry_count)

        Returns
        -------
        list of (B, level_count, coefficient_count, coefficient_count)
            One array for each grouping factor. The first is a view of `panels`.
        """
        panels = require_shape(panels, 2, self.entry_count)
        leaf_count, size, _ = self._block_shapes[0]
        leaf_entry_count, count = self.leaf_block_entry_count, len(self.groupings)
        leaves = panels[:, :leaf_entry_count].reshape(len(panels), size, size, leaf_count)
        blocks = [leaves.transpose(0, 3, 1, 2)]
        for start, shape in zip(self._block_offsets[1:count], self._block_shapes[1:], strict=False):
            indices = self.panel_indices[start - leaf_entry_count :][: prod(shape)]
            blocks.append(panels.take(indices.reshape(shape), axis=1))
        return blocks

    def sum_level_products(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Sum left_j right_j' over the m vectors and the levels j of each grouping factor.

        Parameters
        ----------
        left, right : (B, m, q)

        Returns
        -------
        (B, k, k)
            Block diagonal, with one block for each grouping factor.
        """
        left = require_shape(left, 3, self.column_count)
        right = require_shape(right, 3, self.column_count, left.shape[1])
        size = self.coefficient_count
        shape = get_batch_size(left, right), size, size

        def sum_levels(levels: slice) -> np.ndarray:
            out, bounds = np.zeros(shape), (levels.start, levels.stop)
            design_kernels.add_level_products(self.grouping_table, bounds, left, right, out)
            return out

        level_count = max(each.level_count for each in self.groupings)
        return sum_over_rows(sum_levels, level_count, width=size * left.shape[1])

    def apply_factor(self, covariance_factors: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Multiply vectors by Λ, or by any other matrix with its structure.

        Parameters
        ----------
        covariance_factors : (B, k, k)
            Each grouping factor's diagonal block multiplies the coefficients of all its levels.
        vectors : (B, m, q)

        Returns
        -------
        (B, m, q)
        """
        covariance_factors = require_shape(
            covariance_factors, 3, self.coefficient_count, self.coefficient_count
        )
        vectors = require_shape(vectors, 3, self.column_count)
        out = np.empty((get_batch_size(covariance_factors, vectors), *vectors.shape[1:]))
        design_kernels.apply_factor(self.grouping_table, covariance_factors, vectors, out)
        return out


class CrossProductAccumulator:
    """Sums Z'Z and Z' times m vectors over chunks of rows, so that all rows need not be in memory.

    For a weighted sum, multiply the values and the vectors by the square roots of the weights.

    Parameters
    ----------
    pattern
        The pattern of Z.
    vector_count
        m.
    precision
        `DOUBLE` or `EXTENDED`, for the sums. The inputs are doubles.
    """

    def __init__(self, pattern: DesignPattern, vector_count: int, precision: np.dtype) -> None:
        self._pattern = pattern
        self._blocks = np.zeros(pattern.block_entry_count, precision)
        self._level_sums = np.zeros((vector_count, pattern.column_count), precision)

    def add_rows(self, first_row: int, values: Matrix, vectors: Matrix) -> None:
        """Add the contribution of consecutive rows.

        Parameters
        ----------
        first_row
            The index of the chunk's first row in the data.
        values : (k, chunk length)
        vectors : (m, chunk length)

        Raises
        ------
        ValueError
            If the shapes do not match, or the chunk is not within the data.
        """
        pattern, blocks, level_sums = self._pattern, self._blocks, self._level_sums
        length = values.shape[-1]
        if not 0 <= first_row <= pattern.row_count - length:
            raise ValueError(
                f"Rows {first_row} to {first_row + length} are outside 0 to {pattern.row_count}."
            )
        # Rounding error grows with the number of terms in a running sum. With few sums, and so many
        # terms in each, the chunk is summed separately and then added to the totals.
        has_few_sums = blocks.size + level_sums.size < min(length, MIN_SPLIT_ROW_COUNT)
        is_separate = first_row > 0 and blocks.dtype == DOUBLE and has_few_sums
        if is_separate:
            blocks, level_sums = np.zeros_like(blocks), np.zeros_like(level_sums)
        design_kernels.accumulate_rows(
            pattern.codes,
            pattern.grouping_table,
            pattern.block_descriptors,
            first_row,
            require_shape(values, 2, length, pattern.coefficient_count),
            require_shape(vectors, 2, length, len(level_sums)),
            blocks,
            level_sums,
        )
        if is_separate:
            self._blocks += blocks
            self._level_sums += level_sums

    def merge(self, other: CrossProductAccumulator) -> None:
        """Add the sums of `other`. Both must be in double precision."""
        for own, added in (self._blocks, other._blocks), (self._level_sums, other._level_sums):
            add_in_place(own.reshape(-1), added.reshape(-1))

    def split_sorted_rows(self) -> list[slice] | None:
        """Return ranges of rows that threads can add at the same time, or None if there are none.

        They share no level. That needs one grouping factor with many levels, and sorted rows.
        """
        pattern, codes = self._pattern, self._pattern.codes[0]
        if not pattern.is_block_diagonal or pattern.column_count < MIN_SPLIT_ROW_COUNT:
            return None
        if not map_rows(np.less_equal, codes[:-1], codes[1:], dtype=bool).all():
            return None
        first_codes = codes[[each.start for each in split_evenly(len(codes), 1)]]
        starts = np.unique(codes.searchsorted(first_codes)).tolist()
        return [slice(*bounds) for bounds in pairwise([*starts, len(codes)])]

    def compute_totals(self) -> tuple[Vector, Matrix]:
        """Return the sums over the rows added so far, in the accumulator's precision.

        Returns
        -------
        cross_products : (entry_count,)
            Z'Z in panel storage.
        projections : (m, q)
            Z' times each vector.
        """
        pattern = self._pattern
        panels = np.zeros(pattern.entry_count, self._blocks.dtype)
        projections = np.empty_like(self._level_sums)
        table, kernels = pattern.grouping_table, design_kernels
        copies = [
            partial(kernels.copy_accumulated_projections, table, self._level_sums, projections),
            partial(
                kernels.copy_accumulated_blocks, table, pattern.panel_indices, self._blocks, panels
            ),
        ]
        run_concurrently(copies, projections.size)
        return panels, projections
