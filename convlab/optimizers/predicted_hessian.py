"""Correction of a predicted Hessian by as few products with the true one as its error requires.

The Lanczos process is applied to the error of the prediction. Each product makes the result exact
along one more direction, and the directions with the largest errors are found first. A useless
prediction therefore costs as many products as a Hessian by coordinates, and is as accurate.
"""

from collections.abc import Callable

import numpy as np

from convlab.arrays import Matrix, Vector

_CONFIRMING_PRODUCT_COUNT = 4
"""This many successive products must show an error within the tolerance. A first, random direction
has little of a single bad one, but each further product amplifies it."""


def correct_prediction(
    predicted: Matrix, multiply: Callable[[Vector], Vector], tolerance: float
) -> Matrix | None:
    """Correct a nearly diagonal prediction of a symmetric matrix H.

    Parameters
    ----------
    predicted
        The prediction.
    multiply
        Returns Hv for a unit vector v, or NaN if it cannot be computed.
    tolerance
        The error that may remain, relative to the diagonal of `predicted` or to 1 if that is more.

    Returns
    -------
    array or None
        The estimate of H, or None if a product is NaN.
    """
    size, rng = len(predicted), np.random.default_rng(0)
    scales = np.sqrt(np.maximum(np.abs(predicted.diagonal()), 1.0))
    predicted = predicted / np.outer(scales, scales)
    directions, images, errors = np.empty((3, size, size))
    residual, ratios, confirmed_count = rng.normal(size=size), [], 0
    for count in range(1, size + 1):
        direction = directions[count - 1] = residual / np.linalg.norm(residual)
        length = np.linalg.norm(direction / scales)
        product = multiply(direction / scales / length) * length / scales
        if not np.isfinite(product).all():
            return None
        image = images[count - 1] = predicted @ direction
        error = errors[count - 1] = product - image
        # An error that is a common multiple of the prediction is corrected in all directions.
        # It is read from the last products, as the first ones find the outliers.
        ratios.append(direction @ error)
        multiple, known = float(np.median(ratios[-3:])), directions[:count]
        residual = _orthogonalize(error - multiple * image, known)
        is_accurate = np.linalg.norm(residual) <= tolerance
        confirmed_count = confirmed_count + 1 if is_accurate else 0
        if confirmed_count == _CONFIRMING_PRODUCT_COUNT:
            break
        if np.linalg.norm(residual) <= np.finfo(float).eps:
            residual = _orthogonalize(rng.normal(size=size), known)
    remaining = errors[:count] - multiple * images[:count]
    half = known.T @ (remaining - remaining @ known.T @ known / 2)
    return ((1 + multiple) * predicted + half + half.T) * np.outer(scales, scales)


def _orthogonalize(vector: Vector, orthonormal_rows: Matrix) -> Vector:
    for _ in range(2):  # the second pass removes the rounding error of the first
        vector = vector - orthonormal_rows @ vector @ orthonormal_rows
    return vector
