"""Loops whose independent tasks run on several threads.

The caller divides its work into tasks by the size of the problem alone, and combines their results
in task order. Results therefore do not depend on the number of threads. Compiled kernels and large
NumPy operations release the interpreter lock, so a task should consist of those, and should take at
least 0.1 ms, which is about the cost of waking a thread.

The thread count is the one that the user allows BLAS. So `OMP_NUM_THREADS`, threadpoolctl and the
worker processes of studies, joblib and Dask all limit it.
"""

import operator
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import pairwise

import numpy as np

from convlab.linalg.threads import single_threaded_blas

_BLOCK_ROW_COUNT = 32_768
"""A block of rows has from this many to twice as many. A few arrays of that length fit in the
cache, and one pass over them takes longer than the interpreter does to start it."""
MIN_SPLIT_ROW_COUNT = 2 * _BLOCK_ROW_COUNT
_TYPICAL_WIDTH = 4
"""Rows with more values than this are worth dividing when there are fewer of them."""
_MIN_PASS_LENGTH = 8 * _BLOCK_ROW_COUNT
"""A task that makes one pass over fewer values than this does not repay the waking of a thread."""
_MIN_ROWS_PER_PARTIAL_SUM = 5
"""Each task of `sum_over_rows` clears and adds an output of its own. It has this many times more
terms than that output has entries, so that one thread loses little by the division."""

_is_inside_task = ContextVar("is_inside_task", default=False)
"""A loop within a task runs on that task's thread, because the other threads are busy."""


@cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.process_cpu_count(), "convlab")


if hasattr(os, "register_at_fork"):  # A forked process does not inherit the executor's threads.
    os.register_at_fork(after_in_child=_get_executor.cache_clear)


def split_evenly(length: int, min_length: int, max_count: int = 8) -> list[slice]:
    """Divide `range(length)` into nearly equal slices, as many as a power of two.

    There are at most `max_count`, and each has at least `min_length` entries unless it is the only
    one. A power of two divides evenly among the usual numbers of threads.
    """
    slice_count = 1 << max(min(length // max(min_length, 1), max_count).bit_length() - 1, 0)
    bounds = (length * index // slice_count for index in range(slice_count + 1))
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def map_tasks[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task]
) -> list[Result]:
    """Return `function` of each of `tasks`, in order. Raise the first exception, if any.

    The calling thread takes tasks too, so a loop never waits for a thread that has not started.
    """
    if len(tasks) == 1:
        return [function(tasks[0])]
    thread_count = min(len(tasks), single_threaded_blas.allowed_thread_count)
    if thread_count <= 1 or _is_inside_task.get():
        return [function(task) for task in tasks]
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}
    # Concurrent tasks are far apart, so that they do not fault in the same pages of an output.
    stride = -(-len(tasks) // thread_count)
    pending = deque(sorted(range(len(tasks)), key=lambda index: index % stride))

    def run_tasks() -> None:
        _is_inside_task.set(True)
        with suppress(IndexError):
            while True:
                index = pending.popleft()
                try:
                    results[index] = function(tasks[index])
                except Exception as error:
                    errors[index] = error

    # A copy of the context carries NumPy's error state to the other threads.
    futures = []
    with suppress(RuntimeError):  # The executor takes no work once the main thread has returned.
        for _ in range(thread_count - 1):
            futures.append(_get_executor().submit(copy_context().run, run_tasks))
    try:
        copy_context().run(run_tasks)
    finally:  # After an interrupt, the other threads finish only their current tasks.
        pending.clear()
        wait([future for future in futures if not future.cancel()])
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(tasks))]


def run_concurrently[Result](
    functions: Sequence[Callable[[], Result]], value_count: int
) -> list[Result]:
    """Call independent `functions`, on threads if each processes a large `value_count`."""
    if value_count < _MIN_PASS_LENGTH:
        return [function() for function in functions]
    return map_tasks(operator.call, functions)


def split_rows(row_count: int) -> list[slice]:
    """Divide `range(row_count)` into cache-sized blocks."""
    if row_count < MIN_SPLIT_ROW_COUNT:
        return [slice(0, row_count)]
    return split_evenly(row_count, _BLOCK_ROW_COUNT, max_count=row_count)


def map_rows(
    function: Callable[..., np.ndarray], *arrays: np.ndarray, dtype: type = float
) -> np.ndarray:
    """Return `function(*arrays)`, computed for one block of the last axis at a time.

    Each row of the result must depend only on that row of `arrays`, and the result must have the
    shape of the first of them.
    """
    if not arrays[0].ndim or arrays[0].shape[-1] < MIN_SPLIT_ROW_COUNT:
        return function(*arrays)
    out: np.ndarray = np.empty(arrays[0].shape, dtype)

    def fill_block(rows: slice) -> None:
        out[..., rows] = function(*(each[..., rows] for each in arrays))

    map_tasks(fill_block, split_rows(out.shape[-1]))
    return out


def copy_rows(values: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Copy `values` to `out`, in blocks of the first axis, and return `out`."""
    blocks = split_evenly(len(out), _MIN_PASS_LENGTH)
    map_tasks(lambda block: np.copyto(out[block], values[block], "unsafe"), blocks)
    return out


def add_in_place(out: np.ndarray, values: np.ndarray) -> None:
    """Add the vector `values` to the vector `out`."""
    blocks = split_evenly(len(out), _MIN_PASS_LENGTH)
    map_tasks(lambda block: np.add(out[block], values[block], out=out[block]), blocks)


def split_sum(row_count: int, sums_per_term: float, width: int = 1) -> list[slice]:
    """Divide the rows among tasks that each accumulate their own copy of an output.

    `sums_per_term` is the size of the output over the number of terms that one row adds to it, and
    `width` is the number of values in a row.
    """
    if row_count * width < MIN_SPLIT_ROW_COUNT:
        return [slice(0, row_count)]
    min_length = _BLOCK_ROW_COUNT * min(_TYPICAL_WIDTH / max(width, 1), 1)
    return split_evenly(row_count, int(max(min_length, _MIN_ROWS_PER_PARTIAL_SUM * sums_per_term)))


def sum_over_rows(
    function: Callable[[slice], np.ndarray],
    row_count: int,
    sums_per_term: float = 1.0,
    width: int = 1,
) -> np.ndarray:
    """Return the sum of the new C-ordered arrays that `function` gives for `split_sum`."""
    total, *others = map_tasks(function, split_sum(row_count, sums_per_term, width))
    for other in others:
        add_in_place(total.reshape(-1), other.reshape(-1))
    return total
