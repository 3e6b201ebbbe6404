"""Simulated data sets on which the Laplace approximation or a local optimizer is unreliable.

Every data set has the columns `y`, `x`, `t` and `g`, and `h` if there is a second factor.
Covariates are discrete where the likelihood has more than one dimension, so that the reference can
merge identical rows and clusters.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit, ndtr

type Structure = Literal["intercept", "slope", "nested", "crossed"]

FIXED_EFFECT_NAMES = ["(Intercept)", "x", "t"]
RANDOM_TERMS = {
    "intercept": "(1 | g)",
    "slope": "(t | g)",
    "nested": "(1 | g) + (1 | h)",
    "crossed": "(1 | g) + (1 | h)",
}
INVERSE_LINKS = {
    "logit": expit,
    "probit": ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "log": np.exp,
    "identity": lambda eta: eta,
}


@dataclass(frozen=True)
class Parameters:
    """A model's parameters, in a form that does not depend on the software that estimated them.

    Attributes
    ----------
    fixed_effects
        The coefficients of `FIXED_EFFECT_NAMES`.
    covariances
        The covariance matrix of the random effects of `g`, and of `h` if there is one.
    dispersion
        The residual variance, 1/shape or 1/size. Ignored by the binomial and Poisson families.
    """

    fixed_effects: np.ndarray
    covariances: dict[str, np.ndarray]
    dispersion: float = 1.0


@dataclass(frozen=True)
class Case:
    """A data set, its model and the parameters from which it was simulated.

    In a nested structure, each level of `g` belongs to one level of `h`. In a crossed one, the
    column `block` identifies independent blocks, each a complete crossing with one row per cell.
    """

    data: pd.DataFrame = field(repr=False)
    structure: Structure
    family: str
    link: str
    truth: Parameters

    @property
    def formula(self) -> str:
        """The model formula, which convlab, lme4 and glmmTMB all accept."""
        return f"y ~ x + t + {RANDOM_TERMS[self.structure]}"


def build_fixed_matrix(data: pd.DataFrame) -> np.ndarray:
    """Return the matrix whose columns correspond to `FIXED_EFFECT_NAMES`."""
    return np.column_stack([np.ones(len(data)), data["x"], data["t"]])


def simulate_response(
    rng: Generator,
    data: pd.DataFrame,
    structure: Structure,
    truth: Parameters,
    family: str = "binomial",
    link: str = "logit",
) -> Case:
    """Return the case that adds to `data` a response `y` drawn from the model at `truth`."""
    fixed_matrix = build_fixed_matrix(data)
    eta = fixed_matrix @ truth.fixed_effects
    for factor, covariance in truth.covariances.items():
        levels, effect_count = data[factor].to_numpy(), len(covariance)
        effects = rng.normal(size=(levels.max() + 1, effect_count))
        effects = effects @ np.linalg.cholesky(covariance).T
        eta += (effects[levels] * fixed_matrix[:, [0, 2][:effect_count]]).sum(axis=1)
    mean, shape = INVERSE_LINKS[link](eta), 1 / truth.dispersion
    match family:
        case "binomial":
            response = rng.binomial(1, mean)
        case "poisson":
            response = rng.poisson(mean)
        case "negative_binomial":
            response = rng.poisson(rng.gamma(shape, mean / shape))
        case "gamma":
            response = rng.gamma(shape, mean / shape)
        case _:
            response = rng.normal(mean, np.sqrt(truth.dispersion))
    return Case(data.assign(y=response), structure, family, link, truth)


def _build_truth(intercept: float, dispersion: float = 1.0, **sds: float) -> Parameters:
    covariances = {factor: np.array([[sd**2]]) for factor, sd in sds.items()}
    return Parameters(np.array([intercept, 0.5, -0.4]), covariances, dispersion)


def _build_clusters(rng: Generator, sizes: np.ndarray) -> pd.DataFrame:
    """Return rows with a normal covariate `x` and a binary cluster-level covariate `t`."""
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    return pd.DataFrame({"g": clusters, "x": rng.normal(size=len(clusters)), "t": clusters % 2})


def _simulate_intercepts(
    rng: Generator,
    *,
    cluster_counts: tuple[int, int],
    sizes: tuple[int, int],
    intercepts: tuple[float, float],
    sds: tuple[float, float],
    family: str = "binomial",
    link: str = "logit",
) -> Case:
    """Simulate one random intercept. Each pair is the inclusive range of a uniform draw."""
    cluster_count = rng.integers(*cluster_counts, endpoint=True)
    data = _build_clusters(rng, rng.integers(*sizes, size=cluster_count, endpoint=True))
    truth = _build_truth(rng.uniform(*intercepts), rng.uniform(0.3, 1.5), g=rng.uniform(*sds))
    return simulate_response(rng, data, "intercept", truth, family, link)


def _simulate_nested(rng: Generator, *, max_sd: float) -> Case:
    data = _build_clusters(rng, rng.integers(1, 4, size=rng.integers(60, 121)))
    data = data.assign(x=np.sign(data["x"]), h=data["g"] // rng.integers(3, 7))
    sds = rng.uniform(0.3, max_sd, size=2)
    truth = _build_truth(rng.uniform(-2.5, 0), g=sds[0], h=sds[1])
    return simulate_response(rng, data, "nested", truth)


def _simulate_slopes(rng: Generator) -> Case:
    times = np.linspace(-1, 1, rng.integers(4, 6))
    clusters = np.repeat(np.arange(rng.integers(40, 81)), len(times))
    data = pd.DataFrame({"g": clusters, "x": clusters % 2, "t": np.resize(times, len(clusters))})
    sds, correlation = rng.uniform([0.5, 0.3], [4, 2]), rng.uniform(-0.7, 0.7)
    covariance = np.outer(sds, sds) * [[1, correlation], [correlation, 1]]
    truth = Parameters(_build_truth(rng.uniform(-2, 0)).fixed_effects, {"g": covariance})
    return simulate_response(rng, data, "slope", truth)


def _simulate_crossed(
    rng: Generator, *, shape: tuple[int, int, int], max_sds: tuple[float, float]
) -> Case:
    """Simulate `shape` = (blocks, levels of g per block, levels of h per block)."""
    block, g_index, h_index = np.indices(shape).reshape(3, -1)
    g, h = block * shape[1] + g_index, block * shape[2] + h_index
    data = pd.DataFrame({"block": block, "g": g, "h": h, "x": g % 2, "t": (g + h_index) % 2})
    sds = rng.uniform(0.3, max_sds)
    truth = _build_truth(rng.uniform(-2, 0), g=sds[0], h=sds[1])
    return simulate_response(rng, data, "crossed", truth)


def _simulate_person_periods(rng: Generator, *, structure: Structure) -> Case:
    """Simulate discrete-time survival: each person's rows end at the first event or censoring."""
    person_count = rng.integers(60, 101)
    data = _build_clusters(rng, rng.integers(3, 9, size=person_count))
    covariate, sds = rng.normal(size=person_count), {"g": rng.uniform(0.1, 1.5)}
    if structure == "nested":
        covariate, sds = np.sign(covariate), sds | {"h": rng.uniform(0.3, 1)}
    data = data.assign(
        x=covariate[data["g"]], t=-data.groupby("g").cumcount() / 4, h=data["g"] // 4
    )
    case = simulate_response(rng, data, structure, _build_truth(rng.uniform(-3.5, -2), **sds))
    is_at_risk = case.data.groupby("g")["y"].cumsum() == case.data["y"]
    data = case.data[is_at_risk].reset_index(drop=True)
    return Case(data, structure, case.family, case.link, case.truth)


