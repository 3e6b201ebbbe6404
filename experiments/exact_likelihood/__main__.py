"""Measure the distance of convlab's estimates from the optimum of the exact likelihood.

The distance is √(exact deviance at the estimate − exact minimum), in standard errors. To repeat one
fit from the results, call `fitters.fit_case(designs.simulate_case(design, seed))`.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import pandas as pd
from joblib import Parallel, delayed

import convlab
from experiments.exact_likelihood.designs import DESIGNS, simulate_case
from experiments.exact_likelihood.fitters import record_r_fits
from experiments.exact_likelihood.summary import summarize_trials
from experiments.exact_likelihood.trial import run_trial

RESULTS_PATH = Path(__file__).parents[1] / "results" / "exact_likelihood.json"
PRINTED_COLUMNS = ["fits", "share_within_0.3", "worst_distance", "ok_and_over_1", "not_ok"]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m experiments.exact_likelihood", description=__doc__)
    add = parser.add_argument
    add("--fits", type=int, default=3024, help="data sets in total, divided among the designs")
    add("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS), metavar="NAME")
    add("--seed", type=int, default=0, help="the first of each design's consecutive seeds")
    add("--r-fits", type=int, default=72, help="data sets that lme4 and glmmTMB also fit")
    add("--laplace-fits", type=int, default=216, help="data sets also fitted with quadrature=1")
    add("--workers", type=int, default=1, help="processes; -1 for one per core")
    add("--out", type=Path, default=RESULTS_PATH)
    arguments = parser.parse_args(argv)
    if arguments.fits < 1 or arguments.seed < 0 or arguments.r_fits < 0:
        parser.error("--fits must be positive, and --seed and --r-fits must not be negative.")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    designs = list(dict.fromkeys(arguments.designs))
    keys = [
        (designs[index % len(designs)], arguments.seed + index // len(designs))
        for index in range(arguments.fits)
    ]
    r_keys, r_versions, r_fits = keys[: arguments.r_fits], {}, {}
    if r_keys and shutil.which("Rscript"):
        r_versions, records = record_r_fits([simulate_case(*key) for key in r_keys])
        r_fits = dict(zip(r_keys, records, strict=True))
    elif r_keys:
        print("Rscript is not on the PATH: lme4 and glmmTMB are omitted.", file=sys.stderr)

    trials = Parallel(arguments.workers)(
        delayed(run_trial)(*key, r_fits.get(key, {}), index < arguments.laplace_fits)
        for index, key in enumerate(keys)
    )
    overall = summarize_trials(trials)
    by_design = {
        design: summarize_trials([trial for trial in trials if trial.design == design])
        for design in designs[: arguments.fits]
    }
    results = {
        "first_seed": arguments.seed,
        "versions": {"convlab": convlab.__version__} | r_versions,
        "overall": overall,
        "r_sample": summarize_trials(trials[: len(r_fits)]),
        "by_design": by_design,
    }
    arguments.out.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")

    rows = {design: summary["fitters"]["default"] for design, summary in by_design.items()}
    rows |= {f"all: {fitter}": summary for fitter, summary in overall["fitters"].items()}
    print(pd.DataFrame.from_dict(rows, orient="index")[PRINTED_COLUMNS].round(3).to_string())
    print("Reference:", dict(overall["reference"]["statuses"]))


if __name__ == "__main__":
    main()
