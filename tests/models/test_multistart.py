import itertools

import numpy as np
import pandas as pd
import pytest

from convlab import datasets
from convlab.models import variance_scan
from convlab.models.certificate import certify_minimum
from convlab.models.fitting import run_optimizer
from convlab.models.guard_starts import has_convex_deviance
from convlab.models.model import Model
from convlab.models.multistart import build_random_starts, find_distinct_minima, run_multistart
from convlab.models.newton import Newton
from convlab.optimizers.solver import SolverSettings, minimize
from experiments.local_optima import simulate_model
from tests.models.unbalanced import compute_dense_deviance, find_local_minimum, simulate_unbalanced

pytestmark = pytest.mark.filterwarnings("error")

INTERCEPT = "y ~ 1 + (1 | g)"


def count_guard_evaluations(monkeypatch, model):
    minimum = find_local_minimum(model)
    result, counts = minimize(model.likelihood, minimum), []
    evaluate = model.likelihood.evaluate_responses

    def evaluate_and_count(points, *arguments):
        counts.append(len(points.singular_values))
        return evaluate(points, *arguments)

    monkeypatch.setattr(model.likelihood, "evaluate_responses", evaluate_and_count)
    assert run_multistart(result, SolverSettings()) is result
    return sum(counts)


@pytest.mark.parametrize("max_seconds", [1.0, 0.0], ids=["grid", "approximation"])
@pytest.mark.parametrize("sizes", [(100, 100, 0.6), (3000, 4000, 0.2)], ids=["small", "large"])
def test_default_fit_reaches_certified_minimum(monkeypatch, sizes, max_seconds):
    monkeypatch.setattr(variance_scan, "_MAX_UNCONDITIONAL_SECONDS", max_seconds)
    monkeypatch.setattr(variance_scan, "_MAX_AFFORDABLE_SECONDS", max_seconds)
    higher_count = 0
    for seed in range(10):
        model = Model(INTERCEPT, simulate_unbalanced(seed, *sizes), reml=seed % 2 == 0)
        lower_bound = certify_minimum(find_local_minimum(model)).lower_bound
        for start in [0.0], [0.8]:
            higher_count += find_local_minimum(model, start).value[0] > lower_bound + 1e-3
            assert run_optimizer(model, Newton(), start).estimate.deviance < lower_bound + 1e-3
    assert higher_count >= 2


@pytest.mark.parametrize("formula", ["y ~ x + (1 | g) + (1 | h)", "y ~ x + (x || g)"])
def test_default_fit_with_two_variances_reaches_certified_minimum(formula):
    higher_count = 0
    for seed in range(6):
        model = Model(formula, simulate_unbalanced(seed, 100, 100, 0.6))
        lower_bound = certify_minimum(find_local_minimum(model)).lower_bound
        for start in [0.0, 0.0], [0.8, 0.8]:
            higher_count += find_local_minimum(model, start).value[0] > lower_bound + 1e-3
            assert run_optimizer(model, Newton(), start).estimate.deviance < lower_bound + 1e-3
    assert higher_count >= 1


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("Penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)"),
        ("sleepstudy", "Reaction ~ Days + (Days | Subject)"),
    ],
)
def test_guard_evaluates_nothing_in_balanced_design(monkeypatch, name, formula):
    assert count_guard_evaluations(monkeypatch, Model(formula, datasets.load(name))) == 0


def test_guard_evaluates_nothing_in_large_well_determined_design(monkeypatch):
    rng = np.random.default_rng(0)
    g = np.arange(30_000).repeat(rng.geometric(0.2, 30_000))
    data = pd.DataFrame({"g": g, "y": rng.normal(size=30_000)[g] + rng.normal(size=len(g))})
    assert count_guard_evaluations(monkeypatch, Model(INTERCEPT, data)) == 0


