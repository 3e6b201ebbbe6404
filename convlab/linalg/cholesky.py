"""The sparse Cholesky implementation of `LinearSolver`: R'R = C = Λ'Z'WZΛ + I.

Shapes are as in `convlab.linalg.symbolic`. Every array has a leading batch axis, and an argument
or a factorization with one member is broadcast.

Vectors named z are the result of forward substitution, and are in elimination order: they are
meaningful only in backward substitution and in inner products with each other. All other vectors
are in the order of the columns of Z.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from convlab.arrays import IndexRange, Mask, Matrix, Vector
from convlab.linalg import cholesky_kernels
from convlab.linalg.batch import copy_to_batch, get_batch_size, require_shape
from convlab.linalg.cholesky_tasks import Nodes, split_leaves, split_nodes, split_solves
from convlab.linalg.dense import add_inner_products, compute_inner_products
from convlab.linalg.parallel import map_tasks
from convlab.linalg.precision import DOUBLE, EXTENDED
from convlab.linalg.solver import InverseBlocks, Solution
from convlab.linalg.symbolic import SymbolicFactorization
from convlab.linalg.threads import single_threaded_blas

_OMITTED = {precision: np.empty((1, 0, 0), precision) for precision in (DOUBLE, EXTENDED)}
"""An optional batch of vectors that is absent. None would need a second compilation."""


def _run_multithreaded(symbolic: SymbolicFactorization, kernel: Any, *arguments: Any) -> None:
    """Call `kernel`, with the user's BLAS thread count if a frontal matrix is wide enough."""
    if not symbolic.has_wide_front:
        kernel(symbolic.layout, symbolic.grouping_table, *arguments)
        return
    single_threaded_blas.set_blas_multithreading(True)
    try:
        kernel(symbolic.layout, symbolic.grouping_table, *arguments)
    finally:
        single_threaded_blas.set_blas_multithreading(False)


@dataclass(frozen=True)
class SparseCholeskySolver:
    """The multifrontal Cholesky factorization for the pattern `symbolic`."""

    symbolic: SymbolicFactorization

    def factorize(self, cross_products: Matrix, covariance_factor: np.ndarray) -> CholeskyFactor:
        """Factorize C = Λ'Z'WZΛ + I.

        Parameters
        ----------
        cross_products : (B, entry_count)
            Z'WZ in panel storage. Its dtype, `DOUBLE` or `EXTENDED`, is the working precision.
        covariance_factor : (B, k, k)
            Λ for one level of each grouping factor, as diagonal blocks. The blocks may be singular
            and need not be triangular.

        Returns
        -------
        CholeskyFactor
            A member that is not positive definite has a NaN log-determinant.
        """
        symbolic, precision = self.symbolic, cross_products.dtype
        size = symbolic.coefficient_count
        cross_products = require_shape(cross_products, 2, symbolic.entry_count)
        covariance_factor = require_shape(covariance_factor, 3, size, size)
        batch_size = get_batch_size(cross_products, covariance_factor)
        covariance_factor = copy_to_batch(covariance_factor, batch_size)
        panels = np.empty((batch_size, symbolic.entry_count), precision)
        pivot_minus_one = np.empty((batch_size, symbolic.column_count))

        def factorize_nodes(nodes: Nodes) -> tuple[Vector, Vector]:
            summaries = np.empty(batch_size), np.empty(batch_size)
            _run_multithreaded(
                symbolic,
                cholesky_kernels.factorize,
                *nodes,
                cross_products,
                covariance_factor,
                np.empty(symbolic.workspace_size, precision),
                panels,
                pivot_minus_one,
                *summaries,
            )
            return summaries

        stages = [map_tasks(factorize_nodes, stage) for stage in split_nodes(symbolic)]
        (log_determinant, error), *others = chain(*stages)
        for term, other_error in others:
            log_determinant, error = log_determinant + term, np.maximum(error, other_error)
        outputs = pivot_minus_one, log_determinant, error
        extended_panels: np.ndarray = np.empty((batch_size, 0), EXTENDED)
        if precision == EXTENDED:
            panels, extended_panels = panels.real.copy(), panels
        return CholeskyFactor(symbolic, covariance_factor, panels, extended_panels, *outputs)


