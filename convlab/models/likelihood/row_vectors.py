"""Sets of m vectors over the n rows of a design, as a dense array or as sparse factors.

Whitening a sparse X, or regressing it on Z, gives vectors that are dense. `SparseVectors` keeps
them as sparse matrices and small coefficient matrices, so memory is linear in the nonzero entries.
The functions here take either form, so that an algorithm is written once for both.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from convlab.arrays import Indices, Matrix, Tensor
from convlab.families.observations import apply_weights, multiply_weights
from convlab.formula.limits import MAX_MODEL_BYTES, check_size
from convlab.formula.sparsity import ModelMatrix, compress_matrix, find_dense_columns
from convlab.linalg.dense import compute_inner_products
from convlab.linalg.design_pattern import DesignPattern, Grouping
from convlab.linalg.parallel import map_tasks, split_rows, sum_over_rows
from convlab.models.likelihood.sparse_kernels import multiply_columns
from convlab.models.likelihood.whitening import Whitening, compute_whitening

if TYPE_CHECKING:
    from scipy import sparse

type RowVectors = np.ndarray | SparseVectors
"""(m, n), or (B, m, n) for a batch."""

_MAX_VARIANCE_INFLATION = 1e8
"""Products are summed before they are whitened, which loses as many digits as the sum of the
variance inflation factors has. A likelihood's value and gradient lose only half as many."""


class _Term(NamedTuple):
    """The vectors `coefficients` × `columns`' × diag(`scales`). A batch axis is optional."""

    coefficients: np.ndarray
    """(m, k)."""
    columns: sparse.csr_array
    """(n, k)."""
    scales: np.ndarray | None = None
    """(1, n), or None for ones."""

    def project(self, vectors: np.ndarray) -> np.ndarray:
        """Return the (..., l, m) products of the dense (..., l, n) `vectors` with these."""
        scaled = vectors if self.scales is None else vectors * self.scales
        return _multiply_stack(scaled, self.columns) @ self.coefficients.mT

    def project_columns(self, columns: sparse.csr_array, scales: np.ndarray | None) -> np.ndarray:
        """Return the (..., m, l) products of these vectors with (n, l) `columns` × `scales`."""
        if (scales := multiply_weights(scales, self.scales)) is None:
            return _multiply_stack(self.coefficients, multiply_columns(self.columns, columns, None))
        shape = np.broadcast_shapes(self.coefficients.shape[:-2], scales.shape[:-2])
        coefficients, scales = (
            np.broadcast_to(each, shape + each.shape[-2:]) for each in (self.coefficients, scales)
        )
        products = [
            coefficients[member] @ multiply_columns(self.columns, columns, scales[member][0])
            for member in np.ndindex(shape)
        ]
        return np.reshape(products, shape + products[0].shape)


def _multiply_stack(matrices: np.ndarray, other: Matrix | sparse.sparray) -> np.ndarray:
    """Return `matrices` @ `other`, for any number of leading axes."""
    flat = matrices.reshape(-1, matrices.shape[-1]) @ other
    return flat.reshape(*matrices.shape[:-1], other.shape[1])


