"""Compiled sums over a product grid for each level of one grouping factor, under a canonical link.

A level's D spherical effects are u = mode + Rx, and x runs over the grid. η is linear in x, so
exp(η) on the grid is the outer product of one short vector of exponentials for each axis. The
likelihood of single trials is a product and needs no logarithm. A node of a row then costs a
division and a few multiplications. Loops vectorize over the nodes, which stay in the cache.
"""

import math
from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Matrix, Tensor, Vector
from convlab.linalg.elementary import evaluate_exp, evaluate_log1p
from convlab.linalg.indexing import view
from convlab.linalg.jit import (
    jit_fastmath,
    jit_inline,
    jit_no_alloc,
    jit_struct,
    jit_vectorized,
)
from convlab.linalg.vector_ops import add_multiple, dot, set_product

_BLOCK_VALUES = 100_000
"""The rows × nodes that are stored. A larger level is processed in blocks, and evaluated twice."""
_VECTOR_WIDTH = 4
"""The nodes are padded to a multiple of this, so that no loop has a scalar remainder."""
_MAX_PRODUCT = 1e250
"""The product of the rows' denominators is converted to a logarithm before it exceeds this."""


@jit_struct
class LevelRows(NamedTuple):
    """The N rows of L levels. The first four fields are those of `CanonicalRows`."""

    is_logistic: bool
    signs: Vector
    counts: Vector
    weights: Vector
    eta: Vector
    """At the modes."""
    directions: Matrix
    """(Q, N) the derivatives of η, first in the D spherical effects."""
    starts: Indices
    """(L + 1,) the first row of each level."""
    modes: Matrix
    """(D, L)."""
    roots: Tensor
    """(D, D, L) the lower triangular R."""
    log_kernels: Vector
    """(L,) the sum of the rows' log-kernels at the mode."""
    scores: Vector
    """An output: the posterior mean of each row's score, on the last grid of its level."""


@jit_struct
class Grids(NamedTuple):
    """I product grids, whose axes are scaled ranges of one table of increasing abscissas."""

    abscissas: Vector
    log_weights: Vector
    levels: Indices
    firsts: Indices
    counts: Indices
    scales: Matrix
    """(I, D) like `firsts` and `counts`, which delimit each range."""

    def select(self, indices: slice) -> Grids:
        """Return the grids at `indices`."""
        return Grids._make([*self[:2], *(each[indices] for each in self[2:])])


@jit_struct
class GridSums(NamedTuple):
    """Sums over the nodes of I grids, weighted by the integrand relative to that at the mode."""

    moments: Tensor
    """(1 + 2D, 1 + 2D, I) the products of 1, x and the score F in u."""
    scores: Matrix
    """(Q, I) the score along each direction."""
    information: Tensor
    """(D, D, I) the information M in u."""
    face_weights: Tensor
    """(2, D, I) the total weight of the lowest and of the highest abscissa of each axis."""


@jit_struct
class _Workspace(NamedTuple):
    """Flat storage, sized for the largest grid."""

    variables: Vector
    """1, x and F at each node."""
    log_terms: Vector
    denominators: Vector
    terms: Vector
    """exp(`log_terms`) / `denominators`, up to a constant."""
    scratch: Vector
    means: Vector
    """For each row of a block, at each node."""
    factors: Vector
    """For each row of a block, the exponentials along each axis."""


def sum_grids(rows: LevelRows, grids: Grids) -> GridSums:
    """Return the sums over `grids`. They are not finite if an exponential overflows."""
    count, size = grids.counts.shape
    node_count = int(grids.counts.prod(axis=1).max()) + _VECTOR_WIDTH
    block_size = max(_BLOCK_VALUES, node_count)
    lengths = (1 + 2 * size) * node_count, *[node_count] * 4, block_size, size * block_size
    workspace = _Workspace._make(map(np.empty, lengths))
    shapes = (1 + 2 * size,) * 2, (len(rows.directions),), (size, size), (2, size)
    sums = GridSums._make(np.zeros((*shape, count)) for shape in shapes)
    _sum_grids(rows, grids, workspace, sums)
    return sums


@jit_vectorized
def _fill(out: Vector, value: float) -> None:
    for n in range(len(out)):
        out[n] = value


@jit_vectorized
def _set_affine(out: Vector, intercept: float, slope: float, values: Vector) -> None:
    for n in range(len(out)):
        out[n] = intercept + slope * values[n]


@jit_vectorized
def _expand_outer_product(out: Vector, length: int, factors: Vector) -> None:
    """Replace the first `length` entries of `out` by their multiples by each of `factors`."""
    for index in range(1, len(factors)):
        target, factor = out[index * length :], factors[index]
        for n in range(length):
            target[n] = factor * out[n]
    factor = factors[0]
    for n in range(length):
        out[n] *= factor


@jit_vectorized
def _add_single_trial(odds: Vector, denominators: Vector) -> None:
    """Multiply `denominators` by 1 + `odds`, and convert `odds` to probabilities."""
    for n in range(len(odds)):
        denominator = 1 + odds[n]
        denominators[n] *= denominator
        odds[n] /= denominator


