"""Extend the design "large clusters" of laplace_inference.py, to separate noise from bias.

    python -m experiments.cluster_level

The treatment is tested in that experiment's data sets, and in many further ones, by the Wald z test
of the Laplace fit, by the default test of that fit, and by a t test of the clusters' proportions.
The last fits no mixed model, so an excess that it shares is due to the data sets that were drawn.
"""

from pathlib import Path

import pandas as pd
from scipy.stats import ttest_ind

import convlab
from convlab.report.study.files import write_json
from experiments.laplace_inference import FORMULA, simulate_data

RESULTS_PATH = Path(__file__).parent / "results" / "cluster_level.json"
REPLICATES = {"original": range(200), "further": range(200, 2200)}


def compute_p_values(replicate: int) -> dict[str, float]:
    """Return each test's p-value for the treatment, which has no effect."""
    data = pd.DataFrame(simulate_data("large clusters", replicate))
    fit = convlab.fit(FORMULA, data, family="binomial", quadrature=1)
    proportions = data.groupby(["t", "g"])["y"].mean()
    return {
        "wald": fit.coefficients("asymptotic").loc["t", "p_value"],
        "default": fit.coefficients().loc["t", "p_value"],
        "proportions": ttest_ind(proportions[0], proportions[1]).pvalue,
    }


if __name__ == "__main__":
    summary = {
        name: {"data_sets": len(replicates)}
        | (pd.DataFrame(map(compute_p_values, replicates)) < 0.05).mean().to_dict()
        for name, replicates in REPLICATES.items()
    }
    write_json(summary, RESULTS_PATH)
