"""Simulation-based calibration of the sampler (Talts and others, 2018).

    python experiments/sbc.py [--replicates 1000] [--out experiments/results]

Parameters are drawn from the prior and data from the model. For a correct sampler, the rank of
each true value among the posterior draws is uniform. The designs are small and their SDs often
near zero, which is where samplers fail. Besides the parameters, the log-likelihood is ranked: that
catches a sampler which ignores some of the data (Modrák and others, 2023).
"""

import argparse
import json
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

import convlab
from convlab import bayes
from convlab.report.style import BLUE, GREY, Plot, create_panels, use_style

RETAINED_DRAW_COUNT, THINNING = 49, 8
"""Ranks are computed among 49 draws, thinned so that they are nearly independent."""
GROUP_COUNT, BLOCK_COUNT, LKJ, DF = 6, 4, 2.0, 7
SIGNIFICANCE_LEVEL = 0.01
"""The probability that a correct sampler fails a case."""


class Case(NamedTuple):
    family: str
    random: str
    intercept: float
    scale: float
    """The scale of the priors on the fixed effects and the SDs."""


CASES = {
    "gaussian": Case("gaussian", "(x | g)", 0.0, 1.0),
    "binomial": Case("binomial", "(1 | g) + (1 | h)", 0.0, 1.0),
    "poisson": Case("poisson", "(1 | g)", 1.0, 0.5),
}


def draw_from_prior(
    case: Case, model: convlab.Model, rng: np.random.Generator
) -> tuple[dict, np.ndarray]:
    """Return parameters drawn from the prior, under the sampler's names, and their η."""
    design = model.design
    fixef = rng.normal([case.intercept, 0], case.scale)
    truth, eta = dict(zip(design.fixed_names, fixef, strict=True)), design.fixed @ fixef
    for term in design.terms:
        sds = case.scale * np.abs(rng.standard_t(DF, len(term.columns)))
        effects = rng.standard_normal((len(term.levels), len(sds)))
        truth |= {f"sd({term.group}.{x})": sd for x, sd in zip(term.columns, sds, strict=True)}
        if len(sds) == 2:
            truth[f"corr({term.group}.x.(Intercept))"] = rho = 2 * rng.beta(LKJ, LKJ) - 1
            effects[:, 1] = rho * effects[:, 0] + np.sqrt(1 - rho**2) * effects[:, 1]
        truth[f"first effect of {term.group}"] = sds[0] * effects[0, 0]
        eta += ((sds * effects)[term.codes] * term.values).sum(axis=1)
    if case.family == "gaussian":
        truth["sd(Residual)"] = case.scale * abs(rng.standard_t(DF))
    return truth, eta


def get_response_distribution(case: Case, eta: np.ndarray, sigma: np.ndarray | None) -> tuple:
    """Return SciPy's response distribution and its arguments, independently of convlab."""
    if case.family == "gaussian":
        return stats.norm, (eta, sigma)
    if case.family == "binomial":
        return stats.bernoulli, (1 / (1 + np.exp(-eta)),)
    return stats.poisson, (np.exp(eta),)


def compute_log_likelihood(
    case: Case, y: np.ndarray, eta: np.ndarray, sigma: np.ndarray | None
) -> float:
    distribution, arguments = get_response_distribution(case, eta, sigma)
    return (distribution.logpdf if case.family == "gaussian" else distribution.logpmf)(
        y, *arguments
    ).sum(axis=-1)


