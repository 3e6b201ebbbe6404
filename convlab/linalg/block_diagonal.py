"""Kernels for the leaves' diagonal blocks, vectorized across leaves.

An array of blocks is size × size × leaves, and a vector starts with size × leaves entries. Each
kernel is a textbook algorithm for one small matrix, in which every scalar operation is replaced by
a vector operation on a *tile* of consecutive leaves.

`cholesky` holds each leaf's upper-triangular R_pp, with the reciprocals of its diagonal entries in
their place. Its lower triangle is unused. `covariance_factor` is Λ, whose leading block is the
leaves'. A kernel reads and writes only the range `leaves`, so threads can take disjoint ranges.
"""

import numpy as np

from convlab.arrays import IndexRange, Matrix, Vector
from convlab.linalg.indexing import view
from convlab.linalg.jit import jit_inline, jit_internal, jit_vectorized
from convlab.linalg.precision import add_product, compute_sqrt, divide
from convlab.linalg.vector_ops import (
    add_combination,
    add_multiple,
    dot,
    multiply,
    set_combination,
    set_multiple,
    subtract_product,
)

TILE_SIZE = 256
"""The number of leaves in a tile, whose blocks stay in the cache throughout a kernel."""


@jit_inline
def _view_tile(blocks: np.ndarray, start: int, count: int, i: int, j: int) -> Vector:
    """Return blocks[i, j, start : start + count]."""
    return view(blocks, (i * blocks.shape[1] + j) * blocks.shape[2] + start, count)


@jit_inline
def _view_segment(vectors: Matrix, vector: int, start: int, count: int) -> Vector:
    """Return vectors[vector, start : start + count]."""
    return view(vectors, vector * vectors.shape[1] + start, count)


@jit_internal
def _combine_tiles(
    out: Vector, covariance_factor: Matrix, i: int, size: int, tiles: Vector, stride: int
) -> None:
    """Write entry i of Λ'x to `out`, where entry j of x is the tile at j × `stride` in `tiles`."""
    if size % 2:
        set_multiple(out, covariance_factor[0, i], tiles)
    else:
        set_combination(
            out,
            covariance_factor[0, i],
            tiles,
            covariance_factor[1, i],
            view(tiles, stride, len(out)),
        )
    for j in range(2 - size % 2, size, 2):  # two terms a pass halve the loads and stores of `out`
        first, second = view(tiles, j * stride, len(out)), view(tiles, (j + 1) * stride, len(out))
        add_combination(out, covariance_factor[j, i], first, covariance_factor[j + 1, i], second)


@jit_internal
def factorize(
    leaves: IndexRange,
    cross_products: Vector,
    covariance_factor: Matrix,
    cholesky: np.ndarray,
    pivot_minus_one: Vector,
    workspace: Vector,
) -> None:
    """Write the Cholesky factor of Λ'AΛ + I, row by row, for each block A in `cross_products`."""
    size, _, leaf_count = cholesky.shape
    for start in range(leaves[0], leaves[1], TILE_SIZE):
        count = min(TILE_SIZE, leaves[1] - start)
        for i in range(size):
            for j in range(size):  # row i of Λ'A
                column = cross_products[j * leaf_count + start :]
                entry = view(workspace, j * count, count)
                _combine_tiles(entry, covariance_factor, i, size, column, size * leaf_count)
            diagonal = _view_tile(cholesky, start, count, i, i)
            for j in range(i, size):
                entry = _view_tile(cholesky, start, count, i, j)
                _combine_tiles(entry, covariance_factor, j, size, workspace, count)
                for m in range(i):
                    left = _view_tile(cholesky, start, count, m, i)
                    subtract_product(entry, left, _view_tile(cholesky, start, count, m, j))
                if j > i:
                    multiply(entry, diagonal)
                else:
                    _finish_pivots(diagonal, view(pivot_minus_one, i * leaf_count + start, count))


@jit_vectorized
def _finish_pivots(diagonal: Vector, pivot_minus_one: Vector) -> None:
    """Move each R_ii² − 1 from `diagonal` to `pivot_minus_one`, and leave 1 / R_ii in its place."""
    for n in range(len(diagonal)):
        pivot_minus_one[n] = diagonal[n].real
        diagonal[n] = divide(1.0, compute_sqrt(add_product(diagonal[n], 1.0, 1.0)))


