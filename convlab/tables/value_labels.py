"""Value labels, which SPSS, Stata and R's haven package attach to coded columns."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd


class ValueLabel(str):
    """A category that retains the numeric code that it labels.

    The code is an attribute of the category, not of the table, so that it survives when the
    table is filtered, merged or renamed.
    """

    code: float


def apply_value_labels(values: pd.Series, labels: Mapping[Any, str]) -> pd.Series:
    """Convert a fully labelled column to a categorical, in the order of its codes.

    Parameters
    ----------
    values
        The codes.
    labels
        The label of each code. Codes that share a label become separate categories.

    Returns
    -------
    pandas.Series
        A categorical whose categories are `ValueLabel`s if the codes are numbers, or `values`
        itself if one of them has no label.
    """
    if not values.dropna().isin(list(labels)).all():
        return values
    indices, codes = values.factorize(sort=True)
    label_counts = Counter(labels[code] for code in codes)
    categories = []
    for code in codes:
        label = labels[code] if label_counts[labels[code]] == 1 else f"{labels[code]} ({code})"
        if not isinstance(code, str):
            label = ValueLabel(label)
            label.code = float(code)
        categories.append(label)
    return pd.Series(pd.Categorical.from_codes(indices, pd.Index(categories, dtype=object)))
