"""A small study for tests to vary, and functions that run its fits in the test's process."""

import math
from dataclasses import replace
from pathlib import Path

import convlab
from convlab.study.directory import FORMAT
from convlab.study.fit_table import build_fit_table
from convlab.study.measure import FitRunner
from convlab.study.plan import Task, make_plan
from convlab.study.settings import read_study

PENICILLIN = "diameter ~ 1 + (1 | plate) + (1 | sample)"


def make_study(**changes):
    return {
        "sizes": [100, 300],
        "replicates": 2,
        "optimizers": ["newton", "bobyqa"],
        "data": {"source": "resample", "table": "Penicillin"},
        "models": [{"formula": PENICILLIN}],
        **changes,
    }


def build_plan(study):
    return make_plan(*read_study(study if isinstance(study, Path) else make_study(**study)))


def build_example_model():
    return convlab.Model(PENICILLIN, convlab.datasets.load("Penicillin"))


def run_fits(plan, size, treatment_indices=None, runner=None, condition_index=0):
    """Return the first replicate's rows of fits.csv, in the order of `treatment_indices`."""
    treatment_indices = tuple(treatment_indices or range(len(plan.treatments)))
    runner = runner or FitRunner(plan)
    runner.plan = plan = replace(plan, sizes={size: math.log10(size)})
    results = runner.run_task(Task(size, 1, treatment_indices, condition_index))
    rows = [
        plan.get_fit_labels(size, 1, index) | row | {"optimizer": position}
        for position, (index, row) in enumerate(zip(treatment_indices, results, strict=True))
    ]
    settings = {
        "models": [{"name": model.label} for model in plan.models],
        "arithmetics": ["stable", "sequential"],
        "optimizers": range(len(rows)),
    }
    table = build_fit_table(rows, {"format": FORMAT, "settings": settings})
    table = table.sort_values("optimizer", key=lambda column: column.astype(int))
    return table.drop(columns="optimizer").reset_index(drop=True)


def drop_timings(table):
    return table.loc[:, ~table.columns.str.startswith("seconds")].reset_index(drop=True)


SLOPES = "y ~ x + (x | g)"


def make_slope_study(conditions, **data):
    """Return a simulation of random slopes, with the keys `data` changed."""
    defaults = {
        "source": "simulate",
        "layout": {"g": 10, "x": [0, 1, 2, 3, 4, 5]},
        "group": "g",
        "sd": {"g.(Intercept)": 1.0, "g.x": 0.4},
        "sigma": 1.0,
        "fixef": {"(Intercept)": 1.0, "x": 0.0},
    }
    return make_study(
        sizes=[20], conditions=conditions, data=defaults | data, models=[{"formula": SLOPES}]
    )
