"""A block-diagonal covariance as one dense matrix for each distinct pattern of its blocks.

Two blocks have the same *pattern* if they have the same levels, and the same weights and values of
Z if B includes random terms. Each pattern is factorized once, and its blocks can be replaced by a
few with the same cross-products, so the cost of an evaluation does not grow with the subjects.

Including the random terms that lie within blocks keeps B regular where R alone is singular, as
when one visit has no residual variance beside a random intercept.
"""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dpstrf

from convlab.arrays import Indices, Mask, Matrix, Tensor, Vector
from convlab.covariance.residual import ResidualStructure
from convlab.formula.design import Design
from convlab.linalg.dense import compute_cholesky, solve_transposed_triangular
from convlab.models.likelihood.random_effects import TermLayout
from convlab.models.likelihood.residual.blocks import BlockCovariance, BlockLayout

MIN_COMPRESSED_BLOCKS = 40
"""A pattern with fewer blocks keeps them, as finding their rank would cost more than it saves."""
_MAX_DENSE_ASSEMBLY_SIZE = 20_000
"""A product with a dense matrix of this size takes less than the overhead of a sparse one."""


class PatternLayout(BlockLayout):
    """The rows of `design` by block, with every block padded to the size of the largest.

    Parameters
    ----------
    design, structure
        The data, and its residual covariance.
    block_codes
        Each row's block. It is the subject, if the residuals are correlated.
    terms
        The random terms that B includes. Each level of their groups lies within one block.
    covariance_size
        k, the order of Σ.

    Attributes
    ----------
    pattern_indices, pattern_counts
        The pattern of each block, and the number of the design's blocks that have each pattern.
    pairs
        The pairs of levels, as `rows` ≥ `columns` of R, that occur in some block.
    assembly
        The linear map from Σ and R's entries at `pairs` to the entries of all patterns.
    """

    def __init__(
        self,
        design: Design,
        structure: ResidualStructure,
        block_codes: Indices,
        terms: Sequence[TermLayout],
        covariance_size: int,
    ) -> None:
        self.structure, self.first_variable = structure, covariance_size**2
        term, sizes = structure.term, np.bincount(block_codes)
        order = term.order if structure.is_correlated else np.lexsort((term.codes, block_codes))
        self.size = size = int(sizes.max())
        is_used = np.arange(size) < sizes[:, None]
        rows = order[(sizes.cumsum() - sizes)[:, None] + np.arange(size) * is_used]
        scales = is_used * (1.0 if design.weights is None else np.sqrt(design.weights)[rows])
        self.rows, self.scales = rows.ravel(), scales.ravel().astype(float)
        self.values_per_row = size

        levels = np.where(is_used, term.codes[rows], -1)
        values = [t.whitening.transform_columns(t.term.values)[:, rows] * scales for t in terms]
        groups = [_number_within_blocks(t.term.codes[rows]) for t in terms]
        first_blocks, self.pattern_indices = _find_patterns(
            np.hstack([levels, *groups, *(column for each in values for column in each)])
        )
        self.pattern_counts = np.bincount(self.pattern_indices).astype(float)
        self.counted_identities = self.pattern_counts[:, None, None] * np.eye(size)
        self.padding = ~is_used[first_blocks]
        entries = [self._list_residual_entries(levels[first_blocks])]
        for layout, term_values, codes in zip(terms, values, groups, strict=True):
            own = term_values[:, first_blocks], codes[first_blocks]
            entries.append(_list_term_entries(*own, layout.span, covariance_size))
        targets, sources, coefficients = map(np.concatenate, zip(*entries, strict=True))
        shape = self.padding.size * size, self.first_variable + len(self.pairs[0])
        self.assembly: Any
        if (entry_count := shape[0] * shape[1]) <= _MAX_DENSE_ASSEMBLY_SIZE:
            flat = np.bincount(targets * shape[1] + sources, coefficients, entry_count)
            self.assembly = flat.reshape(shape)
        else:
            self.assembly = sparse.coo_array((coefficients, (targets, sources)), shape).tocsr()
        self.transposed_assembly = self.assembly.T

    def _list_residual_entries(self, levels: Indices) -> tuple[Indices, Indices, Vector]:
        """Set `pairs`, and return the row, column and value of R's entries of `assembly`."""
        is_entry = np.minimum(levels[:, :, None], levels[:, None, :]) >= 0
        if not self.structure.is_correlated:
            is_entry &= np.eye(self.size, dtype=bool)
        patterns, i, j = is_entry.nonzero()
        first, second = levels[patterns, i].astype(np.int64), levels[patterns, j]
        level_count = len(self.structure.term.levels)
        keys = np.maximum(first, second) * level_count + np.minimum(first, second)
        keys, pair_indices = np.unique(keys, return_inverse=True)
        self.pairs = np.divmod(keys, level_count)
        return np.flatnonzero(is_entry), self.first_variable + pair_indices, np.ones(len(i))

    def factorize(self, variables: Matrix) -> BlockCovariance:
        return _PatternCovariance(self, variables)

    def assemble(self, entries: np.ndarray) -> np.ndarray:
        """Return the (..., patterns, size, size) matrices for `entries` of Σ and R."""
        flat = self.assembly @ entries.reshape(-1, entries.shape[-1]).T
        return flat.T.reshape(*entries.shape[:-1], -1, self.size, self.size)

    @cached_property
    def _pattern_sums(self) -> tuple[Indices, Indices]:
        order = np.argsort(self.pattern_indices, kind="stable")
        return order, np.searchsorted(self.pattern_indices[order], np.arange(len(self.padding)))

    def sum_by_pattern(self, matrices: Tensor) -> Tensor:
        """Sum (members, blocks, size, size) `matrices` over the blocks of each pattern."""
        order, starts = self._pattern_sums
        return np.add.reduceat(matrices.take(order, axis=1), starts, axis=1)

    def compress(self, data: Tensor) -> tuple[BlockLayout, Tensor]:
        """Replace the blocks of each frequent pattern by the rows of a Cholesky factor.

        The deviance depends on a pattern's data only through the sum over its blocks of the
        products of any two of their values. That matrix has a rank of about the block size plus the
        number of covariates. The result cannot `arrange` or `restore` other vectors.
        """
        is_frequent = self.pattern_counts >= MIN_COMPRESSED_BLOCKS
        if not is_frequent.any():
            return self, data
        response_count, width, _ = data.shape
        blocks = data.reshape(response_count, width, -1, self.size).swapaxes(1, 2)
        is_kept = ~is_frequent[self.pattern_indices]
        parts, patterns = [blocks[:, is_kept]], [self.pattern_indices[is_kept]]
        for pattern in np.flatnonzero(is_frequent):
            own = blocks[:, self.pattern_indices == pattern]
            if own.shape[1] > width * self.size / 2:
                reduced = _reduce_rows(own.reshape(response_count, -1, width * self.size))
                own = reduced.reshape(response_count, -1, width, self.size)
            parts.append(own)
            patterns.append(np.full(own.shape[1], pattern))
        other = copy.copy(self)
        other.pattern_indices = np.concatenate(patterns)
        vars(other).pop("_pattern_sums", None)
        del other.rows, other.scales
        return other, np.concatenate(parts, 1).swapaxes(1, 2).reshape(response_count, width, -1)


