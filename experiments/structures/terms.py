"""Fits of structured random terms to small, unbalanced data, many of them near a boundary.

    python -m experiments.structures.terms --seed 70000 --count 500

A *false alarm* is a verdict that rejects an estimate without proof: a witness that is not lower by
the dense formula, or a claim that an identified model has no unique optimum. A *miss* is a verdict
that accepts an estimate which a dense search improves in a small neighbourhood. A quarter of the
fits are stopped early, or use another optimizer. The others are also compared with the best of
several dense searches from random starts. An interrupted run continues where it stopped.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import convlab
from experiments.structures.dense_terms import MIN_RESIDUAL_VARIANCE, DenseTermModel

RESULTS = Path(__file__).parents[1] / "results" / "structured_terms.csv"
KINDS = [("us", True), ("diag", True)] + [
    (kind, is_homogeneous) for kind in ("cs", "ar1", "toep") for is_homogeneous in (True, False)
]
MIN_ALARM_GAP, MAX_ACCEPTED_GAP = 0.5e-4, 2e-4
"""The verdict's tolerance is a gap of 1e-4. Between these limits either verdict is right."""
GLOBAL_START_COUNT = 6


def simulate(seed: int, has_intercept: bool = False) -> tuple[DenseTermModel, pd.DataFrame]:
    """Return a model and its data. Every ninth has a long series.

    With `has_intercept`, the model is a random intercept plus an ar1 term, with one row per visit.
    """
    rng, is_long = np.random.default_rng(seed), seed % 9 == 8 and not has_intercept
    kind, is_homogeneous = ("ar1", True) if is_long or has_intercept else KINDS[seed % 9]
    size = 45 if is_long else rng.integers(3, 5 if kind == "us" else 6) + 2 * has_intercept
    group_count = rng.integers(1, 4) if is_long else rng.integers(8, 30)
    # With one row in a cell, only these structures can be told from the residual.
    has_single_rows = (
        is_long or has_intercept or (kind == "ar1" and size > 3 and rng.random() < 0.7)
    )
    visits = np.tile(np.arange(size), 1 if has_single_rows else 2)
    is_row = rng.random((group_count, len(visits))) < rng.uniform(0.55, 1, (group_count, 1))
    is_row[0] = True
    z = np.eye(size)[visits] * is_row[..., None]
    x = np.stack([np.ones(is_row.shape), rng.normal(size=is_row.shape)], -1) * is_row[..., None]
    reml = bool(rng.random() < 0.7)
    truth = DenseTermModel(kind, is_homogeneous, reml, z, x, x[..., 1], has_intercept)
    lower, upper = np.clip(truth.bounds[:, :-1], -1, 1)
    theta = np.clip(rng.uniform(1.3 * lower - 0.1, 1.3 * upper), lower, upper)
    theta[: truth.sd_count] *= rng.choice([0, 0.3, 1, 3], p=[0.1, 0.25, 0.4, 0.25])
    variances, axes = np.linalg.eigh(truth.build_covariances(theta[None])[0].real)
    effects = rng.normal(size=(group_count, size)) * np.maximum(variances, 0) ** 0.5 @ axes.T
    y = (np.matvec(z, effects) + x.sum(axis=2) + rng.normal(size=is_row.shape)) * is_row
    groups, rows = np.nonzero(is_row)
    data = pd.DataFrame({"y": y[is_row], "x": x[is_row, 1], "g": groups, "visit": visits[rows]})
    return DenseTermModel(kind, is_homogeneous, reml, z, x, y, has_intercept), data


def build_formula(dense: DenseTermModel) -> str:
    """Return the formula of the same model."""
    hom, intercept = str(dense.is_homogeneous).upper(), "(1 | g) + " * dense.has_intercept
    return f"y ~ x + {intercept}{dense.kind}(0 + factor(visit) | g, hom = {hom})"


def choose_optimizer(seed: int) -> Any:
    """Return the default for three seeds in four, and otherwise one that may stop short."""
    rng = np.random.default_rng([seed, 1])
    if rng.random() < 0.75:
        return "newton"
    options = [convlab.Newton(max_steps=int(rng.integers(7))), "bobyqa", "lbfgsb", "nlminb"]
    return options[rng.choice(4, p=[0.55, 0.15, 0.15, 0.15])]


def convert_estimate(dense: DenseTermModel, estimate: Any) -> np.ndarray:
    """Return the absolute parameters of a convlab estimate."""
    parameters = np.append(estimate.theta, max(estimate.sigma**2, MIN_RESIDUAL_VARIANCE))
    parameters[: dense.sd_count] *= estimate.sigma
    return parameters


def run_case(seed: int) -> dict[str, Any]:
    """Fit one data set, and judge its verdict."""
    dense, data = simulate(seed, has_intercept=seed % 5 == 0)
    optimizer, rng = choose_optimizer(seed), np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore", category=convlab.ConvergenceWarning):
        fit = convlab.fit(build_formula(dense), data, reml=dense.reml, optimizer=optimizer)
    verdict, parameters = fit.verdict, convert_estimate(dense, fit)
    deviance = dense.evaluate(parameters)[0]
    local_gap = global_gap = np.nan
    if verdict.has_converged:
        local_gap = deviance - dense.search_locally(parameters, rng)
        if optimizer == "newton":
            global_gap = deviance - dense.search_globally(rng, GLOBAL_START_COUNT)
    elif verdict.status == "not_converged":
        local_gap = deviance - dense.evaluate(convert_estimate(dense, verdict.optimum))[0]
    variants = {
        "hom": dense.is_homogeneous,
        "long": dense.size > 40,
        "intercept": dense.has_intercept,
    }
    return {
        "seed": seed,
        "structure": ", ".join([dense.kind, *filter(variants.get, variants)]),
        "optimizer": getattr(optimizer, "name", optimizer),
        "stopped_early": isinstance(optimizer, convlab.Newton),
        "status": verdict.status,
        "evaluations": len(fit.trace),
        "deviance_error": abs(deviance - fit.deviance),
        "local_gap": local_gap,
        "global_gap": global_gap,
        "false_alarm": not (verdict.has_converged or local_gap > MIN_ALARM_GAP),
        "miss": verdict.has_converged and local_gap > MAX_ACCEPTED_GAP,
        "not_global": global_gap > MAX_ACCEPTED_GAP,
    }


def summarize(table: pd.DataFrame) -> pd.DataFrame:
    """Return the counts of each status and of each kind of error, by structure."""
    errors = table.groupby("structure")[["false_alarm", "miss", "not_global"]].sum()
    counts = pd.crosstab(table["structure"], table["status"]).join(errors)
    return pd.concat([counts, counts.sum().to_frame("all").T])


def main() -> None:
    """Run the seeds that the output file lacks, and print the summary."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=70000)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--output", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    path, seeds = arguments.output, range(arguments.seed, arguments.seed + arguments.count)
    finished = set(pd.read_csv(path)["seed"]) if path.exists() else set()
    for seed in sorted(set(seeds) - finished):
        row = pd.DataFrame([run_case(seed)])
        row.to_csv(path, mode="a", header=not path.exists(), index=False, float_format="%.2g")
    print(summarize(pd.read_csv(path)).to_string())


if __name__ == "__main__":
    main()
