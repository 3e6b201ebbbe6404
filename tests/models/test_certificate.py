import itertools
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

from convlab import datasets
from convlab.covariance.evaluation import SpectralParameters
from convlab.errors import ConvlabError
from convlab.models.certificate import (
    bounds,
    certify_minimum,
    choose_evaluation_budget,
    explain_missing_coverage,
    search,
    tangents,
)
from convlab.models.certificate.cells import CellGeometry, Cells
from convlab.models.certificate.points import PointCache
from convlab.models.model import Model
from convlab.optimizers.batch import concatenate_batches
from tests.models.unbalanced import compute_dense_deviance, find_local_minimum, simulate_unbalanced

pytestmark = pytest.mark.filterwarnings("error")

INTERCEPT, CROSSED = "y ~ 1 + (1 | g)", "y ~ x + (1 | g) + (1 | h)"
DIAGONAL, CORRELATED = "y ~ x + (x || g)", "y ~ x + (x | g)"
SLEEPSTUDY = "Reaction ~ Days + (Days | Subject)"


def simulate_rank_one():
    """Intercepts and slopes with a correlation of 1, and no other variation between groups."""
    rng, g = np.random.default_rng(0), np.arange(48) // 6
    x, noise = np.tile(np.linspace(-1, 1, 6), 8), np.tile(rng.normal(size=6), 8)
    return pd.DataFrame({"g": g, "x": x, "y": rng.normal(size=8)[g] * (1 + x) + noise})


def find_dense_minimum(model):
    """Polish the three lowest points of a grid in θ, using only the dense deviance."""
    sds = [0.0, 0.15, 0.5, 1.0, 2.5]
    axes = [sds if bound == 0 else [-1, -0.3, 0, 0.3, 1] for bound in model.likelihood.lower_bounds]

    def compute_deviance(theta):
        return compute_dense_deviance(model, theta)

    starts = sorted(itertools.product(*axes), key=compute_deviance)[:3]
    return min(minimize(compute_deviance, np.add(start, 0.01)).fun for start in starts)


def assert_matches_dense_minimum(model):
    certificate, expected = certify_minimum(find_local_minimum(model)), find_dense_minimum(model)
    assert certificate.is_closed
    assert expected - 2e-4 < certificate.lower_bound <= expected
    assert certificate.upper_bound == pytest.approx(expected, abs=1e-4)


def record_cells(monkeypatch, minimum):
    """Return every cell that the search bounds."""
    recorded = []

    def bound_and_record(*arguments):
        result = bounds.bound_cells(*arguments)
        recorded.append(result.cells)
        return result

    monkeypatch.setattr(search, "bound_cells", bound_and_record)
    certify_minimum(minimum)
    return concatenate_batches(recorded)


def compute_largest_violation(minimum, cells):
    """Return the most by which a cell's bound exceeds the deviance at sample points inside it."""
    rng, geometry, violations = np.random.default_rng(0), CellGeometry(minimum), []
    widths = np.where(np.isinf(cells.upper), 12.0, cells.upper - cells.lower)
    for _ in range(12):
        fractions = np.clip(rng.uniform(-0.5, 1.5, widths.shape), 0, 1)
        points = geometry.build_parameters(cells.lower + fractions * widths)
        violations.append((cells.bound - minimum.likelihood.evaluate(points).value).max())
    return max(violations)


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("formula", [INTERCEPT, CROSSED, DIAGONAL, CORRELATED])
def test_bound_matches_dense_minimum(formula, reml):
    assert_matches_dense_minimum(Model(formula, simulate_unbalanced(1, 15, 12), reml=reml))


@pytest.mark.parametrize("formula", ["y ~ 0 + (1 | g)", CROSSED + " + offset(x^2)", CORRELATED])
def test_bound_with_weights_and_frequencies(formula):
    data, rng = simulate_unbalanced(2, 8, 10), np.random.default_rng(0)
    data = data.assign(w=10 ** rng.uniform(-1, 1, len(data)), f=rng.integers(1, 3, len(data)))
    assert_matches_dense_minimum(Model(formula, data, weights="w", frequencies="f"))


