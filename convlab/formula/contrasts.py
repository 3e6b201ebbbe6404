"""Contrast matrices, which code a factor's levels as columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from convlab.arrays import Matrix
from convlab.errors import ConvlabError
from convlab.formula.columns import suggest_name
from convlab.formula.factors import format_label

_SCHEMES = ("treatment", "SAS", "sum", "helmert", "poly")
_MAX_POLYNOMIAL_LEVELS = 95
"""The limit of R's `contr.poly`."""


def build_contrast_matrix(
    name: str, levels: Sequence[str], coding: Any
) -> tuple[Matrix, list[str]]:
    """Build the contrast matrix of a factor.

    Parameters
    ----------
    name
        The factor's name, for error messages.
    levels
        Its level labels.
    coding
        The name of one of R's schemes, with or without `contr.`, or a matrix.

    Returns
    -------
    matrix : numpy.ndarray
        Levels × columns.
    suffixes : list of str
        The suffix of each column's name.

    Raises
    ------
    ConvlabError
        If `coding` is unknown, or is invalid for the number of levels.
    """
    if not isinstance(coding, str):
        return _convert_custom_contrasts(name, levels, coding)
    level_count = len(levels)
    number_suffixes = [str(number) for number in range(1, level_count)]
    match coding.removeprefix("contr."):
        case "treatment":
            return np.eye(level_count)[:, 1:], list(levels)[1:]
        case "SAS":
            return np.eye(level_count)[:, :-1], list(levels)[:-1]
        case "sum":
            return np.vstack([np.eye(level_count - 1), -np.ones(level_count - 1)]), number_suffixes
        case "helmert":
            diagonal = np.diag(np.arange(level_count))[:, 1:]
            return diagonal - np.triu(np.ones((level_count, level_count - 1))), number_suffixes
        case "poly" if level_count <= _MAX_POLYNOMIAL_LEVELS:
            suffixes = [".L", ".Q", ".C", *(f"^{degree}" for degree in range(4, level_count))]
            return _build_polynomial_contrasts(level_count), suffixes[: level_count - 1]
        case "poly":
            raise ConvlabError(
                f"'{name}' has {level_count} levels; "
                f"polynomial contrasts allow {_MAX_POLYNOMIAL_LEVELS}."
            )
    raise ConvlabError(
        f"Unknown contrasts '{coding}' for '{name}'. {suggest_name(coding, _SCHEMES)}"
    )


def _build_polynomial_contrasts(level_count: int) -> Matrix:
    """Return the orthonormal (Gram) polynomials on `level_count` equally spaced points.

    They are computed as eigenvectors of their Jacobi matrix, which is accurate at any degree.
    """
    k = np.arange(1, level_count)
    jacobi_matrix = np.diag(k * np.sqrt((level_count**2 - k**2) / (4 * k**2 - 1)), -1)
    eigenvectors = np.linalg.eigh(jacobi_matrix)[1]
    return (eigenvectors * np.sign(eigenvectors[0]))[1:].T


def _convert_custom_contrasts(
    name: str, levels: Sequence[str], coding: Any
) -> tuple[Matrix, list[str]]:
    level_count = len(levels)
    error = ConvlabError(
        f"The contrasts for '{name}' must be a scheme's name, or finite numbers with a row for "
        f"each of its {level_count} levels ({', '.join(levels[:10])}) "
        f"and 1 to {level_count - 1} columns."
    )
    try:
        if isinstance(coding, pd.DataFrame | pd.Series | dict):
            table = pd.DataFrame(coding)
            if not isinstance(table.index, pd.RangeIndex):
                table = table.rename(index=format_label).loc[list(levels)]
        else:
            table = pd.DataFrame(np.asarray(coding, dtype=float))
        matrix = table.to_numpy(dtype=float, copy=True)
    except KeyError, TypeError, ValueError:
        raise error from None
    if (
        len(matrix) != level_count
        or not 0 < matrix.shape[1] < level_count
        or not np.isfinite(matrix).all()
    ):
        raise error
    has_default_names = isinstance(table.columns, pd.RangeIndex)
    return matrix, [
        str(k + 1 if has_default_names else column) for k, column in enumerate(table.columns)
    ]
