"""Coverage and power of the default credible interval for a fixed effect, in small designs.

    python experiments/bayes_coverage.py [--replicates 160] [--out experiments/results] [DESIGN ...]

Coverage and power come from independent data sets at each effect size. A second part holds the
random numbers fixed and raises the effect in steps, so the lower limit of the interval should rise.
Results for designs that are not named are kept.
"""

import argparse
import json
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

import convlab
from convlab import bayes

DRAW_COUNT = 800
"""Fewer than the default, to save time, and too few for a run to be repeated with thinning."""
SERIES_COUNT, SERIES_LENGTH = 10, 6
"""The number of series of rising effects, and the evenly spaced effects in each."""


class Design(NamedTuple):
    family: str
    group_count: int
    group_size: int
    sd: float
    effects: tuple[float, ...]
    has_slopes: bool = False
    """Whether x varies within groups and has random slopes. Otherwise it is a group's arm."""


DESIGNS = {
    "gaussian_small_sd": Design("gaussian", 4, 6, 0.3, (0, 3, 5)),
    "gaussian_large_sd": Design("gaussian", 4, 6, 3.0, (0, 20, 50)),
    "gaussian_slopes": Design("gaussian", 6, 5, 1.0, (0, 1.5, 10), has_slopes=True),
    "poisson": Design("poisson", 6, 10, 0.8, (0, 2, 6)),
    "binary": Design("binomial", 8, 20, 0.8, (0, 2, 5)),
}


def simulate_data(design: Design, effect: float, seed: int) -> pd.DataFrame:
    """Return one data set. Each response is a quantile, so it is monotone in `effect`."""
    rng = np.random.default_rng(seed)
    g, position = np.divmod(np.arange(design.group_count * design.group_size), design.group_size)
    intercepts, slopes = design.sd * rng.standard_normal((2, design.group_count))[:, g]
    x = position - position.mean() if design.has_slopes else g % 2
    eta, uniform = intercepts + (effect + design.has_slopes * slopes) * x, rng.random(len(g))
    match design.family:
        case "gaussian":
            y = eta + special.ndtri(uniform)
        case "poisson":
            y = stats.poisson.ppf(uniform, np.exp(1 + eta - effect / 2))
        case _:
            y = 1.0 * (uniform < special.expit(eta - 1))
    return pd.DataFrame({"g": g, "x": x, "y": y})


def compute_interval(design: Design, effect: float, seed: int) -> np.ndarray:
    """Return the limits of the default 95% credible interval for the effect of x."""
    formula = "y ~ x + (x | g)" if design.has_slopes else "y ~ x + (1 | g)"
    data = simulate_data(design, effect, seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", convlab.ConvergenceWarning)  # short chains are expected
        posterior = bayes.sample(
            formula, data, family=design.family, draws=DRAW_COUNT, seed=int(seed), progress=False
        )
    return posterior.interval().loc["x"].to_numpy()


def compute_t_test_power(design: Design, effect: float) -> float | None:
    """Return the power of the exact t test on the groups' means or slopes, if there is one."""
    if design.family != "gaussian":
        return None
    count, size = design.group_count, design.group_size
    if design.has_slopes:
        df, variance = count - 1, (design.sd**2 + 12 / (size**3 - size)) / count
    else:
        df, variance = count - 2, 4 * (design.sd**2 + 1 / size) / count
    # The square of t is a noncentral F.
    return float(stats.ncf.sf(stats.f.isf(0.05, 1, df), 1, df, effect**2 / variance + 1e-12))


def run_design(design: Design, replicates: int) -> dict:
    """Return the coverage and power at each effect, and how often the evidence weakened."""
    effects = np.array(design.effects)[:, None]
    seeds = np.arange(len(effects) * replicates).reshape(-1, replicates)
    compute_intervals = np.vectorize(partial(compute_interval, design), signature="(),()->(2)")
    lower, upper = np.moveaxis(compute_intervals(effects, seeds), -1, 0)
    rising_effects = np.linspace(0, effects.max(), SERIES_LENGTH)
    steps = np.diff(compute_intervals(rising_effects, np.arange(SERIES_COUNT)[:, None])[..., 0])
    return design._asdict() | {
        "replicates": replicates,
        "coverage": ((lower <= effects) & (effects <= upper)).mean(axis=1).tolist(),
        "power": ((lower > 0) | (upper < 0)).mean(axis=1).tolist(),
        "t_test_power": [compute_t_test_power(design, x) for x in design.effects],
        "step_count": steps.size,
        "lower_limit_decreases": steps[steps < 0].tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("designs", nargs="*", choices=DESIGNS, metavar="DESIGN")
    parser.add_argument("--replicates", type=int, default=160)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    path = arguments.out / "bayes_coverage.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in arguments.designs or DESIGNS:
        results[name] = run_design(DESIGNS[name], arguments.replicates)
        print(name, results[name], flush=True)
        path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