def test_best_is_returned_only_for_higher_local_minimum():
    improved_count = 0
    for seed, start in itertools.product(range(12), [0.0, 1.0]):
        model = Model(INTERCEPT, simulate_unbalanced(seed, 60, 40, 0.7))
        minimum = find_local_minimum(model, [start])
        certificate = certify_minimum(minimum)
        expected = min(compute_dense_deviance(model, [sd]) for sd in np.linspace(0, 1.5, 16))
        assert certificate.is_closed and certificate.lower_bound <= expected
        if minimum.value[0] > expected + 1e-3:
            improved_count += 1
            assert certificate.best.is_converged[0]
            assert certificate.best.evaluation.value[0] == certificate.upper_bound < expected + 1e-6
            assert certify_minimum(certificate.best.evaluation).best is None
    assert improved_count >= 2


@pytest.mark.parametrize("formula", [INTERCEPT, CROSSED, CORRELATED])
def test_bound_is_valid_for_any_budget(formula):
    minimum = find_local_minimum(Model(formula, simulate_unbalanced(3)))
    global_minimum = certify_minimum(minimum).upper_bound
    for budget in 0, 4, 10, 60, 150:
        certificate = certify_minimum(minimum, budget)
        assert certificate.evaluation_count <= budget
        assert certificate.lower_bound <= global_minimum
        assert math.isfinite(certificate.lower_bound) == (budget > 0)
        assert certificate.is_closed or f"budget of {budget} " in certificate.failure_reason
        assert budget > 10 or not certificate.is_closed


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize(
    "formula", [INTERCEPT, CROSSED, DIAGONAL, CORRELATED, CORRELATED + " + (1 | h)"]
)
def test_every_cell_bound_holds_inside_its_cell(monkeypatch, formula, reml):
    minimum = find_local_minimum(Model(formula, simulate_unbalanced(4, 15, 12), reml=reml))
    cells = record_cells(monkeypatch, minimum)
    assert np.isinf(cells.upper).any()
    assert -1e-3 < compute_largest_violation(minimum, cells) <= 0


def test_cell_bounds_hold_at_singular_optimum(monkeypatch):
    minimum = find_local_minimum(Model(CORRELATED, simulate_rank_one()))
    assert minimum.point.singular_values[0, 1] < 1e-6 < minimum.point.singular_values[0, 0]
    cells = record_cells(monkeypatch, minimum)
    assert -1e-3 < compute_largest_violation(minimum, cells) <= 0


def test_arc_bounds_hold_only_with_apex(monkeypatch):
    """The response is orthogonal to Z, so no error of the tangent can mask one in the geometry."""
    g, t = np.divmod(np.arange(24), 3)
    data = pd.DataFrame({"g": g, "x": g**2 / 10 + t, "y": np.array([1.0, -2.0, 1.0])[t]})
    minimum = find_local_minimum(Model(CORRELATED, data, reml=False))
    geometry = CellGeometry(minimum)
    lower = np.array([[0.0, 1.0, angle] for angle in np.linspace(0, np.pi, 40)])
    arcs = Cells(lower, np.add(lower, [0.0, 0.0, 0.4]), np.full(40, -np.inf))

    def compute_violation():
        cache = PointCache(minimum, geometry)
        indices = cache.look_up(geometry.list_points(arcs), np.inf)
        cells = bounds.bound_cells(arcs, indices, cache).cells
        return compute_largest_violation(minimum, cells)

    assert -1e-3 < compute_violation() <= 0
    monkeypatch.setattr(bounds, "_bound_apexes", lambda _, points, *__: np.full(points.shape, 1e9))
    assert compute_violation() > 1e-3


