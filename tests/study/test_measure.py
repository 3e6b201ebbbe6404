import shutil
from dataclasses import replace
from functools import reduce
from operator import add

import numba
import numpy as np
import pandas as pd
import pytest

import convlab
from convlab.convergence.rules import compute_relative_error
from convlab.models.deviance_function import DevianceFunction
from convlab.optimizers import Outcome
from convlab.study.arithmetic import SequentialDeviance, sum_sequentially
from convlab.study.fitters import Lme4
from convlab.study.measure import COMPILATION_TIMEOUT, FitRunner
from convlab.study.plan import Treatment
from convlab.study.plugins import OptimizerSpecification
from tests.study.helpers import build_example_model, build_plan, drop_timings, run_fits

CBPP = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
TICKS = "TICKS ~ YEAR + offset(log(HEIGHT / 400)) + (1 | BROOD)"
CASES = [
    ("sleepstudy", {"formula": "Reaction ~ Days + (Days | Subject)"}),
    ("sleepstudy", {"formula": "Reaction ~ offset(9 * Days) + (Days || Subject)", "reml": False}),
    (
        "cake",
        {"formula": "angle ~ recipe + (1 | replicate) + (1 | temperature)", "weights": "angle"},
    ),
    ("cbpp", {"formula": CBPP, "family": "binomial"}),
    ("cbpp", {"formula": CBPP, "family": "binomial", "quadrature": 5}),
    ("grouseticks", {"formula": TICKS, "family": "poisson"}),
    ("grouseticks", {"formula": TICKS, "family": "negative_binomial"}),
    ("cake", {"formula": "angle ~ recipe + (1 | replicate)", "family": "gamma", "link": "log"}),
]


def build_case_plan(table, model, **changes):
    return build_plan(
        {"data": {"source": "resample", "table": table}, "models": [model], **changes}
    )


def test_sequential_sum_rounds_after_each_addition():
    rng = np.random.default_rng(0)
    terms, order = rng.random(144), rng.integers(144, size=20_000).astype(np.uint8)
    assert (
        sum_sequentially(terms, order) == reduce(add, terms[order].tolist()) != terms[order].sum()
    )


@pytest.mark.parametrize(("table", "settings"), CASES)
def test_arithmetics_differ_only_by_rounding(table, settings):
    plan = build_case_plan(table, settings)
    sample = plan.draw_sample(500, 1)
    model = sample.build_model(plan.models[0])
    start = model.likelihood.build_conventional_start()
    sequential = SequentialDeviance(model, sample.compute_row_order(model))
    assert sequential(start) == pytest.approx(DevianceFunction(model.likelihood)(start), abs=1e-8)


def test_published_effect_occurs_only_under_sequential_arithmetic():
    plan = build_plan({"optimizers": ["bobyqa"], "arithmetics": ["stable", "sequential"]})
    small_fits, large_fits = (
        run_fits(plan, size).set_index("arithmetic") for size in (1000, 10**6)
    )
    np.testing.assert_allclose(small_fits["min_eig_fd"], small_fits["min_eig_exact"], rtol=0.01)
    np.testing.assert_allclose(large_fits["min_eig_exact"], 1.29, atol=0.01)
    assert np.ptp(large_fits["deviance"] - large_fits["gap"]) < 1e-7  # one data set, so one optimum
    assert abs(large_fits["min_eig_fd"]["sequential"] - 1.29) > 2
    assert large_fits["min_eig_fd"]["stable"] == pytest.approx(1.29, rel=0.1)
    assert large_fits["deviance_noise"]["sequential"] > 50 * large_fits["deviance_noise"]["stable"]


def test_billion_rows_are_fitted_as_frequencies():
    fit = run_fits(build_plan({"optimizers": ["newton"]}), 10**9).iloc[0]
    assert (fit["rows"], fit["status"]) == (10**9, "converged")
    assert fit["min_eig_exact"] == pytest.approx(1.29, abs=0.01)


