"""Findings about a study's own design: what its factors do to convergence and to inference."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from convlab.study.faults import RETRYABLE_OUTCOMES
from convlab.study.outcomes import GroundTruth, get_condition_names, has_columns, is_fit_failure
from convlab.study.performance import ALPHA, HANDLINGS, list_cell_columns
from convlab.study.rates import ClusteredSample

_MAX_LISTED = 4
"""The most cases that one observation spells out. The tables have them all."""


@dataclass(frozen=True)
class Observation:
    """A paragraph on the `topic` "convergence" or "inference", with the `cases` behind it."""

    topic: str
    key: str
    text: str
    cases: list[dict[str, Any]]


def label_fitters(fits: pd.DataFrame) -> pd.Series:
    """Return each row's optimizer, with its arithmetic if the optimizer runs under several."""
    has_several = fits.groupby("optimizer")["arithmetic"].transform("nunique") > 1
    return fits["optimizer"].mask(has_several, fits["optimizer"] + " (" + fits["arithmetic"] + ")")


def describe_levels(levels: Mapping[Any, Any]) -> str:
    """Return text such as "slopes, shift = 200, size 20" for values by column name."""

    def describe(name: Hashable, value: Any) -> str:
        if name in ("model", "arithmetic"):
            return str(value)
        if name == "log10size":
            return f"size {10**value:,.0f}"
        return f"{name} = {value:.10g}" if isinstance(value, float) else f"{name} = {value}"

    return ", ".join(describe(name, value) for name, value in levels.items())


def list_varying_columns(table: pd.DataFrame, names: list[str]) -> list[str]:
    """Return those of `names` that have more than one value in `table`."""
    return [name for name in names if table[name].nunique() > 1]


def _join_cases(texts: list[str], separator: str = "; ") -> str:
    omitted_count = len(texts) - _MAX_LISTED
    suffix = f"{separator}and {omitted_count:,} more" if omitted_count > 0 else ""
    return separator.join(texts[:_MAX_LISTED]) + suffix


def observe_convergence(fits: pd.DataFrame, truth: GroundTruth) -> Iterator[Observation]:
    """Yield what each factor does to the fits, and how well the fitters' flags find bad ones."""
    fits = fits.assign(bad=truth.bad, good=truth.good, fitter=label_fitters(fits))
    fits = fits[~fits["outcome"].isin(RETRYABLE_OUTCOMES)]
    if fits["failed"].all():
        return
    if fits["model"].nunique() > 1:
        fits["fitter"] += " on " + fits["model"]
    events = {"bad or failed": fits["bad"] | is_fit_failure(fits)}
    for name in ("flagged", "singular"):
        events |= {name: fits[name].eq(True)} if has_columns(fits, name) else {}
    for factor in list_varying_columns(fits, [*get_condition_names(fits), "log10size"]):
        yield _observe_factor(fits, factor, events)
    if "flagged" in events and (fits["bad"] | events["flagged"]).any():
        yield _observe_warnings(fits, events["flagged"])


def _observe_factor(fits: pd.DataFrame, factor: str, events: dict[str, pd.Series]) -> Observation:
    """Report each event whose 95% intervals are disjoint at two levels of `factor`."""
    groups = fits.groupby(["fitter", factor], sort=False)
    clusters = ClusteredSample(fits["cluster"].to_numpy(), groups.ngroup().to_numpy())
    cases, sentences, unaffected = [], [], []
    for event, indicator in events.items():
        rate, low, high = clusters.estimate_proportion(
            indicator.to_numpy(), np.ones(len(fits), bool)
        )
        rates = groups.size().rename("fits").reset_index().assign(rate=rate, low=low, high=high)
        differences = []
        for fitter, levels in rates.groupby("fitter", sort=False):
            least, most = (
                levels.iloc[index]
                for index in np.argsort(levels["rate"].to_numpy(), stable=True)[[0, -1]]
            )
            if most["low"] > least["high"]:
                ends = (
                    f"{round(end['rate'] * end['fits']):,} of {end['fits']:,} at "
                    f"{describe_levels({factor: end[factor]})}"
                    for end in (least, most)
                )
                differences.append((most["rate"] - least["rate"], f"{fitter} {' and '.join(ends)}"))
                cases.append({"event": event, "least": least.to_dict(), "most": most.to_dict()})
        if differences:
            texts = [text for _, text in sorted(differences, key=lambda pair: -pair[0])]
            sentences.append(f"Fits that are {event}: {_join_cases(texts)}.")
        else:
            unaffected.append(event)
    if unaffected:
        sentences.append(f"None is detectable in the fits that are {', or '.join(unaffected)}.")
    name = factor.removeprefix("log10")
    return Observation("convergence", name, f"Differences by {name}. {' '.join(sentences)}", cases)