def _number_within_blocks(codes: Indices) -> Indices:
    """Return, for (blocks, size) `codes`, the first position in its block that has each code."""
    if (codes == codes[:, :1]).all():
        return np.zeros(codes.shape, np.intp)
    _, first, inverse = np.unique(codes.ravel(), return_index=True, return_inverse=True)
    return (first % codes.shape[1])[inverse].reshape(codes.shape)


def _find_patterns(keys: np.ndarray) -> tuple[Indices, Indices]:
    """Return the first of each set of equal rows of `keys`, and the set of each row."""
    keys = np.ascontiguousarray(keys + 0)  # −0.0 and 0.0 must have the same bytes
    as_bytes = keys.view(f"V{keys.strides[0]}").ravel()
    return np.unique(as_bytes, return_index=True, return_inverse=True)[1:]


def _list_term_entries(
    values: Tensor, codes: Indices, span: slice, covariance_size: int
) -> tuple[Indices, Indices, Vector]:
    """Return the row, column and value of a random term's nonzero entries of `assembly`."""
    columns, patterns, positions = values.nonzero()
    nonzero, size = values[columns, patterns, positions], codes.shape[1]
    # Each nonzero value meets every value of its own level, in the same pattern.
    is_same_level = codes[patterns] == codes[patterns, positions][:, None]
    products = nonzero[:, None] * values[:, patterns] * is_same_level
    other_columns, indices, other_positions = products.nonzero()
    targets = (patterns * size + positions)[indices] * size + other_positions
    sources = (span.start + columns[indices]) * covariance_size + span.start + other_columns
    return targets, sources, products[other_columns, indices, other_positions]


