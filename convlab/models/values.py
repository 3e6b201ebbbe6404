"""Validation of the parameter values that users supply."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from convlab.arrays import Vector
from convlab.errors import ConvlabError

type Values = Mapping[str, float] | pd.Series | Sequence[float] | Vector | float
"""Numbers by name, or in the order of their names."""


def order_values(values: Values, names: Sequence[str], label: str) -> Vector:
    """Return `values` as finite numbers in the order of `names`.

    Raises
    ------
    ConvlabError
        If a name is unknown or missing, or a value is not a finite number. The message begins with
        `label`.
    """
    ordered: Any = values
    if isinstance(values, pd.Series) and isinstance(values.index, pd.RangeIndex):
        ordered = values.to_numpy()
    elif isinstance(values, Mapping | pd.Series):
        keys = list(values.keys())
        if sorted(map(str, keys)) != sorted(names):
            unknown = ", ".join(repr(key) for key in keys if key not in names)
            missing = ", ".join(repr(name) for name in names if name not in keys)
            faults = [f"has the unknown name {unknown}"] * bool(unknown)
            faults += [f"lacks {missing}"] * bool(missing)
            fault = " and ".join(faults) or "repeats a name"
            raise ConvlabError(f"{label} {fault}. Its names are: {', '.join(names)}.")
        ordered = [values[name] for name in names]
    try:
        numbers = np.array(ordered, dtype=float, ndmin=1)
    except TypeError, ValueError:
        raise ConvlabError(f"{label} must be numbers, not {values!r}.") from None
    if numbers.shape != (len(names),):
        raise ConvlabError(
            f"{label} needs {len(names)} values ({', '.join(names)}), and has {numbers.size}."
        )
    if not np.isfinite(numbers).all():
        index = int(np.argmin(np.isfinite(numbers)))
        raise ConvlabError(f"{label} is {numbers[index]} for '{names[index]}'.")
    return numbers