def _observe_warnings(fits: pd.DataFrame, is_flagged: pd.Series) -> Observation:
    indicators = fits[["bad", "good"]].assign(
        caught=fits["bad"] & is_flagged, false_alarms=fits["good"] & is_flagged
    )
    counts = indicators.groupby(fits["fitter"], sort=False).sum().query("bad + false_alarms > 0")
    counts = counts.sort_values("bad", ascending=False, kind="stable").reset_index()
    texts = [
        f"{row.fitter} flags {row.caught:,} of {row.bad:,} bad fits and "
        f"{row.false_alarms:,} of {row.good:,} good ones"
        for row in counts.itertuples()
    ]
    text = f"A fit is flagged if its fitter warns or reports no success: {_join_cases(texts)}."
    if not texts:
        text = "The only fits that their fitter flags have no optimum to be measured against."
    return Observation("convergence", "warnings", text, _list_records(counts))


def _list_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return [{str(name): value for name, value in row.items()} for row in table.to_dict("records")]


def observe_inference(fits: pd.DataFrame, performance: pd.DataFrame) -> Iterator[Observation]:
    """Yield the departures of type I error, coverage and bias from their targets, and the power.

    A departure is reported if it is significant at `ALPHA`, after Bonferroni's correction for the
    number of cases, for the fits as they were reported.
    """
    describer = _CaseDescriber(performance, list_cell_columns(fits))
    reported = performance[performance["handling"] == "keep"]
    for measure, name, target in (
        ("type_1_error", "type I error", ALPHA),
        ("coverage", "coverage", 1 - ALPHA),
    ):
        cases = reported[reported[measure].notna() & (reported["tests"] > 0)]
        cases = cases[cases["truth"] != 0] if measure == "coverage" else cases
        counts, distribution = (cases[measure] * cases["tests"]).round(), stats.binom
        tails = np.minimum(
            distribution.cdf(counts, cases["tests"], target),
            distribution.sf(counts - 1, cases["tests"], target),
        )
        yield from describer.describe_departures(
            cases.assign(p_value=2 * tails), measure, f"{name} differs from {target:.0%}"
        )
    cases = reported[reported["bias_mcse"] > 0]
    tails = stats.t.sf((cases["bias"] / cases["bias_mcse"]).abs(), cases["estimates"] - 1)
    yield from describer.describe_departures(
        cases.assign(p_value=2 * tails), "bias", "bias differs from 0"
    )
    cases = reported[reported["power"].notna() & (reported["parameter"] != "(Intercept)")]
    if len(cases):
        least, most = (
            describer.describe_case(cases.iloc[index], "power")
            for index in (cases["power"].argmin(), cases["power"].argmax())
        )
        text = f"Power is lowest for {least}. It is highest for {most}."
        yield Observation("inference", "power", text if least != most else f"Power of {least}.", [])


class _CaseDescriber:
    """Describes a row of the `performance` table, with its values under every handling."""

    def __init__(self, performance: pd.DataFrame, cell_columns: list[str]) -> None:
        self.performance = performance.assign(fitter=label_fitters(performance))
        self.keys = [*cell_columns, "parameter"]
        self.level_columns = list_varying_columns(performance, cell_columns[:-2])

    def describe_case(self, case: Any, measure: str) -> str:
        rows = self.performance[(self.performance[self.keys] == case[self.keys]).all(axis=1)]
        format_value: Callable[[float], str] = "{:.1%}".format
        if measure == "bias":
            format_value = "{:.3g}".format
        values = rows.set_index("handling")[measure].dropna().map(format_value)
        error = case[f"{measure}_mcse"]
        text = f"{values['keep']} ± {format(error, '.2g' if measure == 'bias' else '.1%')}"
        if not error > 0:  # a proportion of 0 or 1
            text = f"{values['keep']} of {case['tests']:,} tests"
        if values.nunique() == 1:
            text += " however flagged fits are handled"
        else:
            others = (f"{value} {HANDLINGS[str(name)]}" for name, value in values.iloc[1:].items())
            text += f" {HANDLINGS['keep']}, {', '.join(others)}"
        levels = describe_levels(case[self.level_columns].to_dict())
        subject = f"{case['parameter']} by {rows['fitter'].iloc[0]}"
        return f"{subject}{f' ({levels})' * bool(levels)}: {text}"

    def describe_departures(
        self, cases: pd.DataFrame, measure: str, claim: str
    ) -> Iterator[Observation]:
        """Yield an observation on which of `cases`, if any, have a significant `p_value`."""
        if cases.empty:
            return
        departures = cases[cases["p_value"] < ALPHA / len(cases)].sort_values("p_value")
        if departures.empty:
            style = ".3g" if measure == "bias" else ".1%"
            lowest, highest = (format(value, style) for value in cases[measure].agg(["min", "max"]))
            text = (
                f"In none of {len(cases):,} cases is there evidence that the {claim}. It is "
                f"between {lowest} and {highest}, from at least {cases['estimates'].min():,} "
                "estimates each."
            )
        else:
            rows = [row for _, row in departures.head(_MAX_LISTED).iterrows()]
            texts = [f"For {self.describe_case(row, measure)}." for row in rows]
            texts += ["The performance table has the rest."] * (len(departures) > _MAX_LISTED)
            text = f"The {claim} in {len(departures):,} of {len(cases):,} cases. {' '.join(texts)}"
        columns = [*self.keys, measure, f"{measure}_mcse", "p_value"]
        yield Observation("inference", measure, text, _list_records(departures[columns]))
