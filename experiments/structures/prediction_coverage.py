"""Measure the coverage of `predict`'s 95% intervals in designs with imprecise variance parameters.

Each data set has groups × visits, of which some are withheld from the fit. The targets are:

- fitted: the linear predictor of a fitted row, by a confidence interval;
- withheld: that of a withheld row, by a confidence interval. With `residual=` it is conditional;
- forecast: the response of a withheld row, by a prediction interval, in a Gaussian model;
- new_group: the linear predictor of a group that is not in the fit, by a confidence interval.
"""

import argparse
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory
from scipy.special import expit

import convlab

RESULTS_PATH = Path(__file__).parents[1] / "results" / "prediction_coverage.csv"
CHUNK_SIZE = 25
METHODS = {"default": "auto", "plugin": "asymptotic"}


@dataclass(frozen=True)
class Design:
    """The true effects have the SD `sd`, and the correlation `rho` at a lag of one visit."""

    term: str
    group_count: int
    visit_count: int
    sd: float
    rho: float = 1.0
    residual: str | None = None
    residual_rho: float = 0.0
    family: str = "gaussian"
    row_count: int = 1
    """The rows for each group and visit."""
    missing_rate: float = 0.0
    """The probability that a visit between the first and the last is withheld."""

    @property
    def name(self) -> str:
        """The row label in the results."""
        model = " and ".join(
            filter(None, [self.term, self.residual and f"residual {self.residual}"])
        )
        return f"{self.family}, {model}, {self.group_count} × {self.visit_count}, SD {self.sd}"

    def simulate_data(self, rng: np.random.Generator) -> pd.DataFrame:
        """Return all rows, with the last group as the new one. The residual SD is 1."""
        shape = self.group_count + 1, self.visit_count
        lags = np.abs(np.subtract.outer(*[np.arange(self.visit_count)] * 2))
        exponents = np.minimum(lags, 1) if self.term.startswith("cs") else lags
        effects = rng.multivariate_normal(0 * lags[0], self.rho**exponents, shape[0], method="eigh")
        if self.term == "(t | g)":
            effects += rng.normal(0, 0.5, (shape[0], 1)) * np.linspace(-1, 1, shape[1])
        g, t = np.indices(shape)
        is_withheld = (rng.random(shape) < self.missing_rate) & (g > 0) & (t > 0)
        is_withheld[:, -1] = g[:, -1] % 2 == 1
        is_withheld[:, -3:] |= self.group_count == 1
        is_withheld[-1] = True
        columns = {"g": g, "t": t, "eta": 1 + self.sd * effects, "is_withheld": is_withheld}
        if self.residual:
            covariance = self.residual_rho**lags
            noise = rng.multivariate_normal(0 * lags[0], covariance, shape[0], method="cholesky")
            columns |= {"y": columns["eta"] + noise}
            columns["mean"] = columns["eta"] + predict_residuals(noise, is_withheld, covariance)
        data = pd.DataFrame({k: x.ravel().repeat(self.row_count) for k, x in columns.items()})
        data["visit"] = data["t"] if "ar1" in self.term else pd.Categorical(data["t"])
        if self.residual:
            return data
        return data.assign(mean=data["eta"], y=self._simulate_response(data["eta"], rng))

    def _simulate_response(self, eta: pd.Series, rng: np.random.Generator) -> np.ndarray:
        match self.family:
            case "poisson":
                return rng.poisson(np.exp(eta))
            case "binomial":
                return rng.binomial(1, expit(eta - 1))
            case _:
                return rng.normal(eta)