def test_fit_is_independent_of_previous_fits():
    plan = build_case_plan(
        *CASES[3], arithmetics=["stable", "sequential"], optimizers=["lbfgsb", "nlminb"]
    )
    all_fits = drop_timings(run_fits(plan, 100))
    pd.testing.assert_frame_equal(
        drop_timings(run_fits(plan, 100, [3, 1])),
        drop_timings(all_fits.loc[[3, 1]]),
        check_exact=True,
    )


def test_rows_record_optimizer_exception_and_final_point():
    def return_boundary_point(problem):
        return Outcome(np.array([0.0, 3.0]), True, "fine")

    def raise_zero_division(problem):
        raise ZeroDivisionError("oops")

    fits = run_fits(build_plan({"optimizers": [raise_zero_division, return_boundary_point]}), 300)
    assert fits.loc[0, ["outcome", "error"]].tolist() == ["error", "ZeroDivisionError: oops"]
    fit = fits.iloc[1]
    assert (fit["status"], fit["relative_error"]) == ("not_converged", 1.0)
    assert fit["claims_success"] and fit["singular"] and not fit["flagged_lme4"]


def test_compilation_suspends_timeout_and_repeats_timing():
    def increment(x):
        return x + 1

    increment.__module__ = "convlab.somewhere"
    kernel, timeouts, calls = numba.njit(increment), [], []

    def call_uncompiled_kernel(problem):
        calls.append(len(kernel.signatures))
        return Outcome(np.array([kernel(0.5), 3.0]))

    plan = build_plan({"optimizers": [call_uncompiled_kernel], "time_limit": 2})
    assert run_fits(plan, 100, runner=FitRunner(plan, timeouts.append))["outcome"][0] == "ok"
    assert calls == [0, 1]
    assert timeouts[0] == COMPILATION_TIMEOUT and timeouts[-2:] == [2, 2]


def test_relative_error_is_absolute_at_zero_optimum():
    assert compute_relative_error(np.array([0.003, 2.0]), np.array([0.0, 2.0])) == 0.003
    assert compute_relative_error(np.array([0.003, -3.0]), np.array([0.0, -2.0])) == 0.5


@pytest.fixture(scope="module")
def runner():
    """One R process for all these tests."""
    if not shutil.which("Rscript"):
        pytest.skip("no Rscript")
    runner = FitRunner(build_plan({}))
    with runner.sessions:
        yield runner


@pytest.mark.parametrize(("table", "settings"), [CASES[i] for i in (0, 1, 2, 3, 4, 5)])
def test_lme4_fits_same_model_and_data(table, settings, runner):
    plan = build_case_plan(table, settings)
    configurations = [Lme4("bobyqa"), Lme4("bobyqa", {"maxfun": 12})]
    treatments = [
        Treatment(plan.models[0], "lme4", OptimizerSpecification("", configuration))
        for configuration in configurations
    ]
    fits = run_fits(replace(plan, treatments=treatments), 500, runner=runner)
    assert fits["outcome"].tolist() == ["ok", "ok"], fits["error"]
    assert fits["distance"][0] < 0.1 and fits["distance"][0] < fits["distance"][1]
    assert fits["min_eig_richardson"][0] == pytest.approx(fits["min_eig_exact"][0], rel=0.05)
    assert pd.isna(fits["engine_warning"][0]) and "maximum number" in fits["engine_warning"][1]


def test_missing_lme4_evaluation_count_is_not_text(runner):
    plan = build_plan({})
    treatments = [Treatment(plan.models[0], "lme4", OptimizerSpecification("", Lme4("nlminbwrap")))]
    fit = run_fits(replace(plan, treatments=treatments), 200, runner=runner).iloc[0]
    assert fit["outcome"] == "ok" and not isinstance(fit["evaluations"], str)


def test_misspelled_lme4_control_is_rejected(runner):
    with pytest.raises(convlab.ConvlabError, match=r"calc\.drivs"):
        Lme4(control={"calc.drivs": True}).check_model(build_example_model(), runner.sessions)
