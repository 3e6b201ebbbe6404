"""Performance measures of a study's estimates and tests, with Monte Carlo standard errors.

Each data set contributes one fit to a row of the table, so the errors are those of independent
replicates: √(p(1 − p)/n) for a proportion, s/√n for a mean, and s/√(2(n − 1)) for the SD s.
"""

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from convlab.study.columns import INFERENCE_PREFIXES
from convlab.study.faults import RETRYABLE_OUTCOMES
from convlab.study.outcomes import get_condition_names, has_columns

ALPHA = 0.05
"""The level of the tests, and one minus that of the intervals."""
HANDLINGS = {
    "keep": "as reported",
    "drop": "without flagged fits",
    "restart": "after restarting flagged fits",
    "optimum": "at the optimum",
}
"""The ways of handling a fit that its fitter flagged, with their descriptions."""
_STATISTICS = [prefix.removesuffix("_") for prefix in INFERENCE_PREFIXES]


def list_cell_columns(fits: pd.DataFrame) -> list[str]:
    """Return the columns that identify a set of replicates."""
    return ["model", *get_condition_names(fits), "log10size", "arithmetic", "optimizer"]


def list_parameters(fits: pd.DataFrame) -> list[str]:
    """Return the fixed effects, SDs and correlations that have `estimate_*` columns."""
    return [name.removeprefix("estimate_") for name in fits if name.startswith("estimate_")]  # type: ignore[attr-defined]


def stack_replicates(fits: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each fit, parameter and handling, with the values that the handling uses.

    `estimate` is NaN where the fit failed or is dropped. Faults of the environment are omitted, as
    are a parameter that a cell's model lacks, and `restart` for a fitter that cannot restart.
    """
    cell_columns = list_cell_columns(fits)
    fits = fits[~fits["outcome"].isin(RETRYABLE_OUTCOMES)]
    cells = fits.groupby(cell_columns, sort=False, dropna=False).ngroup()

    def get_column(name: str) -> pd.Series:
        return fits[name].astype(float) if name in fits else pd.Series(np.nan, fits.index)

    is_flagged = get_column("flagged") == 1
    lacks_restart = (is_flagged & get_column("restart_flagged").isna()).groupby(cells)
    can_restart = ~lacks_restart.transform("any")
    parts = []
    for parameter in list_parameters(fits):
        columns = {name: f"{name}_{parameter}" for name in _STATISTICS}
        columns |= {"singular": "singular", "flagged": "flagged"}
        reported, restarted, optimal = (
            pd.DataFrame({name: get_column(prefix + column) for name, column in columns.items()})
            for prefix in ("", "restart_", "optimum_")
        )
        has_parameter = reported["estimate"].combine_first(optimal["estimate"]).notna()
        has_parameter = has_parameter.groupby(cells).transform("any")
        handled = {
            "keep": reported,
            "drop": reported.mask(is_flagged, axis=0),
            "restart": reported.mask(is_flagged, restarted, axis=0),
            "optimum": optimal,
        }
        labels = fits[cell_columns].assign(parameter=parameter)
        for handling, values in handled.items():
            part = labels.assign(handling=handling, truth=get_column(f"true_{parameter}"))
            is_used = has_parameter & (can_restart | (handling != "restart"))
            parts.append(part.join(values).assign(cell=cells)[is_used])
    table = pd.concat(parts).sort_values("cell", kind="stable", ignore_index=True)
    error = table["estimate"] - table["truth"]
    half_width = table["se"] * stdtrit(table["df"], 1 - ALPHA / 2)
    return table.drop(columns="cell").assign(
        deviation=error,
        covers=(error.abs() <= half_width).astype(float).where((error + half_width).notna()),
        rejects=(table["p_value"] < ALPHA).astype(float).where(table["p_value"].notna()),
    )


def has_estimates(fits: pd.DataFrame) -> bool:
    """Return whether `fits` has the columns that `stack_replicates` needs."""
    return has_columns(fits, "flagged") and bool(list_parameters(fits))


def compute_performance(fits: pd.DataFrame) -> pd.DataFrame:
    """Return the measures for each cell, parameter and handling, from a table of `read_fits`."""
    replicates = stack_replicates(fits)
    replicates["failure"] = replicates["estimate"].isna() & replicates["singular"].isna()
    replicates["squared_deviation"] = replicates["deviation"] ** 2
    keys = [*list_cell_columns(fits), "parameter", "handling"]
    groups = replicates.groupby(keys, sort=False, dropna=False)
    count, empirical_se = groups["estimate"].count(), groups["estimate"].std()
    rmse = np.sqrt(groups["squared_deviation"].mean())
    table = {
        "fits": groups.size(),
        "estimates": count,
        "tests": groups["rejects"].count(),
        "truth": groups["truth"].mean(),
        "mean_estimate": groups["estimate"].mean(),
        "bias": groups["deviation"].mean(),
        "bias_mcse": groups["deviation"].sem(),
        "empirical_se": empirical_se,
        "empirical_se_mcse": empirical_se / np.sqrt(2 * (count - 1).where(count > 1)),
        "mean_se": groups["se"].mean(),
        "mean_se_mcse": groups["se"].sem(),
        "rmse": rmse,
        "rmse_mcse": groups["squared_deviation"].sem() / (2 * rmse),
    }

    def add_rate(name: str, indicator: str, is_defined: pd.Series | bool = True) -> None:
        rate = groups[indicator].mean().where(pd.Series(is_defined, count.index))
        table[name] = rate
        table[f"{name}_mcse"] = np.sqrt(rate * (1 - rate) / groups[indicator].count())

    add_rate("coverage", "covers")
    add_rate("rejection_rate", "rejects")
    add_rate("type_1_error", "rejects", table["truth"] == 0)
    add_rate("power", "rejects", table["truth"].abs() > 0)
    for name in ("singular", "flagged", "failure"):
        add_rate(f"{name}_rate", name)
    return pd.DataFrame(table).reset_index()
