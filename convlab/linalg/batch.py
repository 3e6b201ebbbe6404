"""Validation and broadcasting of batched arguments, which compiled kernels do not check.

The first axis of a batched array indexes the members of the batch. An array with one member is
broadcast without a copy: kernels read member i of every input as `array[i % len(array)]`.
"""

import numpy as np


def get_batch_size(*arrays: np.ndarray) -> int:
    """Return the common length of the first axes of `arrays`, after broadcasting.

    Raises
    ------
    ValueError
        If two lengths differ and neither is 1.
    """
    batch_size = 1
    for array in arrays:
        if (length := len(array)) != 1 and length != batch_size:
            if batch_size != 1:
                raise ValueError(f"Batch sizes {batch_size} and {length} cannot be broadcast.")
            batch_size = length
    return batch_size


def require_shape(
    array: np.ndarray, ndim: int, length: int | None = None, row_count: int | None = None
) -> np.ndarray:
    """Return `array` in C order, copying it only if necessary.

    Raises
    ------
    ValueError
        Unless `array` has `ndim` axes and, where they are given, the last axis has `length` entries
        and the one before it has `row_count`.
    """
    shape = array.shape
    if (
        len(shape) != ndim
        or (length is not None and shape[-1] != length)
        or (row_count is not None and shape[-2] != row_count)
    ):
        expected = tuple(each for each in (row_count, length) if each is not None)
        raise ValueError(f"Expected {ndim} axes ending in {expected}, but the shape is {shape}.")
    return np.ascontiguousarray(array)


def require_output(array: np.ndarray, *shape: int) -> None:
    """Raise ValueError unless `array`, which is updated in place, is C-ordered with `shape`."""
    if array.shape != shape or not array.flags.c_contiguous:
        raise ValueError(
            f"Expected a C-contiguous output of shape {shape}, but the shape is {array.shape} "
            f"and the strides are {array.strides}."
        )


def copy_to_batch(array: np.ndarray, batch_size: int) -> np.ndarray:
    """Return a C-ordered copy of `array`, broadcast to `batch_size` members."""
    return array.copy() if len(array) == batch_size else array.repeat(batch_size, axis=0)
