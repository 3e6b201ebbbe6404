"""Effective draws per CPU second against Bambi with nutpie, and the cost of certified Gibbs draws.

    python experiments/speed/sampling.py PYTHON-WITH-BAMBI [--draws 4000] [--repeats 3]

Both sides get the same data, independent normal priors on the fixed effects and half-t priors on
the SDs. Bambi's group effects are uncorrelated, so convlab's are too. Numeric predictors are
centred, which helps only the peer, and the peer is credited with the faster of its centred and
non-centred forms. The measure is the smallest bulk effective sample size over the fixed effects,
SDs and group effects, by one routine. Both times include warm-up and leave out compilation;
convlab's also includes the classical fit, the prior and its own diagnostics.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from threadpoolctl import threadpool_limits

import convlab
from convlab import bayes

SCRIPT_DIRECTORY = Path(__file__).parent
GIBBS_DRAWS, GIBBS_TARGET = 2000, 20


class Case(NamedTuple):
    response: str
    random: str
    family: str
    peer_response: str
    peer_random: str
    peer_family: str
    fixed: str
    target: float


CASES = {
    "sleepstudy": Case(
        *("Reaction", "(Days || Subject)", "gaussian"),
        *("Reaction", "(Days | Subject)", "gaussian"),
        fixed="Days",
        target=5,
    ),
    "cbpp": Case(
        *("cbind(incidence, size - incidence)", "(1 | herd)", "binomial"),
        *("p(incidence, size)", "(1 | herd)", "binomial"),
        fixed="period",
        target=2,
    ),
    "VerbAgg": Case(
        *("r2", "(1 | id) + (1 | item)", "binomial"),
        *("r2", "(1 | id) + (1 | item)", "bernoulli"),
        fixed="Anger + Gender + btype + situ",
        target=5,
    ),
}


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return the result and the CPU seconds of one call of `function`."""
    start_time = time.process_time()
    result = function(*arguments)
    return result, time.process_time() - start_time


def load_centred_data(name: str) -> pd.DataFrame:
    data = convlab.datasets.load(name)
    for column in {"Days", "Anger"} & set(data):
        data[column] = data[column] - data[column].mean()
    return data.assign(r2=(data["r2"] == "Y").astype(int)) if "r2" in data else data


def sample_with_convlab(case: Case, data: pd.DataFrame, draws: int, seed: int) -> bayes.Posterior:
    formula = f"{case.response} ~ {case.fixed} + {case.random}"
    fit = convlab.fit(formula, data, family=case.family, quadrature=1)
    prior = bayes.prior(fit, sd=fit.se * len(data) ** 0.5)
    return bayes.sample(fit, draws=draws, seed=seed, prior=prior, progress=False)


def stack_draws(posterior: bayes.Posterior) -> np.ndarray:
    """Return the draws of `posterior` as quantities × chains × iterations."""
    tables = [posterior.parameters, *map(posterior.group_draws, posterior.ranef)]
    return posterior.by_chain(np.hstack(tables))


def build_peer_job(case: Case, posterior: bayes.Posterior) -> dict[str, Any]:
    """Return the model and prior of `posterior` under Bambi's names, in convlab's order."""
    prior, fixed, sd_priors = posterior.prior, {}, {}
    for term in posterior.model.design.encoder.fixed_terms:
        moments = [moment.iloc[list(term.columns)].squeeze() for moment in (prior.mean, prior.sd)]
        fixed[term.name.strip("()")] = [moment.tolist() for moment in moments]
    for name in [*posterior.model.theta_names, "Residual"]:
        if sd_prior := prior.variance_priors.get(name):
            group, _, column = name.replace("(Intercept)", "1").partition(".")
            sd_priors[f"{column}|{group}" if column else "sigma"] = sd_prior.scale, sd_prior.df
    formula = f"{case.peer_response} ~ {case.fixed} + {case.peer_random}"
    return {"formula": formula, "family": case.peer_family, "fixed": fixed, "sd_priors": sd_priors}


def run_peer(python: str, job: dict[str, Any], data: pd.DataFrame) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "job.json").write_text(json.dumps(job))
        data.to_parquet(directory / "data.parquet")
        subprocess.run([python, SCRIPT_DIRECTORY / "sampling_peer.py", directory], check=True)
        runs = [dict(np.load(path)) for path in sorted(directory.glob("peer-*.npz"))]
    return [run | {"draws": np.moveaxis(run["draws"], 2, 0)} for run in runs]


