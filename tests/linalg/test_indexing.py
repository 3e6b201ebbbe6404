"""Indexing in kernels against NumPy's, and its bounds checks."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convlab.linalg.indexing import unpack, view
from convlab.linalg.jit import USES_TRIMMED_PIPELINE, jit, jit_no_alloc

needs_bounds_checks = pytest.mark.skipif(
    not numba.config.BOUNDSCHECK, reason="runs in `make test-bounds`"
)


def summarize_subscripts(cube, i, j, stop, out):
    """Write sizes and sums of several subscripts of `cube` to `out`, and overwrite one of them."""
    row, plane, segment, planes = cube[i, j], cube[i], cube[i, j, j:stop], cube[j:stop]
    out[0], out[1], out[2], out[3] = len(row), plane.size, len(segment), planes.size
    out[4], out[5] = cube[i, j, 1] + plane[j, 2] + row[-1], planes.strides[1] * (len(planes) > 0)
    for k in range(len(segment)):
        out[6] += segment[k]
        segment[k] = -k


@jit_no_alloc
def read_view(storage, start, height, width, i, j):
    return view(storage, start, (height, width))[i, j]


@jit_no_alloc
def read_three(array):
    return unpack(array, 3)


@jit_no_alloc
def move_entry(vector, start, source, target):
    vector[target] = vector[start:][source]


@jit
def copy_with_moved_entry(vector):
    result = vector.copy()
    move_entry(result, 1, 1, 0)
    return result


def test_subscripts_match_numpy():
    compiled = jit_no_alloc(summarize_subscripts)
    for i, j, stop in np.ndindex(3, 4, 8):
        cubes, outs = np.arange(60.0).reshape(1, 3, 4, 5).repeat(2, 0), np.zeros((2, 7))
        summarize_subscripts(cubes[0], i, j, stop, outs[0])
        compiled(cubes[1], np.uint32(i), j, stop, outs[1])
        assert_array_equal(outs[1], outs[0])
        assert_array_equal(cubes[1], cubes[0])


def test_view_and_unpack_read_up_to_the_last_entry():
    assert read_view(np.arange(10.0), 4, 2, 3, 1, 2) == 9
    assert read_three(np.arange(3)) == (0, 1, 2)


def test_allocating_kernel_calls_a_non_allocating_one():
    assert_array_equal(copy_with_moved_entry(np.arange(3.0)), [2, 1, 2])


@needs_bounds_checks
@pytest.mark.parametrize(
    "arguments", [(5, 2, 3, 0, 0), (-1, 2, 3, 1, 0), (0, -2, -3, 0, 0), (0, 2, 3, 2, 0)]
)
def test_view_out_of_bounds_raises(arguments):
    with pytest.raises(IndexError):
        read_view(np.arange(10.0), *arguments)


@needs_bounds_checks
def test_unpack_out_of_bounds_raises():
    with pytest.raises(IndexError):
        read_three(np.arange(3)[:2])


@needs_bounds_checks
@pytest.mark.skipif(not USES_TRIMMED_PIPELINE, reason="stock numba counts from the end")
@pytest.mark.parametrize("arguments", [(-1, 0, 0), (0, -1, 0), (0, 0, -1), (1, 2, 0), (0, 0, 3)])
def test_negative_or_too_large_index_raises(arguments):
    with pytest.raises(IndexError):
        move_entry(np.arange(5.0)[1:4], *arguments)
