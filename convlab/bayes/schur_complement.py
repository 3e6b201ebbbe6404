"""Block elimination of the random effects from the mixed-model equations.

With D = [X y] and R'R = Λ'Z'WZΛ + I, the off-diagonal block of the Cholesky factor is R⁻ᵀΛ'Z'WD,
and the Schur complement is D'WD minus the Gram matrix of that block. The subtraction is made in the
precision of the cross-products, and the results are then rounded to doubles.
"""

from typing import NamedTuple

import numpy as np

from convlab.arrays import Matrix
from convlab.linalg.cholesky import CholeskyFactor, SparseCholeskySolver
from convlab.linalg.dense import compute_schur_complement
from convlab.linalg.symbolic import SymbolicFactorization
from convlab.models.likelihood.cross_products import CrossProducts


class BlockElimination(NamedTuple):
    """The result of eliminating u. Each field has a leading batch axis."""

    random_cholesky: CholeskyFactor
    """R."""
    off_diagonal: Matrix
    """R⁻ᵀΛ'Z'WD, transposed."""
    schur_complement: Matrix


def eliminate_random_effects(
    structure: SymbolicFactorization, products: CrossProducts, factors: Matrix
) -> BlockElimination:
    """Eliminate u from the equations with cross-products `products`, at each Λ in `factors`."""
    cholesky = SparseCholeskySolver(structure).factorize(products.random[None], factors)
    off_diagonal = cholesky.substitute_forward(products.mixed[None])
    schur_complement = compute_schur_complement(products.dense[None], off_diagonal)
    return BlockElimination(
        cholesky, np.ascontiguousarray(off_diagonal.real), schur_complement.real
    )
