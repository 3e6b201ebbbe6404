import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import quad
from scipy.optimize import approx_fprime
from scipy.special import expit

from experiments.exact_likelihood.__main__ import main
from experiments.exact_likelihood.designs import (
    DESIGNS,
    Case,
    Parameters,
    build_fixed_matrix,
    simulate_case,
)
from experiments.exact_likelihood.fitters import FitRecord, record_convlab_fit, record_r_fits
from experiments.exact_likelihood.gaussian import RestrictedLikelihood
from experiments.exact_likelihood.integration import MarginalLikelihood
from experiments.exact_likelihood.reference import Reference, compute_reference
from experiments.exact_likelihood.summary import Trial, summarize_fitter

GENERALIZED_DESIGNS = [design for design in DESIGNS if design != "unbalanced_gaussian"]


def compute_deviance(case, parameters):
    likelihood = MarginalLikelihood(case)
    return likelihood.evaluate(likelihood.pack_parameters(parameters))[0]


def build_latent_covariance(case, parameters):
    """Return the covariance of the random part of η, as a dense rows × rows matrix."""
    total = 0
    for factor, covariance in parameters.covariances.items():
        columns = build_fixed_matrix(case.data)[:, [0, 2][: len(covariance)]]
        levels = case.data[factor].to_numpy()
        total = total + (levels[:, None] == levels) * (columns @ covariance @ columns.T)
    return total


@pytest.mark.parametrize(
    ("design", "compute_density"),
    [
        ("clusters_of_1_to_3", lambda y, eta, _: expit((2 * y - 1) * eta)),
        ("cloglog", lambda y, eta, _: np.abs(y - np.exp(-np.exp(eta)))),
        ("poisson", lambda y, eta, _: stats.poisson.pmf(y, np.exp(eta))),
        (
            "negative_binomial",
            lambda y, eta, phi: stats.nbinom.pmf(y, 1 / phi, 1 / (1 + phi * np.exp(eta))),
        ),
        ("gamma", lambda y, eta, phi: stats.gamma.pdf(y, 1 / phi, scale=phi * np.exp(eta))),
    ],
)
def test_deviance_matches_adaptive_integration(design, compute_density):
    case = simulate_case(design, 0)
    case, truth = replace(case, data=case.data.query("g < 3")), case.truth
    sd = np.sqrt(truth.covariances["g"].item())

    def compute_integrand(v, y, eta):
        return compute_density(y, eta + sd * v, truth.dispersion).prod() * np.exp(-(v**2) / 2)

    expected = 0
    for _, rows in case.data.groupby("g"):
        arguments = rows["y"].to_numpy(), build_fixed_matrix(rows) @ truth.fixed_effects
        expected -= 2 * np.log(quad(compute_integrand, -7, 7, arguments)[0] / np.sqrt(2 * np.pi))
    assert compute_deviance(case, truth) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("sd", [0.0, 0.5, 6.0, 30.0])
@pytest.mark.parametrize(
    ("structure", "g", "h"),
    [
        ("intercept", [0, 0, 0], None),
        ("slope", [0, 0, 0], None),
        ("nested", [0, 0, 1], [0, 0, 0]),
        ("crossed", [0, 0, 0], [0, 1, 2]),
    ],
)
def test_probit_deviance_matches_orthant_probability(structure, g, h, sd):
    """For three rows and β = 0, the likelihood is 1/8 + Σ arcsin(correlation)/4π."""
    data = pd.DataFrame({"y": [1, 0, 1], "x": 0, "t": [-1, 0.2, 1], "g": g, "h": h, "block": 0})
    covariances = {"g": sd**2 * np.array([[1, 0.2], [0.2, 0.3]] if structure == "slope" else [[1]])}
    if h:
        covariances["h"] = np.array([[2.0]])
    case = Case(data, structure, "binomial", "probit", Parameters(np.zeros(3), covariances))
    covariance = build_latent_covariance(case, case.truth) + np.eye(3)
    scales = np.array([1, -1, 1]) / np.sqrt(covariance.diagonal())
    correlations = (covariance * np.outer(scales, scales))[np.triu_indices(3, 1)]
    expected = -2 * np.log(1 / 8 + np.arcsin(correlations).sum() / (4 * np.pi))
    assert compute_deviance(case, case.truth) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("design", "block_column"),
    [("crossed_blocks", "block"), ("crossed_large_sd", "block"), ("nested", "h")],
)
def test_probit_blocks_match_multivariate_normal_probability(design, block_column):
    case = replace(simulate_case(design, 0), link="probit")
    case = replace(case, data=case.data[case.data[block_column] < 2])
    expected = 0
    for _, rows in case.data.groupby(block_column):
        signs = 2 * rows["y"].to_numpy() - 1
        covariance = build_latent_covariance(replace(case, data=rows), case.truth) + np.eye(
            len(rows)
        )
        expected -= 2 * stats.multivariate_normal.logcdf(
            signs * (build_fixed_matrix(rows) @ case.truth.fixed_effects),
            cov=covariance * np.outer(signs, signs),
            abseps=1e-7,
            maxpts=50_000,
            rng=0,
        )
    assert compute_deviance(case, case.truth) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("design", GENERALIZED_DESIGNS)
