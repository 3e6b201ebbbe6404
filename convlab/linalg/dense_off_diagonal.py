"""The kernels of `off_diagonal_blocks` for a dense layout in double precision, through BLAS.

`panels` is the U of all leaves, as one matrix with `size` consecutive rows for each leaf. Vectors
are ordered by coefficient instead, so matrix-vector products take every `size`-th row at a time.
"""

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.linalg.blas import call_fortran
from convlab.linalg.indexing import view
from convlab.linalg.jit import jit_internal
from convlab.linalg.layout import GATHER_ROW_COUNT
from convlab.linalg.vector_ops import dot, set_multiple


@jit_internal
def update_front(panels: Matrix, front: Matrix) -> None:
    """Subtract U'U from the upper triangle of `front`."""
    row_count, width = panels.shape
    call_fortran("dsyrk", "LN", (width, row_count, -1.0, panels, width, 1.0, front, width))


@jit_internal
def are_all_equal(values: Vector) -> bool:
    are_equal = True
    for index in range(len(values)):
        are_equal &= values[index] == values[0]
    return are_equal


@jit_internal
def fill_mean_correction(update: Matrix, front: Matrix, corrections: Vector) -> None:
    """Fill `corrections` with the mean of U S_rr U' over leaves that have one coefficient.

    If their pivots are equal, as in a balanced design, the trace term depends only on that mean.
    The sum is tr(S_rr U'U), so `update` = −U'U gives it without a pass over the leaves.
    """
    total = 0.0
    for i in range(len(front)):
        total += update[i, i] * front[i, i] - 2 * dot(update[i, i:], front[i, i:])
    for leaf in range(len(corrections)):
        corrections[leaf] = total / len(corrections)


@jit_internal
def compute_corrections(
    panels: Matrix, front: Matrix, workspace: Vector, corrections: np.ndarray
) -> None:
    """Write each leaf's U S_rr U' to `corrections`, and halve the diagonal of S_rr in `front`.

    With T the upper triangle of the result, S_rr = T + T'. Multiplying by a triangle takes half the
    operations of a full product.
    """
    (size, _, leaf_count), width = corrections.shape, len(front)
    for i in range(width):
        front[i, i] /= 2
    chunk_size = max(GATHER_ROW_COUNT // size, 1)
    for start in range(0, leaf_count, chunk_size):
        rows = panels[start * size : (start + chunk_size) * size]
        product = view(workspace, 0, rows.shape)
        set_multiple(workspace[: rows.size], 1.0, view(rows, 0, rows.size))
        call_fortran("dtrmm", "LLNN", (width, len(rows), 1.0, front, width, product, width))
        for row in range(len(rows)):
            leaf, i = start + row // size, row % size
            for j in range(i + 1):
                other_row = row - i + j
                total = dot(product[row], rows[other_row])
                total += total if i == j else dot(product[other_row], rows[row])
                corrections[i, j, leaf] = corrections[j, i, leaf] = total


@jit_internal
def update_forward(panels: Matrix, size: int, vectors: Matrix) -> None:
    """Subtract U'z_p from the front's entries of each of `vectors`."""
    leaf_count, width = len(panels) // size, panels.shape[1]
    for index in range(len(vectors)):
        for i in range(size):
            operands = (vectors[index, i * leaf_count :], 1, 1.0, vectors[index, len(panels) :], 1)
            call_fortran(
                "dgemv", "N", (width, leaf_count, -1.0, panels[i], size * width, *operands)
            )


@jit_internal
def update_backward(panels: Matrix, size: int, vector: Vector, effects: Vector) -> None:
    """Subtract U b_r from the leaves' entries of `vector`."""
    leaf_count, width = len(panels) // size, panels.shape[1]
    for i in range(size):
        operands = (effects[len(panels) :], 1, 1.0, vector[i * leaf_count :], 1)
        call_fortran("dgemv", "T", (width, leaf_count, -1.0, panels[i], size * width, *operands))