def _reduce_rows(matrices: Tensor) -> Tensor:
    """Return matrices A with few rows and the same A'A as each of `matrices`."""
    grams = matrices.mT @ matrices
    norms = np.sqrt(grams.diagonal(axis1=1, axis2=2))
    norms = np.where(norms > 0, norms, 1.0)
    reduced, max_rank = np.zeros(grams.shape), 1
    for gram, scales, out in zip(grams, norms, reduced, strict=True):
        upper, pivots, rank, _ = dpstrf(gram / np.outer(scales, scales))
        out[:rank, pivots - 1] = np.triu(upper[:rank]) * scales[pivots - 1]
        max_rank = max(max_rank, rank)
    return reduced[:, :max_rank]


class _PatternCovariance(BlockCovariance):
    """B as (members, patterns, size, size) Cholesky factors, with a unit variance for padding."""

    def __init__(self, layout: PatternLayout, variables: Matrix) -> None:
        self.layout, first, size = layout, layout.first_variable, layout.size
        self.parameters = variables[:, first:]
        residual = layout.structure.compute_entries(self.parameters, *layout.pairs)
        matrices = layout.assemble(np.concatenate([variables[:, :first], residual], axis=1))
        diagonal = np.arange(size)
        matrices[:, :, diagonal, diagonal] += layout.padding
        upper, is_definite = compute_cholesky(matrices.reshape(-1, size, size))
        self.lower = upper.mT.reshape(matrices.shape)
        self.inverse = solve_transposed_triangular(upper, np.eye(size)[None]).reshape(
            matrices.shape
        )
        pivots = self.lower.diagonal(axis1=2, axis2=3) ** 2
        is_defined: Mask = is_definite.reshape(len(variables), -1).all(axis=1)  # type: ignore[assignment]
        self.log_determinant = np.log(pivots).sum(axis=2) @ layout.pattern_counts
        self.log_determinant[~is_defined] = np.nan
        ratios = matrices.diagonal(axis1=2, axis2=3) / pivots
        self.cancellation = ratios.max(axis=(1, 2))
        self.value_growth = ratios.sum(axis=2) @ layout.pattern_counts

    @cached_property
    def _jacobian(self) -> Tensor:
        return self.layout.structure.differentiate_entries(self.parameters, *self.layout.pairs)

    def _split_blocks(self, vectors: np.ndarray) -> np.ndarray:
        """View (..., m, rows) `vectors` as (..., blocks, m, size)."""
        shape = *vectors.shape[:-1], len(self.layout.pattern_indices), self.layout.size
        return vectors.reshape(shape).swapaxes(-2, -3)

    def _multiply(self, matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Multiply each block of `vectors` by its pattern's entry of `matrices`."""
        out = np.empty((*matrices.shape[:-3], *vectors.shape[-2:]))
        by_block = matrices.mT.take(self.layout.pattern_indices, axis=-3)
        np.matmul(self._split_blocks(vectors), by_block, out=self._split_blocks(out))
        return out

    def _pull_back(self, whitened: Tensor) -> Matrix:
        """Return Σ tr(E M) over the patterns for each variable, given the `whitened` matrices M."""
        gradient, first = self.inverse.mT @ whitened @ self.inverse, self.layout.first_variable
        gradient = (gradient + gradient.mT).reshape(len(gradient), -1) / 2
        entries = (self.layout.transposed_assembly @ gradient.T).T
        return np.concatenate(
            [entries[:, :first], np.matvec(self._jacobian, entries[:, first:])], 1
        )

    def whiten(self, vectors: Tensor, is_transposed: bool = False) -> Tensor:
        return self._multiply(self.inverse.mT if is_transposed else self.inverse, vectors)

    def correlate(self, vectors: Tensor) -> Tensor:
        return self._multiply(self.lower, vectors)

    def _sum_products(self, left: Tensor, right: Tensor) -> Tensor:
        return self.layout.sum_by_pattern(self._split_blocks(left).mT @ self._split_blocks(right))

    def compute_traces(self) -> Matrix:
        return self._pull_back(self.layout.counted_identities)

    def contract_derivatives(self, left: Tensor, right: Tensor) -> Matrix:
        return self._pull_back(self._sum_products(left, right))

    def differentiate_deviance(self, vectors: Tensor) -> Matrix:
        return self._pull_back(
            self.layout.counted_identities - self._sum_products(vectors, vectors)
        )

    def apply_derivatives(self, directions: Tensor, vectors: Tensor) -> Tensor:
        first, inverse = self.layout.first_variable, self.inverse[:, None]
        residual = directions[..., first:] @ self._jacobian
        changes = self.layout.assemble(np.concatenate([directions[..., :first], residual], axis=2))
        return self._multiply(inverse @ changes @ inverse.mT, vectors[:, None])
