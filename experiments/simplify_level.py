"""Measure what following `fit.simplify()` does to the type I error and power of a fixed effect.

Usage: python experiments/simplify_level.py [REPLICATES]

Subjects and items are crossed in a Latin square, from which cells may be missing. The generalized
least-squares estimate under the true covariance is normal, and independent of the residual
contrasts. Those determine the chosen model, its standard error and df, and the difference of its
estimate from that one. So each replicate gives the exact probability of rejection given the
contrasts, which is far more precise than a count.
"""

import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

import convlab

RESULT_PATH = Path(__file__).parent / "results" / "simplify_level.csv"
SEED, LEVEL = 1, 0.05
EFFECT_IN_SDS = 3.0
"""Power is for an effect of this many true standard errors."""
INTERCEPT_SD = 0.7


class Design(NamedTuple):
    """The last of `effects` is tested. Every slope has the SD `slope_sd`; the residual has 1."""

    subjects: int
    items: int
    effects: str
    coding: str
    slope_sd: float
    is_balanced: bool = True
    """Otherwise the subjects keep from a quarter to all of their rows."""


DESIGNS = [
    *(Design(8, 8, "A", "centered", sd) for sd in (0.0, 0.5, 1.0)),
    Design(8, 8, "A", "treatment", 0.5),
    Design(12, 8, "A", "centered", 0.5, is_balanced=False),
    Design(24, 16, "A", "centered", 0.3),
    Design(12, 12, "A * B", "centered", 0.6),
]


def simulate_experiment(
    design: Design, rng: np.random.Generator
) -> tuple[pd.DataFrame, float, float]:
    """Return data without fixed effects, and the tested coefficient's efficient estimate and se."""
    subject, item = np.divmod(np.arange(design.subjects * design.items), design.items)
    if not design.is_balanced:
        counts = np.linspace(design.items / 4, design.items, design.subjects).round()
        ranks = rng.permuted(item.reshape(design.subjects, -1), axis=1).ravel()
        subject, item = (each[ranks < counts[subject]] for each in (subject, item))
    a, b = (subject + item) % 2 - 0.5, (subject + item) // 2 % 2 - 0.5
    slopes = np.column_stack([a] if design.effects == "A" else [a, b, a * b])
    shared_counts = sum(np.equal.outer(codes, codes) for codes in (subject, item))
    covariance = shared_counts * (INTERCEPT_SD**2 + design.slope_sd**2 * slopes @ slopes.T)
    root, noise = np.linalg.cholesky(covariance + np.eye(len(a))), rng.standard_normal(len(a))
    weights = np.linalg.pinv(np.linalg.solve(root, np.column_stack([np.ones(len(a)), slopes])))[-1]
    origin = 0.5 * (design.coding == "treatment")
    columns = {"subject": subject, "item": item, "A": a + origin, "B": b + origin}
    return pd.DataFrame(columns | {"y": root @ noise}), weights @ noise, np.linalg.norm(weights)


def run_replicate(design: Design, rng: np.random.Generator) -> list[dict[str, object]]:
    """Return each rule's probabilities of rejection for one simulated data set."""
    data, efficient_estimate, true_se = simulate_experiment(design, rng)
    effects = design.effects
    maximal = convlab.fit(f"y ~ {effects} + ({effects} | subject) + ({effects} | item)", data)
    intercepts = convlab.fit(f"y ~ {effects} + (1 | subject) + (1 | item)", data)
    result, name = maximal.simplify(), maximal.fixef.index[-1]
    table = result.table.assign(
        **{column: result.table[f"{column}_{name}"] for column in ("estimate", "se", "df")}
    )
    tests = {
        "maximal": table.loc[0],
        "recommended": table.loc[result.recommended],
        "smallest_accepted": table[table["accepted"]].iloc[-1],
        "intercepts_only": intercepts.coefficients().loc[name],
    }
    records = []
    for rule, test in tests.items():
        critical = -special.stdtrit(test["df"], LEVEL / 2) * test["se"] / true_se
        means = (test["estimate"] - efficient_estimate) / true_se + np.array([0, EFFECT_IN_SDS])
        error, power = special.ndtr(means - critical) + special.ndtr(-means - critical)
        status = test.get("status", intercepts.verdict.status)
        records.append(
            {"rule": rule, "type_one_error": error, "power": power}
            | {"singular": status == "boundary"}
        )
    return records


def run_experiment(replicate_count: int = 250) -> None:
    """Write the table of all designs. One with two factors has a third of the replicates."""
    warnings.simplefilter("ignore", convlab.ConvergenceWarning)
    tables = []
    for design in DESIGNS:
        rng, count = (
            np.random.default_rng(SEED),
            replicate_count // (1 if design.effects == "A" else 3),
        )
        records = [record for _ in range(count) for record in run_replicate(design, rng)]
        rows = pd.DataFrame(records)
        errors = rows["type_one_error"].to_numpy().reshape(count, -1)
        rows["excess"] = (errors - errors[:, :1]).ravel()  # over the maximal model
        by_rule = rows.groupby("rule", sort=False)
        table = by_rule.mean().join(by_rule[["type_one_error", "excess"]].sem().add_suffix("_se"))
        tables.append(table.reset_index().assign(**design._asdict(), replicates=count))
        print(tables[-1].round(4).to_string(index=False), flush=True)
    columns = [*Design._fields, "replicates", "rule"]
    pd.concat(tables).set_index(columns).round(4).to_csv(RESULT_PATH)


if __name__ == "__main__":
    run_experiment(*map(int, sys.argv[1:]))
