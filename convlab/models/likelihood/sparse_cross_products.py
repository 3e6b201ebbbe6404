"""A Gaussian model's cross-products for a sparse X, whose whitened columns would be dense.

The products are summed for X itself and whitened afterwards. That loses as many digits as the
variance inflation factors have, so an ill-conditioned X is left to `cross_products`.
"""

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.formula.rank import MAX_VARIANCE_INFLATION
from convlab.formula.sparsity import ModelMatrix
from convlab.linalg.precision import DOUBLE
from convlab.models.likelihood.cross_products import CrossProducts, reduce_rows
from convlab.models.likelihood.random_effects import RandomEffects
from convlab.models.likelihood.row_vectors import project_on_effects, whiten_sparse_columns
from convlab.models.likelihood.whitening import Whitening


def reduce_sparse_rows(
    random: RandomEffects,
    fixed: ModelMatrix,
    fixed_basis: Whitening,
    responses: Matrix,
    least_squares: Matrix,
    weights: Vector | None,
) -> CrossProducts | None:
    """Return the result of `reduce_rows` in double precision, or None unless `fixed` is sparse."""
    if (columns := whiten_sparse_columns(fixed_basis, fixed, MAX_VARIANCE_INFLATION)) is None:
        return None
    residuals = responses - least_squares @ columns
    no_columns, no_basis = np.empty((len(fixed), 0)), Whitening(*np.empty((3, 0, 0)))
    own = reduce_rows(
        random, no_columns, no_basis, residuals, least_squares[:, :0], weights, DOUBLE
    )
    weighted, width = columns if weights is None else columns * weights, len(columns) + 1
    mixed = np.empty((len(responses), width, random.symbolic.column_count))
    mixed[:, :-1] = project_on_effects(random.symbolic, random.compute_values(), weighted)
    mixed[:, -1:] = own.mixed
    dense = np.empty((len(responses), width, width))
    dense[:, :-1, :-1] = weighted @ columns.T
    dense[:, -1, :-1] = dense[:, :-1, -1] = residuals @ weighted.T
    dense[:, -1:, -1:] = own.dense
    return CrossProducts(own.random, mixed, dense)
