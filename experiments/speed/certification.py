"""Rows that time the proof of a global optimum, which no other program offers.

A time is that of `convlab.fit` with `certify=True`, without imports and compilation. It counts only
if the proof closes.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

import convlab
from experiments.speed import designs
from experiments.speed.job import Case
from experiments.speed.records import Measurement, Metric, Row, Target
from experiments.speed.runner import BenchmarkRunner

FLOOR_SECONDS, AIM_SECONDS = 5, 2
"""The aim is the nominal budget of `certify="quick"`, which the command line uses by default."""
CASES: dict[str, Callable[[np.random.Generator], Case]] = {
    "Penicillin": designs.CASES["Penicillin"],
    "sleepstudy": designs.CASES["sleepstudy"],
    "1,000 groups × 5, slope": partial(designs.simulate_grouped, 1_000, 5, slopes=1),
    "10,000 groups × 10, slope": partial(designs.simulate_grouped, 10_000, 10, slopes=1),
    "100,000 groups × 10": partial(designs.simulate_grouped, 100_000, 10),
    "nested 1,000 × 10 × 10": partial(designs.simulate_nested, (1_000, 10, 10)),
    "crossed 1,000 × 200": partial(designs.simulate_crossed, 20_000, (1_000, 200)),
}


def measure_certification(
    make_case: Callable[[np.random.Generator], Case], runner: BenchmarkRunner
) -> Row:
    """Take the least CPU time of two fits with the proof, and of two without it."""
    case = make_case(runner.rng)

    def measure_fit(certify: bool) -> Measurement:
        start_time = time.process_time()
        fit = convlab.fit(case.formula, case.data, certify=certify, **case.options)
        seconds, certificate = time.process_time() - start_time, fit.verdict.certificate
        return Measurement(seconds=seconds, ok=certificate is None or certificate.is_closed)

    runs = {
        name: min((measure_fit(certify) for _ in range(2)), key=lambda run: run.seconds)
        for name, certify in {"convlab": True, "without the proof": False}.items()
    }
    metric = Metric(runs["convlab"].seconds if runs["convlab"].ok else None, " s")
    floor, aim = (Target(metric, bound, at_most=True) for bound in (FLOOR_SECONDS, AIM_SECONDS))
    return Row(runs, floors=[floor], aims=[aim])


ROWS = {
    f"certification: {name}": partial(measure_certification, make_case)
    for name, make_case in CASES.items()
}
