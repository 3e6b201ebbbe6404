"""The call of statsmodels' MixedLM. Reproductions copy this file, so it imports no convlab."""

from typing import Any

import numpy as np
import pandas as pd


def fit_mixedlm(
    data: pd.DataFrame,
    fixed: list[str],
    group: str | None,
    random: list[str],
    components: list[tuple[str, str]],
    **options: Any,
) -> Any:
    """Fit the column y of `data`, less any offset o. The column name "1" is an intercept.

    The effects `random` are correlated within the levels of `group`. Each of `components` is a
    factor and a column, with a variance of its own. `options` are those of `MixedLM.fit`.
    """
    from statsmodels.regression.mixed_linear_model import MixedLM, VCSpec

    data = data.assign(**{"1": 1.0, "all": 0})
    parts = [part for _, part in data.groupby(group or "all")]
    matrices = [
        [pd.get_dummies(part[factor]).to_numpy(float) * part[[column]].to_numpy() for part in parts]
        for factor, column in components
    ]
    names = [f"component {index}" for index in range(len(components))]
    column_names = [[list(map(str, range(m.shape[1]))) for m in each] for each in matrices]
    model = MixedLM(
        (data["y"] - data.get("o", 0)).to_numpy(),
        np.array(data[fixed]),
        data[group or "all"].to_numpy(),
        np.array(data[random]) if random else None,
        VCSpec(names, column_names, matrices) if components else None,
    )
    return model.fit(**options)
