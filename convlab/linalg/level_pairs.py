"""Enumeration of the pairs of levels of two grouping factors that share a row of the data."""

import numpy as np

from convlab.arrays import Indices
from convlab.linalg.jit import jit_inline, jit_no_alloc

_MAX_CELLS_PER_ROW = 2
"""Up to this size, a table of all possible pairs is faster than sorting and uses no more memory."""


def enumerate_pairs(
    left: Indices, left_level_count: int, right: Indices, right_level_count: int, codes: Indices
) -> Indices:
    """Find the distinct pairs (left[row], right[row]), in linear time.

    Parameters
    ----------
    left, right : (n,)
        The level of each row in the two factors.
    left_level_count, right_level_count
        The factors' level counts.
    codes : (n,)
        Receives the index of each row's pair.

    Returns
    -------
    (pair count, 2)
        The pairs, sorted by their right level.
    """
    pairs = np.empty((len(left), 2), np.int32)
    if left_level_count * right_level_count <= _MAX_CELLS_PER_ROW * len(left):
        table = np.zeros((right_level_count, left_level_count), np.int32)
        return pairs[: _enumerate_by_table(left, right, table, pairs, codes)]
    bucket_ends = np.zeros(right_level_count + 1, np.int64)
    workspace = bucket_ends, np.empty(len(left), np.uint32), np.zeros(left_level_count, np.int32)
    return pairs[: _enumerate_by_sorting(left, right, *workspace, pairs, codes)]


@jit_no_alloc
def _enumerate_by_table(
    left: Indices, right: Indices, table: Indices, pairs: Indices, codes: Indices
) -> int:
    """Mark the cells of the zeroed `table` that occur, number them, and return their count."""
    for row in range(len(left)):
        table[right[row], left[row]] = 1
    count = 0
    for right_level in range(len(table)):
        for left_level in range(table.shape[1]):
            # An empty cell is written and then overwritten, which avoids an unpredictable branch.
            occurs, table[right_level, left_level] = table[right_level, left_level], count
            if count < len(pairs):
                pairs[count, 0], pairs[count, 1] = left_level, right_level
            count += occurs
    for row in range(len(left)):
        codes[row] = table[right[row], left[row]]
    return count


@jit_no_alloc
def _enumerate_by_sorting(
    left: Indices,
    right: Indices,
    bucket_ends: Indices,
    sorted_rows: Indices,
    last_pair: Indices,
    pairs: Indices,
    codes: Indices,
) -> int:
    """Sort the rows by right level with a counting sort, number the pairs, and return their count.

    `last_pair[level]` is 1 plus the index of the most recent pair with that left level, or 0.
    A row that repeats the previous pair is not sorted, but takes its code at the end.
    """
    for row in range(len(right)):
        if not _repeats_previous_pair(left, right, row):
            bucket_ends[right[row] + 1] += 1
    for right_level in range(len(bucket_ends) - 1):
        bucket_ends[right_level + 1] += bucket_ends[right_level]
    for row in range(len(left)):
        if not _repeats_previous_pair(left, right, row):
            sorted_rows[bucket_ends[right[row]]] = row
            bucket_ends[right[row]] += 1

    count = position = 0
    for right_level in range(len(bucket_ends) - 1):
        count_before_bucket = count
        while position < bucket_ends[right_level]:
            row = sorted_rows[position]
            left_level = left[row]
            if last_pair[left_level] <= count_before_bucket:
                pairs[count, 0], pairs[count, 1] = left_level, right_level
                count += 1
                last_pair[left_level] = count
            codes[row] = last_pair[left_level] - 1
            position += 1
    code = 0
    for row in range(len(left)):
        codes[row] = code = code if _repeats_previous_pair(left, right, row) else codes[row]
    return count


@jit_inline
def _repeats_previous_pair(left: Indices, right: Indices, row: int) -> bool:
    return row > 0 and (left[row] == left[row - 1]) & (right[row] == right[row - 1])
