"""The Hessian of a Gaussian deviance with one grouping factor, along any directions in Σ."""

import numpy as np

from convlab.arrays import Matrix, Tensor

_MAX_KRONECKER_SIZE = 16
"""Up to this k, a sum of k⁴ products over the levels is faster than k³ for each direction."""


def compute_tangent_hessian(
    directions: Tensor, level_blocks: Tensor, vectors: Tensor, weights: Matrix
) -> Tensor:
    """Evaluate the formula of `compute_one_factor_hessian` for the changes ΛDΛ' in Σ.

    `directions` holds the (B, d, k, k) matrices D. The other arguments are those of that function.
    """
    (count, direction_count, size, _), vector_count = directions.shape, vectors.shape[1]
    by_coefficient = vectors.reshape(count, vector_count, size, -1)
    by_level = by_coefficient.transpose(0, 3, 2, 1)
    moments = (by_level * weights[0]) @ by_level.mT
    others = moments.transpose(0, 2, 3, 1) - level_blocks
    flat = directions.reshape(count, direction_count, -1)
    if size <= _MAX_KRONECKER_SIZE:
        sums = level_blocks.reshape(count, size**2, -1) @ others.reshape(count, size**2, -1).mT
        sums = sums.reshape(count, *[size] * 4).transpose(0, 2, 3, 4, 1)
        hessian = flat @ sums.reshape(count, size**2, size**2) @ flat.mT
    else:
        left, right = (
            (directions @ blocks.reshape(count, 1, size, -1)).reshape(*directions.shape, -1)
            for blocks in (level_blocks, others)
        )
        shape = count, direction_count, -1
        hessian = left.reshape(shape) @ right.swapaxes(2, 3).reshape(shape).mT

    rows = by_coefficient.reshape(count, vector_count * size, -1)
    gram = (rows @ rows.mT).reshape(count, vector_count, size, vector_count, size)
    forms = flat @ gram.swapaxes(2, 3).reshape(count, vector_count**2, -1).mT
    indices = np.arange(vector_count)
    pair_weights = weights[0] * (1 + np.sign(indices - indices[:, None])) / 2
    hessian -= (forms * pair_weights.ravel()) @ forms.mT
    return (hessian + hessian.mT) / 2