@jit_internal
def substitute_forward(
    leaves: IndexRange,
    cholesky: np.ndarray,
    covariance_factor: Matrix,
    projections: Matrix,
    shifts: Matrix,
    z: Matrix,
    unshifted: Matrix,
) -> None:
    """Write the leaves' entries of the outputs of `cholesky_kernels.substitute_forward`."""
    size, _, leaf_count = cholesky.shape
    for start in range(leaves[0], leaves[1], TILE_SIZE):
        count = min(TILE_SIZE, leaves[1] - start)
        for vector in range(len(z)):
            for i in range(size):
                offset = i * leaf_count + start
                entry = _view_segment(z, vector, offset, count)
                _combine_tiles(
                    entry, covariance_factor, i, size, projections[vector, start:], leaf_count
                )
                for j in range(i):
                    solved = _view_segment(z, vector, j * leaf_count + start, count)
                    subtract_product(entry, _view_tile(cholesky, start, count, j, i), solved)
                if len(unshifted):
                    set_multiple(_view_segment(unshifted, vector, offset, count), 1.0, entry)
                if len(shifts):
                    add_multiple(entry, 1.0, _view_segment(shifts, vector, offset, count))
                multiply(entry, _view_tile(cholesky, start, count, i, i))


@jit_internal
def _solve_tiles(cholesky: np.ndarray, start: int, count: int, tiles: Vector, stride: int) -> None:
    """Overwrite x with R_pp⁻¹x, where entry i of x is the tile at i × `stride` in `tiles`."""
    for i in range(len(cholesky) - 1, -1, -1):
        entry = view(tiles, i * stride, count)
        for j in range(i + 1, len(cholesky)):
            solved = view(tiles, j * stride, count)
            subtract_product(entry, _view_tile(cholesky, start, count, i, j), solved)
        multiply(entry, _view_tile(cholesky, start, count, i, i))


@jit_internal
def substitute_backward(leaves: IndexRange, cholesky: np.ndarray, vectors: Matrix) -> None:
    """Multiply the leaves' entries of each of `vectors` by R_pp⁻¹, in place."""
    leaf_count = cholesky.shape[2]
    for start in range(leaves[0], leaves[1], TILE_SIZE):
        count = min(TILE_SIZE, leaves[1] - start)
        for vector in range(len(vectors)):
            _solve_tiles(cholesky, start, count, vectors[vector, start:], leaf_count)


@jit_internal
def _solve_both_sides(leaves: IndexRange, cholesky: np.ndarray, blocks: np.ndarray) -> None:
    """Overwrite each block X with R_pp⁻¹ X R_pp⁻ᵀ, by solving for its columns and then its rows."""
    size, _, leaf_count = cholesky.shape
    entries, row_stride = view(blocks, 0, blocks.size), size * leaf_count
    for start in range(leaves[0], leaves[1], TILE_SIZE):
        count = min(TILE_SIZE, leaves[1] - start)
        for j in range(size):
            _solve_tiles(cholesky, start, count, entries[j * leaf_count + start :], row_stride)
        for i in range(size):
            _solve_tiles(cholesky, start, count, entries[i * row_stride + start :], leaf_count)


@jit_internal
def compute_complement_blocks(
    leaves: IndexRange, cholesky: np.ndarray, pivot_minus_one: Vector, blocks: np.ndarray
) -> None:
    """Overwrite each leaf's correction N = U S_rr U' in `blocks` with its block of I − C⁻¹.

    That block, I − R⁻¹(I + N)R⁻ᵀ with R = R_pp, is computed as R⁻¹(RR' − I − N)R⁻ᵀ. The diagonal of
    RR' − I comes from `pivot_minus_one`, so nothing cancels as Λ tends to 0.
    """
    size, _, leaf_count = cholesky.shape
    for start in range(leaves[0], leaves[1], TILE_SIZE):
        count = min(TILE_SIZE, leaves[1] - start)
        for j in range(size):
            reciprocal = _view_tile(cholesky, start, count, j, j)
            for i in range(j + 1):
                entry = _view_tile(blocks, start, count, i, j)
                for m in range(j + 1, size):
                    left = _view_tile(cholesky, start, count, i, m)
                    subtract_product(entry, left, _view_tile(cholesky, start, count, j, m))
                if i == j:
                    add_multiple(entry, -1.0, view(pivot_minus_one, j * leaf_count + start, count))
                else:
                    _subtract_quotient(entry, _view_tile(cholesky, start, count, i, j), reciprocal)
                set_multiple(entry, -1.0, entry)
                set_multiple(_view_tile(blocks, start, count, j, i), 1.0, entry)
    _solve_both_sides(leaves, cholesky, blocks)


