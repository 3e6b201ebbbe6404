"""Kernels for products with Z, which is stored as values and level codes and never formed.

`values` is coefficients × rows. The integer tables are attributes of `SymbolicFactorization`:

- A row of `grouping_table` describes a grouping factor: its first coefficient, its coefficient
  count, its first column of Z and its level count.
- A row of `block_descriptors` describes the blocks of Z'WZ between two grouping factors, or between
  a factor and itself: the first coefficient and the coefficient count of each factor, and the
  offset of those blocks in block storage.
- `codes[d, row]` is the block of descriptor d to which a row of the data contributes. The first
  descriptors pair each factor with itself, so their codes are the factors' levels.

A kernel with an argument `rows` processes only that range, so threads can take disjoint ranges.
"""

import numpy as np

from convlab.arrays import IndexRange, Indices, Matrix, Vector
from convlab.linalg.indexing import unpack, view
from convlab.linalg.jit import jit_inline, jit_internal, jit_no_alloc, jit_vectorized
from convlab.linalg.precision import add_product
from convlab.linalg.vector_ops import add_multiple, clear, dot, set_multiple, set_product

VECTOR_GROUP_SIZE = 32
"""Vectors multiplied by Z' in one pass over the rows. Each is a separate stream of memory reads,
and many more than this evict each other from the cache."""
_MIN_RUN_LENGTH, _MIN_SCALAR_RUN_LENGTH = 8, 24
"""Summing by runs of equal codes is faster from this mean run length; the second is for 1 × 1
blocks. The choice does not affect the result, as both methods add the same terms in order."""
_SAMPLE_ROW_COUNT = 256
"""The mean run length is estimated from this many rows."""


@jit_inline
def _scatter_add_loop(
    codes: Indices,
    start: int,
    left: Matrix,
    left_count: int,
    right: Matrix,
    right_count: int,
    sums: Vector,
) -> None:
    for row in range(start, len(codes)):
        block = view(sums, codes[row] * right_count * left_count, (right_count, left_count))
        for j in range(right_count):
            value = right[j, row]
            for i in range(left_count):
                block[j, i] = add_product(block[j, i], left[i, row], value)


@jit_internal
def _estimate_run_length(codes: Indices) -> float:
    """Return the mean number of consecutive rows with one code, as in data sorted by group."""
    row_count, run_count = min(len(codes), _SAMPLE_ROW_COUNT), 1
    for row in range(1, row_count):
        run_count += codes[row] != codes[row - 1]
    return row_count / run_count


@jit_internal
def _scatter_add_runs(
    codes: Indices,
    start: int,
    left: Matrix,
    left_count: int,
    right: Matrix,
    right_count: int,
    sums: Vector,
) -> None:
    """Keep a 2 × 2 tile of a block in registers throughout each run of equal codes.

    In a block with an odd dimension, the last tile computes the same entries twice.
    """
    while start < len(codes):
        stop = start + 1
        while stop < len(codes) and codes[stop] == codes[start]:
            stop += 1
        block = view(sums, codes[start] * right_count * left_count, (right_count, left_count))
        for j0 in range(0, right_count, 2):
            j1 = min(j0 + 1, right_count - 1)
            for i0 in range(0, left_count, 2):
                i1 = min(i0 + 1, left_count - 1)
                s00, s01, s10, s11 = block[j0, i0], block[j0, i1], block[j1, i0], block[j1, i1]
                for row in range(start, stop):
                    s00 = add_product(s00, left[i0, row], right[j0, row])
                    s01 = add_product(s01, left[i1, row], right[j0, row])
                    s10 = add_product(s10, left[i0, row], right[j1, row])
                    s11 = add_product(s11, left[i1, row], right[j1, row])
                block[j0, i0], block[j0, i1], block[j1, i0], block[j1, i1] = s00, s01, s10, s11
        start = stop


