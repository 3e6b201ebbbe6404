"""The summary tables of a study. Each reports the number of fits, including failed ones."""

import pandas as pd

from convlab.study.outcomes import (
    GroundTruth,
    apply_published_rules,
    get_condition_names,
    has_columns,
    is_fit_failure,
)
from convlab.study.performance import compute_performance, has_estimates
from convlab.study.rates import compute_error_rates

EIGENVALUE_TOLERANCE = 0.1
"""A numerical eigenvalue counts as accurate if its relative error is at most this."""
_MEDIAN_COLUMNS = ("max_gradient", "max_min_gradient", "distance", "deviance_noise", "evaluations")


def list_setting_columns(fits: pd.DataFrame) -> list[str]:
    """Return the columns by which every table is split: model, conditions and arithmetic."""
    return ["model", *get_condition_names(fits), "arithmetic"]


def build_summary_tables(
    fits: pd.DataFrame, truth: GroundTruth, consensus: GroundTruth
) -> dict[str, pd.DataFrame]:
    """Return the tables that the columns of `fits` (from `read_fits`) support, by file name."""
    by_setting = list_setting_columns(fits)
    by_optimizer, by_size = [*by_setting, "optimizer"], [*by_setting, "optimizer", "log10size"]
    tables = {
        "outcomes": _tabulate_outcomes(fits, truth, by_optimizer),
        "outcomes_by_size": _tabulate_outcomes(fits, truth, by_size),
        "consensus": _tabulate_consensus(fits, truth, consensus, by_optimizer),
        "consensus_by_size": _tabulate_consensus(fits, truth, consensus, by_size),
    }
    flags = apply_published_rules(fits)
    if len(flags.columns):
        tables["rules"] = _tabulate_rules(fits, truth, flags, by_setting)
        tables["rules_by_size"] = _tabulate_rules(fits, truth, flags, [*by_setting, "log10size"])
        tables["rules_by_consensus"] = _tabulate_rules(fits, consensus, flags, by_setting)
    if has_columns(fits, "min_eig_exact"):
        tables["eigenvalues"] = _tabulate_eigenvalues(fits)
    if has_estimates(fits):
        tables["performance"] = compute_performance(fits)
    return tables


def is_eigenvalue_accurate(fits: pd.DataFrame, method: str) -> pd.Series:
    """Return whether the smallest eigenvalue by `method`, fd or richardson, is accurate."""
    exact = fits["min_eig_exact"]
    return (fits[f"min_eig_{method}"] - exact).abs() <= EIGENVALUE_TOLERANCE * exact.abs()


def _count_fits(fits: pd.DataFrame, by: list[str], **masks: pd.Series) -> pd.DataFrame:
    indicators = pd.DataFrame({"fits": 1, "failed": is_fit_failure(fits), **masks})
    return indicators.groupby([fits[name] for name in by], dropna=False).sum()


def _add_medians(table: pd.DataFrame, fits: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    groups = fits.groupby(list(table.index.names), dropna=False)
    medians = groups[[name for name in names if has_columns(fits, name)]].median()
    return table.join(medians.add_prefix("median_")).reset_index()


def _tabulate_outcomes(fits: pd.DataFrame, truth: GroundTruth, by: list[str]) -> pd.DataFrame:
    masks: dict[str, pd.Series] = {}
    for column in ("outcome", "status"):
        values = fits[column].dropna().unique() if column in fits else ()
        masks |= {str(value): fits[column] == value for value in sorted(values) if value != "ok"}
    masks.pop("failed", None)
    masks |= {name: fits[name].eq(True) for name in ("flagged", "singular") if name in fits}
    table = _count_fits(fits, by, **masks, bad=truth.bad)
    return _add_medians(table, fits, [*_MEDIAN_COLUMNS, "seconds_fit"])


def _tabulate_consensus(
    fits: pd.DataFrame, truth: GroundTruth, consensus: GroundTruth, by: list[str]
) -> pd.DataFrame:
    table = _count_fits(
        fits,
        by,
        undefined=consensus.error.isna() & ~is_fit_failure(fits),
        agrees=consensus.good,
        off=consensus.bad,
        off_but_good=consensus.bad & truth.good,
        bad_but_not_off=truth.bad & ~consensus.bad,
    )
    return _add_medians(table, fits.assign(error=consensus.error), ["error"])


def _tabulate_rules(
    fits: pd.DataFrame, truth: GroundTruth, flags: pd.DataFrame, by: list[str]
) -> pd.DataFrame:
    table = compute_error_rates(fits, truth, flags, by)
    return table.sort_values(by, kind="stable", ignore_index=True)


def _tabulate_eigenvalues(fits: pd.DataFrame) -> pd.DataFrame:
    masks, names = {}, []
    for method in ("fd", "richardson"):
        if has_columns(fits, name := f"min_eig_{method}"):
            masks[f"{method}_right"] = is_eigenvalue_accurate(fits, method)
            masks[f"{method}_negative"] = fits[name] < 0
            names.append(name)
    table = _count_fits(fits, [*list_setting_columns(fits), "log10size"], **masks)
    return _add_medians(table, fits, [*names, "min_eig_exact"])
