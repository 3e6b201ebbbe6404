"""convlab's exception and warning classes."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# A warning is attributed to the first stack frame outside these packages.
_INTERNAL_PACKAGES = ("convlab", "contextlib", "functools")


class ConvlabError(ValueError):
    """Input that convlab cannot use. The message names the column, row or term at fault."""


class NoOptimumError(ConvlabError):
    """The likelihood has no maximum, and there is no meaningful estimate to return."""


class InsufficientMemoryError(ConvlabError, MemoryError):
    """A memory allocation failed. The message names the computation that was too large."""


class ConvergenceWarning(UserWarning):
    """A result that should not be relied on as it stands."""


@contextmanager
def translate_memory_error(subject: str) -> Iterator[None]:
    """Raise `InsufficientMemoryError` for a failed allocation, as a context manager or decorator.

    Where uses are nested, the message of the innermost one is kept.

    Parameters
    ----------
    subject
        A noun phrase for the computation, such as "1,000,000 bootstrap replicates".

    Raises
    ------
    InsufficientMemoryError
        In place of a `MemoryError`. The message includes the allocator's own, which for NumPy
        gives the size and shape of the array.
    """
    try:
        yield
    except InsufficientMemoryError:
        raise
    except MemoryError as error:
        detail = f": {error}" if str(error) else ""
        raise InsufficientMemoryError(
            f"There is not enough memory for {subject}{detail.removesuffix('.')}."
        ) from error


def create_missing_extra_error(feature: str, extra: str) -> ConvlabError:
    """Return the error for a `feature` that needs the optional dependencies in `extra`.

    The message says to install from source, since the package index has an unrelated `convlab`.
    """
    return ConvlabError(
        f"{feature} needs the extra convlab[{extra}]. In convlab's source directory, run "
        f"pip install '.[{extra}]'."
    )


def emit_convergence_warning(message: str) -> None:
    """Emit `message` as a `ConvergenceWarning`, attributed to the line that called convlab."""
    stack_level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _INTERNAL_PACKAGES:
        stack_level, frame = stack_level + 1, frame.f_back
    warnings.warn(message, ConvergenceWarning, stacklevel=stack_level)
