"""Dense kernels for one front, whose `panel` is [R_pp U] and whose frontal matrix is `front`.

Large panels in double precision use BLAS and LAPACK. Others use loops, in either precision.

A row-major upper triangle is LAPACK's column-major lower triangle. So the calls pass "L", and every
operand is transposed. S is the selected inverse, as in the package docstring.
"""

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.linalg.blas import call_fortran
from convlab.linalg.jit import jit_internal, jit_no_alloc
from convlab.linalg.precision import add_product, compute_sqrt, divide, is_extended
from convlab.linalg.vector_ops import add_multiple, set_multiple

_MIN_LAPACK_OPERATIONS = 2000
"""Below this value of pivot columns × width², the overhead of a LAPACK call exceeds its gain."""
_TRANSPOSE_TILE_SIZE = 16
"""The number of rows that are transposed together, so that their cache lines are reused."""


@jit_internal
def _uses_lapack(panel: Matrix) -> bool:
    return not is_extended(panel) and panel.size * panel.shape[1] > _MIN_LAPACK_OPERATIONS


@jit_no_alloc
def cholesky_in_place(panel: Matrix, shift: float, unshifted_pivots: Vector) -> None:
    """Overwrite `panel` = [A B] with [R R⁻ᵀB], where R'R = A + shift × I.

    Parameters
    ----------
    panel : (p, p + r)
        Only the upper triangle of A is used.
    shift
        Added to each pivot last, after the updates from earlier rows.
    unshifted_pivots : (p,)
        Receives R_ii² − shift, with full relative accuracy even when it is tiny. If the matrix is
        not positive definite, some entry is NaN or at most −shift.
    """
    pivot_count = len(panel)
    if _uses_lapack(panel):
        _factorize_with_lapack(panel, shift, unshifted_pivots)
        return
    for i in range(pivot_count):
        unshifted_pivots[i] = panel[i, i].real
        panel[i, i] = compute_sqrt(add_product(panel[i, i], shift, 1.0))
        set_multiple(panel[i, i + 1 :], divide(1.0, panel[i, i]), panel[i, i + 1 :])
        for j in range(i + 1, pivot_count):
            add_multiple(panel[j, j:], -panel[i, j], panel[i, j:])


@jit_internal
def _factorize_with_lapack(panel: Matrix, shift: float, unshifted_pivots: Vector) -> None:
    """`cholesky_in_place`, with R_jj² − shift recomputed as A_jj − Σ_{i<j} R_ij²."""
    pivot_count, width = panel.shape
    for i in range(pivot_count):
        unshifted_pivots[i] = panel[i, i].real
        panel[i, i] += shift
    info = call_fortran("dpotrf", "L", (pivot_count, panel, width, 0))
    operands = (panel, width, panel[0, pivot_count:], width)
    call_fortran("dtrsm", "RLTN", (width - pivot_count, pivot_count, 1.0, *operands))
    for i in range(pivot_count):
        row, pivots = panel[i, i + 1 : pivot_count], unshifted_pivots[i + 1 : pivot_count]
        for j in range(len(pivots)):
            pivots[j] -= row[j].real * row[j].real
    if info:
        unshifted_pivots[0] = np.nan


@jit_internal
def update_boundary(panel: Matrix, front: Matrix) -> None:
    """Subtract U'U from the upper triangle of the boundary block F_rr of `front`."""
    pivot_count, width = panel.shape
    if _uses_lapack(panel):
        operands = (panel[0, pivot_count:], width, 1.0, front[pivot_count, pivot_count:], width)
        call_fortran("dsyrk", "LN", (width - pivot_count, pivot_count, -1.0, *operands))
        return
    for i in range(pivot_count):
        for a in range(pivot_count, width):
            add_multiple(front[a, a:], -panel[i, a], panel[i, a:])


@jit_internal
def invert(panel: Matrix, front: Matrix, workspace: Matrix) -> None:
    """Apply Takahashi's recurrence: fill the pivot rows of `front` from its boundary block S_rr.

    They receive X_pr = −R_pp⁻¹U S_rr and the upper triangle of X_pp = R_pp⁻¹(R_pp⁻ᵀ − U X_pr').
    X_pp is the block of C⁻¹, and neither is yet multiplied by Λ_p. `workspace` has the shape of U.
    """
    pivot_count, width = panel.shape
    if _uses_lapack(panel):
        _invert_with_lapack(panel, front, workspace)
        return
    for i in range(pivot_count - 1, -1, -1):
        reciprocal = 1 / panel[i, i]
        for a in range(pivot_count, width):
            total = 0.0
            for column in range(i + 1, width):
                total -= panel[i, column] * front[column, a]
            front[i, a] = total * reciprocal
        for j in range(pivot_count - 1, i - 1, -1):
            total = reciprocal if j == i else 0.0
            for column in range(i + 1, width):
                total -= panel[i, column] * front[j, column]
            front[i, j] = front[j, i] = total * reciprocal


@jit_internal
def _invert_with_lapack(panel: Matrix, front: Matrix, solved: Matrix) -> None:
    """`invert`, as Y = R_pp⁻¹U in `solved`, X_pr = −Y S_rr and X_pp = (R_pp'R_pp)⁻¹ − X_pr Y'."""
    pivot_count, width = panel.shape
    boundary_size, off_diagonal = width - pivot_count, front[0, pivot_count:]
    for i in range(pivot_count):
        set_multiple(front[i, i:pivot_count], 1.0, panel[i, i:])
        set_multiple(solved[i], 1.0, panel[i, pivot_count:])
    call_fortran("dpotri", "L", (pivot_count, front, width, 0))
    if boundary_size:
        shape, boundary_block = (boundary_size, pivot_count), front[pivot_count, pivot_count:]
        call_fortran("dtrsm", "RLNN", (*shape, 1.0, panel, width, solved, boundary_size))
        operands = (boundary_block, width, solved[0], boundary_size, 0.0, off_diagonal, width)
        call_fortran("dgemm", "NN", (boundary_size, pivot_count, boundary_size, -1.0, *operands))
        operands = (solved[0], boundary_size, off_diagonal, width, 1.0, front[0], width)
        call_fortran("dgemm", "TN", (pivot_count, pivot_count, boundary_size, -1.0, *operands))


@jit_internal
def symmetrize(matrix: Matrix, row_count: int) -> None:
    """Copy the first `row_count` rows of the upper triangle of `matrix` to its lower triangle."""
    for start in range(0, row_count, _TRANSPOSE_TILE_SIZE):
        for column in range(start, len(matrix)):
            target = matrix[column, start : min(start + _TRANSPOSE_TILE_SIZE, row_count, column)]
            for row in range(len(target)):
                target[row] = matrix[start + row, column]
