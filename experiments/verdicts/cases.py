"""Seeded simulation of small, unbalanced and often badly scaled data sets."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special


class Term(NamedTuple):
    """A random-effects term with an intercept and `slopes`."""

    group: str
    slopes: tuple[str, ...] = ()
    correlated: bool = True


SHAPES = {
    "intercept": [Term("g")],
    "nested": [Term("h"), Term("g")],
    "crossed": [Term("g"), Term("h")],
    "diagonal": [Term("g", ("x",), correlated=False)],
    "2x2": [Term("g", ("x",))],
    "crossed 2x2": [Term("g", ("x",)), Term("h", ("z",))],
    "nested 2x2": [Term("h"), Term("g", ("x",))],
    "3x3": [Term("g", ("x", "z"))],
    "4x4": [Term("g", ("x", "z", "v"))],
}
FAMILIES = [("binomial", link) for link in ("logit", "probit", "cloglog")] + [
    (family, link)
    for family in ("poisson", "negative_binomial", "gamma")
    for link in ("log", "log", "identity", "inverse")
]
_ETA_LOCATION_AND_SCALE = {
    "logit": (-0.3, 1),
    "probit": (-0.2, 0.6),
    "cloglog": (-0.8, 0.5),
    "log": (1.2, 0.4),
}
_ETA_LOCATION_AND_SCALE |= {"identity": (20, 1.5), "inverse": (0.1, 0.006)}
"""For each link, a location and scale of η that keep the mean in its valid range."""
INVERSE_LINKS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "log": np.exp,
    "identity": lambda eta: eta,
    "inverse": lambda eta: 1 / eta,
}


@dataclass(frozen=True)
class Case:
    """A data set for y ~ x plus the terms of `shape`, with weights or trials in column `w`."""

    shape: str
    table: pd.DataFrame
    family: str
    link: str
    reml: bool

    @property
    def terms(self) -> list[Term]:
        return SHAPES[self.shape]

    @property
    def formula(self) -> str:
        return "y ~ x" + "".join(
            f" + ({' + '.join(('1', *slopes))} {'|' if correlated else '||'} {group})"
            for group, slopes, correlated in self.terms
        )

    @property
    def options(self) -> dict:
        return {"family": self.family, "link": self.link, "reml": self.reml, "weights": "w"}


def simulate_case(seed: int, generalized: bool) -> Case:
    """Simulate 3 to 25 groups of unequal size, with true SDs that include zero."""
    rng = np.random.default_rng([seed, generalized])
    shape = str(rng.choice(list(SHAPES)))
    coefficient_count = max(1 + len(term.slopes) for term in SHAPES[shape])
    level_count = int(np.exp(rng.uniform(np.log(2 + coefficient_count), np.log(26))))
    median_group_size = rng.uniform(
        coefficient_count + 1, max(coefficient_count + 2, 80 / level_count)
    )
    sizes = np.clip(
        rng.lognormal(np.log(median_group_size), rng.choice([0.2, 0.7]), level_count), 1, 30
    )
    g = np.repeat(np.arange(level_count), sizes.round().astype(int))
    row_count, crossed_level_count = len(g), rng.integers(4, 10)
    h = rng.choice(crossed_level_count, row_count, p=rng.dirichlet(np.full(crossed_level_count, 3)))
    columns = {"g": g, "h": 3 * g + rng.integers(3, size=row_count) if "nested" in shape else h}
    for name in "xzv":
        between_group_sd = rng.choice([0, 0, 2])
        columns[name] = (
            rng.normal(size=row_count) + between_group_sd * rng.normal(size=level_count)[g]
        ) / (1 + between_group_sd)

    sds = [0, 0.3, 0.7, 1.2] if generalized else [0, 0, 0.3, 0.3, 1, 1, 3, 30]
    signal = 0.5 * columns["x"]
    for group, slopes, _ in SHAPES[shape]:
        values = np.column_stack([np.ones(row_count), *(columns[name] for name in slopes)])
        size = values.shape[1]
        factor = rng.normal(size=(size, size)) * rng.choice(sds, size) / size**0.5
        effects = rng.normal(size=(columns[group].max() + 1, size)) @ factor.T
        signal = signal + (values * effects[columns[group]]).sum(axis=1)

    family, link = (
        FAMILIES[rng.integers(len(FAMILIES))] if generalized else ("gaussian", "identity")
    )
    w = (
        rng.integers(1, 9, row_count)
        if rng.random() < 0.3 + 0.3 * (family == "binomial")
        else np.ones(row_count)
    )
    y = (
        _simulate_response(rng, family, link, signal, w)
        if generalized
        else signal + rng.normal(0, w**-0.5)
    )
    if rng.random() < 0.4:
        for name in "xzv":
            columns[name] = 10 ** rng.uniform(-3, 3) * (columns[name] + rng.choice([0, 5, 500]))
        y = y if generalized else 10 ** rng.uniform(-4, 4) * (y + rng.choice([0, 1000]))
    return Case(shape, pd.DataFrame(columns | {"y": y, "w": w}), family, link, rng.random() < 0.5)


def _simulate_response(
    rng: np.random.Generator, family: str, link: str, signal: np.ndarray, w: np.ndarray
) -> np.ndarray:
    """Simulate a response of `family` whose η is an affine function of `signal`."""
    centre, scale = _ETA_LOCATION_AND_SCALE[link]
    mean = INVERSE_LINKS[link](centre + scale * np.clip(signal, -8, 8))
    if family == "binomial":
        return rng.binomial(w.astype(int), mean) / w
    if family == "gamma":
        shape = w / rng.choice([0.01, 0.1, 0.3])
        return rng.gamma(shape, mean / shape)
    if family == "negative_binomial":
        size = rng.choice([3, 10, 1000])
        mean = rng.gamma(size, mean / size)
    return rng.poisson(mean)