def test_distinct_minima_match_dense_grid():
    sds, counts = np.linspace(0, 1.6, 33), set()
    for seed in range(6):
        model = Model(INTERCEPT, simulate_unbalanced(seed, 60, 40, 0.7))
        grid = np.array([np.inf, *(compute_dense_deviance(model, [sd]) for sd in sds), np.inf])
        expected = np.sort(grid[1:-1][(grid[1:-1] < grid[:-2]) & (grid[1:-1] < grid[2:])])
        result = minimize(model.likelihood, find_local_minimum(model))
        minima = find_distinct_minima(result, SolverSettings())
        assert [each.evaluation.value[0] for each in minima] == pytest.approx(expected, abs=0.05)
        assert any(each is result for each in minima)
        counts.add(len(minima))
    assert counts == {1, 2}


def test_distinct_minima_of_generalized_model_are_confirmed_and_sorted():
    counts = set()
    for seed in range(6):
        data = simulate_unbalanced(seed, 100, 60, 1.5)
        model = Model("y > 0 ~ 1 + (1 | g)", data, family="binomial")
        result = minimize(model.likelihood, find_local_minimum(model))
        starts = build_random_starts(result.evaluation, 8)
        minima = find_distinct_minima(result, SolverSettings(), starts)
        values = [each.evaluation.value[0] for each in minima]
        assert all(higher - lower > 1e-6 for lower, higher in itertools.pairwise(values))
        assert all(each.is_converged[0] and each.hessian.is_exact[0] for each in minima)
        counts.add(len(minima))
    assert max(counts) > 1


@pytest.mark.parametrize("seed", [6, 44])
def test_default_fit_reaches_certified_rank_one_minimum(seed):
    rng = np.random.default_rng(seed)
    large_count, small_count = rng.integers(2, 5), int(rng.choice([40, 120, 400]))
    sizes = [300] * large_count + [rng.choice([1, 2])] * small_count
    groups = np.repeat(np.arange(len(sizes)), sizes)
    sd = rng.uniform(0.5, 1.3) * (40 / small_count) ** 0.25
    slopes = np.r_[rng.normal(size=large_count) * 0.02, rng.normal(size=small_count) * sd]
    x = rng.normal(size=len(groups))
    # These draws select the data sets that have two minima.
    rng.uniform(size=len(x)), rng.integers(0, 10, len(x)), rng.normal(size=len(x))
    y = slopes[groups] * x + rng.normal(size=len(x)) + rng.normal(size=len(sizes))[groups] / 2
    model = Model("y ~ x + (x | g)", pd.DataFrame({"g": groups, "x": x, "y": y}))
    local_minimum = find_local_minimum(model)
    lower_bound = certify_minimum(local_minimum).lower_bound
    assert local_minimum.value[0] > lower_bound + 1
    assert run_optimizer(model, Newton()).estimate.deviance < lower_bound + 1e-3


@pytest.mark.parametrize(
    ("formula", "is_convex"),
    [
        ("y ~ x + (x | g)", True),
        ("y ~ x * arm + (x | g)", True),
        ("y ~ x + arm + (1 | g)", True),
        ("y ~ x + arm + (x | g)", False),
        ("y ~ 1 + (x | g)", False),
        ("y ~ noise + (1 | g)", False),
        ("y ~ x + (x || g)", False),
    ],
)
def test_only_growth_curves_skip_the_guard(formula, is_convex):
    rng, g = np.random.default_rng(0), np.arange(24) // 4
    data = pd.DataFrame(
        {"g": g, "x": np.arange(24) % 4, "arm": g % 2, "noise": rng.normal(size=24)}
    )
    for _ in range(3):
        model = Model(formula, data.assign(y=rng.standard_t(2, 24)), reml=False)
        assert has_convex_deviance(model.likelihood) == is_convex
        if is_convex:
            result = minimize(model.likelihood, find_local_minimum(model))
            starts = build_random_starts(result.evaluation, 20)
            assert find_distinct_minima(result, SolverSettings(), starts) == [result]


@pytest.mark.parametrize(("seed", "min_decrease"), [(100472, 1.9), (101191, 2.3), (109240, 0.6)])
def test_guard_finds_singular_minimum_with_another_orientation(seed, min_decrease):
    model = simulate_model(seed, "gaussian")[1]
    plain, guarded = (run_optimizer(model, Newton(guard=each)).estimate for each in (False, True))
    assert guarded.deviance < plain.deviance - min_decrease
