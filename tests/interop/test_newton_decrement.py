"""The standalone R check, on real lme4 fits, against convlab's exact distance."""

import json
import shutil
import subprocess

import pytest

import convlab
from convlab.cli import main
from convlab.models.diagnostics.verdict import assess_estimate
from convlab.models.estimate import Estimate
from convlab.study.fitters.r_session import build_r_environment

SLOPES = "Reaction ~ Days + (Days | Subject)"
HERDS = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
# The data, the formula, and the θ at which lme4 is made to stop.
CASES = {
    "near": ("sleepstudy", SLOPES, [0.9675, 0.0152, 0.2309]),
    "short": ("sleepstudy", SLOPES, [0.975, 0.0152, 0.2309]),
    "zero first column": ("sleepstudy", SLOPES, [0, 0, 0.3]),
    "true boundary": ("Dyestuff2", "Yield ~ 1 + (1 | Batch)", [0]),
    "false boundary": ("Dyestuff", "Yield ~ 1 + (1 | Batch)", [0]),
    "glmer": ("cbpp", HERDS, [0.65]),
}
R_CODE = """
suppressMessages(library(lme4))
source("rule.R")
results <- lapply(jsonlite::fromJSON("cases.json", simplifyMatrix = FALSE), function(case) {
  optimize <- function(par, fn, lower, upper, control) {  # optimizes only the fixed effects
    beta <- par[-seq_along(case[[3]])]
    if (length(beta)) beta <- nlminb(beta, function(beta) fn(c(case[[3]], beta)))$par
    list(par = c(case[[3]], beta), fval = fn(c(case[[3]], beta)), conv = 0)
  }
  fit <- suppressMessages(suppressWarnings(if (case[[1]] == "cbpp") {
    glmer(case[[2]], cbpp, binomial, control = glmerControl(optimize))
  } else {
    lmer(case[[2]], get(case[[1]]), control = lmerControl(optimize, restart_edge = FALSE))
  }))
  modes <- unlist(ranef(fit))
  result <- check_newton_decrement(fit)
  c(result, list(fixef = I(fixef(fit)), is_intact = all.equal(modes, unlist(ranef(fit)))))
})
structured <- lmer(Reaction ~ Days + diag(Days | Subject), sleepstudy)
results$refusal <- tryCatch(check_newton_decrement(structured), error = conditionMessage)
cat(jsonlite::toJSON(results, auto_unbox = TRUE, digits = NA))
"""


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs Rscript")
def test_rule_matches_exact_distance(tmp_path, capsys):
    assert main(["r-rule"]) == 0
    (tmp_path / "rule.R").write_text(capsys.readouterr().out, "utf-8")
    (tmp_path / "cases.json").write_text(json.dumps(CASES))
    (tmp_path / "run.R").write_text(R_CODE, "utf-8")
    process = subprocess.run(
        ["Rscript", "run.R"], cwd=tmp_path, env=build_r_environment(), capture_output=True
    )
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    assert "only `|` or `||`" in results["refusal"]
    for name, (data, formula, theta) in CASES.items():
        result, family = results[name], "binomial" if data == "cbpp" else "gaussian"
        model = convlab.Model(formula, convlab.datasets.load(data), family=family)
        fixef = None if family == "gaussian" else result["fixef"]
        exact = assess_estimate(Estimate(model, model.evaluate_likelihood(theta, fixef))).distance
        assert result["converged"] == (exact <= 0.01) == (name in ("near", "true boundary"))
        assert result["is_intact"] is True
        if exact < 0.1:
            assert result["distance"] == pytest.approx(exact, rel=0.02, abs=1e-4)
