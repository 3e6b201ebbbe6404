"""How often the default optimizer ends in a worse local optimum of a small, unbalanced design.

    python experiments/local_optima.py [--gaussian N] [--generalized N] [--first-seed N]
                                       [--starts N] [--certified N] [--workers N] [--out FILE]

Each data set is fitted with `guard=False` and with `guard=True`. The reference is the lowest
deviance of those two fits and of a multistart from `--starts` points, so rates are lower bounds.
Generalized models use the Laplace approximation throughout. The first `--certified` Gaussian models
are also given to branch and bound, from the optimum without the guard.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import convlab
from convlab.models.diagnostics.verdict import assess_estimate, search_globally
from convlab.models.estimate import Estimate
from convlab.models.fitting import run_optimizer
from convlab.models.newton import Newton
from convlab.report.study.files import write_json

SHAPES = {
    "intercept": "(1 | g)",
    "slope": "(x | g)",
    "two slopes": "(x + z | g)",
    "diagonal": "(x || g)",
    "nested": "(1 | g) + (1 | h)",
    "crossed": "(1 | g) + (1 | h)",
}
DEVIANCE_THRESHOLD = 0.01
"""A fit is worse if its deviance exceeds the lowest by this much: 0.1 standard errors."""


def simulate_model(seed: int, family: str) -> tuple[str, convlab.Model]:
    """Return a shape name and a model: 3 to 60 groups of log-normal size, some true SDs zero."""
    rng = np.random.default_rng(seed)
    shape = str(rng.choice(list(SHAPES)))
    level_count = int(np.exp(rng.uniform(np.log(3), np.log(60))))
    sizes = rng.lognormal(
        np.log(rng.choice([2, 4, 8, 16])), rng.choice([0.3, 0.8, 1.3]), level_count
    )
    g = np.repeat(np.arange(level_count), np.maximum(1, sizes.round()).astype(int))
    x = rng.normal(size=len(g)) + rng.choice([0, 2]) * rng.normal(size=level_count)[g]
    z, h = rng.normal(size=len(g)), 3 * g + rng.integers(3, size=len(g))
    if shape == "crossed":
        crossed_level_count = rng.integers(3, 15)
        h = rng.choice(crossed_level_count, len(g), p=rng.dirichlet(np.ones(crossed_level_count)))

    def draw_effects(codes: np.ndarray) -> np.ndarray:
        return rng.choice([0, 0.3, 1, 3]) * rng.normal(size=codes.max() + 1)[codes]

    terms = SHAPES[shape]
    signal = (
        x
        + draw_effects(g)
        + ("x" in terms) * draw_effects(g) * x
        + ("z" in terms) * draw_effects(g) * z
    )
    signal += ("h" in terms) * draw_effects(h)
    if family == "gaussian":
        y = rng.normal(signal)
    elif family == "binomial":
        y = (0.6 * signal + rng.logistic(size=len(g)) > 0).astype(int)
    else:
        y = rng.poisson(np.exp(np.minimum(0.5 + 0.3 * signal, 6)))
    table = pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "h": h})
    return shape, convlab.Model(f"y ~ x + {terms}", table, family=family, reml=rng.random() < 0.5)


def measure_certificate(estimate: Estimate, lowest_deviance: float) -> dict:
    """Certify from `estimate`, and compare the bounds with the searches' `lowest_deviance`."""
    certificate = search_globally(assess_estimate(estimate), 0, certify="quick").certificate
    if certificate is None:
        return {"proved": False}
    return {
        "proved": certificate.is_closed,
        "bound_excess": certificate.lower_bound - lowest_deviance,
        "search_excess": lowest_deviance - certificate.upper_bound,
    }


def summarize_certificates(rows: pd.DataFrame) -> dict:
    """Count the proofs in `rows`, and their disagreements with the searches."""
    proved = rows[rows.proved.eq(True)]
    return {
        "attempted": len(rows),
        "proved": len(proved),
        "bound_above_known_deviance": (rows.bound_excess > 0).sum(),
        "search_above_proved_minimum": (proved.search_excess > DEVIANCE_THRESHOLD).sum(),
        "proved_after_worse_descent": (proved.plain > DEVIANCE_THRESHOLD).sum(),
    }


