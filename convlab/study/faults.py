"""Classification of failures into results of a fit and faults of the environment."""

import sys
import traceback
from itertools import takewhile

from convlab.errors import ConvlabError

RETRYABLE_OUTCOMES = ("fault", "crash")
"""Outcomes that describe the machine or convlab, not the fit. A resumed study reruns such fits."""

NUMERICAL_LIBRARIES = ("numpy", "scipy", "numba", "pandas", "nlopt", "numdifftools")
_LIBRARY_PACKAGES = {*NUMERICAL_LIBRARIES, "llvmlite", "threadpoolctl", *sys.stdlib_module_names}
"""The packages that convlab calls during a fit. Any other callee is user code."""


class EnvironmentFaultError(ConvlabError):
    """A failure of the machine or of installed software, such as a missing or killed R process."""


def is_environment_fault(error: BaseException) -> bool:
    """Return whether `error` is uninformative about the data and the optimizer that were fitted.

    Failures of memory, I/O and imports are faults wherever they occur. So is an internal error:
    any exception but `ConvlabError` from convlab or from a library that it called. A `ConvlabError`
    and an exception from the user's optimizer or data function are results.
    """
    if isinstance(error, EnvironmentFaultError | MemoryError | OSError | ImportError):
        return True
    if isinstance(error.__cause__ or error.__context__, MemoryError):
        return True
    return not (isinstance(error, ConvlabError) or _is_raised_by_user_code(error))


def _is_raised_by_user_code(error: BaseException) -> bool:
    """Return whether the innermost convlab frame in the traceback of `error` called user code."""
    packages = [
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    inner_packages = list(takewhile(lambda package: package != "convlab", reversed(packages)))
    return bool(inner_packages) and inner_packages[-1] not in _LIBRARY_PACKAGES


def format_exception(error: BaseException) -> str:
    """Return the type and message of `error` as a table cell."""
    return f"{type(error).__name__}: {error}"