def _simulate_unbalanced_gaussian(rng: Generator) -> Case:
    """Simulate a few large, similar groups and many tiny, variable ones: often two local optima."""
    large_sizes = np.full(rng.choice([2, 3, 6]), rng.choice([20, 100, 500]))
    sizes = np.r_[large_sizes, rng.integers(1, 3, size=rng.choice([20, 100, 400]))]
    truth = _build_truth(0, g=rng.uniform(0.4, 0.8))
    effects = np.sqrt(truth.covariances["g"].item()) * rng.normal(size=len(sizes))
    effects[: len(large_sizes)] *= rng.choice([0, 0.15])
    data = _build_clusters(rng, sizes)
    mean = build_fixed_matrix(data) @ truth.fixed_effects + effects[data["g"]]
    return Case(data.assign(y=rng.normal(mean)), "intercept", "gaussian", "identity", truth)


_simulate_small_clusters = partial(
    _simulate_intercepts, cluster_counts=(60, 120), sizes=(1, 3), intercepts=(-2, 0), sds=(0.3, 2.5)
)

DESIGNS: dict[str, Callable[[Generator], Case]] = {
    "pairs": partial(_simulate_small_clusters, sizes=(2, 2), sds=(0.5, 2)),
    "clusters_of_1_to_3": partial(_simulate_small_clusters, sds=(0.3, 6)),
    "rare_events": partial(
        _simulate_intercepts,
        cluster_counts=(40, 80),
        sizes=(3, 5),
        intercepts=(-4, -2.8),
        sds=(0.2, 1.5),
    ),
    "large_sd": partial(
        _simulate_small_clusters, cluster_counts=(40, 80), sizes=(4, 7), sds=(3, 6)
    ),
    "probit": partial(_simulate_small_clusters, link="probit"),
    "cloglog": partial(_simulate_small_clusters, link="cloglog"),
    "poisson": partial(_simulate_small_clusters, intercepts=(-4, -1), family="poisson", link="log"),
    "negative_binomial": partial(
        _simulate_small_clusters, sds=(0.3, 1.8), family="negative_binomial", link="log"
    ),
    "gamma": partial(_simulate_small_clusters, family="gamma", link="log"),
    "nested": partial(_simulate_nested, max_sd=2),
    "nested_large_sd": partial(_simulate_nested, max_sd=6),
    "slopes": _simulate_slopes,
    "crossed_blocks": partial(_simulate_crossed, shape=(15, 3, 3), max_sds=(3, 1.5)),
    "crossed_large_sd": partial(_simulate_crossed, shape=(20, 4, 2), max_sds=(6, 4)),
    "crossed_few_levels": partial(_simulate_crossed, shape=(1, 50, 3), max_sds=(6, 0.8)),
    "person_period": partial(_simulate_person_periods, structure="intercept"),
    "person_period_nested": partial(_simulate_person_periods, structure="nested"),
    "unbalanced_gaussian": _simulate_unbalanced_gaussian,
}


def simulate_case(design: str, seed: int) -> Case:
    """Return the data set that the key `design` of `DESIGNS` and `seed` determine."""
    return DESIGNS[design](np.random.default_rng([zlib.crc32(design.encode()), seed]))