def compute_ranks(name: str, replicates: int, seed: int = 0) -> pd.DataFrame:
    """Return replicates × quantities: the number of retained draws below the true value."""
    case, rng, rows = CASES[name], np.random.default_rng(seed), []
    cell = np.arange(GROUP_COUNT * BLOCK_COUNT)
    x = rng.standard_normal(len(cell))
    data = pd.DataFrame(
        {"g": cell // BLOCK_COUNT, "h": cell % BLOCK_COUNT, "x": x - x.mean(), "y": cell % 2}
    )
    model = convlab.Model(f"y ~ x + {case.random}", data, family=case.family)
    sd_prior = bayes.HalfT(case.scale, DF)
    prior = bayes.prior(model, mean=[case.intercept, 0], sd=case.scale, variances=sd_prior, lkj=LKJ)
    for _ in range(replicates):
        truth, eta = draw_from_prior(case, model, rng)
        distribution, arguments = get_response_distribution(
            case, eta, sigma := truth.get("sd(Residual)")
        )
        y = distribution.rvs(*arguments, random_state=rng).astype(float)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", convlab.ConvergenceWarning)  # short chains are expected
            options = {"draws": RETAINED_DRAW_COUNT * THINNING, "seed": rng, "progress": False}
            posterior = bayes.sample(model.with_response(y), prior=prior, **options)
        draws = posterior.parameters.copy()
        for group in posterior.ranef:
            draws[f"first effect of {group}"] = posterior.group_draws(group).iloc[:, 0]
        etas = posterior.predict_draws(scale="link").to_numpy()
        sigmas = None if sigma is None else draws[["sd(Residual)"]].to_numpy()
        draws["log-likelihood"] = compute_log_likelihood(case, y, etas, sigmas)
        truth["log-likelihood"] = compute_log_likelihood(case, y, eta, sigma)
        # Thin the draws, cycling through the chains.
        retained_indices = (
            np.arange(RETAINED_DRAW_COUNT) * THINNING
            + np.arange(RETAINED_DRAW_COUNT) % posterior.chains
        )
        rows.append((draws.iloc[retained_indices] < pd.Series(truth)[draws.columns]).sum())
    return pd.DataFrame(rows)


def compute_uniformity_p_values(table: pd.DataFrame) -> pd.Series:
    """Return Neyman's smooth test of order 4 for the uniformity of each column of `table`."""
    basis = np.linalg.qr(
        np.vander(np.linspace(-1, 1, RETAINED_DRAW_COUNT + 1), 5, increasing=True)
    )[0][:, 1:]
    scores = basis[table.to_numpy()].sum(axis=0) * np.sqrt((RETAINED_DRAW_COUNT + 1) / len(table))
    return pd.Series(stats.chi2.sf((scores**2).sum(axis=1), 4), table.columns)


def is_uniform(table: pd.DataFrame) -> bool:
    """Return whether every column of ranks passes the test, with a Bonferroni correction."""
    return bool(compute_uniformity_p_values(table).min() > SIGNIFICANCE_LEVEL / table.shape[1])


@use_style()
def plot_rank_histograms(tables: dict[str, pd.DataFrame], bins: int = 10) -> Plot:
    """Plot a histogram of each quantity's ranks, with the 99% band of a uniform distribution."""
    columns = [(name, table[quantity]) for name, table in tables.items() for quantity in table]
    plot, axes = create_panels(len(columns), 5, height=1.3, sharey=True)
    for panel, (name, column) in zip(axes, columns, strict=True):
        band = stats.binom.interval(0.99, len(column), 1 / bins)
        panel.axhspan(*band, color=GREY, alpha=0.2, linewidth=0)
        panel.hist(
            column,
            np.linspace(0, RETAINED_DRAW_COUNT + 1, bins + 1),
            color=BLUE,
            alpha=0.7,
            rwidth=0.9,
        )
        panel.set_title(f"{name}\n{column.name}", fontsize=7)
    plot.supxlabel(f"Rank of the true value among {RETAINED_DRAW_COUNT} posterior draws")
    return plot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(len(CASES)) as pool:
        tables = dict(
            zip(CASES, pool.map(compute_ranks, CASES, repeat(arguments.replicates)), strict=True)
        )
    results = {
        "replicates": arguments.replicates,
        "draws": RETAINED_DRAW_COUNT,
        "level": SIGNIFICANCE_LEVEL,
    }
    for name, table in tables.items():
        results[name] = {
            "formula": f"y ~ x + {CASES[name].random}",
            "uniform": is_uniform(table),
            "p_values": compute_uniformity_p_values(table).round(4).to_dict(),
            "rank_counts": {
                x: np.bincount(table[x], minlength=RETAINED_DRAW_COUNT + 1).tolist() for x in table
            },
        }
        print(name, results[name]["uniform"], results[name]["p_values"], flush=True)
    (arguments.out / "sbc.json").write_text(json.dumps(results) + "\n")
    plot_rank_histograms(tables).savefig(arguments.out / "sbc.png", dpi=130)


if __name__ == "__main__":
    main()
