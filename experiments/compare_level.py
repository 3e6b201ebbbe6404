"""Measure the type I error and power of `convlab.compare` for fixed effects in small designs.

Usage: python experiments/compare_level.py [REPLICATES]
"""

import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

import convlab

RESULT_PATH = Path(__file__).parent / "results" / "compare_level.csv"
LEVEL = 0.05


class Design(NamedTuple):
    """A cluster-randomized trial. Under the alternative, the last arm is higher by `effect`."""

    family: str
    cluster_sizes: tuple[int, ...]
    arm_count: int
    sd: float
    effect: float


DESIGNS = [
    Design("gaussian", (8,) * 6, 2, 1.0, 2.5),
    Design("gaussian", (2, 3, 5, 8, 12, 20, 4, 10, 6), 3, 0.5, 1.5),
    Design("poisson", (20,) * 8, 2, 0.8, 1.5),
    Design("binomial", (20,) * 8, 2, 0.8, 2.0),
]


def simulate_trial(design: Design, effect: float, rng: np.random.Generator) -> pd.DataFrame:
    """Return the rows of one trial."""
    cluster_count = len(design.cluster_sizes)
    cluster = np.repeat(np.arange(cluster_count), design.cluster_sizes)
    arm = cluster % design.arm_count
    eta = effect * (arm == design.arm_count - 1) + rng.normal(0, design.sd, cluster_count)[cluster]
    samplers = {
        "gaussian": lambda: rng.normal(eta),
        "poisson": lambda: rng.poisson(np.exp(1 + eta)),
        "binomial": lambda: rng.binomial(1, special.expit(eta - effect / 2)),
    }
    return pd.DataFrame({"cluster": cluster, "arm": arm, "y": samplers[design.family]()})


def compute_p_values(data: pd.DataFrame, family: str) -> tuple[float, float]:
    """Return the default p-value for the arms, and that of the χ² test."""
    fits = [
        convlab.fit(f"y ~ {fixed} + (1 | cluster)", data, family=family)
        for fixed in ("1", "factor(arm)")
    ]
    result = convlab.compare(*fits).iloc[1]
    return result["p_value"], special.chdtrc(result["df"], result["statistic"])


def measure_rejections(design: Design, effect: float, replicate_count: int) -> dict[str, object]:
    """Return a row of the results: the rejection rates of both tests."""
    rng = np.random.default_rng(0)
    p_values = np.array(
        [
            compute_p_values(simulate_trial(design, effect, rng), design.family)
            for _ in range(replicate_count)
        ]
    )
    default, chi_squared = (p_values < LEVEL).mean(axis=0)
    return {
        "family": design.family,
        "clusters": len(design.cluster_sizes),
        "arms": design.arm_count,
        "effect": effect,
        "replicates": replicate_count,
        "default": default,
        "chi_squared": chi_squared,
    }


def run_experiment(replicate_count: int = 1000) -> None:
    """Simulate every design, with a fifth as many replicates for power, and write the table."""
    warnings.simplefilter("ignore", convlab.ConvergenceWarning)
    table = pd.DataFrame(
        measure_rejections(design, effect, count)
        for design in DESIGNS
        for effect, count in ((0.0, replicate_count), (design.effect, replicate_count // 5))
    )
    table.to_csv(RESULT_PATH, index=False)
    print(table.to_string(index=False))


if __name__ == "__main__":
    run_experiment(*map(int, sys.argv[1:]))
