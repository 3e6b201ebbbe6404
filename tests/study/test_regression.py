"""Suites catch broken optimizers, and tell them from rounding error."""

import shutil
import warnings
import zlib
from itertools import count

import numpy as np
import pytest
from scipy.stats import binom, fisher_exact

from convlab import ConvlabError, study
from convlab.optimizers import Nlminb, Outcome
from convlab.study.regression import Frequency
from convlab.study.suite import RUN_COUNT
from convlab.study.suite_run import BASELINE_BATCH_COUNT, MAX_BATCH_COUNT

SUITE = """
optimizers = [{optimizers}]
starts = 0
{settings}
[cases.case]
data = "Dyestuff"
formula = "Yield ~ 1 + (1 | Batch)"
"""
MINIMIZE = Nlminb().minimize


def write_suite(directory, optimizers='"nlminb"', settings=""):
    path = directory / "suite.toml"
    path.write_text(SUITE.format(optimizers=optimizers, settings=settings))
    return path


def run_with_optimizer(path, minimize, update=False):
    with pytest.MonkeyPatch.context() as patch:
        # The instance that `MINIMIZE` is bound to keeps the original method.
        patch.setattr(Nlminb, "minimize", lambda _, problem: minimize(problem))
        return study.run_suite(path, update=update)


def draw_from_rounding(problem):
    """Return a number in [0, 1) that depends only on the last bits of the deviance."""
    deviances = np.array([problem.objective(problem.start + k) for k in range(1, 4)])
    return zlib.crc32(deviances.tobytes()) / 2**32


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    path = write_suite(tmp_path_factory.mktemp("faults"))
    study.run_suite(path, update=True)
    return path


def waste_gradients(problem):
    for _ in range(20):
        problem.gradient(problem.start)
    return MINIMIZE(problem)


def evaluate_outside_bounds(problem):
    problem.objective(-problem.start)
    return MINIMIZE(problem)


def differentiate_outside_bounds(problem):
    problem.gradient(-problem.start)
    return MINIMIZE(problem)


def emit_warning(problem):
    warnings.warn("line search failed", stacklevel=1)
    return MINIMIZE(problem)


def fail_periodically(period, fail):
    calls = count(1)
    return lambda problem: MINIMIZE(problem) if next(calls) % period else fail(problem)


def return_start_for_half_of_inputs(problem):
    return Outcome(problem.start) if draw_from_rounding(problem) < 0.5 else MINIMIZE(problem)


@pytest.mark.parametrize(
    ("minimize", "quantity"),
    [
        (lambda problem: Outcome(-MINIMIZE(problem).x), "result_outside_bounds"),
        (evaluate_outside_bounds, "trial_outside_bounds"),
        (differentiate_outside_bounds, "trial_outside_bounds"),
        (emit_warning, "warning"),
        (lambda problem: Outcome(MINIMIZE(problem).x, False), "reported_failure"),
        (waste_gradients, "gradients"),
        (fail_periodically(2, lambda problem: Outcome(problem.start)), "result"),
        (fail_periodically(9, lambda problem: Outcome(problem.start)), "result"),
        (fail_periodically(7, lambda problem: 1 / 0), "error"),
        (fail_periodically(5, waste_gradients), "gradients"),
        (return_start_for_half_of_inputs, "result"),
    ],
)
def test_fault_is_a_regression(suite, minimize, quantity):
    regressions = run_with_optimizer(suite, minimize).regressions
    assert [each.subject for each in regressions] == [("optimizer", "nlminb", quantity)]


def test_rare_reproducible_symptom_is_a_note(suite):
    first_draws = []

    def fail_on_first_input(problem):
        first_draws.append(draw_from_rounding(problem))
        return Outcome(MINIMIZE(problem).x, first_draws[-1] != first_draws[0])

    result = run_with_optimizer(suite, fail_on_first_input)
    assert result.ok
    assert "which rounding can explain" in str(result)


