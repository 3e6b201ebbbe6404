"""Decorators that compile kernels, and notification of compilation.

Other packages compile through these decorators and never import numba. A kernel may call compiled
functions of its own directory and of `convlab.linalg`; it is recompiled when either changes.

All decorators but `jit` compile functions that allocate no arrays. The arrays that such a function
indexes should be C-contiguous, and an index or slice bound computed at run time must not be
negative: the trimmed pipeline does not count it from the end.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
from numba.core import event

from convlab.linalg.compile_cache import KernelCache

TESTED_NUMBA_VERSIONS = frozenset({"0.68.1"})
"""The versions on which the trimmed pipeline, which uses numba's internals, has been tested."""

USES_TRIMMED_PIPELINE = (
    numba.__version__ in TESTED_NUMBA_VERSIONS and os.environ.get("CONVLAB_STOCK_NUMBA") != "1"
)
"""Otherwise stock numba compiles every kernel, more slowly."""
_VARIANT = "trimmed" if USES_TRIMMED_PIPELINE else "stock"

if USES_TRIMMED_PIPELINE:
    from convlab.linalg import pipeline

_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": False,
    "forceinline": False,
    "no_cfunc_wrapper": True,
}
"""Stated for every function, because numba takes an omitted option from the first caller."""


def _compile_internal(function: Any, vectorize: bool = False, **overrides: Any) -> Any:
    """Return a dispatcher that only compiled code can call."""
    options = {**_OPTIONS, "no_cpython_wrapper": True, **overrides}
    if USES_TRIMMED_PIPELINE:
        return pipeline.InternalDispatcher(function, options, vectorize)
    return numba.njit(**options)(function)


def jit(function: Callable[..., Any]) -> Any:
    """Compile `function` with stock numba, as a cached entry point that may allocate arrays."""
    dispatcher: Any = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = KernelCache(function, _VARIANT, needs_runtime=True)
    return dispatcher


def jit_no_alloc(function: Callable[..., Any]) -> Any:
    """Compile `function` as a cached entry point that allocates nothing, which compiles faster."""
    if not USES_TRIMMED_PIPELINE:
        return jit(function)
    dispatcher: Any = pipeline.EntryDispatcher(function, _OPTIONS)
    dispatcher._cache = KernelCache(function, _VARIANT, needs_runtime=False)
    return dispatcher


def jit_internal(function: Callable[..., Any]) -> Any:
    """Compile `function` for compiled callers only."""
    return _compile_internal(function)


def jit_inline(function: Callable[..., Any]) -> Any:
    """Like `jit_internal`, and inline `function` so that constant arguments are propagated."""
    return _compile_internal(function, forceinline=True)


def jit_vectorized(function: Callable[..., Any]) -> Any:
    """Like `jit_internal`, and unroll and vectorize the loops of `function`."""
    return _compile_internal(function, vectorize=True)


def jit_fastmath(function: Callable[..., Any]) -> Any:
    """Like `jit_vectorized`, and allow sums to be reassociated so that reductions vectorize."""
    return _compile_internal(function, vectorize=True, fastmath={"reassoc", "contract"})


def jit_struct[T](tuple_class: type[T]) -> type[T]:
    """Mark a NamedTuple of many arrays, so that kernels pass it to each other as one value."""
    if USES_TRIMMED_PIPELINE:
        pipeline.register_struct(tuple_class)
    return tuple_class


class CompilationMonitor(event.Listener):
    """Counts the times that numba compiles a function or loads one from its cache.

    Attributes
    ----------
    event_count
        Increases whenever any numba code in the process is compiled or loaded.
    """

    def __init__(self, on_change: Callable[[bool], None]) -> None:
        self.event_count = 0
        self._on_change = on_change
        self._depth = 0

    def on_start(self, started: Any) -> None:
        self.event_count += 1
        self._update_depth(started, 1)

    def on_end(self, ended: Any) -> None:
        self._update_depth(ended, -1)

    def _update_depth(self, compile_event: Any, increment: int) -> None:
        module = compile_event.data and compile_event.data["dispatcher"].__module__
        if module and module.startswith("convlab."):
            self._depth += increment
            self._on_change(self._depth > 0)


@contextmanager
def monitor_compilation(on_change: Callable[[bool], None]) -> Iterator[CompilationMonitor]:
    """Observe numba's compiler for the duration of a `with` block.

    Parameters
    ----------
    on_change
        Called at the start and the end of each compilation of a convlab function, with whether
        such a compilation is still in progress. Compilations nest.

    Yields
    ------
    CompilationMonitor
        Its `event_count` tells whether a timed section included compilation or a cache load.
    """
    monitor = CompilationMonitor(on_change)
    with (
        event.install_listener("numba:compile", monitor),
        event.install_listener("numba:compiler_lock", monitor),
    ):
        yield monitor


def _raise_mmap_threshold() -> None:
    """Allocate and free a 32 MB block, which raises glibc's mmap threshold for the whole process.

    Smaller blocks are then reused from the heap. Otherwise each evaluation maps its arrays again,
    and page faults take a fifth of a large fit. The threshold adapts only up to 32 MiB.
    """
    np.empty(32_000_000, np.uint8)


_raise_mmap_threshold()
