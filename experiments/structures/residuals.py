"""Fits with a residual covariance to small, unbalanced data, many of them near a boundary.

    python -m experiments.structures.residuals --seed 60000 --count 500

A *false alarm* is a verdict that rejects an estimate without proof by the dense formula: a witness
that is not lower, a ridge where the parameters are identified, or no optimum where V is regular. A
*miss* is a verdict that accepts an estimate which a dense search improves in a small neighbourhood,
or whose parameters are not identified. A quarter of the fits are stopped early, or use another
optimizer. The others are also compared with the best regular minimum of several dense searches from
random starts. An interrupted run continues where it stopped.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize

import convlab
from convlab.models.fitting import run_optimizer
from convlab.models.newton import Newton
from convlab.optimizers import BOUNDED
from experiments.structures.dense_residual import DenseResidualModel
from experiments.structures.terms import summarize

RESULTS = Path(__file__).parents[1] / "results" / "residual_covariances.csv"
RESIDUALS = {
    "us": "us(visit | subject)",
    "diag": "diag(visit)",
    "cs": "cs(visit | subject)",
    "homcs": "cs(visit | subject, hom = TRUE)",
    "ar1": "ar1(visit | subject)",
    "hetar1": "ar1(visit | subject, hom = FALSE)",
    "toep": "toep(visit | subject)",
    "homtoep": "toep(visit | subject, hom = TRUE)",
}
TERMS = {"": 0.4, " + (1 | subject)": 0.35, " + (visit | subject)": 0.05, " + (1 | rater)": 0.2}
MIN_ALARM_GAP, MAX_ACCEPTED_GAP = 0.5e-4, 2e-4
"""The verdict's tolerance is a gap of 1e-4. Between these limits either verdict is right."""
GLOBAL_START_COUNT, NEIGHBOURHOOD = 4, 0.02
MAX_REGULAR_CONDITION = 1e6
"""V counts as singular beyond this condition number."""


def simulate(seed: int) -> tuple[str, pd.DataFrame, str, bool]:
    """Return a formula, its data, the structure and whether to use REML.

    Every ninth is one series with a trend, whose ρ is often estimated as 1.
    """
    rng, is_series = np.random.default_rng(seed), seed % 9 == 8
    structure = "ar1" if is_series else list(RESIDUALS)[seed % 9]
    size = int(
        rng.integers(12, 50) if is_series else rng.integers(3, 5 if structure == "us" else 6)
    )
    subject, visit = np.indices((1 if is_series else rng.integers(7, 22), size))
    is_row = rng.random(subject.shape) < rng.uniform(
        0.8 if is_series else 0.55, 1, (len(subject), 1)
    )
    is_row[:2] = True if not is_series else is_row | (visit < 2)
    data = pd.DataFrame({"subject": subject[is_row], "visit": visit[is_row]})
    data = data.assign(x=rng.normal(size=len(data)), rater=rng.permutation(len(data)) % 4)
    terms = "" if is_series else str(rng.choice(list(TERMS), p=list(TERMS.values())))
    rho = rng.choice([-0.8, -0.2, 0.0, 0.4, 0.8, 0.95, 0.999])
    lags = np.abs(np.arange(size)[:, None] - np.arange(size))
    correlation = rho**lags if rng.random() < 0.6 else np.where(lags, max(rho, -0.99 / size), 1.0)
    sds = np.exp(rng.normal(0, rng.choice([0.0, 0.5, 1.2]) * (not is_series), size))
    noise = rng.normal(size=subject.shape) @ np.linalg.cholesky(correlation).T * sds
    data["y"] = data["x"] + noise[is_row]
    for group in "subject", "rater":
        sd = rng.choice([0.0, 0.5, 2.0]) * (group in terms)
        data["y"] += rng.normal(0, sd, len(subject) + 4)[data[group]]
    return f"y ~ x + visit{terms}", data, structure, bool(rng.random() < 0.75)