def test_symptom_that_depends_on_rounding_is_compared_by_frequency(tmp_path):
    def report_failure_below(limit, offset=0.0):
        return lambda problem: Outcome(
            MINIMIZE(problem).x, (draw_from_rounding(problem) + offset) % 1 >= limit
        )

    path = write_suite(tmp_path)
    run_with_optimizer(path, report_failure_below(0.3), update=True)
    assert run_with_optimizer(path, report_failure_below(0.3, offset=0.2)).ok
    assert "REGRESSION  nlminb now reports failure" in str(
        run_with_optimizer(path, report_failure_below(1.0))
    )


def test_stochastic_optimizer_is_compared_by_frequency_only(tmp_path):
    rng = np.random.default_rng(1)

    def add_jitter(problem):
        return Outcome(MINIMIZE(problem).x + 1e-6 * rng.normal())

    def return_start(problem):
        return Outcome(problem.start)

    path = write_suite(tmp_path, settings="runs = 3")
    run_with_optimizer(path, add_jitter, update=True)
    assert run_with_optimizer(path, fail_periodically(3, return_start)).ok
    assert not run_with_optimizer(path, return_start).ok


def test_new_false_claim_of_success_is_a_regression(tmp_path):
    path = write_suite(tmp_path, settings="runs = 2")
    run_with_optimizer(path, lambda problem: Outcome(problem.start, False), update=True)
    (regression,) = run_with_optimizer(path, lambda problem: Outcome(problem.start)).regressions
    assert "now claims success without reaching the optimum" in regression.text


def test_significance_matches_scipy():
    for now, before in np.ndindex(11, 7):
        p_value = fisher_exact([[now, 10 - now], [before, 30 - before]], "greater").pvalue
        assert Frequency(now, 10, before, 30).is_significant == (p_value <= 0.001)


def compute_regression_probability(baseline_rate, rates):
    """Return the exact probability that the sequential test confirms a reproducible symptom."""
    baseline_run_count, total = BASELINE_BATCH_COUNT * RUN_COUNT, 0.0
    batch = binom.pmf(np.arange(RUN_COUNT + 1), RUN_COUNT, rates)
    weights = binom.pmf(np.arange(baseline_run_count + 1), baseline_run_count, baseline_rate)
    for before in np.flatnonzero(weights > 1e-7).tolist():
        undecided = weights[[before]]
        for _ in range(MAX_BATCH_COUNT):
            undecided = np.convolve(undecided, batch)
            for now, probability in enumerate(undecided):
                frequency = Frequency(now, len(undecided) - 1, before, baseline_run_count)
                total += probability * (is_significant := frequency.is_significant)
                undecided[now] *= frequency.has_increased and not is_significant
    return total


def test_error_rates_of_the_sequential_test_are_as_documented():
    assert max(compute_regression_probability(p, p) for p in np.arange(1, 10) / 10) < 0.002
    assert compute_regression_probability(0.0, 0.5) > 0.998


def test_suite_compares_a_users_fitter(tmp_path):
    code = "def fit(data, factor):\n    return {'theta': [0.8483238 * factor]}\n"
    (tmp_path / "mine.py").write_text(code)
    entry = '{{function = "mine:fit", arguments = {{factor = {}}}}}'.format
    study.run_suite(write_suite(tmp_path, entry(1), "runs = 2"), update=True)
    assert study.run_suite(tmp_path / "suite.toml").ok
    with pytest.raises(AssertionError, match="fit reached the optimum, and now falls short"):
        study.assert_no_regression(write_suite(tmp_path, entry(1.1), "runs = 2"))


def test_unsupported_model_is_bad_input_and_not_a_failed_fit(tmp_path):
    path = write_suite(tmp_path, '"statsmodels"')
    path.write_text(f'{path.read_text()}family = "poisson"')
    with pytest.raises(ConvlabError, match=r"case 'case'.*not poisson"):
        study.run_suite(path, update=True)


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs Rscript")
def test_lme4_with_a_loosened_tolerance_is_a_regression(tmp_path):
    study.run_suite(write_suite(tmp_path, '"lme4"', "runs = 2"), update=True)
    assert study.run_suite(tmp_path / "suite.toml").ok
    loosened = '{name = "lme4", options = {xtol_rel = 0.5}}'
    with pytest.raises(AssertionError, match="lme4 reached the optimum, and now falls short"):
        study.assert_no_regression(write_suite(tmp_path, loosened, "runs = 2"))