@jit_vectorized
def _subtract_quotient(out: Vector, numerator: Vector, denominator: Vector) -> None:
    for n in range(len(out)):
        out[n] -= numerator[n] / denominator[n]


@jit_internal
def compute_covariance_blocks(
    leaves: IndexRange,
    cholesky: np.ndarray,
    covariance_factor: Matrix,
    blocks: np.ndarray,
    workspace: Vector,
) -> None:
    """Overwrite each leaf's correction N in `blocks` with S_pp = ΛR_pp⁻¹(I + N)R_pp⁻ᵀΛ'."""
    size, _, leaf_count = cholesky.shape
    for i in range(size):
        for leaf in range(leaves[0], leaves[1]):
            blocks[i, i, leaf] += 1
    _solve_both_sides(leaves, cholesky, blocks)
    entries, row_stride = view(blocks, 0, blocks.size), size * leaf_count
    for start in range(leaves[0], leaves[1], TILE_SIZE):
        original = view(workspace, 0, (size, min(TILE_SIZE, leaves[1] - start)))
        for j in range(size):
            _multiply_tiles(
                covariance_factor, entries[j * leaf_count + start :], row_stride, original
            )
        for i in range(size):
            _multiply_tiles(
                covariance_factor, entries[i * row_stride + start :], leaf_count, original
            )


@jit_internal
def _multiply_tiles(
    covariance_factor: Matrix, tiles: Vector, stride: int, original: Matrix
) -> None:
    """Overwrite x with Λx, where entry i of x is the tile at i × `stride` in `tiles`.

    `original` is size × tile length, and receives a copy of x.
    """
    size, count = original.shape
    for i in range(size):
        set_multiple(original[i], 1.0, view(tiles, i * stride, count))
    for i in range(size):
        entry = view(tiles, i * stride, count)
        set_multiple(entry, covariance_factor[i, 0], original[0])
        for j in range(1, size):
            add_multiple(entry, covariance_factor[i, j], original[j])


@jit_internal
def add_kronecker_products(
    leaves: IndexRange,
    blocks: np.ndarray,
    vectors: np.ndarray,
    weights: Vector,
    workspace: Vector,
    sums: Matrix,
) -> None:
    """Add Σ vec(M) vec(B)' over `leaves` to `sums`, with B = Σ_x weights[x] v_x v_x' − M.

    `blocks` holds each leaf's symmetric M, and `vectors` is m × size × leaves. `workspace` has the
    length of a tile.
    """
    size = len(blocks)
    for start in range(leaves[0], leaves[1], TILE_SIZE):
        count = min(TILE_SIZE, leaves[1] - start)
        entry = view(workspace, 0, count)
        for i in range(size):
            for j in range(i + 1):
                set_multiple(entry, -1.0, _view_tile(blocks, start, count, i, j))
                for x in range(len(vectors)):
                    if weights[x] != 0:
                        left = _view_tile(vectors, start, count, x, i)
                        right = _view_tile(vectors, start, count, x, j)
                        _add_weighted_product(entry, weights[x], left, right)
                for k in range(size):
                    for m in range(k + 1):
                        total = sums[k * size + m, i * size + j]
                        total += dot(entry, _view_tile(blocks, start, count, k, m))
                        for row in (k * size + m, m * size + k):
                            sums[row, i * size + j] = sums[row, j * size + i] = total


@jit_vectorized
def _add_weighted_product(out: Vector, weight: float, left: Vector, right: Vector) -> None:
    for n in range(len(out)):
        out[n] += weight * left[n] * right[n]
