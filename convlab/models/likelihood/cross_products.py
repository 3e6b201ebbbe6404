"""The reduction of a Gaussian model's rows to the cross-products on which its deviance depends."""

from functools import partial
from typing import NamedTuple

import numpy as np

from convlab.arrays import Matrix, Tensor, Vector
from convlab.linalg.dense import add_inner_products
from convlab.linalg.design_pattern import CrossProductAccumulator
from convlab.linalg.parallel import map_tasks, split_sum
from convlab.linalg.precision import DOUBLE
from convlab.models.likelihood.random_effects import RandomEffects
from convlab.models.likelihood.whitening import Whitening

_CHUNK_VALUES, _MIN_CHUNK_ROWS = 200_000, 2048
"""Rows are whitened and summed in chunks of about this many values, which stay in the cache."""


class CrossProducts(NamedTuple):
    """Cross-products of Z and D = [X, y − Xβ̂], both whitened, where β̂ is the least-squares fit."""

    random: Matrix
    """(1, entries) Z'WZ, in panel storage."""
    mixed: Tensor
    """(responses, p + 1, q) D'WZ."""
    dense: Tensor
    """(responses, p + 1, p + 1) D'WD."""


def reduce_rows(
    random: RandomEffects,
    fixed: Matrix,
    fixed_basis: Whitening,
    responses: Matrix,
    least_squares: Matrix,
    weights: Vector | None,
    precision: np.dtype,
) -> CrossProducts:
    """Sum the cross-products in `precision`, for each of `responses` and its `least_squares` β̂."""
    (response_count, row_count), width = responses.shape, fixed.shape[1] + 1
    size, vector_count = random.symbolic.coefficient_count, response_count * width
    chunk_length = max(_MIN_CHUNK_ROWS, _CHUNK_VALUES // (size + vector_count))

    create_accumulator = partial(CrossProductAccumulator, random.symbolic, vector_count, precision)
    total = create_accumulator()
    disjoint_tasks = total.split_sorted_rows() if precision == DOUBLE else None

    def sum_rows(task: slice) -> tuple[CrossProductAccumulator, Tensor]:
        accumulator = total if disjoint_tasks or not task.start else create_accumulator()
        gram = np.zeros((response_count, width, width), precision)
        for start in range(task.start, task.stop, chunk_length):
            rows = slice(start, min(start + chunk_length, task.stop))
            chunk = np.empty((size + vector_count, rows.stop - start))
            values, dense = chunk[:size], chunk[size:].reshape(response_count, width, -1)
            random.compute_values(rows, values)
            dense[1:, :-1] = fixed_basis.transform_columns(fixed[rows], dense[0, :-1])
            for response, coefficients, out in zip(responses, least_squares, dense, strict=True):
                np.subtract(response[rows], np.dot(coefficients, out[:-1]), out=out[-1])
            if weights is not None:
                chunk *= np.sqrt(weights[rows])
            accumulator.add_rows(start, values, chunk[size:])
            add_inner_products(gram, 1.0, dense, dense)
        return accumulator, gram

    tasks = [slice(0, row_count)]
    if precision == DOUBLE:  # NumPy cannot add partial sums in extended precision
        symbolic = random.symbolic
        sum_count = symbolic.block_entry_count + symbolic.column_count * vector_count
        tasks = split_sum(row_count, sum_count / (size + vector_count) ** 2, size + vector_count)
    (_, gram), *others = map_tasks(sum_rows, disjoint_tasks or tasks)
    for accumulator, other_gram in others:
        if accumulator is not total:
            total.merge(accumulator)
        gram += other_gram
    panels, projections = total.compute_totals()
    return CrossProducts(panels[None], projections.reshape(response_count, width, -1), gram)