class DenseSearch:
    """Bounded searches over θ and the first residual SD, so that any SD can reach zero."""

    def __init__(self, fit: convlab.Fit, data: pd.DataFrame) -> None:
        design, likelihood = fit.model.design, fit.model.likelihood
        assert design.residual is not None
        self.model = model = DenseResidualModel(
            data["y"].to_numpy(),
            np.array(design.fixed),
            [(data[term.group].to_numpy(), np.array(term.values)) for term in design.terms],
            design.residual.structure,
            data["visit"].to_numpy(),
            data["subject"].to_numpy(),
            fit.model.reml,
        )
        indices = np.arange(len(fit.theta) + 1)
        self.is_scale = indices < model.random_count + model.sd_count
        self.lower = np.where(self.is_scale, np.append(0, likelihood.lower_bounds), -1 + 1e-8)
        self.upper = np.where(self.is_scale, np.inf, 1 - 1e-8)
        if model.structure.endswith("cs"):
            self.lower[-1] = 1e-8 - 1 / (model.size - 1)

    def convert_theta(self, theta: Any) -> np.ndarray:
        """Return the point for `theta`, on the scale where its largest SD is 1."""
        point = np.append(1.0, theta)
        point[self.is_scale] /= np.abs(point[self.is_scale]).max()
        return point

    def compute_deviance(self, point: np.ndarray) -> float:
        return min(self.model.compute_deviance(point[1:], point[0]), 1e10)

    def build_covariance(self, point: np.ndarray) -> np.ndarray:
        return np.add(*self.model.build_parts(point[1:], point[0]))

    def is_singular(self, point: np.ndarray) -> bool:
        return bool(np.linalg.cond(self.build_covariance(point)) > MAX_REGULAR_CONDITION)

    def minimize(self, start: np.ndarray, radius: float = np.inf) -> optimize.OptimizeResult:
        """Return the lowest point that the search evaluates, as SLSQP can end at a higher one."""
        lower = np.maximum(self.lower, start - radius)
        upper = np.minimum(self.upper, start + radius)
        best = optimize.OptimizeResult(x=start, fun=np.inf)

        def record_deviance(point: np.ndarray) -> float:
            if (deviance := self.compute_deviance(point)) < best.fun:
                best.update(x=point.copy(), fun=deviance)
            return deviance

        bounds, options = optimize.Bounds(lower, upper), {"ftol": 1e-8, "maxiter": 80}
        start = np.clip(start, lower, upper)
        optimize.minimize(record_deviance, start, method="SLSQP", bounds=bounds, options=options)
        return best

    def draw_point(self, rng: np.random.Generator) -> np.ndarray:
        correlations = 0.9 * rng.uniform(np.maximum(self.lower, -1), np.minimum(self.upper, 1))
        return np.where(self.is_scale, rng.uniform(0.2, 1, len(self.lower)), correlations)

    def is_identified(self, rng: np.random.Generator) -> bool:
        """Return whether the covariance of the error contrasts determines the parameters."""
        point, fixed = self.draw_point(rng), self.model.fixed
        basis = np.linalg.svd(fixed).U[:, fixed.shape[1] * self.model.reml :]
        changes = [
            basis.T @ (self.build_covariance(point + h) - self.build_covariance(point - h)) @ basis
            for h in 1e-5 * np.eye(len(point))
        ]
        singular_values = np.linalg.svd(np.reshape(changes, (len(point), -1)), compute_uv=False)
        return bool(singular_values[-1] > 1e-7 * singular_values[0])


def run_trial(seed: int) -> dict[str, Any]:
    """Fit the data of `seed`, and test the verdict by dense searches."""
    formula, data, structure, reml = simulate(seed)
    rng, optimizer = np.random.default_rng([seed, 1]), Newton()
    if not (is_default := seed % 4 > 0):
        choices = [
            Newton(max_steps=int(rng.integers(1, 5))),
            *(each() for each in BOUNDED.values()),
        ]
        optimizer = choices[rng.integers(1, len(choices)) * (rng.random() < 0.4)]
    with warnings.catch_warnings(action="ignore", category=convlab.ConvergenceWarning):
        fit = convlab.fit(
            formula, data, residual=RESIDUALS[structure], reml=reml, optimizer=optimizer
        )
    search, status = DenseSearch(fit, data), fit.verdict.status
    point = search.convert_theta(fit.theta)
    deviance, is_false_alarm, is_miss, lowest = search.compute_deviance(point), False, False, np.inf
    if search.is_singular(point):  # The dense formula has no accuracy at a singular V.
        deviance = fit.deviance
    if status == "not_converged":
        witness = fit.verdict.witness
        lower = (
            np.inf if witness is None else search.compute_deviance(search.convert_theta(witness))
        )
        is_false_alarm = deviance - lower < MIN_ALARM_GAP
    elif status == "no_optimum":
        # The claim is that the deviance falls towards a singular V. Test it where it is lowest.
        continued = run_optimizer(fit.model, Newton(guard=False), fit.theta).estimate
        end = search.convert_theta(continued.theta)
        is_false_alarm = (
            not search.is_singular(end) or search.compute_deviance(end) > deviance + 0.1
        )
    else:
        is_miss = deviance - search.minimize(point, NEIGHBOURHOOD).fun > MAX_ACCEPTED_GAP
        is_identified = search.is_identified(rng)
        is_false_alarm = status == "unidentified" and is_identified
        is_miss |= status != "unidentified" and not is_identified
    if is_default and fit.verdict.ok:
        results = (search.minimize(search.draw_point(rng)) for _ in range(GLOBAL_START_COUNT))
        lowest = min(
            (each.fun for each in results if not search.is_singular(each.x)), default=np.inf
        )
    return {
        "seed": seed,
        "structure": structure,
        "terms": formula.removeprefix("y ~ x + visit").removeprefix(" + "),
        "is_default": is_default,
        "status": status,
        "false_alarm": bool(is_false_alarm),
        "miss": bool(is_miss),
        "not_global": bool(deviance - lowest > 1e-3),
    }


def main() -> None:
    """Run the trials that the result file lacks, and print a summary."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=60000)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--output", type=Path, default=RESULTS)
    options = parser.parse_args()
    finished = set(pd.read_csv(options.output)["seed"]) if options.output.exists() else set()
    for seed in sorted(set(range(options.seed, options.seed + options.count)) - finished):
        row = pd.DataFrame([run_trial(seed)])
        row.to_csv(options.output, mode="a", header=not options.output.exists(), index=False)
    print(summarize(pd.read_csv(options.output)).to_string())


if __name__ == "__main__":
    main()
