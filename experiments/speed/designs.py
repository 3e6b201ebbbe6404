"""The benchmark's cases: classic data sets, and designs drawn afresh from a seed."""

import subprocess
from collections.abc import Callable
from functools import partial
from io import StringIO

import numpy as np
import pandas as pd

import convlab
from convlab.study.fitters.r_session import build_r_environment
from experiments.speed.job import Case


def load_bundled_case(name: str, rng: np.random.Generator) -> Case:
    """Load the bundled data set `name`, with a binomial response in the form that glmm accepts."""
    description, data = convlab.datasets.describe(name), convlab.datasets.load(name)
    if name == "cbpp":
        data["healthy"] = data["size"] - data["incidence"]
    if name == "VerbAgg":
        data["r2"] = data["r2"].cat.codes.astype(float)
    return Case(
        description.formula.replace("size - incidence", "healthy"), data, description.family
    )


def load_insteval(rng: np.random.Generator) -> Case:
    """Load the ETH Zurich lecture ratings from the installed lme4."""
    command = ["Rscript", "-e", "write.csv(lme4::InstEval, row.names = FALSE)"]
    text = subprocess.check_output(command, text=True, env=build_r_environment())
    dtypes = dict.fromkeys(["s", "d", "dept", "service"], "category") | {"y": float}
    data = pd.read_csv(StringIO(text), usecols=list(dtypes), dtype=dtypes)
    return Case("y ~ service + (1 | s) + (1 | d) + (1 | dept)", data)


def add_simulated_responses(case: Case, draw_count: int, rng: np.random.Generator) -> Case:
    """Return `case` with responses simulated from its fit, in the columns draw0, draw1, …"""
    fit = convlab.fit(case.formula, case.data, quadrature=1, **case.options)
    samples = fit.simulate(draw_count, seed=int(rng.integers(2**31))).astype(float)
    samples.columns = [f"draw{index}" for index in range(draw_count)]
    return Case(case.formula, case.data.join(samples), case.family)


def resample_penicillin(row_count: int, rng: np.random.Generator) -> Case:
    case = load_bundled_case("Penicillin", rng)
    samples = case.data.iloc[rng.integers(len(case.data), size=row_count)]
    return Case(case.formula, samples.reset_index(drop=True))


def simulate_case(
    rng: np.random.Generator,
    groups: dict[str, np.ndarray],
    *,
    slopes: int = 0,
    fixed: int = 1,
    family: str = "gaussian",
    covariates: np.ndarray | None = None,
) -> Case:
    """Simulate a random intercept and `slopes` correlated slopes for each factor in `groups`."""
    row_count = len(next(iter(groups.values())))
    x = rng.normal(size=(max(fixed, slopes), row_count)) if covariates is None else covariates
    names = [f"x{i + 1}" for i in range(len(x))]
    eta = 0.5 + rng.normal(0, 0.4 / len(x) ** 0.5, len(x)) @ x
    for codes in groups.values():
        factor = np.diag(rng.uniform(0.25, 0.6, slopes + 1))
        factor += np.tril(rng.normal(0, 0.1, factor.shape), -1)
        effects = factor @ rng.normal(size=(slopes + 1, codes.max() + 1))
        eta += effects[0, codes]
        for column, effect in zip(x, effects[1:], strict=False):
            eta += column * effect[codes]
    samplers = {
        "gaussian": lambda: rng.normal(eta, 0.7),
        "binomial": lambda: rng.binomial(1, 1 / (1 + np.exp(-eta))),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "negative_binomial": lambda: rng.poisson(rng.gamma(3, np.exp(eta) / 3)),
        "gamma": lambda: rng.gamma(5, np.exp(eta) / 5),
    }
    columns = {"y": samplers[family]().astype(float), **dict(zip(names, x, strict=True))}
    columns |= {name: pd.Categorical(codes) for name, codes in groups.items()}
    random = [f"({' + '.join(['1', *names[:slopes]])} | {name})" for name in groups]
    return Case(f"y ~ {' + '.join(names + random)}", pd.DataFrame(columns), family)


def simulate_grouped(
    group_count: int, group_size: int, rng: np.random.Generator, **options: object
) -> Case:
    return simulate_case(rng, {"id": np.repeat(np.arange(group_count), group_size)}, **options)


def simulate_shuffled(kind: str, rng: np.random.Generator) -> Case:
    """Simulate 30,000 groups of 10 in random order, with "category", "integer" or "text" labels."""
    case = simulate_grouped(30_000, 10, rng, slopes=1)
    data = case.data.iloc[rng.permutation(len(case.data))].reset_index(drop=True)
    if kind != "category":
        data["id"] = 1_000_003 * data["id"].astype(int) % 99_999_989
    if kind == "text":
        data["id"] = "P" + data["id"].astype(str)
    return Case(case.formula, data)