@dataclass(frozen=True, eq=False)
class SparseVectors:
    """A sum of terms, which acts as an (m, n) or (B, m, n) array.

    `*` scales its rows' entries, and `-` subtracts others; both stay factored. `@` gives a dense
    result, with the vectors or their transpose on either side.
    """

    terms: tuple[_Term, ...]
    __array_priority__ = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        arrays = (each for term in self.terms for each in (term.coefficients, term.scales))
        batch = np.broadcast_shapes(*(each.shape[:-2] for each in arrays if each is not None))
        return *batch, self.terms[0].coefficients.shape[-2], self.terms[0].columns.shape[0]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        count, row_count = self.shape[-2:]
        check_size("The whitened fixed part", row_count, count, count, max_bytes=MAX_MODEL_BYTES)
        return np.ascontiguousarray(np.eye(count) @ self)

    def __mul__(self, scales: np.ndarray) -> SparseVectors:
        scales = np.atleast_2d(scales)
        return SparseVectors(
            tuple(term._replace(scales=apply_weights(scales, term.scales)) for term in self.terms)
        )

    __rmul__ = __mul__

    def __sub__(self, other: RowVectors) -> SparseVectors:
        assert isinstance(other, SparseVectors)
        negated = (term._replace(coefficients=-term.coefficients) for term in other.terms)
        return SparseVectors((*self.terms, *negated))

    def __rmatmul__(self, coefficients: np.ndarray) -> np.ndarray:
        if coefficients.ndim == 1:
            return (coefficients[None] @ self)[..., 0, :]
        first, *others = (
            apply_weights(_multiply_stack(coefficients @ own, columns.T), scales)
            for own, columns, scales in self.terms
        )
        return sum(others, first)

    def __matmul__(self, other: np.ndarray | _Transpose) -> np.ndarray:
        if isinstance(other, np.ndarray):
            return other @ self.T if other.ndim == 1 else (other.mT @ self.T).mT
        first, *others = (
            self.project_columns(columns, scales) @ coefficients.mT
            for coefficients, columns, scales in other.vectors.terms
        )
        return sum(others, first)

    def project_columns(
        self, columns: sparse.csr_array, scales: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the product with the sparse (n, l) `columns`, whose rows have these `scales`."""
        first, *others = (term.project_columns(columns, scales) for term in self.terms)
        return sum(others, first)

    @property
    def T(self) -> _Transpose:
        """The transpose of the last two axes, for use on the right of `@`."""
        return _Transpose(self)

    mT = T


@dataclass(frozen=True, eq=False)
class _Transpose:
    vectors: SparseVectors
    __array_ufunc__ = None

    def __rmatmul__(self, other: np.ndarray) -> np.ndarray:
        if other.ndim == 1:
            return (other[None] @ self)[..., 0, :]
        first, *others = (term.project(other) for term in self.vectors.terms)
        return sum(others, first)


def whiten_sparse_columns(
    basis: Whitening, fixed: ModelMatrix, max_inflation: float = _MAX_VARIANCE_INFLATION
) -> SparseVectors | None:
    """Return the columns of `fixed`, whitened by `basis`, or None if they are better kept dense.

    They are if they have few zeros, or variance inflation factors that sum to over `max_inflation`.
    """
    if (columns := compress_matrix(fixed)) is None:
        return None
    from scipy import sparse

    # Columns with few zeros are whitened among themselves now, which removes a distant origin.
    is_dense = find_dense_columns(columns)
    dense = np.asarray(columns[:, is_dense])
    own = compute_whitening(dense, None, len(dense), "full", rank_tolerance=0.0)
    forward = np.hstack([basis.forward[:, is_dense] @ own.inverse, basis.forward[:, ~is_dense]])
    inverse = np.vstack([own.forward @ basis.inverse[is_dense], basis.inverse[~is_dense]])
    if np.vecdot(forward.T, forward.T) @ np.vecdot(inverse, inverse) > max_inflation:
        return None
    parts = [sparse.csr_array(dense @ own.inverse), sparse.csr_array(columns[:, ~is_dense])]
    return SparseVectors((_Term(inverse.T, sparse.hstack(parts, format="csr")),))


def whiten_columns(basis: Whitening, fixed: ModelMatrix) -> RowVectors:
    """Return the (p, n) columns of `fixed`, whitened by `basis`, in the cheaper form."""
    if (vectors := whiten_sparse_columns(basis, fixed)) is not None:
        return vectors
    check_dense_size(fixed, "It is not sparse, or has covariates that need centring.")
    return basis.transform_columns(fixed)


def check_dense_size(fixed: ModelMatrix, cause: str) -> None:
    """Raise `ConvlabError`, naming the `cause`, unless several dense copies of `fixed` fit."""
    row_count, column_count = fixed.shape
    check_size("The fixed part", row_count, column_count, column_count, f" {cause}")


def transpose_matrix(fixed: ModelMatrix) -> RowVectors:
    """Return the (p, n) columns of `fixed`, without a copy."""
    if isinstance(fixed, np.ndarray):
        return fixed.T
    return SparseVectors((_Term(np.eye(fixed.shape[1]), fixed),))


def repeat_vectors(vectors: RowVectors, member_count: int) -> RowVectors:
    """Return a new batch in which every member is the (m, n) `vectors`."""
    if isinstance(vectors, np.ndarray):
        return np.tile(vectors, (member_count, 1, 1))
    return SparseVectors(
        tuple(
            term._replace(coefficients=np.tile(term.coefficients, (member_count, 1, 1)))
            for term in vectors.terms
        )
    )


def combine_vectors(coefficients: np.ndarray, vectors: RowVectors) -> RowVectors:
    """Return `coefficients` @ `vectors`, in the form of `vectors`."""
    if isinstance(vectors, np.ndarray):
        return coefficients @ vectors
    return SparseVectors(
        tuple(
            term._replace(coefficients=coefficients @ term.coefficients) for term in vectors.terms
        )
    )


def compute_combinations(coefficients: Matrix, vectors: RowVectors) -> Matrix:
    """Return the dense (B, n) `coefficients` @ `vectors`, one member at a time."""
    if isinstance(vectors, np.ndarray):
        out = np.empty((len(coefficients), vectors.shape[-1]))
        map_tasks(
            lambda rows: np.vecmat(coefficients, vectors[..., rows], out=out[:, rows]),
            split_rows(out.shape[1]),
        )
        return out
    return np.array([each @ vectors for each in coefficients])


def compute_row_products(rows: Matrix, vectors: RowVectors) -> Matrix:
    """Return (B, m) `rows` @ `vectors`', one member at a time."""
    if isinstance(vectors, np.ndarray):
        return sum_over_rows(
            lambda part: np.matvec(vectors[..., part], rows[:, part]), rows.shape[1]
        )
    return np.array([vectors @ each for each in rows])


def multiply_vectors(left: RowVectors, right: RowVectors) -> Tensor:
    """Return the (B, m, l) inner products of the (B, m, n) `left` with the (l, n) `right`."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return compute_inner_products(left, right[None])
    return left @ right.mT


def project_on_effects(pattern: DesignPattern, values: Matrix, vectors: RowVectors) -> Tensor:
    """Return (B, m, q) Z' `vectors`, for the Z with this `pattern` and these nonzero `values`."""
    if isinstance(vectors, np.ndarray):
        return pattern.project_vectors(values, vectors)
    return np.ascontiguousarray(
        vectors.project_columns(build_sparse_design(pattern.groupings, values))
    )


def add_effects(
    pattern: DesignPattern, values: Matrix, effects: Tensor, vectors: RowVectors
) -> RowVectors:
    """Return `vectors` + Z `effects`, for (B, m, q) `effects`. An array may be overwritten."""
    if isinstance(vectors, SparseVectors):
        return SparseVectors(
            (*vectors.terms, _Term(effects, build_sparse_design(pattern.groupings, values)))
        )
    rows = np.ascontiguousarray(vectors).reshape(-1, pattern.row_count)
    effects = effects.reshape(-1, pattern.column_count)
    return pattern.add_effects(values, effects, rows).reshape(vectors.shape)


def build_sparse_design(
    groupings: tuple[Grouping, ...], values: Matrix, codes: Mapping[Grouping, Indices] | None = None
) -> sparse.csr_array:
    """Return Z from its nonzero `values` and its level `codes`, by default the fitted ones."""
    from scipy import sparse

    columns = [
        each.columns.start
        + index * each.level_count
        + (each.codes if codes is None else codes[each])
        for each in groupings
        for index in range(each.coefficient_count)
    ]
    offsets = np.arange(values.shape[1] + 1) * len(values)
    shape = values.shape[1], groupings[-1].columns.stop
    return sparse.csr_array((values.T.ravel(), np.transpose(columns).ravel(), offsets), shape)
