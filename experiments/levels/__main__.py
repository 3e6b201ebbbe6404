"""Measure the type I error, power and coverage of the default tests and intervals in small designs.

The exit code is 1 if a default's error rate exceeds 7%.
"""

import argparse
import json
import sys
from pathlib import Path

import pandas as pd
from joblib import Memory, Parallel, delayed

import convlab
from convlab.linalg.threads import single_threaded_blas
from experiments.levels.designs import DESIGNS, Design
from experiments.levels.summary import format_table, list_missed_targets, summarize_design
from experiments.levels.trial import Outcome, run_trial

RESULTS_PATH = Path(__file__).parents[1] / "results" / "levels.json"
CHUNK_SIZE = 100
ML_PROFILE_REPLICATES = 200
"""The ML profile is only a comparison, so it is computed for the first replicates only."""


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m experiments.levels", description=__doc__)
    add = parser.add_argument
    add("--replicates", type=int, default=2000, help="data sets for each design")
    add("--match", default="", help="run only the designs whose name contains this text")
    add("--cache", type=Path, help="a directory of finished chunks, from which a run resumes")
    add("--workers", type=int, default=1, help="processes; -1 for one per core")
    add("--out", type=Path, default=RESULTS_PATH)
    arguments = parser.parse_args(argv)
    if arguments.replicates < 1 or not any(arguments.match in each.name for each in DESIGNS):
        parser.error("--replicates must be positive, and --match must select a design.")
    return arguments


def run_chunk(design: Design, start: int, stop: int) -> pd.DataFrame:
    """Return the outcomes of the replicates from `start` to before `stop`."""
    with single_threaded_blas:
        trials = [run_trial(design, k, k < ML_PROFILE_REPLICATES) for k in range(start, stop)]
    return pd.DataFrame([each for trial in trials for each in trial], columns=Outcome._fields)


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    run_cached, count = Memory(arguments.cache, verbose=0).cache(run_chunk), arguments.replicates
    results = {}
    for design in (each for each in DESIGNS if arguments.match in each.name):
        chunks = Parallel(arguments.workers)(
            delayed(run_cached)(design, start, min(start + CHUNK_SIZE, count))
            for start in range(0, count, CHUNK_SIZE)
        )
        results[design.name] = summarize_design(design, pd.concat(chunks))
    record = {"convlab": convlab.__version__, "replicates": count, "designs": results}
    arguments.out.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    missed_targets = list_missed_targets(results)
    print(format_table(results), *missed_targets, sep="\n")
    return int(bool(missed_targets))


if __name__ == "__main__":
    sys.exit(main())