@jit_vectorized
def _add_trials(odds: Vector, eta: Vector, weight: float, log_terms: Vector) -> None:
    """Subtract `weight` log(1 + `odds`) from `log_terms`, and convert `odds` to probabilities."""
    for n in range(len(odds)):
        value, log_value = odds[n], eta[n]
        remainder = evaluate_log1p(1 / value if value > 1 else value)
        log_terms[n] -= weight * (remainder + (log_value if value > 1 else 0.0))
        odds[n] = value / (1 + value)


@jit_vectorized
def _add_quadratic(out: Vector, slope: float, values: Vector) -> None:
    """out += slope × values − values² / 2."""
    for n in range(len(out)):
        out[n] += (slope - values[n] / 2) * values[n]


@jit_vectorized
def _set_terms(out: Vector, log_terms: Vector, constant: float, denominators: Vector) -> None:
    for n in range(len(out)):
        out[n] = evaluate_exp(log_terms[n] + constant) / denominators[n]


@jit_inline
def _initialize_nodes(grids: Grids, index: int, variables: Matrix, log_terms: Vector) -> None:
    """Set 1, x and F = 0 in `variables`, and the rule's log weights. The last axis is fastest."""
    _fill(view(variables, 0, len(variables) * len(log_terms)), 0.0)
    _fill(variables[0], 1.0)
    _fill(log_terms, -np.inf)
    log_terms[0], length, size = 0.0, np.intp(1), grids.counts.shape[1]
    for axis in range(size - 1, -1, -1):
        first, x = grids.firsts[index, axis], variables[1 + axis]
        for point in range(grids.counts[index, axis] - 1, -1, -1):
            abscissa = grids.scales[index, axis] * grids.abscissas[first + point]
            log_weight, start = grids.log_weights[first + point], point * length
            for n in range(length):
                x[start + n], log_terms[start + n] = abscissa, log_terms[n] + log_weight
            for inner in range(axis + 1, size):
                inner_x = variables[1 + inner]
                _set_affine(inner_x[start : start + length], 0.0, 1.0, inner_x)
        length *= grids.counts[index, axis]


@jit_inline
def _compute_slope(rows: LevelRows, level: int, row: int, axis: int) -> float:
    """Return the derivative of the row's signed η in x along `axis`."""
    slope = 0.0
    for effect in range(axis, len(rows.modes)):
        slope += rows.directions[effect, row] * rows.roots[effect, axis, level]
    return rows.signs[row] * slope


@jit_inline
def _add_rows(
    rows: LevelRows, grids: Grids, index: int, first_row: int, means: Matrix, workspace: _Workspace
) -> None:
    """Fill `means` for the rows from `first_row`, and add their nonlinear terms to `workspace`."""
    level, counts, (row_count, node_count) = grids.levels[index], grids.counts[index], means.shape
    size, factors, stop = len(counts), workspace.factors, np.intp(0)
    for row in range(first_row, first_row + row_count):
        for axis in range(size - 1, -1, -1):
            intercept = rows.signs[row] * rows.eta[row] if axis == 0 else 0.0
            slope = grids.scales[index, axis] * _compute_slope(rows, level, row, axis)
            abscissas = grids.abscissas[grids.firsts[index, axis] :]
            _set_affine(factors[stop : stop + counts[axis]], intercept, slope, abscissas)
            stop += counts[axis]
    _exponentiate(factors[:stop])

    variables = view(workspace.variables, 0, (1 + 2 * size, node_count))
    log_terms, denominators = workspace.log_terms, workspace.denominators[:node_count]
    start, bound = np.intp(0), np.inf if first_row > rows.starts[level] else 1.0
    for row in range(first_row, first_row + row_count):
        values, weight, length, largest = means[row - first_row], rows.weights[row], np.intp(1), 1.0
        for n in range(node_count - _VECTOR_WIDTH, node_count):
            values[n] = 0.0
        for axis in range(size - 1, -1, -1):
            own = factors[start : start + counts[axis]]
            if axis == size - 1:
                _set_affine(values[: len(own)], 0.0, 1.0, own)
            else:
                _expand_outer_product(values, length, own)
            largest *= max(own[0], own[len(own) - 1])
            start, length = start + len(own), length * len(own)
        if not rows.is_logistic:
            add_multiple(log_terms[:node_count], -weight, values)
        elif weight == 1:
            bound *= 1 + largest
            if bound > _MAX_PRODUCT:
                for n in range(node_count):
                    log_terms[n] -= math.log(denominators[n])
                    denominators[n] = 1.0
                bound = 1 + largest
            _add_single_trial(values, denominators)
        else:
            eta = workspace.scratch[:node_count]
            _fill(eta, rows.signs[row] * rows.eta[row])
            for axis in range(size):
                add_multiple(eta, _compute_slope(rows, level, row, axis), variables[1 + axis])
            _add_trials(values, eta, weight, log_terms)
        for axis in range(size):
            loading = rows.signs[row] * rows.directions[axis, row]
            add_multiple(variables[1 + size + axis], -weight * loading, values)