@jit_vectorized
def _scatter_add_outer_products(
    codes: Indices,
    start: int,
    left: Matrix,
    left_count: int,
    right: Matrix,
    right_count: int,
    sums: Vector,
) -> None:
    """Add right[:right_count, row] left[:left_count, row]' to block `codes[row]` of `sums`.

    It does so for the rows from `start` to the end of `codes`. The later branches inline one
    loop with the most common block sizes as compile-time constants.
    """
    is_scalar = left_count == right_count == 1
    min_run_length = _MIN_SCALAR_RUN_LENGTH if is_scalar else _MIN_RUN_LENGTH
    if _estimate_run_length(codes[start:]) >= min_run_length:
        _scatter_add_runs(codes, start, left, left_count, right, right_count, sums)
    elif is_scalar:
        _scatter_add_loop(codes, start, left, 1, right, 1, sums)
    elif left_count == 1 and right_count == 2:
        _scatter_add_loop(codes, start, left, 1, right, 2, sums)
    elif left_count == 1 and right_count == 3:
        _scatter_add_loop(codes, start, left, 1, right, 3, sums)
    elif left_count == 1:
        _scatter_add_loop(codes, start, left, 1, right, right_count, sums)
    elif left_count == 2:
        _scatter_add_loop(codes, start, left, 2, right, right_count, sums)
    elif left_count == 3:
        _scatter_add_loop(codes, start, left, 3, right, right_count, sums)
    else:
        _scatter_add_loop(codes, start, left, left_count, right, right_count, sums)


@jit_internal
def _add_to_blocks(
    codes: Indices,
    block_descriptors: Indices,
    first_row: int,
    rows: IndexRange,
    left: Matrix,
    right: Matrix,
    blocks: Vector,
) -> None:
    """Add Z_left'Z_right to `blocks`, for `rows` of values that begin at `first_row`."""
    for index in range(len(block_descriptors)):
        left_start, left_count, right_start, right_count, offset = unpack(
            block_descriptors[index], 5
        )
        row_codes = view(codes[index], first_row, rows[1])
        _scatter_add_outer_products(
            row_codes,
            rows[0],
            left[left_start:],
            left_count,
            right[right_start:],
            right_count,
            blocks[offset:],
        )


@jit_internal
def _add_to_level_sums(
    codes: Indices,
    grouping_table: Indices,
    first_row: int,
    rows: IndexRange,
    values: Matrix,
    vectors: Matrix,
    level_sums: Vector,
) -> None:
    """Add Z' times `vectors` to `level_sums`, for `rows` of arrays that begin at `first_row`.

    `level_sums` is levels × vectors × coefficients for each factor, so that one row of the data
    updates one contiguous block.
    """
    for index in range(len(grouping_table)):
        start, size, column, _ = unpack(grouping_table[index], 4)
        row_codes = view(codes[index], first_row, rows[1])
        sums = level_sums[column * len(vectors) :]
        _scatter_add_outer_products(
            row_codes, rows[0], values[start:], size, vectors, len(vectors), sums
        )


@jit_internal
def _copy_level_sums(grouping_table: Indices, level_sums: Vector, out: Matrix) -> None:
    """Rearrange the result of `_add_to_level_sums` into `out`, which is vectors × columns."""
    vector_count = len(out)
    for index in range(len(grouping_table)):
        _, size, column, level_count = unpack(grouping_table[index], 4)
        sums = view(level_sums, column * vector_count, (level_count, vector_count * size))
        for j in range(vector_count):
            for i in range(size):
                target = out[j, column + i * level_count :]
                for level in range(level_count):
                    target[level] = sums[level, j * size + i]


@jit_internal
def _copy_blocks_to_panels(
    grouping_table: Indices, panel_indices: Indices, blocks: Vector, panels: Vector
) -> None:
    """Copy a matrix from block storage to panel storage, leaving the fill-in entries unchanged."""
    _, size, _, leaf_count = unpack(grouping_table[0], 4)
    for entry in range(size * size):
        for leaf in range(leaf_count):
            panels[entry * leaf_count + leaf] = blocks[leaf * size * size + entry]
    remaining = blocks[leaf_count * size * size :]
    for index in range(len(panel_indices)):
        panels[panel_indices[index]] = remaining[index]


