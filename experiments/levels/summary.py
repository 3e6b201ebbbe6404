"""Error rates and power, and the manual's table of them."""

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtr

from experiments.levels.designs import Design
from experiments.levels.trial import SIGNIFICANCE_LEVEL

MAX_ERROR_RATE = 0.07
"""The target for each default's type I error and noncoverage."""

type Rates = dict[str, dict[str, dict[str, float]]]
"""For each method and quantity, the results of `summarize_outcomes`."""


def summarize_outcomes(outcomes: pd.DataFrame) -> dict[str, float]:
    """Return the rates of one method for one quantity, among the replicates that have a result.

    `calibrated_power` is the power with the p-value's cutoff moved so that the type I error is
    exactly the nominal one. No user could do that, so it is a benchmark.
    """
    defined = outcomes.dropna(subset="at_truth")
    at_truth, at_zero = defined["at_truth"].to_numpy(), defined["at_zero"].to_numpy()
    rates = {"error": np.mean(at_truth < SIGNIFICANCE_LEVEL)}
    if not np.isnan(at_zero).all():
        rates["power"] = np.mean(at_zero < SIGNIFICANCE_LEVEL)
        rates["calibrated_power"] = np.mean(at_zero < np.quantile(at_truth, SIGNIFICANCE_LEVEL))
    return {"count": len(defined)} | {name: round(float(x), 4) for name, x in rates.items()}


def derive_between_within(design: Design, outcomes: pd.DataFrame) -> pd.DataFrame:
    """Return the outcomes of a simpler rule for the between-cluster effect, from its z tests.

    With m clusters and p arms, it multiplies the SE by √(m / (m − p)) and uses m − p df.
    """
    rows = outcomes.query("quantity == 'between' and method == 'asymptotic'")
    df = len(design.sizes) - design.arm_count
    statistics = ndtri(rows[["at_truth", "at_zero"]] / 2) * np.sqrt(df / len(design.sizes))
    return rows.assign(method="between-within", **2 * stdtr(df, statistics))


def summarize_design(design: Design, outcomes: pd.DataFrame) -> Rates:
    """Return the rates of every method and quantity in `outcomes`."""
    if design.response != "gaussian":
        outcomes = pd.concat([outcomes, derive_between_within(design, outcomes)])
    return {
        str(method): {
            str(quantity): summarize_outcomes(rows)
            for quantity, rows in by_method.groupby("quantity", sort=False)
        }
        for method, by_method in outcomes.groupby("method", sort=False)
    }


def list_missed_targets(results: dict[str, Rates]) -> list[str]:
    """Describe each default whose error rate exceeds `MAX_ERROR_RATE`."""
    return [
        f"{name}: {quantity} has the error rate {rates['error']:.1%}"
        for name, by_method in results.items()
        for quantity, rates in by_method["auto"].items()
        if rates["error"] > MAX_ERROR_RATE
    ]


def format_table(results: dict[str, Rates]) -> str:
    """Return a Markdown table of percentages, with the uncorrected ones in parentheses."""
    headings = ["Design", "Between: error", "Between: power", "Within: error", "Within: power"]
    headings += ["Terms: error", "Contrast: error", "Mean: coverage", "Cluster SD: coverage"]
    headings += ["Other variance parameters: coverage"]
    lines = ["| " + " | ".join(headings) + " |", "|---" * len(headings) + "|"]
    lines += [f"| {name} | {' | '.join(_format_cells(rates))} |" for name, rates in results.items()]
    return "\n".join(lines)


def _format_cells(rates: Rates) -> list[str]:
    default, uncorrected = rates["auto"], rates["asymptotic"]

    def format_errors(*quantities: str, as_coverage: bool = False) -> str:
        """Return the worst error rate of `quantities`, by default and uncorrected."""
        errors = np.array(
            [max(each[name]["error"] for name in quantities) for each in (default, uncorrected)]
        )
        return "{:.1f} ({:.0f})".format(*100 * (1 - errors if as_coverage else errors))

    def format_powers(quantity: str) -> str:
        powers = default[quantity]["power"], uncorrected[quantity]["calibrated_power"]
        return "{:.0f} [{:.0f}]".format(*100 * np.array(powers))

    terms = [name for name in default if name.endswith("term")]
    variance_names = default.keys() - uncorrected.keys()
    coverages = {name: 100 * (1 - default[name]["error"]) for name in variance_names}
    sd_coverage = coverages.pop("g.(Intercept)")
    ml_coverage = 100 * (1 - rates["profile"]["g.(Intercept)"]["error"])
    return [
        format_errors("between"),
        format_powers("between"),
        format_errors("within"),
        format_powers("within"),
        format_errors(*terms) if terms else "",
        format_errors("contrast"),
        format_errors("mean", as_coverage=True),
        f"{sd_coverage:.1f} ({ml_coverage:.0f})",
        f"{min(coverages.values()):.1f}" if coverages else "",
    ]