def test_bounds_fail_without_orthogonal_tail_tangent(monkeypatch):
    minimum = find_local_minimum(Model("Yield ~ 1 + (1 | Batch)", datasets.load("Dyestuff")))

    def truncate_variances(_, points):
        truncated = points._replace(singular_values=np.minimum(points.singular_values, 0.3))
        evaluation = minimum.likelihood.evaluate(truncated)
        return tangents.compute_tangents(evaluation, tangents.sum_residual_products(evaluation))

    monkeypatch.setattr(tangents.LimitTangentSolver, "compute_tangents", truncate_variances)
    assert compute_largest_violation(minimum, record_cells(monkeypatch, minimum)) > 0


@pytest.mark.parametrize("radius", [0.01, 0.5, 0.95])
def test_apex_increase_bounds_dense_log_determinant(radius):
    along, across = np.random.default_rng(0).normal(size=(2, 12, 3)) * [[[0.3]], [[1.0]]]
    mu = np.linalg.norm(np.hstack([along, across]), 2) ** 2
    delta, derivatives = radius / mu, np.array([(along**2).sum(), (across**2).sum()])
    expected = np.linalg.slogdet(np.eye(12) + delta * (along @ along.T - across @ across.T))[1]
    first_order = delta * (derivatives[0] - derivatives[1])
    assert bounds.bound_apex_increase(delta, mu, derivatives) <= expected < first_order
    assert bounds.bound_apex_increase(2 / mu, mu, derivatives) == -np.inf


@pytest.mark.parametrize("declared_error", [0.01, 0.0])
def test_bound_allows_for_declared_rounding_error(monkeypatch, declared_error):
    minimum = find_local_minimum(Model(INTERCEPT, simulate_unbalanced(0)))
    expected, evaluate = certify_minimum(minimum).upper_bound, minimum.likelihood.evaluate_responses

    def evaluate_with_bias(*arguments):
        exact = evaluate(*arguments)
        error = exact.value_error + declared_error
        return replace(exact, value=exact.value + 0.01, value_error=error)

    monkeypatch.setattr(minimum.likelihood, "evaluate_responses", evaluate_with_bias)
    certificate = certify_minimum(minimum.likelihood.evaluate(minimum.point))
    assert (certificate.lower_bound <= expected) == (declared_error > 0)
    assert certificate.is_closed or "rounding error" in certificate.failure_reason


def test_limit_tangent_equals_least_squares_residual():
    data = simulate_unbalanced(5)
    likelihood = Model(CROSSED, data).likelihood
    sds = np.array([[np.inf, np.inf], [np.inf, 1e-30], [1e-30, np.inf]])
    points = SpectralParameters(np.tile(np.eye(2), (3, 1, 1)), sds, np.empty((3, 0)))
    values = tangents.LimitTangentSolver(likelihood, 0).compute_tangents(points).value
    for value, factors in zip(values, ["gh", "g", "h"], strict=True):
        columns = np.column_stack([data.x, *(pd.get_dummies(data[name]) for name in factors)])
        residual = data.y - columns @ np.linalg.lstsq(columns, data.y)[0]
        assert value == pytest.approx(likelihood.df * np.log(residual @ residual), abs=1e-7)


def test_gap_closes_with_very_different_level_counts():
    rng, (g, h) = np.random.default_rng(0), np.divmod(np.arange(900), 3)
    y = rng.normal(size=300)[g] + rng.normal(size=3)[h] + rng.normal(size=900)
    model = Model("y ~ 1 + (1 | g) + (1 | h)", pd.DataFrame({"g": g, "h": h, "y": y}))
    assert certify_minimum(find_local_minimum(model)).is_closed


@pytest.mark.parametrize("spacing", [1e-4, 1e-6, 1e-7, 0.0])
def test_gap_closes_with_nearly_dependent_columns(spacing):
    data = simulate_unbalanced(0)
    pairs = np.flatnonzero(data.g.duplicated() & (data.g > 1))[:3]
    data.loc[pairs, "x"] = data.x.to_numpy()[pairs - 1] + spacing * np.arange(1, 4)
    assert certify_minimum(find_local_minimum(Model(DIAGONAL, data))).is_closed


def test_gap_closes_with_long_sums_of_repeated_values():
    data = datasets.load("Penicillin").sample(200_000, replace=True, random_state=0)
    model = Model("diameter ~ 1 + (1 | plate) + (1 | sample)", data.sort_index())
    assert certify_minimum(find_local_minimum(model)).is_closed


