"""Group-specific coefficients: the sums of fixed and random effects."""

import pandas as pd

from convlab.inference.column_names import map_to_canonical_names
from convlab.models.estimate import Estimate


def compute_group_coefficients(estimate: Estimate) -> dict[str, pd.DataFrame]:
    """Return a levels × coefficients table of fixed plus random effects for each grouping factor.

    Random effects that have no matching fixed effect come first, as in lme4. Effects are matched
    regardless of the order of the variables in an interaction.
    """
    fixef, tables = estimate.fixef, {}
    canonical_names = map_to_canonical_names(estimate.model.design)
    for group, effects in estimate.ranef.items():
        summed = effects.rename(columns=canonical_names).T.groupby(level=0, sort=False).sum().T
        names = [*(name for name in summed.columns if name not in fixef), *fixef.index]
        padded = summed.reindex(columns=names, fill_value=0.0)
        tables[group] = padded + fixef.reindex(names, fill_value=0.0)
    return tables