def simulate_nested(sizes: tuple[int, ...], rng: np.random.Generator) -> Case:
    """Simulate nested factors. `sizes` runs from the outermost group count to rows per group."""
    rows = np.arange(np.prod(sizes))
    return simulate_case(rng, {f"g{i}": rows // np.prod(sizes[i:]) for i in range(1, len(sizes))})


def simulate_crossed(
    row_count: int, levels: tuple[int, ...], rng: np.random.Generator, **options: object
) -> Case:
    codes = [rng.permutation(np.arange(row_count) % count) for count in levels]
    return simulate_case(
        rng, {f"g{i + 1}": factor_codes for i, factor_codes in enumerate(codes)}, **options
    )


def simulate_unbalanced(
    make_case: Callable[[np.random.Generator], Case], rng: np.random.Generator
) -> Case:
    """Subsample the result of `make_case`, keeping 20% to 100% of each level's rows."""
    case = make_case(rng)
    retention_probability = np.ones(len(case.data))
    for _, labels in case.data.select_dtypes("category").items():
        retention_probability *= rng.uniform(0.2, 1, len(labels.cat.categories))[labels.cat.codes]
    return select_rows(case, rng.random(len(retention_probability)) < retention_probability)


def select_rows(case: Case, rows: np.ndarray | slice) -> Case:
    data = case.data[rows].reset_index(drop=True)
    for name, labels in data.select_dtypes("category").items():
        data[name] = labels.cat.remove_unused_categories()
    return Case(case.formula, data, case.family)


def simulate_maximal(subjects: int, items: int, rng: np.random.Generator) -> Case:
    """Simulate a 2×2 Latin square with all random slopes, for subjects and for items."""
    subject, item = np.divmod(np.arange(subjects * items), items)
    a, b = (subject + item) % 2 - 0.5, (subject + item) // 2 % 2 - 0.5
    groups = {"subject": subject, "item": item}
    return simulate_case(rng, groups, slopes=3, covariates=np.array([a, b, a * b]))


def simulate_schools(school_count: int, rng: np.random.Generator) -> Case:
    """Simulate 3 years of schools with 200 students and 20 teachers; 5% of students transfer."""
    student = np.repeat(np.arange(200 * school_count), 3)
    school_offset = (rng.random(200 * school_count) < 0.05) * rng.choice(
        [-2, -1, 1, 2], 200 * school_count
    )
    school = (
        student // 200 + school_offset[student] * (np.arange(len(student)) % 3 == 2)
    ) % school_count
    teacher = 20 * school + rng.integers(20, size=len(student))
    return simulate_case(rng, {"student": student, "teacher": teacher})


CASES: dict[str, Callable[[np.random.Generator], Case]] = {
    **{name: partial(load_bundled_case, name) for name in ("sleepstudy", "Penicillin", "cbpp")},
    **{name: partial(load_bundled_case, name) for name in ("VerbAgg", "grouseticks")},
    "InstEval": load_insteval,
    "Penicillin, 10^6 rows": partial(resample_penicillin, 10**6),
    "tall: 50 groups × 40,000": partial(simulate_grouped, 50, 40_000, slopes=1, fixed=3),
    "100,000 groups × 5, intercept": partial(simulate_grouped, 100_000, 5),
    "50,000 groups × 10, 2 coefficients": partial(simulate_grouped, 50_000, 10, slopes=1),
    "10,000 groups × 12, 3 coefficients": partial(simulate_grouped, 10_000, 12, slopes=2),
    "5,000 groups × 16, 4 coefficients": partial(simulate_grouped, 5_000, 16, slopes=3),
    "2,000 groups × 24, 6 coefficients": partial(simulate_grouped, 2_000, 24, slopes=5),
    "nested 2,000 × 10 × 15": partial(simulate_nested, (2_000, 10, 15)),
    "nested 200 × 10 × 10 × 10": partial(simulate_nested, (200, 10, 10, 10)),
    "nested 50 × 8 × 8 × 8 × 8": partial(simulate_nested, (50, 8, 8, 8, 8)),
    "dense crossing 1,000 × 200": partial(simulate_crossed, 200_000, (1_000, 200)),
    "random crossing 5,000 × 1,000": partial(simulate_crossed, 50_000, (5_000, 1_000)),
    "200,000 students × 20,000 teachers": partial(simulate_schools, 1_000),
    "maximal 56 × 32": partial(simulate_maximal, 56, 32),
    "unequal groups, 3 coefficients": partial(
        simulate_unbalanced, partial(simulate_grouped, 10_000, 20, slopes=2)
    ),
    "unequal nested 2,000 × 10": partial(
        simulate_unbalanced, partial(simulate_nested, (2_000, 10, 40))
    ),
    "unequal dense crossing 1,000 × 200": partial(
        simulate_unbalanced, partial(simulate_crossed, 550_000, (1_000, 200))
    ),
    "unequal random crossing": partial(
        simulate_unbalanced, partial(simulate_crossed, 140_000, (5_000, 1_000))
    ),
    "60 fixed effects, 5,000 groups": partial(simulate_grouped, 5_000, 20, fixed=60),
    **{
        f"shuffled, {kind} labels": partial(simulate_shuffled, kind)
        for kind in ("category", "integer", "text")
    },
    **{
        f"{family}, 10,000 groups × 10": partial(simulate_grouped, 10_000, 10, family=family)
        for family in ("poisson", "binomial", "negative_binomial", "gamma")
    },
    "binomial, 1,000 groups × 30, slope": partial(
        simulate_grouped, 1_000, 30, slopes=1, family="binomial"
    ),
    "poisson, 50 fixed effects": partial(simulate_grouped, 500, 40, fixed=50, family="poisson"),
}