def compute_sampling_rate(runs: list[dict[str, Any]]) -> dict[str, float]:
    """Return the medians over `runs` of the minimum bulk ESS, the time and their ratio."""
    effective_sizes = [float(array_stats.ess(run["draws"], method="bulk").min()) for run in runs]
    seconds = [float(run["seconds"]) for run in runs]
    per_second = median(
        size / run_seconds for size, run_seconds in zip(effective_sizes, seconds, strict=True)
    )
    return {
        "ess": median(effective_sizes),
        "seconds": median(seconds),
        "ess_per_second": per_second,
    }


def compute_max_mean_difference(first: np.ndarray, second: np.ndarray) -> float:
    """Return the largest difference between posterior means, in Monte Carlo standard errors."""
    errors = np.hypot(*(array_stats.mcse(draws, method="mean") for draws in (first, second)))
    return float(np.abs((first.mean(axis=(1, 2)) - second.mean(axis=(1, 2))) / errors).max())


def compare_samplers(name: str, python: str, draws: int, repeats: int) -> dict[str, Any]:
    """Return the sampling rates of convlab and of the peer on the case `name`."""
    case, data, runs = CASES[name], load_centred_data(name), []
    job = build_peer_job(case, sample_with_convlab(case, data, draws, 0)) | {
        "draws": draws,
        "repeats": repeats,
    }
    for seed in range(1, repeats + 1):
        posterior, seconds = time_call(sample_with_convlab, case, data, draws, seed)
        runs.append({"draws": stack_draws(posterior), "seconds": seconds})
    forms = {"centred": False, "noncentred": True}
    peers = {
        form: run_peer(python, job | {"noncentred": is_noncentred}, data)
        for form, is_noncentred in forms.items()
    }
    convlab_rate = compute_sampling_rate(runs)
    rates = {form: compute_sampling_rate(peer_runs) for form, peer_runs in peers.items()}
    fastest_form = max(rates, key=lambda form: rates[form]["ess_per_second"])
    ratio = convlab_rate["ess_per_second"] / rates[fastest_form]["ess_per_second"]
    shared_parameters, peer = slice(posterior.parameters.shape[1]), peers[fastest_form][0]
    return {
        "convlab": convlab_rate,
        "peer": rates | {"versions": str(peer["versions"])},
        "ratio": ratio,
        "target": case.target,
        "met": ratio >= case.target,
        "largest_z_between_means": compute_max_mean_difference(
            runs[0]["draws"][shared_parameters], peer["draws"][shared_parameters]
        ),
    }


def measure_gibbs_cost() -> dict[str, Any]:
    """Time certified draws on sleepstudy, with prior and mode, relative to one classical fit."""
    data, formula = convlab.datasets.load("sleepstudy"), "Reaction ~ Days + (Days | Subject)"
    fit = convlab.fit(formula, data)
    fit_seconds = min(time_call(convlab.fit, formula, data)[1] for _ in range(50))
    options = {"variances": "fixed", "method": "gibbs", "draws": GIBBS_DRAWS, "progress": False}
    sampling_seconds = min(time_call(lambda: bayes.sample(fit, **options))[1] for _ in range(20))
    fits = sampling_seconds / fit_seconds
    times = {"seconds": sampling_seconds, "seconds_per_fit": fit_seconds}
    return times | {"fits": fits, "target": GIBBS_TARGET, "met": fits <= GIBBS_TARGET}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="the Python of an environment with bambi and nutpie")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--draws", type=int, default=4000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--out", type=Path, default=SCRIPT_DIRECTORY.parent / "results" / "sampling_speed.json"
    )
    arguments = parser.parse_args()
    results: dict[str, Any] = {"draws": arguments.draws, "repeats": arguments.repeats}
    with threadpool_limits(1):
        results["gibbs"] = measure_gibbs_cost()
        for name in arguments.cases:
            results[name] = compare_samplers(
                name, arguments.python, arguments.draws, arguments.repeats
            )
    arguments.out.write_text(text := json.dumps(results, indent=2) + "\n")
    print(text, end="")


if __name__ == "__main__":
    main()
