"""`diagnose` and `agree` on a plain function."""

import json

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der, rosen_hess

import convlab
from convlab.errors import ConvlabError
from convlab.optimizers import Outcome
from convlab.study import agree


def compare_on(objective, start, optimizers=None, starts=0, **options):
    return agree(
        objective, start, optimizers=optimizers, starts=starts, scale="deviance", **options
    )


@pytest.mark.parametrize("gradient", [None, rosen_der, np.zeros_like])
def test_diagnose_matches_analytic_derivatives(gradient):
    x = np.array([0.9, 0.8])
    diagnostics = convlab.diagnose(rosen, x, scale="negative_log_likelihood", gradient=gradient)
    for computed in (diagnostics.gradient, diagnostics.fd_gradient):
        assert computed == pytest.approx(2 * rosen_der(x), rel=1e-3)
    for hessian in (diagnostics.exact, diagnostics.fd, diagnostics.richardson):
        assert hessian.matrix == pytest.approx(2 * rosen_hess(x), rel=1e-3)
    assert diagnostics.distance == pytest.approx(np.sqrt(2 * rosen(x)), rel=1e-3)
    assert all(diagnostics.flags.values())
    assert str(diagnostics).startswith("Deviance 0.040000\n\nGradients")


def test_diagnose_stays_within_bounds():
    points = []
    diagnostics = convlab.diagnose(
        lambda x: points.append(x[0]) or (x[0] + 1) ** 2, [0], scale="deviance", bounds=[(0, 1)]
    )
    assert (diagnostics.verdict.status, min(points)) == ("boundary", 0)
    assert diagnostics.lme4.skipped


def test_agree_classifies_each_optimizer():
    optimizers = {
        "bobyqa": "bobyqa",
        "idle": lambda problem: Outcome(problem.start),
        "local": lambda problem: Outcome(np.array([3.0])),
        "broken": lambda problem: 1 / 0,
    }
    agreement = compare_on(lambda x: min(x[0] ** 2, (x[0] - 3) ** 2 + 1), [0.5], optimizers)
    assert agreement.table["result"].tolist() == ["reached", "short", "other_optimum", "failed"]
    assert agreement.table["gap"].tolist() == pytest.approx([0, 0.25, 1, np.inf], abs=1e-5)
    assert (agreement.ok, agreement.status, agreement.reached) == (False, "converged", ["bobyqa"])
    assert (
        "idle fell short, yet claimed success"
        in json.loads(json.dumps(agreement.to_dict()))["text"]
    )


def test_built_in_optimizers_agree_on_boundary():
    agreement = compare_on(
        lambda x: (x[0] + 1) ** 2 + (x[1] - 2) ** 2, [1, 1], bounds=[(0, None)] * 2
    )
    assert (agreement.ok, agreement.status) == (True, "boundary")
    assert agreement.parameters.to_numpy() == pytest.approx(np.tile([0, 2], (4, 1)), abs=0.01)


def test_missing_or_unknown_options_are_refused():
    with pytest.raises(ConvlabError, match="scale is"):
        convlab.diagnose(rosen, [1, 1])
    with pytest.raises(ConvlabError, match="family is not an option"):
        compare_on(rosen, [1, 1], family="poisson")
    with pytest.raises(ConvlabError, match="newton fits only mixed models"):
        compare_on(rosen, [1, 1], ["newton"])
