"""The degrees of freedom that a grouping factor has for its variance."""

import numpy as np

from convlab.arrays import Indices
from convlab.formula.sparsity import ModelMatrix, iterate_columns


def count_level_df(fixed: ModelMatrix, codes: Indices) -> int:
    """Return the number of levels in `codes`, less the columns of `fixed` constant within each."""
    first_rows = np.unique(codes, return_index=True)[1]
    constant_count = sum(
        np.allclose(x, x[first_rows][codes], 1e-9, 0) for x in iterate_columns(fixed)
    )
    return len(first_rows) - constant_count