@jit_internal
def _copy_panels_to_blocks(
    grouping_table: Indices, panel_indices: Indices, panels: Vector, blocks: Vector
) -> None:
    """The inverse of `_copy_blocks_to_panels`."""
    _, size, _, leaf_count = unpack(grouping_table[0], 4)
    for entry in range(size * size):
        for leaf in range(leaf_count):
            blocks[leaf * size * size + entry] = panels[entry * leaf_count + leaf]
    remaining = blocks[leaf_count * size * size :]
    for index in range(len(panel_indices)):
        remaining[index] = panels[panel_indices[index]]


@jit_no_alloc
def accumulate_rows(
    codes: Indices,
    grouping_table: Indices,
    block_descriptors: Indices,
    first_row: int,
    values: Matrix,
    vectors: Matrix,
    blocks: Vector,
    level_sums: Matrix,
) -> None:
    """Add Z'Z to `blocks` and Z' times `vectors` to `level_sums`, for the rows from `first_row`."""
    rows = np.intp(0), values.shape[1]
    _add_to_blocks(codes, block_descriptors, first_row, rows, values, values, blocks)
    for start in range(0, len(vectors), VECTOR_GROUP_SIZE):
        group = vectors[start : start + VECTOR_GROUP_SIZE]
        sums = view(level_sums[start:], 0, len(group) * level_sums.shape[1])
        _add_to_level_sums(codes, grouping_table, first_row, rows, values, group, sums)


@jit_no_alloc
def copy_accumulated_blocks(
    grouping_table: Indices, panel_indices: Indices, blocks: Vector, panels: Vector
) -> None:
    """Rearrange the `blocks` of `accumulate_rows` into `panels`."""
    _copy_blocks_to_panels(grouping_table, panel_indices, blocks, panels)


@jit_no_alloc
def copy_accumulated_projections(
    grouping_table: Indices, level_sums: Matrix, projections: Matrix
) -> None:
    """Rearrange the `level_sums` of `accumulate_rows` into `projections`."""
    for start in range(0, len(projections), VECTOR_GROUP_SIZE):
        group = projections[start : start + VECTOR_GROUP_SIZE]
        _copy_level_sums(grouping_table, view(level_sums[start:], 0, group.size), group)


@jit_no_alloc
def compute_cross_products(
    codes: Indices,
    grouping_table: Indices,
    block_descriptors: Indices,
    panel_indices: Indices,
    rows: IndexRange,
    values: Matrix,
    weights: Matrix,
    weighted_values: Matrix,
    blocks: Vector,
    panels: Matrix,
) -> None:
    """Write each member's Z'WZ to `panels`. `weighted_values` and `blocks` are workspace."""
    for member in range(len(panels)):
        for i in range(len(values)):
            start, stop = rows
            set_product(weighted_values[i, start:stop], values[i, start:], weights[member, start:])
        clear(blocks)
        _add_to_blocks(codes, block_descriptors, 0, rows, weighted_values, values, blocks)
        _copy_blocks_to_panels(grouping_table, panel_indices, blocks, panels[member])


@jit_no_alloc
def project_vectors(
    codes: Indices,
    grouping_table: Indices,
    rows: IndexRange,
    values: Matrix,
    vectors: np.ndarray,
    workspace: Vector,
    out: np.ndarray,
) -> None:
    """Write Z' times each of `vectors` to `out`, treating all members' vectors as one list."""
    vector_count = vectors.shape[0] * vectors.shape[1]
    inputs = view(vectors, 0, (vector_count, vectors.shape[2]))
    outputs = view(out, 0, (vector_count, out.shape[2]))
    for start in range(0, vector_count, VECTOR_GROUP_SIZE):
        stop = start + VECTOR_GROUP_SIZE
        level_sums = workspace[: outputs[start:stop].size]
        clear(level_sums)
        _add_to_level_sums(codes, grouping_table, 0, rows, values, inputs[start:stop], level_sums)
        _copy_level_sums(grouping_table, level_sums, outputs[start:stop])


