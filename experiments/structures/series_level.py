"""Measure the type I error of the tests of a mean and a trend in one AR(1) series of 60 visits."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.linalg import toeplitz

import convlab

RESULTS_PATH = Path(__file__).parents[1] / "results" / "series_level.csv"
SEED, VISIT_COUNT = 1, 60
REPLICATE_COUNTS = {"residual": 300, "term": 100}
"""A term's series has independent noise added, whose SD is that of its innovations."""


def run_trial(form: str, rho: float, rng: np.random.Generator) -> pd.DataFrame:
    """Return each method's p-values in one data set, whose fixed effects are zero."""
    t = np.arange(VISIT_COUNT)
    y = rng.multivariate_normal(0 * t, toeplitz(rho**t) / (1 - rho**2), method="cholesky")
    if form == "residual":
        fit = convlab.fit("y ~ t", {"y": y, "t": t}, residual="ar1(t)")
    else:
        fit = convlab.fit("y ~ t + ar1(0 + t | g)", {"y": rng.normal(y), "t": t, "g": 0 * t})
    if fit.verdict.status == "no_optimum":
        return pd.DataFrame()
    return pd.DataFrame({df: fit.coefficients(df)["p_value"] for df in ("auto", "asymptotic")})


def main() -> None:
    warnings.simplefilter("ignore", convlab.ConvergenceWarning)
    rng, tables = np.random.default_rng(SEED), {}
    for form, count in REPLICATE_COUNTS.items():
        for rho in 0.5, 0.9, 0.99:
            p_values = pd.concat(run_trial(form, rho, rng) for _ in range(count))
            tables[form, rho] = (p_values < 0.05).groupby(level=0).mean()
            tables[form, rho]["defined_tests"] = p_values["auto"].groupby(level=0).count()
            tables[form, rho]["data_sets"] = count
    table = pd.concat(tables, names=["form", "rho", "coefficient"]).round(4)
    table.to_csv(RESULTS_PATH)
    print(table)


if __name__ == "__main__":
    main()