class CholeskyFactor(NamedTuple):
    """A batch of upper-triangular R with R'R = C.

    Every array field has exactly B members, so members can be selected or merged field by field.
    """

    symbolic: SymbolicFactorization
    covariance_factor: np.ndarray
    """(B, k, k): Λ for one level of each grouping factor."""
    panels: Matrix
    """(B, entry_count): R_pp and U for each node, rounded to double precision. A leaf's diagonal
    entries are stored as their reciprocals."""
    extended_panels: np.ndarray
    """(B, entry_count): `panels` in extended precision, or (B, 0) if that is not available."""
    pivot_minus_one: Matrix
    """(B, q): R_ii² − 1 in elimination order, with full relative accuracy when it is tiny."""
    log_determinant: Vector
    """(B,): the stored result of `compute_log_determinant`."""
    relative_error: Vector
    """(B,): the relative error of the pivots, estimated from their size; see `Factorization`."""

    @property
    def is_positive_definite(self) -> Mask:
        """(B,): whether the factorization succeeded."""
        return ~np.isnan(self.log_determinant)

    def compute_log_determinant(self) -> Vector:
        """Return log |C|, (B,). It is NaN where C is not positive definite."""
        return self.log_determinant

    def compute_dual(self, z: np.ndarray) -> np.ndarray:
        """Return `z` itself, because C⁻¹ = R⁻¹R⁻ᵀ."""
        return z

    def drop_extended_precision(self) -> CholeskyFactor:
        """Return a copy with the field shapes of a factorization computed in double precision.

        Only forward substitution in extended precision is lost. Cancellation occurs while R and z
        are computed, so all other operations use R rounded to double precision in any case.
        """
        return self._replace(extended_panels=np.empty((len(self.panels), 0), EXTENDED))

    def substitute_forward(
        self, projections: np.ndarray, shifts: np.ndarray | None = None
    ) -> np.ndarray:
        """Compute z = R⁻ᵀ(Λ'g + c), in the precision of g.

        Parameters
        ----------
        projections : (B, m, q)
            g, typically Z' times vectors.
        shifts : (B, m, q), optional
            c, which is 0 by default.

        Returns
        -------
        (B, m, q)
            z, in elimination order.

        Raises
        ------
        ValueError
            If g is in extended precision and R is not.
        """
        return self._substitute_forward(projections, shifts, _OMITTED[projections.dtype])

    def _substitute_forward(
        self, projections: np.ndarray, shifts: np.ndarray | None, unshifted: np.ndarray
    ) -> np.ndarray:
        """Also write R_ii z_i − c_i to `unshifted`, unless that is empty."""
        symbolic, precision = self.symbolic, projections.dtype
        panels = self.panels if precision == DOUBLE else self.extended_panels
        if not panels.shape[1]:
            raise ValueError("Extended-precision projections need an extended-precision factor.")
        projections = require_shape(projections, 3, symbolic.column_count)
        if shifts is None:
            shifts = _OMITTED[precision]
        else:
            shifts = require_shape(shifts, 3, symbolic.column_count, projections.shape[1])
            shifts = shifts.astype(precision, copy=False)
        batch_size = get_batch_size(panels, projections, shifts)
        z = np.empty((batch_size, *projections.shape[1:]), precision)

        def solve_part(task: tuple[IndexRange, slice]) -> None:
            leaves, part = task
            cholesky_kernels.substitute_forward(
                symbolic.layout,
                symbolic.grouping_table,
                leaves,
                self.covariance_factor,
                panels,
                projections[:, part],
                shifts[:, part],
                np.empty(symbolic.workspace_size, precision),
                z[:, part],
                unshifted[:, part],
            )

        map_tasks(solve_part, split_solves(symbolic, z))
        return z

    def substitute_backward(self, z: np.ndarray, overwrite: bool = False) -> np.ndarray:
        """Compute the spherical effects u = R⁻¹z, in double precision.

        Parameters
        ----------
        z : (B, m, q)
            In elimination order, and in either precision.
        overwrite
            Whether the memory of `z` may be reused for the result.

        Returns
        -------
        (B, m, q)
        """
        symbolic = self.symbolic
        vectors = require_shape(z.real, 3, symbolic.column_count)
        batch_size = get_batch_size(self.panels, vectors)
        if len(vectors) != batch_size or not overwrite:
            vectors = copy_to_batch(vectors, batch_size)

        def solve_part(task: tuple[IndexRange, slice]) -> None:
            leaves, part = task
            cholesky_kernels.substitute_backward(
                symbolic.layout,
                symbolic.grouping_table,
                leaves,
                self.covariance_factor,
                self.panels,
                np.empty(symbolic.workspace_size),
                vectors[:, part],
            )

        map_tasks(solve_part, split_solves(symbolic, vectors))
        return vectors

    def solve(self, projections: np.ndarray, shifts: np.ndarray | None = None) -> Solution:
        """Solve Cu = Λ'g + c.

        Parameters
        ----------
        projections : (B, m, q)
            g, typically Z' times vectors.
        shifts : (B, m, q), optional
            c, which is 0 by default.

        Returns
        -------
        Solution
            u and b = Λu.
        """
        z = self.substitute_forward(projections, shifts)
        spherical = self.substitute_backward(z, overwrite=True)
        return Solution(spherical, self.symbolic.apply_factor(self.covariance_factor, spherical))

    def compute_complement_products(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute c_a'(I − C⁻¹)c_b for all pairs of vectors, accurately even as Λ tends to 0.

        The direct form c'c − z'z cancels when C is close to I. With t_i = R_ii z_i − c_i and
        e_i = R_ii² − 1, which are both computed without subtraction, its term i for vectors a and
        b is c_a (c_b e − t_b) / R_ii² − t_a z_b / R_ii.

        Parameters
        ----------
        vectors : (B, m, q)
            The vectors c.

        Returns
        -------
        products : (B, m, m)
        z : (B, m, q)
            R⁻ᵀc, in elimination order.
        """
        vectors = require_shape(vectors, 3, self.symbolic.column_count)
        shape = get_batch_size(self.panels, vectors), *vectors.shape[1:]
        left, right, unshifted = np.zeros(shape), np.empty(shape), np.empty(shape)
        z = self._substitute_forward(left, vectors, unshifted)
        cholesky_kernels.prepare_complement_terms(
            self.symbolic.front_columns, self.pivot_minus_one, vectors, unshifted, left, right
        )
        products = compute_inner_products(left, right)
        add_inner_products(products, -1.0, unshifted, z)
        return products, z

    def compute_inverse_blocks(self) -> InverseBlocks:
        """Compute the diagonal blocks of I − C⁻¹ by selected inversion.

        Returns
        -------
        InverseBlocks
        """
        symbolic, batch_size = self.symbolic, len(self.panels)
        size = symbolic.coefficient_count
        if symbolic.is_block_diagonal:
            storage = np.empty((batch_size, symbolic.entry_count))
            level_blocks = storage.reshape(batch_size, size, size, symbolic.column_count // size)
        else:
            # Members share the workspace, unless it must last from one stage to the next.
            row_count = batch_size if len(split_nodes(symbolic)) > 1 else 1
            storage = np.empty((row_count, symbolic.inverse_workspace_size))
            level_blocks = np.empty((batch_size, size, size, 0))
        return InverseBlocks(self._invert(storage, stores_covariance=False), level_blocks)

    def compute_conditional_covariance(self) -> tuple[np.ndarray, Matrix]:
        """Compute the entries of ΛC⁻¹Λ' on the pattern of R, by selected inversion.

        Returns
        -------
        trace_term : (B, k, k)
            As in `InverseBlocks`.
        panels : (B, entry_count)
            ΛC⁻¹Λ' in panel storage: the conditional covariance of the effects, relative to the
            dispersion by which W was scaled.
        """
        symbolic = self.symbolic
        covariance = np.empty(self.panels.shape)
        trace_term = self._invert(covariance, stores_covariance=True)

        def complete_leaves(leaves: IndexRange) -> None:
            cholesky_kernels.complete_covariance(
                symbolic.layout,
                symbolic.grouping_table,
                leaves,
                self.covariance_factor,
                self.panels,
                np.empty(symbolic.workspace_size),
                covariance,
            )

        map_tasks(complete_leaves, split_leaves(symbolic))
        return trace_term, covariance

    def _invert(self, inverse: Matrix, stores_covariance: bool) -> np.ndarray:
        """Run `cholesky_kernels.invert` on `inverse`, and return the trace term.

        If `stores_covariance`, `inverse` receives the input of `complete_covariance`. Otherwise it
        is workspace, whose first entries receive the leaves' blocks of I − C⁻¹.
        """
        leaf_blocks = inverse
        if stores_covariance:
            leaf_blocks = np.empty((1, self.symbolic.leaf_block_entry_count))

        def invert_nodes(nodes: Nodes) -> np.ndarray:
            trace_term = np.zeros(self.covariance_factor.shape)
            _run_multithreaded(
                self.symbolic,
                cholesky_kernels.invert,
                *nodes,
                self.covariance_factor,
                self.panels,
                self.pivot_minus_one,
                np.empty(self.symbolic.workspace_size),
                trace_term,
                leaf_blocks,
                inverse,
                stores_covariance,
            )
            return trace_term

        stages = [map_tasks(invert_nodes, stage) for stage in split_nodes(self.symbolic)[::-1]]
        return reduce(np.add, chain(*stages))
