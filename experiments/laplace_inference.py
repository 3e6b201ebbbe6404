"""The effect of the Laplace approximation on Wald tests and intervals for binary responses.

    python experiments/laplace_inference.py [--replicates N] [--workers N] [--out FILE]

Each data set is fitted on the Laplace deviance, which is the criterion of glmer and glmmTMB, and
on the accurately integrated one. `x` varies within clusters, and `t` varies between them and has
no effect. Each fit is one descent from the default start, as in those packages. A data set
is excluded unless both fits reach an optimum.
"""

import argparse
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.special import expit, ndtri

import convlab
from convlab.models.fitting import run_optimizer
from convlab.report.study.files import write_json


class Design(NamedTuple):
    """The dimensions and true parameters of a random-intercept logistic model."""

    cluster_count: int
    cluster_size: int
    intercept: float
    sd: float


DESIGNS = {
    "large clusters": Design(50, 20, -1, 1),
    "pairs": Design(200, 2, -1, 2),
    "rare events": Design(200, 4, -3.5, 1.5),
    "like toenail": Design(300, 7, -3, 4),
}
FORMULA = "y ~ x + t + (1 | g)"
X_EFFECT = 0.5
METHODS = ("laplace", "accurate")
_CRITICAL_VALUE = ndtri(0.975)


def simulate_data(name: str, replicate: int) -> dict[str, np.ndarray]:
    """Return the data set that the design's `name` and `replicate` determine."""
    design, rng = DESIGNS[name], np.random.default_rng([zlib.crc32(name.encode()), replicate])
    g = np.repeat(np.arange(design.cluster_count), design.cluster_size)
    x = rng.normal(size=len(g))
    eta = design.intercept + X_EFFECT * x + rng.normal(0, design.sd, design.cluster_count)[g]
    return {"y": rng.binomial(1, expit(eta)), "x": x, "t": g % 2, "g": g}


def run_replicate(name: str, replicate: int) -> list[dict[str, Any]]:
    """Return a row for each of `METHODS`, or no rows if either fit reaches no optimum."""
    design = DESIGNS[name]
    laplace_model = convlab.Model(FORMULA, simulate_data(name, replicate), family="binomial")
    models = dict(zip(METHODS, (laplace_model, laplace_model.integrate_accurately()), strict=True))
    rows = []
    for method, model in models.items():
        run = run_optimizer(model, convlab.Newton(guard=False))
        if not run.outcome.claims_success:
            return []
        fit = run.estimate
        is_covered = abs(fit.fixef - [design.intercept, X_EFFECT, 0]) <= _CRITICAL_VALUE * fit.se
        row = {"method": method, "sd": fit.theta.iloc[0], "intercept": fit.fixef.iloc[0]}
        row |= {"intercept_coverage": is_covered.iloc[0], "x_coverage": is_covered["x"]}
        rows.append(row | {"type_1_error": not is_covered["t"]})
    return rows


def summarize_design(name: str, replicate_count: int, worker_count: int) -> dict[str, Any]:
    """Return the median estimates and the error rates of each method in the design `name`."""
    jobs = (delayed(run_replicate)(name, replicate) for replicate in range(replicate_count))
    rows = pd.DataFrame(row for rows in Parallel(worker_count)(jobs) for row in rows)
    statistics = dict.fromkeys(("sd", "intercept"), "median")
    statistics |= dict.fromkeys(("intercept_coverage", "x_coverage", "type_1_error"), "mean")
    return {
        "truth": DESIGNS[name]._asdict(),
        "data_sets": len(rows) // len(METHODS),
        **rows.groupby("method").agg(statistics).to_dict("index"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--workers", type=int, default=1)
    default_output = Path(__file__).parent / "results" / "laplace_inference.json"
    parser.add_argument("--out", type=Path, default=default_output)
    arguments = parser.parse_args()
    designs = {
        name: summarize_design(name, arguments.replicates, arguments.workers) for name in DESIGNS
    }
    summary = {"replicates": arguments.replicates, "x_effect": X_EFFECT, "designs": designs}
    write_json(summary, arguments.out)


if __name__ == "__main__":
    main()