def test_gradient_and_deviance_are_accurate(design):
    case = simulate_case(design, 0)
    likelihood = MarginalLikelihood(case)
    vector = likelihood.pack_parameters(case.truth)
    deviance, gradient = likelihood.evaluate(vector)
    expected = approx_fprime(vector, lambda each: likelihood.evaluate(each)[0], 1e-7)
    assert gradient == pytest.approx(expected, abs=1e-3)
    assert deviance == pytest.approx(likelihood.evaluate(vector, refinement=1.5)[0], abs=1e-4)


def test_reml_criterion_matches_dense_algebra():
    case = simulate_case("unbalanced_gaussian", 0)
    case = replace(case, data=case.data.groupby("g").head(5).head(60))
    truth, matrix = replace(case.truth, dispersion=1.3), build_fixed_matrix(case.data)
    covariance = build_latent_covariance(case, truth) + 1.3 * np.eye(len(matrix))
    expected = -2 * stats.multivariate_normal.logpdf(
        case.data["y"], matrix @ truth.fixed_effects, covariance
    ) + np.log(np.linalg.det(matrix.T @ np.linalg.solve(covariance, matrix) / (2 * np.pi)))
    assert RestrictedLikelihood(case).compute_deviance(truth) == pytest.approx(expected)


@pytest.mark.parametrize("design", ["pairs", "poisson", "unbalanced_gaussian"])
def test_reference_minimum_matches_accurate_fit(design):
    case = simulate_case(design, 0)
    options = {} if case.family == "gaussian" else {"quadrature": 25}
    estimates = {"fit": record_convlab_fit(case, **options).parameters, "truth": case.truth}
    reference = compute_reference(case, estimates)
    assert reference.status == "finite"
    assert reference.distances["fit"] < 0.05 < reference.distances["truth"]


@pytest.mark.parametrize(
    ("response", "expected"),
    [("x > 0", "separation"), ("y * t", "separation"), ("g % 3 == 0", "diverging_sd")],
)
def test_reference_detects_missing_maximum(response, expected):
    case = simulate_case("pairs", 0)
    case = replace(case, data=case.data.assign(y=case.data.eval(response).astype(int)))
    assert compute_reference(case, {}).status == expected


def test_summary_counts_exceptions_and_wrong_fits():
    parameters = simulate_case("pairs", 0).truth
    outcomes = [
        ("finite", {"default": 0.1}, parameters, True),
        ("finite", {"default": 2.0}, parameters, True),
        ("finite", {"default": 3.0}, parameters, False),
        ("finite", {}, parameters, True),
        ("finite", {}, None, False),
        ("separation", {}, parameters, True),
        ("diverging_sd", {"default": 5.0}, parameters, False),
    ]
    trials = [
        Trial(
            "pairs",
            seed,
            {"default": FitRecord(estimate, ok, None, [], 0.0)},
            Reference(status, None, distances),
            0.0,
        )
        for seed, (status, distances, estimate, ok) in enumerate(outcomes)
    ]
    summary = summarize_fitter(trials, "default")
    expected = {"fits": 5, "share_within_0.3": 0.2, "median_distance": 2.0, "worst_distance": 3.0}
    expected |= {"ok_and_over_1": 1, "not_ok": 2, "exceptions": 1, "ok_and_unmeasured": 1}
    assert {key: summary[key] for key in expected} == expected
    assert [case["seed"] for case in summary["worst_cases"]] == [2, 1, 0]
    assert (summary["no_finite_maximum"]["fits"], summary["no_finite_maximum"]["ok"]) == (2, 1)


def test_command_reports_reproducible_laplace_error(tmp_path):
    output_path = tmp_path / "results.json"
    main(["--fits", "3", "--designs", "large_sd", "--r-fits", "0", "--out", str(output_path)])
    results = json.loads(output_path.read_text(encoding="utf-8"))
    worst = results["by_design"]["large_sd"]["fitters"]["laplace"]["worst_cases"][0]
    case = simulate_case(worst["design"], worst["seed"])
    reference = compute_reference(case, {"fit": record_convlab_fit(case, quadrature=1).parameters})
    assert worst["distance"] == pytest.approx(reference.distances["fit"], abs=0.01)
    assert worst["distance"] > 0.3


def test_r_estimates_use_the_reference_parametrization():
    probe = ["Rscript", "-e", "for (name in c('lme4', 'glmmTMB', 'jsonlite')) find.package(name)"]
    if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs Rscript with lme4, glmmTMB and jsonlite")
    cases = [simulate_case(design, 0) for design in ("negative_binomial", "slopes")]
    for case, records in zip(cases, record_r_fits(cases)[1], strict=True):
        expected = record_convlab_fit(case, quadrature=1).parameters
        actual = records["glmmTMB"].parameters
        assert compute_deviance(case, actual) == pytest.approx(
            compute_deviance(case, expected), abs=0.02
        )
