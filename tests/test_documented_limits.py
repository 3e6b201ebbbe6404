"""The limits that the manual states are those of the code."""

import pkgutil
import re

import pytest

from tests.test_docs import ROOT, read_page

# The key is the beginning of a table row in limits.md.
CONSTANT_BY_ROW = {
    "Characters in a formula": "formula.syntax:MAX_LENGTH",
    "Depth of nesting": "formula.syntax:MAX_NESTING",
    "Fixed terms": "formula.parse:MAX_TERMS",
    "Random terms": "formula.parse:MAX_RANDOM_TERMS",
    "Products of terms": "formula.parse:_MAX_PRODUCTS",
    "Columns of fixed effects": "formula.limits:MAX_COLUMNS",
    "Columns in one random term": "formula.limits:MAX_RANDOM_COLUMNS",
    "Size of a model": "formula.limits:MAX_MODEL_BYTES",
    "Size of a generalized model": "formula.limits:MAX_BYTES",
    "Magnitude of": "formula.aliasing:MAX_MAGNITUDE",
    "Degree of": "formula.functions:MAX_DEGREE",
    "Levels of a factor": "formula.contrasts:_MAX_POLYNOMIAL_LEVELS",
    "Covariance parameters of": "models.likelihood.random_effects:MAX_THETA",
    "Covariance parameters ×": "linalg.ordering:MAX_ENTRIES",
    "Entries of the Cholesky factor": "linalg.ordering:MAX_ENTRIES",
    "Visits of a long series": "linalg.series_pattern:MAX_COUPLING_COUNT",
    "Variances and correlations": "covariance.residual:MAX_RESIDUAL_PARAMETERS",
    "Longest lag": "covariance.residual:MAX_TOEPLITZ_LAG",
    "Rows × random effects": "models.likelihood.residual.planning:MAX_EXPANDED_VALUES",
    "Subjects ×": "models.likelihood.residual.planning:MAX_BLOCK_ENTRIES",
    "Gauss–Hermite points along": "models.likelihood.quadrature:MAX_POINTS",
    "Gauss–Hermite points in all": "models.likelihood.quadrature:MAX_NODES",
    "Sweeps for each draw": "bayes.conjugate:MAX_SWEEPS",
    "Posterior draws": "bayes.analysis:MAX_DRAWN_VALUES",
    "Parameters in one plot": "report.bayes_plots:MAX_PANELS",
    "Size of a study": "study.settings:MAX_SIZE",
    "Rows of a study": "study.sources:_MAX_TEMPLATE_ROWS",
    "Rows of a file": "tables.layout:MAX_HEADER_ROW",
    "Ratio of": "models.likelihood.base:MAX_VARIANCE_RATIO",
    "Covariance parameters in a proof": "models.certificate.coverage:MAX_PARAMETER_COUNT",
    "Random probes": "models.refinement:MAX_PROBE_COUNT",
    "Conjugate-gradient": "linalg.iterative.conjugate_gradients:MAX_ITERATIONS",
    "Directions": "linalg.iterative.deflation:MAX_BASIS_SIZE",
    "Random columns": "models.likelihood.nested_quadrature.nesting:MAX_AXES",
    "Passes over": "models.likelihood.nested_quadrature.integrator:_MAX_PASSES[0]",
    "Passes with two": "models.likelihood.nested_quadrature.integrator:_MAX_PASSES[1]",
    "Passes with three": "models.likelihood.nested_quadrature.integrator:_MAX_PASSES[2]",
    "Iterations of EP": "models.likelihood.expectation_propagation.fixed_point:MAX_SWEEPS",
    "Integration points": "models.likelihood.expectation_propagation.fixed_point:MAX_NODES_PER_ROW",
    "Optimizer steps": "models.likelihood.accurate:_MAX_STEPS",
    "SD of a binomial": "models.likelihood.laplace:_MAX_SCALAR_SD",
    "SD in a binomial": "models.likelihood.laplace:_MAX_SD",
    "Row evaluations": "models.likelihood.expectation_propagation.sampling:MAX_ROW_EVALUATIONS",
    "Rows × points": "models.diagnostics.approximation:_WORK_LIMIT",
    "Sweeps towards": "bayes.icm:MAX_SWEEPS",
    "Sweeps × rows": "bayes.icm:MAX_SWEPT_ROWS",
    "Sweeps of coupled": "bayes.couplings:MAX_SWEEPS",
    "Array elements": "bayes.couplings:MAX_WORK",
    "Pairs of coupled": "bayes.couplings:MAX_PAIRS",
    "Thinning": "bayes.run_length:MAX_THINNING",
    "Stored draws": "bayes.draws:MAX_KEPT_EFFECTS",
    "Draws × observations": "bayes.export:MAX_DEFAULT_LOG_LIKELIHOODS",
    "Folds": "study.cross_validation:MAX_FOLDS",
    "A fit exported": "interop.export_format:VERSIONS[-1]",
    "A study's output": "study.directory:FORMAT",
    "A suite's baseline": "study.baseline:FORMAT",
    "The findings": "report.study.files:FORMAT_VERSION",
}


def get_constant(name):
    """Return the value of `module:NAME` or `module:NAME[index]`, for a module of convlab."""
    path, _, index = name.removesuffix("]").partition("[")
    value = pkgutil.resolve_name(f"convlab.{path}")
    return value[int(index)] if index else value


def parse_number(text):
    if power := re.fullmatch("10([⁰¹²³⁴⁵⁶⁷⁸⁹]+)", text):
        return float("1e" + power[1].translate(str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789")))
    return int(text.removesuffix(" GiB").replace(",", "")) * (2**30 if "GiB" in text else 1)


def test_tables_of_limits_match_constants():
    page = read_page(ROOT / "docs" / "reference" / "limits.md")
    rows = re.findall(r"^\| ([^|]+) \| (\d[^|]*) \|", page, re.MULTILINE)
    assert len(rows) == len(CONSTANT_BY_ROW)
    for prefix, name in CONSTANT_BY_ROW.items():
        (value,) = (text for label, text in rows if label.startswith(prefix))
        assert parse_number(value) == get_constant(name), prefix


@pytest.mark.parametrize(
    ("page", "phrase", "name"),
    [
        ("limits.md", "at least {} draws", "bayes.analysis:MIN_DRAWS"),
        ("limits.md", "at least {} simulations", "inference.model_checks.residuals:MIN_DRAWS"),
        ("installation.md", "about {:,} columns", "linalg.symbolic:WIDE_FRONT_SIZE"),
    ],
)
def test_limit_in_sentence_matches_constant(page, phrase, name):
    assert phrase.format(get_constant(name)) in " ".join(
        read_page(ROOT / "docs" / "reference" / page).split()
    )