def test_gap_closes_at_huge_variance_ratio():
    data = simulate_unbalanced(0, small_sd=1e4)
    minimum = find_local_minimum(model := Model(INTERCEPT, data))
    certificate = certify_minimum(minimum)
    theta = model.likelihood.convert_to_parameters(minimum.point)[0]
    assert certificate.is_closed and theta[0] > 1e3
    assert certificate.lower_bound <= compute_dense_deviance(model, theta)


@pytest.mark.parametrize("other_term", ["", " + (1 | g)"])
def test_reml_bound_where_fixed_effects_span_term(other_term):
    """The criterion does not depend on that variance, and neither does the tangent."""
    model = Model("y ~ factor(h) + (1 | h)" + other_term, simulate_unbalanced(0, 15, 12))
    assert_matches_dense_minimum(model)


def test_nothing_is_proven_where_effects_reproduce_response():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(24) // 2, "x": rng.normal(size=24)})
    model = Model(DIAGONAL, data.assign(y=rng.normal(size=24)))
    certificate = certify_minimum(find_local_minimum(model))
    assert certificate.lower_bound == -np.inf and not certificate.is_closed
    assert "reproduce the response" in certificate.failure_reason


def test_certificate_uses_response_of_evaluation():
    data, other = simulate_unbalanced(0), simulate_unbalanced(0, small_sd=3.0)
    model, expected = Model(INTERCEPT, data), find_local_minimum(Model(INTERCEPT, other))
    likelihood = model.likelihood.replace_design(model.design, np.stack([data.y, other.y]))
    certificate = certify_minimum(likelihood.evaluate_responses(expected.point, np.array([1])))
    assert certificate.lower_bound == pytest.approx(expected.value[0], abs=2e-4)


@pytest.mark.parametrize(
    ("name", "formula", "max_evaluations"),
    [
        ("Dyestuff", "Yield ~ Batch + (1 | Batch)", 5),
        ("Dyestuff2", "Yield ~ 1 + (1 | Batch)", 50),
        ("Penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)", 600),
        ("Pastes", "strength ~ 1 + (1 | batch/cask)", 600),
        ("sleepstudy", "Reaction ~ Days + (Days || Subject) + (1 | Days)", 2000),
        ("sleepstudy", SLEEPSTUDY, 8000),
    ],
)
def test_evaluation_count_on_reference_data(name, formula, max_evaluations):
    minimum = find_local_minimum(Model(formula, datasets.load(name)))
    certificate = certify_minimum(minimum)
    assert certificate.is_closed and certificate.best is None
    assert certificate.evaluation_count <= max_evaluations < choose_evaluation_budget(minimum)


def test_default_budget_falls_with_model_size():
    small, large = (
        choose_evaluation_budget(find_local_minimum(Model(INTERCEPT, data)))
        for data in (simulate_unbalanced(0), simulate_unbalanced(0, small_count=20_000))
    )
    assert 100 < large < small / 10


@pytest.mark.parametrize(
    ("formula", "family", "expected"),
    [
        ("y > 0 ~ 1 + (1 | g)", "binomial", "only Gaussian"),
        ("y ~ (x + I(x^2) | h)", "gaussian", "'h' has a 3×3"),
        ("y ~ (x | g) + (x | h)", "gaussian", "6 covariance parameters"),
    ],
)
def test_uncovered_model_is_refused_with_reason(formula, family, expected):
    likelihood = Model(formula, simulate_unbalanced(0), family=family).likelihood
    assert expected in explain_missing_coverage(likelihood)
    with pytest.raises(ConvlabError, match=expected):
        certify_minimum(likelihood.evaluate(likelihood.build_default_start()))


def test_residual_covariance_is_named_as_reason():
    model = Model("y ~ x + (1 | g)", simulate_unbalanced(0), residual="diag(h)")
    assert explain_missing_coverage(model.likelihood).endswith("a residual covariance")
