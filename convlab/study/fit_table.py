"""The table of a study's fits, in which each is measured against its data set's best optimum."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from convlab.convergence.rules import compute_relative_error
from convlab.errors import ConvlabError
from convlab.study.columns import EXTERNAL_ARITHMETICS, TEXT_COLUMNS, Row, list_fit_columns
from convlab.study.conditions import cross_conditions

_ABSOLUTE_RESOLUTION = 1e-6
"""Optima within this deviance, which is 0.001 standard errors, are the same optimum."""
_RELATIVE_RESOLUTION = 1e-14
"""The allowance for the rounding error of a large deviance."""
_DATA_SET_KEYS = ["model", "condition", "size", "rep"]


def compute_deviance_resolution(deviance: Any) -> Any:
    """Return the least difference by which two optima near `deviance` are distinguished."""
    return _ABSOLUTE_RESOLUTION + _RELATIVE_RESOLUTION * abs(deviance)


def build_fit_table(rows: Iterable[Row], record: dict[str, Any]) -> pd.DataFrame:
    """Return `rows` sorted by model, condition, size, replicate, arithmetic and optimizer.

    The table's `attrs` hold the names of the `conditions` and the study's definition of `bad`.
    """
    settings = record["settings"]
    conditions = pd.DataFrame(cross_conditions(settings.get("conditions", {})), dtype=object)
    model_indices = _index_names(model["name"] or model["formula"] for model in settings["models"])
    condition_indices = _index_names(range(len(conditions)))
    arithmetic_indices = _index_names([*settings["arithmetics"], *EXTERNAL_ARITHMETICS])
    optimizer_indices = _index_names(settings["optimizers"])

    def get_sort_key(row: Row) -> tuple[int, ...]:
        setting = model_indices[row["model"]], condition_indices[row["condition"]]
        treatment = arithmetic_indices[row["arithmetic"]], optimizer_indices[row["optimizer"]]
        return *setting, row["size"], row["rep"], *treatment

    try:
        table = pd.DataFrame(sorted(({"condition": 0} | row for row in rows), key=get_sort_key))
    except KeyError as error:
        raise ConvlabError(
            f"journal.jsonl has a fit labelled {error}, which study.json does not list."
        ) from None
    if "optimum_deviance" in table:
        table = _share_best_optimum(table)
        table = table.assign(**_compute_errors(table))
    if len(table):
        table = table.join(conditions.infer_objects(), on="condition")
    table = table.reindex(
        columns=list_fit_columns(table.columns, conditions.columns, record["format"])
    )
    for name in table.columns.intersection(list(TEXT_COLUMNS)):
        table[name] = table[name].astype("str").where(table[name].notna() & (table[name] != ""))
    table.attrs = {"conditions": list(conditions)}
    table.attrs |= {"bad": record["bad"]} if "bad" in record else {}
    return table


def _index_names(names: Iterable[Any]) -> dict[Any, int]:
    return {name: index for index, name in enumerate(names)}


def _share_best_optimum(table: pd.DataFrame) -> pd.DataFrame:
    """Give each fit, failed ones included, the lowest optimum that its data set's rows record."""
    data_sets = table.groupby(_DATA_SET_KEYS).ngroup()
    deviances = table["optimum_deviance"].fillna(np.inf)
    best_rows = deviances.groupby(data_sets).transform("idxmin")
    columns = table.columns[table.columns.str.startswith(("optimum_", "best_", "true_"))]
    best = table.loc[best_rows, columns].set_axis(table.index)
    lowest = best["optimum_deviance"]
    is_replaced = deviances > lowest + compute_deviance_resolution(lowest)
    shared = table[columns].mask(is_replaced, best, axis=0)
    return pd.concat([table.drop(columns=columns), shared], axis=1)


def _compute_errors(table: pd.DataFrame) -> dict[str, Any]:
    """Return each error measure, which is NaN for a fit below the best optimum: it diverges."""

    def select(prefix: str, reference_prefix: str) -> np.ndarray:
        names = [name for name in table if str(name).startswith(reference_prefix)]
        columns = [prefix + str(name).removeprefix(reference_prefix) for name in names]
        return table.reindex(columns=columns).to_numpy(float)

    def compute_row_maxima(errors: np.ndarray) -> np.ndarray:
        return np.fmax.reduce(np.abs(errors), axis=1, initial=np.nan)

    excess = table["deviance"] - table["optimum_deviance"]
    resolution = compute_deviance_resolution(table["optimum_deviance"])
    # `gap` is free of the cancellation in `excess`, so it is used where the optima are the same.
    gap = table["gap"].where((excess - table["gap"]).abs() <= 2 * resolution, excess)
    se_prefix = "optimum_wald_se_"
    optimum_se = select(se_prefix, se_prefix)
    fixef_shifts = select("estimate_", se_prefix) - select("optimum_estimate_", se_prefix)
    errors = {
        "optimum_distance": np.sqrt(gap.clip(lower=0)),
        "relative_error": compute_relative_error(
            select("theta_", "best_"), select("best_", "best_")
        ),
        "fixef_error": compute_row_maxima(fixef_shifts / optimum_se),
        "relative_se_error": compute_row_maxima(select("wald_se_", se_prefix) / optimum_se - 1),
    }
    is_diverging = excess < -2 * resolution
    return {name: pd.Series(values).mask(is_diverging) for name, values in errors.items()}
