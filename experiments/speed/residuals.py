"""Rows that time each residual covariance against nlme, mmrm and glmmTMB."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.speed.job import Case
from experiments.speed.records import Row, compare_with_peers, measure_alternately
from experiments.speed.runner import BenchmarkRunner, stage_case

FIXED = "y ~ arm * visit + baseline"
SIZES = {"40 subjects × 4 visits": (40, 4), "2,000 subjects × 6 visits": (2000, 6)}
TIME = "form = ~ time | subject"
BY_VISIT = "weights = varIdent(form = ~ 1 | visit)"


class Structure(NamedTuple):
    """A model in convlab, and the R calls that fit it."""

    residual: str
    calls: dict[str, str]
    formula: str = FIXED


def call_mmrm(structure: str) -> str:
    return f"mmrm({FIXED} + {structure}(visit | subject), data)"


STRUCTURES = {
    "us": Structure("us(visit | subject)", {"mmrm": call_mmrm("us")}),
    "toep": Structure("toep(visit | subject)", {"mmrm": call_mmrm("toeph")}),
    "cs": Structure(
        "cs(visit | subject, hom = TRUE)",
        {"mmrm": call_mmrm("cs"), "nlme": f"gls(formula, data, corCompSymm({TIME}))"},
    ),
    "ar1": Structure(
        "ar1(visit | subject)",
        {"mmrm": call_mmrm("ar1"), "nlme": f"gls(formula, data, corAR1({TIME}))"},
    ),
    "diag": Structure("diag(visit)", {"nlme": f"gls(formula, data, {BY_VISIT})"}),
    "ar1 and a random intercept": Structure(
        "ar1(visit | subject)",
        {"nlme": f"lme({FIXED}, data, ~ 1 | subject, corAR1({TIME}))"},
        f"{FIXED} + (1 | subject)",
    ),
    "diag and a random intercept": Structure(
        "diag(visit)",
        {
            "nlme": f"lme({FIXED}, data, ~ 1 | subject, {BY_VISIT})",
            "glmmTMB": "glmmTMB(formula, data, dispformula = ~ visit, REML = TRUE)",
        },
        f"{FIXED} + (1 | subject)",
    ),
}
"""nlme's us and toep, and glmmTMB's correlated residuals, are several times slower than mmrm's."""


def simulate_trial(subject_count: int, visit_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Simulate two arms, with dropout and with 5% of the other visits missed."""
    subject, time = np.indices((subject_count, visit_count))
    noise, baseline = rng.normal(size=time.shape), rng.normal(size=(subject_count, 1))
    for index in range(1, visit_count):
        noise[:, index] = 0.5 * noise[:, index - 1] + 0.75**0.5 * noise[:, index]
    y = noise * (1 + time / visit_count) + rng.normal(size=(subject_count, 1)) + baseline
    last_visits = rng.integers(0, 4 * visit_count, (subject_count, 1))
    is_kept = (time <= last_visits) & (rng.random(time.shape) > 0.05)
    columns = {"y": y + 0.2 * time * (subject % 2), "baseline": baseline + 0 * y, "time": time + 1}
    factors = {"subject": subject, "visit": time, "arm": subject % 2}
    return pd.DataFrame(
        {name: values[is_kept] for name, values in columns.items()}
        | {name: pd.Categorical(values[is_kept]) for name, values in factors.items()}
    )


def measure_structure(structure: Structure, size: tuple[int, int], runner: BenchmarkRunner) -> Row:
    """Time the default fit, with its verdict, against each package that has the structure."""
    data = simulate_trial(*size, runner.rng)
    case = Case(structure.formula, data, settings={"residual": structure.residual})
    with stage_case(case) as directory:
        runs = measure_alternately(
            len(data),
            lambda: (
                {"convlab": runner.measure_convlab("default fit", directory)}
                | {
                    package: runner.measure_r_call(package, call, directory, 1)
                    for package, call in structure.calls.items()
                }
            ),
        )
    return compare_with_peers(runs.pop("convlab"), runs)


ROWS = {
    f"residual {name}: {size_name}": partial(measure_structure, structure, size)
    for name, structure in STRUCTURES.items()
    for size_name, size in SIZES.items()
}
