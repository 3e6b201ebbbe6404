"""The reason why a test has at most one degree of freedom."""

import pandas as pd

from convlab.convergence.formatting import join_phrases
from convlab.inference.small_sample.few_series import MIN_SERIES_DF, has_few_series
from convlab.models.estimate import Estimate

_MIN_DF = 0.95
"""Fewer are printed as less than 1, the df of a variance that is estimated from two values."""
_MIN_PERSISTENT_RHO = 0.8
"""Above this, a series of a few dozen visits has only a few independent stretches."""
_MAX_LISTED_NAMES = 5


def explain_low_df(estimate: Estimate, coefficients: pd.DataFrame) -> str | None:
    """Return why some `coefficients` have a standard error but hardly any df, if any do."""
    df = coefficients["df"]
    is_at_minimum = (df == MIN_SERIES_DF) & has_few_series(estimate.model.design)
    is_low = coefficients["se"].notna() & (is_at_minimum | ~(df >= _MIN_DF))
    names = list(coefficients.index[is_low])
    if not names:
        return None
    if len(names) > _MAX_LISTED_NAMES:
        names[_MAX_LISTED_NAMES:] = [f"{len(names) - _MAX_LISTED_NAMES} more"]
    text = (
        f"The data barely determine the standard error of {join_phrases(names)}: the estimated df "
        "are below 1. A large p-value there is no evidence against an effect."
    )
    for name, rho in estimate.theta.items():
        if str(name).endswith(".rho") and rho > _MIN_PERSISTENT_RHO:
            return (
                f"{text} The cause is {name} = {rho:.6g}: so persistent a series cannot be told "
                "from a random walk, which has no mean. Analyse the differences between successive "
                "visits, or add independent series."
            )
    return f"{text} Too few independent groups are left once the fixed effects are estimated."
