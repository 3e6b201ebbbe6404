"""The paired comparison of two studies that fitted the same data sets."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from convlab.errors import ConvlabError
from convlab.study.faults import RETRYABLE_OUTCOMES
from convlab.study.fit_table import compute_deviance_resolution
from convlab.study.observations import describe_levels
from convlab.study.outcomes import (
    GroundTruth,
    get_condition_names,
    has_columns,
    label_fits,
)
from convlab.study.performance import ALPHA, list_parameters

_REGRESSION_EVENT = "bad or failed"
_SAME_DATA_TOLERANCE = 1e-3
"""Two fits are of the same data if their optimal deviances agree to this, or to rounding error."""


class SignTest(NamedTuple):
    """The numbers of replicates with more, and with fewer, bad or failed fits in the second study.

    A replicate's fits at one size share their random numbers, so they count as one observation.
    """

    worse: int
    better: int
    p_value: float


@dataclass(frozen=True, eq=False, repr=False)
class PairedStudies:
    """The differences between the fits that two studies have in common."""

    definition: str
    """When a fit is bad."""
    events: pd.DataFrame
    """For each model, condition, fitter and event: the counts in each study, those in one study
    only, and the exact McNemar `p_value`, with Holm's correction over the groups of that event."""
    differences: pd.DataFrame
    """For each model, condition and fitter: the median ratios of evaluations and seconds, the
    largest shift of a fixed effect in standard errors, and the tests whose decision changed."""
    unpaired: tuple[int, int]
    """The number of fits of each study that have no counterpart in the other."""
    overall: SignTest
    """A test over all groups, which detects a regression that is spread over many small ones."""

    @property
    def regressions(self) -> pd.DataFrame:
        """The rows of `events` in which significantly more fits are bad or fail in the second."""
        events = self.events[self.events["event"] == _REGRESSION_EVENT]
        return events[(events["p_value"] < ALPHA) & (events["second"] > events["first"])]

    @property
    def ok(self) -> bool:
        """Whether there are no `regressions`, and `overall` is not significantly worse."""
        worse, better, p_value = self.overall
        return self.regressions.empty and not (worse > better and p_value < ALPHA)

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as numbers, strings, lists and dicts."""
        tables = {name: getattr(self, name) for name in ("events", "differences", "regressions")}
        summary = {"ok": self.ok, "definition": self.definition, "unpaired": list(self.unpaired)}
        summary["overall"] = self.overall._asdict()
        return summary | {name: table.to_dict("records") for name, table in tables.items()}


def pair_studies(
    first: pd.DataFrame, second: pd.DataFrame, bad: str | None, tolerance: float | None
) -> dict[str, Any]:
    """Return the fields of `PairedStudies` for two tables from `read_fits`."""
    conditions = get_condition_names(first)
    if set(conditions) != set(get_condition_names(second)):
        raise ConvlabError(
            f"The studies' conditions differ: {conditions} and {get_condition_names(second)}."
        )
    first_truth = label_fits(first, bad, tolerance)
    second_truth = label_fits(second, first_truth.kind, first_truth.tolerance)
    first, second = (
        _add_pairing_columns(*pair) for pair in ((first, first_truth), (second, second_truth))
    )
    # A fault in the second study counts as a failure: a regression can kill R or the worker.
    first = first[~first["outcome"].isin(RETRYABLE_OUTCOMES)]
    fitter_columns = ["arithmetic", "optimizer"]
    if all(len(fits[fitter_columns].drop_duplicates()) == 1 for fits in (first, second)):
        second[fitter_columns] = first[fitter_columns].iloc[0].tolist()  # labels need not match
    group_columns = ["model", *conditions, *fitter_columns]
    keys = [*group_columns, "rep", "size_key"]
    total_counts = len(first), len(second)
    first, second = first.set_index(keys).align(second.set_index(keys), join="inner", axis=0)
    if first.empty:
        raise ConvlabError(
            "The studies have no fit in common. Fits are paired by model, conditions, size, "
            "replicate, optimizer label and arithmetic."
        )
    _require_same_data(first, second, ["model", *conditions])
    if first_truth.kind == "distance":  # either study may have found the better optimum
        best = np.fmin(first["lowest_deviance"], second["lowest_deviance"])
        for fits in (first, second):
            excess = fits["lowest_deviance"] - best
            excess = excess.where(excess > 2 * compute_deviance_resolution(best), 0)
            fits["fit_error"] = np.sqrt(fits["fit_error"] ** 2 + excess)
    before, after = (_indicate_events(fits, first_truth.tolerance) for fits in (first, second))
    return {
        "definition": str(first_truth),
        "events": _tabulate_events(before, after, group_columns),
        "overall": _test_replicates(before[_REGRESSION_EVENT], after[_REGRESSION_EVENT]),
        "differences": _tabulate_differences(first, second, group_columns),
        "unpaired": tuple(count - len(first) for count in total_counts),
    }


def _add_pairing_columns(fits: pd.DataFrame, truth: GroundTruth) -> pd.DataFrame:
    """Return `fits` with the columns that pairing needs."""
    if not {"deviance", "gap"} <= set(fits.columns):
        raise ConvlabError("Only studies can be compared: the table lacks `deviance` or `gap`.")
    lowest = (fits["deviance"] - fits["gap"]).replace(-np.inf, np.nan)
    return fits.assign(
        fit_error=truth.error,
        lowest_deviance=fits.get("optimum_deviance", lowest),
        size_key=(10 ** fits["log10size"]).round(),
    )


def _require_same_data(first: pd.DataFrame, second: pd.DataFrame, columns: list[str]) -> None:
    """Raise `ConvlabError` if most optima differ in some group. A few may be local optima."""
    difference = (first["lowest_deviance"] - second["lowest_deviance"]).abs()
    limit = _SAME_DATA_TOLERANCE + compute_deviance_resolution(first["lowest_deviance"])
    differs = (difference > limit)[difference.notna()].rename("differs").reset_index()
    for _, group in differs.groupby(columns, sort=False):
        if group["differs"].mean() > 0.5:
            raise ConvlabError(
                f"The studies fitted different data sets or criteria for "
                f"{describe_levels(group[columns].iloc[0].to_dict())}: their optimal deviances "
                "differ. They need the same `seed`, `data` and `models`."
            )


def _indicate_events(fits: pd.DataFrame, tolerance: float) -> dict[str, pd.Series]:
    has_warning = fits.get("engine_warning", pd.Series(index=fits.index)).notna()
    return {
        _REGRESSION_EVENT: fits["failed"] | (fits["fit_error"] > tolerance),
        "failed": fits["failed"],
        "flagged": has_warning | fits["claims_success"].eq(False),
        "singular": fits["singular"].eq(True),
    }


def _compute_sign_p_value(first_count: Any, second_count: Any) -> Any:
    """Return the exact two-sided p-value for two counts whose events are equally probable."""
    tail = stats.binom.cdf(np.minimum(first_count, second_count), first_count + second_count, 0.5)
    return np.minimum(2 * tail, 1)


def _test_replicates(before: pd.Series, after: pd.Series) -> SignTest:
    changes = (after.astype(int) - before.astype(int)).groupby(["size_key", "rep"], dropna=False)
    worse, better = int((changes.sum() > 0).sum()), int((changes.sum() < 0).sum())
    return SignTest(worse, better, float(_compute_sign_p_value(worse, better)))


def _tabulate_events(
    first: dict[str, pd.Series], second: dict[str, pd.Series], group_columns: list[str]
) -> pd.DataFrame:
    from statsmodels.stats.multitest import multipletests

    tables = []
    for event, before in first.items():
        after = second[event]
        indicators = {"pairs": 1, "first": before, "second": after}
        indicators |= {"first_only": before & ~after, "second_only": after & ~before}
        table = pd.DataFrame(indicators).groupby(group_columns, sort=False).sum()
        p_values = _compute_sign_p_value(table["first_only"], table["second_only"])
        table["p_value"] = multipletests(p_values, method="holm")[1]
        table.insert(0, "event", event)
        tables.append(table.reset_index())
    return pd.concat(tables, ignore_index=True)


def _tabulate_differences(
    first: pd.DataFrame, second: pd.DataFrame, group_columns: list[str]
) -> pd.DataFrame:
    def group(values: pd.Series) -> Any:
        return values.astype(float).groupby(group_columns, sort=False)

    columns = {
        "evaluations_ratio": group(second["evaluations"] / first["evaluations"]).median(),
        "seconds_ratio": group(second["seconds_fit"] / first["seconds_fit"]).median(),
    }
    names = [
        name
        for name in list_parameters(first)
        if all(has_columns(fits, f"p_value_{name}") for fits in (first, second))
    ]
    if names:

        def select(fits: pd.DataFrame, prefix: str) -> pd.DataFrame:
            return fits[[prefix + name for name in names]].set_axis(names, axis=1)

        shifts = (select(second, "estimate_") - select(first, "estimate_")) / select(first, "se_")
        margins = (select(first, "p_value_") - ALPHA) * (select(second, "p_value_") - ALPHA)
        columns["largest_shift"] = group(shifts.abs().max(axis=1)).max()
        columns["changed_decisions"] = group((margins < 0).sum(axis=1)).sum().astype(int)
    return pd.DataFrame(columns).reset_index()