def measure_deviance_excess(seed: int, family: str, starts: int, certify: bool) -> dict | None:
    """Return each fit's deviance above the lowest found, or None if there is no optimum."""
    try:
        shape, model = simulate_model(seed, family)
    except convlab.ConvlabError:
        return None
    row, estimates = {"seed": seed, "family": family, "shape": shape}, {}
    for name, guard in (("plain", False), ("guarded", True)):
        start_time = time.process_time()
        run = run_optimizer(model, Newton(guard=guard))
        row |= {
            f"{name}_seconds": time.process_time() - start_time,
            f"{name}_evaluations": len(run.trace),
        }
        estimates[name] = run.estimate
    verdict = search_globally(assess_estimate(estimates["guarded"]), starts, certify=False)
    if not verdict.has_converged:
        return None
    lowest_deviance = min(
        estimate.deviance for estimate in (*estimates.values(), *verdict.other_optima)
    )
    if certify:
        row |= measure_certificate(estimates["plain"], lowest_deviance)
    return row | {name: estimate.deviance - lowest_deviance for name, estimate in estimates.items()}


def summarize_fits(rows: pd.DataFrame) -> dict:
    """Count the fits in `rows` that end in a worse optimum, and measure the cost of `guard`."""
    return {
        "fits": len(rows),
        "worse_without_guard": (rows.plain > DEVIANCE_THRESHOLD).sum(),
        "worse_with_guard": (rows.guarded > DEVIANCE_THRESHOLD).sum(),
        "largest_excess_without_guard": rows.plain.max(),
        "largest_excess_with_guard": rows.guarded.max(),
        "share_guarded": (rows.guarded_evaluations > rows.plain_evaluations).mean(),
        "mean_evaluations_without_guard": rows.plain_evaluations.mean(),
        "mean_evaluations_with_guard": rows.guarded_evaluations.mean(),
        "time_ratio": rows.guarded_seconds.sum() / rows.plain_seconds.sum(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gaussian", type=int, default=900)
    parser.add_argument("--generalized", type=int, default=100, help="for each of two families")
    parser.add_argument("--first-seed", type=int, default=200_000)
    parser.add_argument("--starts", type=int, default=8)
    parser.add_argument("--certified", type=int, default=150)
    parser.add_argument("--workers", type=int, default=1)
    default_output = Path(__file__).parent / "results" / "local_optima.json"
    parser.add_argument("--out", type=Path, default=default_output)
    arguments = parser.parse_args()
    counts = {
        "gaussian": arguments.gaussian,
        "binomial": arguments.generalized,
        "poisson": arguments.generalized,
    }
    jobs = (
        delayed(measure_deviance_excess)(
            arguments.first_seed + index,
            family,
            arguments.starts,
            certify=family == "gaussian" and index < arguments.certified,
        )
        for family, count in counts.items()
        for index in range(count)
    )
    rows = pd.DataFrame(filter(None, Parallel(arguments.workers)(jobs)))
    summary = {
        family: {"drawn": counts[family], **summarize_fits(family_rows)}
        | {"missed_seeds": family_rows.seed[family_rows.guarded > DEVIANCE_THRESHOLD].tolist()}
        | {
            "by_shape": {
                shape: summarize_fits(shape_rows)
                for shape, shape_rows in family_rows.groupby("shape")
            }
        }
        for family, family_rows in rows.groupby("family")
    }
    certified = rows.dropna(subset="proved")
    summary["gaussian"]["certificates"] = summarize_certificates(certified) | {
        "by_shape": {
            shape: summarize_certificates(part) for shape, part in certified.groupby("shape")
        }
    }
    settings = {
        "first_seed": arguments.first_seed,
        "starts": arguments.starts,
        "worse_by": DEVIANCE_THRESHOLD,
    }
    write_json(settings | summary, arguments.out)


if __name__ == "__main__":
    main()