def predict_residuals(
    noise: np.ndarray, is_withheld: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    """Return the expectation of each residual, given those of its group that are not withheld."""
    return np.array(
        [
            covariance[:, kept] @ np.linalg.solve(covariance[kept][:, kept], own[kept])
            for own, kept in zip(noise, ~is_withheld, strict=True)
        ]
    )


AR1, CS = "ar1(0 + visit | g)", "cs(0 + visit | g)"
DESIGNS = (
    Design("(1 | g)", 6, 5, 0.45),
    Design("(t | g)", 8, 5, 0.6),
    Design(AR1, 6, 4, 1.0, 0.6),
    Design(AR1, 10, 4, 0.3, 0.6, row_count=2),
    Design(AR1, 8, 6, 2.0, 0.95, missing_rate=0.3),
    Design(AR1, 1, 100, 1.0, 0.9),
    Design(CS, 8, 3, 0.7, 0.5, row_count=2),
    Design("toep(0 + visit | g, hom = TRUE)", 8, 4, 1.0, 0.6, row_count=2, missing_rate=0.2),
    Design("(1 | g)", 8, 5, 0.7, residual="ar1(t | g)", residual_rho=0.5),
    Design("", 6, 4, 0.0, residual="ar1(t | g)", residual_rho=0.9),
    Design("", 12, 4, 0.0, residual="us(t | g)", residual_rho=0.6),
    Design("", 24, 4, 0.0, residual="us(t | g)", residual_rho=0.6),
    Design(AR1, 8, 4, 0.4, 0.6, family="poisson"),
    Design(CS[:-1] + ", hom = TRUE)", 8, 3, 0.8, 0.5, family="binomial", row_count=6),
)


def run_trial(design: Design, seed: int, replicate: int) -> list[dict[str, object]]:
    """Return the coverage and the mean width for each method and target in one data set."""
    data = design.simulate_data(
        np.random.default_rng([seed, zlib.crc32(design.name.encode()), replicate])
    )
    if design.family == "binomial":
        data["mean"] = data["eta"] = data["eta"] - 1
    is_new = data["g"] == design.group_count
    is_withheld, formula = data["is_withheld"] & ~is_new, " + ".join(["y ~ 1", design.term])
    fit = convlab.fit(
        formula.rstrip(" +"),
        data[~data["is_withheld"]],
        family=design.family,
        residual=design.residual,
    )
    if fit.verdict.status == "no_optimum":
        return []
    is_conditional = design.residual is not None
    targets = {"withheld": (is_withheld, "mean", "confidence", is_conditional)}
    if design.term:
        targets["fitted"] = ~data["is_withheld"], "eta", "confidence", False
    if design.term and design.group_count > 1:
        targets["new_group"] = is_new, "eta", "confidence", False
    if design.family == "gaussian":
        targets["forecast"] = is_withheld, "y", "prediction", is_conditional
    records, tables = [], {}
    for method, df in METHODS.items():
        for target, (mask, column, interval, conditional) in targets.items():
            if (key := (df, interval, conditional)) not in tables:
                options = {"interval": interval, "conditional": conditional, "df": df}
                tables[key] = fit.predict(data, new_groups="population", scale="link", **options)
            lower, upper = (tables[key].loc[mask, name] for name in ("lower", "upper"))
            coverage = data.loc[mask, column].between(lower, upper).mean()
            records.append(
                {
                    "target": target,
                    "method": method,
                    "coverage": coverage,
                    "width": (upper - lower).mean(),
                }
            )
    return records


def run_chunk(design: Design, seed: int, start: int, stop: int) -> pd.DataFrame:
    """Return the records of the replicates from `start` to before `stop`."""
    with warnings.catch_warnings(action="ignore", category=convlab.ConvergenceWarning):
        trials = [run_trial(design, seed, replicate) for replicate in range(start, stop)]
    return pd.DataFrame([record for trial in trials for record in trial]).assign(design=design.name)


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.structures.prediction_coverage")
    parser.add_argument("--replicates", type=int, default=100, help="data sets for each design")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--match", default="", help="run only designs whose name has this text")
    parser.add_argument("--cache", type=Path, help="a directory of finished chunks, for resuming")
    parser.add_argument("--out", type=Path, default=RESULTS_PATH)
    arguments = parser.parse_args()
    run_cached, count = Memory(arguments.cache, verbose=0).cache(run_chunk), arguments.replicates
    records = pd.concat(
        run_cached(design, arguments.seed, start, min(start + CHUNK_SIZE, count))
        for design in DESIGNS
        if arguments.match in design.name
        for start in range(0, count, CHUNK_SIZE)
    )
    summary = records.groupby(["design", "target", "method"], sort=False).agg(
        data_sets=("coverage", "size"),
        coverage=("coverage", "mean"),
        coverage_se=("coverage", "sem"),
        median_width=("width", "median"),
    )
    summary.round(4).to_csv(arguments.out)
    print((100 * summary["coverage"]).unstack(["target", "method"]).round(1).to_string())


if __name__ == "__main__":
    main()