@jit_vectorized
def _exponentiate(values: Vector) -> None:
    for n in range(len(values)):
        values[n] = evaluate_exp(values[n])


@jit_inline
def _complete_terms(rows: LevelRows, level: int, variables: Matrix, workspace: _Workspace) -> None:
    """Add the prior and the rows' linear terms, and set the `terms` of `workspace`."""
    size, node_count = len(rows.modes), variables.shape[1]
    log_terms, deviations = workspace.log_terms[:node_count], workspace.scratch[:node_count]
    constant = -rows.log_kernels[level]
    for row in range(rows.starts[level], rows.starts[level + 1]):
        constant += rows.signs[row] * rows.counts[row] * rows.eta[row]
    for effect in range(size):
        slope = 0.0
        for row in range(rows.starts[level], rows.starts[level + 1]):
            slope += rows.signs[row] * rows.counts[row] * rows.directions[effect, row]
        add_multiple(variables[1 + size + effect], slope, variables[0])
        _fill(deviations, 0.0)
        for axis in range(effect + 1):
            add_multiple(deviations, rows.roots[effect, axis, level], variables[1 + axis])
        _add_quadratic(log_terms, slope - rows.modes[effect, level], deviations)
    _set_terms(workspace.terms[:node_count], log_terms, constant, workspace.denominators)


@jit_inline
def _sum_nodes(
    counts: Indices, index: int, variables: Matrix, workspace: _Workspace, sums: GridSums
) -> None:
    """Set the `moments` and the `face_weights` of grid `index`."""
    terms, weighted = workspace.terms, workspace.scratch[: variables.shape[1]]
    for i in range(len(variables)):
        set_product(weighted, terms, variables[i])
        for j in range(i + 1):
            sums.moments[i, j, index] = sums.moments[j, i, index] = dot(weighted, variables[j])
    outer_count, length = np.intp(1), _count_nodes(counts)
    for axis in range(len(counts)):
        stride, lowest, highest = length // counts[axis], 0.0, 0.0
        for outer in range(outer_count):
            for n in range(outer * length, outer * length + stride):
                lowest += terms[n]
                highest += terms[n + length - stride]
        sums.face_weights[0, axis, index], sums.face_weights[1, axis, index] = lowest, highest
        outer_count, length = outer_count * counts[axis], stride


@jit_fastmath
def _sum_rows(
    rows: LevelRows, index: int, first_row: int, means: Matrix, terms: Vector, sums: GridSums
) -> None:
    """Add the rows from `first_row` to the `scores` and the `information` of grid `index`."""
    directions, size = rows.directions, len(rows.modes)
    for row in range(first_row, first_row + len(means)):
        values, mean, square = means[row - first_row], 0.0, 0.0
        for n in range(len(terms)):
            weighted = terms[n] * values[n]
            mean, square = mean + weighted, square + weighted * values[n]
        score = rows.counts[row] * sums.moments[0, 0, index] - rows.weights[row] * mean
        information = rows.weights[row] * (mean - square if rows.is_logistic else mean)
        rows.scores[row] = rows.signs[row] * score / sums.moments[0, 0, index]
        for i in range(len(directions)):
            sums.scores[i, index] += rows.signs[row] * score * directions[i, row]
        for i in range(size):
            for j in range(size):
                sums.information[i, j, index] += (
                    information * directions[i, row] * directions[j, row]
                )


@jit_inline
def _count_nodes(counts: Indices) -> int:
    node_count = np.intp(1)
    for axis in range(len(counts)):
        node_count *= counts[axis]
    return int(node_count)


@jit_no_alloc
def _sum_grids(rows: LevelRows, grids: Grids, workspace: _Workspace, sums: GridSums) -> None:
    for index in range(len(grids.levels)):
        level, counts = grids.levels[index], grids.counts[index]
        node_count = (_count_nodes(counts) + _VECTOR_WIDTH - 1) // _VECTOR_WIDTH * _VECTOR_WIDTH
        variables = view(workspace.variables, 0, (1 + 2 * len(counts), node_count))
        _initialize_nodes(grids, index, variables, workspace.log_terms[:node_count])
        _fill(workspace.denominators[:node_count], 1.0)
        start, stop = rows.starts[level], rows.starts[level + 1]
        block_size = len(workspace.means) // node_count
        for first_row in range(start, stop, block_size):
            means = view(workspace.means, 0, (min(block_size, stop - first_row), node_count))
            _add_rows(rows, grids, index, first_row, means, workspace)
        _complete_terms(rows, level, variables, workspace)
        _sum_nodes(counts, index, variables, workspace, sums)
        for first_row in range(start, stop, block_size):
            means = view(workspace.means, 0, (min(block_size, stop - first_row), node_count))
            if stop - start > block_size:
                _add_rows(rows, grids, index, first_row, means, workspace)
            _sum_rows(rows, index, first_row, means, workspace.terms[:node_count], sums)