@jit_no_alloc
def add_effects(
    codes: Indices,
    grouping_table: Indices,
    rows: IndexRange,
    values: Matrix,
    effects: Matrix,
    base: Matrix,
    out: Matrix,
) -> None:
    """Write `base` plus Z times each member's `effects` to `out`, which may be `base`."""
    for member in range(len(out)):
        target, source = out[member], base[member % len(base)]
        for index in range(len(grouping_table)):
            start, size, column, level_count = unpack(grouping_table[index], 4)
            levels = codes[index]
            for i in range(size):
                row_values = values[start + i]
                level_effects = effects[member % len(effects), column + i * level_count :]
                for row in range(rows[0], rows[1]):
                    target[row] = source[row] + row_values[row] * level_effects[levels[row]]
                source = target


@jit_no_alloc
def add_quadratic_forms(
    codes: Indices,
    grouping_table: Indices,
    block_descriptors: Indices,
    panel_indices: Indices,
    rows: IndexRange,
    values: Matrix,
    panels: Matrix,
    blocks: Vector,
    out: Matrix,
) -> None:
    """Add diag(ZSZ') to `out`, for each member's symmetric S in `panels`. `blocks` is workspace."""
    for member in range(len(out)):
        _copy_panels_to_blocks(grouping_table, panel_indices, panels[member], blocks)
        target = out[member]
        for index in range(len(block_descriptors)):
            left_start, left_count, right_start, right_count, offset = unpack(
                block_descriptors[index], 5
            )
            row_codes, block_size = codes[index], left_count * right_count
            multiplicity = 1.0 if left_start == right_start else 2.0
            for j in range(right_count):
                for i in range(left_count):
                    left, right = values[left_start + i], values[right_start + j]
                    entries = blocks[offset + j * left_count + i :]
                    for row in range(rows[0], rows[1]):
                        entry = entries[row_codes[row] * block_size]
                        target[row] += multiplicity * left[row] * entry * right[row]


@jit_no_alloc
def apply_factor(
    grouping_table: Indices, covariance_factors: np.ndarray, vectors: np.ndarray, out: np.ndarray
) -> None:
    """Multiply the coefficients of every level in `vectors` by its block of the member's Λ."""
    for member in range(len(out)):
        covariance_factor = covariance_factors[member % len(covariance_factors)]
        for vector in range(out.shape[1]):
            for index in range(len(grouping_table)):
                start, size, column, level_count = unpack(grouping_table[index], 4)
                source = view(vectors[member % len(vectors), vector], column, (size, level_count))
                target = view(out[member, vector], column, (size, level_count))
                for i in range(size):
                    set_multiple(target[i], covariance_factor[start + i, start], source[0])
                    for j in range(1, size):
                        add_multiple(target[i], covariance_factor[start + i, start + j], source[j])


@jit_no_alloc
def add_level_products(
    grouping_table: Indices,
    levels: IndexRange,
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add Σ left_j right_j', over the vectors and j in `levels`, to each block of `out`."""
    for member in range(len(out)):
        for vector in range(left.shape[1]):
            for index in range(len(grouping_table)):
                start, size, column, level_count = unpack(grouping_table[index], 4)
                left_part = view(left[member % len(left), vector], column, (size, level_count))
                right_part = view(right[member % len(right), vector], column, (size, level_count))
                first, stop = min(levels[0], level_count), min(levels[1], level_count)
                for i in range(size):
                    for j in range(size):
                        product = dot(left_part[i, first:stop], right_part[j, first:])
                        out[member, start + i, start + j] += product
