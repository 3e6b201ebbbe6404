"""Rows that time structured random terms against lme4, glmmTMB and nlme."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.speed.job import Case
from experiments.speed.records import Row, compare_with_peers, measure_alternately
from experiments.speed.runner import BenchmarkRunner, stage_case


class Structure(NamedTuple):
    """A term's name in each program that has it."""

    name: str
    options: str = ""
    glmmtmb: str | None = None
    nlme: str | None = None
    is_in_lme4: bool = True


STRUCTURES = {
    "diag": Structure("diag", "", "diag", "pdDiag"),
    "cs": Structure("cs", "", "cs"),
    "cs, equal variances": Structure("cs", ", hom = TRUE", "homcs", "pdCompSymm"),
    "ar1": Structure("ar1", "", "ar1"),
    "toep": Structure("toep", "", "toep", is_in_lme4=False),
}


def simulate_visits(
    structure: Structure, shape: tuple[int, int, int], family: str, rng: np.random.Generator
) -> Case:
    """Simulate groups × visits × replicates with AR(1) effects, and drop a tenth of the rows."""
    effects = rng.normal(size=shape[:2])
    for visit in range(1, shape[1]):
        effects[:, visit] = 0.7 * effects[:, visit - 1] + 0.51**0.5 * effects[:, visit]
    groups, visits, _ = np.nonzero(rng.random(shape) < 0.9)
    x = rng.normal(size=len(groups))
    eta = 0.3 * x + effects[groups, visits]
    y = rng.normal(eta, 0.7) if family == "gaussian" else rng.poisson(np.exp(1 + 0.6 * eta))
    data = pd.DataFrame(
        {"y": y, "x": x, "visit": pd.Categorical(visits), "id": pd.Categorical(groups)}
    )
    formula = f"y ~ x + {structure.name}(0 + visit | id{structure.options})"
    return Case(formula, data, family, {} if family == "gaussian" else {"quadrature": 1})


def list_peer_calls(structure: Structure, visit_count: int, family: str) -> dict[str, str]:
    """Return the R call of each package. lme4 is omitted for a series whose matrix is too large."""
    formula = f"y ~ x + {structure.glmmtmb}(0 + visit | id)"
    is_gaussian = family == "gaussian"
    calls = {"glmmTMB": f"glmmTMB({formula}, data, {family}, REML = {str(is_gaussian).upper()})"}
    if structure.is_in_lme4 and visit_count <= 100:
        calls["lme4"] = "lmer(formula, data)" if is_gaussian else f"glmer(formula, data, {family})"
    if structure.nlme and is_gaussian:
        calls["nlme"] = f"lme(y ~ x, data, list(id = {structure.nlme}(~ 0 + visit)))"
    return calls


def measure_structure(
    structure: Structure, shape: tuple[int, int, int], family: str, runner: BenchmarkRunner
) -> Row:
    """Time the default fit with its verdict."""
    calls = list_peer_calls(structure, shape[1], family)
    case = simulate_visits(structure, shape, family, runner.rng)
    with stage_case(case) as directory:
        runs = measure_alternately(
            len(case.data),
            lambda: (
                {"convlab": runner.measure_convlab("fit", directory)}
                | {
                    name: runner.measure_r_call(name, call, directory, 1)
                    for name, call in calls.items()
                }
            ),
        )
    return compare_with_peers(runs.pop("convlab"), runs)


DESIGNS = {
    f"{name} term: {shape[0]:,} groups × {shape[1]} visits": (structure, shape, "gaussian")
    for name, structure in STRUCTURES.items()
    for shape in [(30, 5, 2), (1000, 6, 2)]
} | {
    "ar1 term: 10 series × 1,000 visits": (STRUCTURES["ar1"], (10, 1000, 1), "gaussian"),
    "ar1 term, Poisson: 10 series × 1,000 visits": (STRUCTURES["ar1"], (10, 1000, 1), "poisson"),
}
ROWS = {name: partial(measure_structure, *design) for name, design in DESIGNS.items()}
