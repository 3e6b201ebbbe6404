"""How often do lme4 and statsmodels, with their defaults, misreport a small random-slope fit?

    python experiments/other_software.py --sets 200

Needs statsmodels, and Rscript with lme4 on PATH. Each data set is fitted by both programs, and each
fit is compared with its local optimum by `convlab.check`. For every suboptimal fit, the program's
own deviance function is evaluated at the witness, and the restart command is run.
"""

import argparse
import json
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import convlab
from convlab.interop import R_SCRIPT
from convlab.study.fitters.r_session import build_r_environment

GAP_THRESHOLD = 0.01
"""A fit with a larger deviance gap, 0.1 standard errors, is suboptimal ("short" in the results)."""

FIT_IN_R = """
library(lme4)
source(commandArgs(TRUE)[1])
data <- split(read.csv("data.csv"), ~set)
flags <- lapply(names(data), function(set) {
  fit <- suppressWarnings(suppressMessages(lmer(y ~ x + (x | g), data[[set]])))
  convlab_export(fit, paste0(set, ".json"))
  messages <- c(fit@optinfo$conv$lme4$messages, unlist(fit@optinfo$warnings))
  data.frame(set, singular = isSingular(fit), warned = any(!grepl("isSingular", unlist(messages))))
})
write.csv(do.call(rbind, flags), "flags.csv", row.names = FALSE)
"""
RESTART_IN_R = """
library(lme4)
source(commandArgs(TRUE)[1])
data <- split(read.csv("data.csv"), ~set)
suboptimal <- read.csv("suboptimal.csv")
for (i in seq_len(nrow(suboptimal))) suppressWarnings(suppressMessages({
  rows <- data[[as.character(suboptimal$set[i])]]
  fit <- lmer(y ~ x + (x | g), rows)
  witness <- scan(text = suboptimal$witness[i], quiet = TRUE)
  suboptimal$at_witness[i] <- update(fit, devFunOnly = TRUE)(witness)
  suboptimal$restarted[i] <- REMLcrit(eval(parse(text = suboptimal$restart[i])))
}))
write.csv(suboptimal, "suboptimal.csv", row.names = FALSE)
"""


def simulate_data(rng: np.random.Generator) -> pd.DataFrame:
    """Simulate 6 to 30 groups of 3 to 10 rows, with a possibly uncentred or unscaled covariate."""
    group_count = rng.integers(6, 31)
    g = np.repeat(np.arange(group_count), rng.integers(3, 11, group_count))
    x, correlation = rng.normal(size=len(g)), rng.uniform(-0.9, 0.9)
    effects = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], group_count)
    effects *= rng.choice([0.2, 0.5, 1, 2]), rng.choice([0, 0.2, 0.5, 1])
    y = 1 + effects[g, 0] + (0.5 + effects[g, 1]) * x + rng.normal(size=len(g))
    x = (x + rng.choice([0, 2, 5])) * rng.choice([1, 10])
    return pd.DataFrame({"y": y, "x": x, "g": g}).round(4)


def _summarize_verdict(verdict: Any) -> dict[str, Any]:
    return {
        "ok": verdict.has_converged,
        "gap": verdict.gap,
        "truly_singular": bool(verdict.singular),
        "deviance": verdict.their_deviance,
        "best": verdict.optimum.deviance,
    }


def assess_lme4_fits(data_sets: list[pd.DataFrame]) -> pd.DataFrame:
    """Fit `data_sets` with lmer, and return one row of diagnostics per fit."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)

        def run_r_script(script: str) -> None:
            (directory / "run.R").write_text(script)
            command = ["Rscript", "run.R", str(R_SCRIPT)]
            subprocess.run(command, cwd=directory, env=build_r_environment(), check=True)

        pd.concat(dict(enumerate(data_sets)), names=["set"]).droplevel(1).to_csv(
            directory / "data.csv"
        )
        run_r_script(FIT_IN_R)
        verdicts: list[Any] = [
            convlab.check(directory / f"{i}.json", certify=False) for i in range(len(data_sets))
        ]
        fits = pd.DataFrame(map(_summarize_verdict, verdicts)).join(
            pd.read_csv(directory / "flags.csv", index_col="set")
        )
        suboptimal = [
            (i, " ".join(map(str, verdict.witness)), verdict.restart, np.nan, np.nan)
            for i, verdict in enumerate(verdicts)
            if verdict.witness is not None
        ]
        columns = ["set", "witness", "restart", "at_witness", "restarted"]
        pd.DataFrame(suboptimal, columns=columns).to_csv(directory / "suboptimal.csv", index=False)
        run_r_script(RESTART_IN_R)
        fits = fits.join(pd.read_csv(directory / "suboptimal.csv", index_col="set"))
        return fits.assign(software=verdicts[0].software)


def assess_statsmodels_fits(data_sets: list[pd.DataFrame]) -> pd.DataFrame:
    """Fit `data_sets` with MixedLM, and return one row of diagnostics per fit that succeeds."""
    import statsmodels
    from statsmodels.formula.api import mixedlm

    records = []
    for data in data_sets:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = mixedlm("y ~ x", data, groups="g", re_formula="~x").fit()
            except np.linalg.LinAlgError:
                continue
            messages = [str(warning.message) for warning in caught]
            verdict: Any = convlab.check(result, certify=False)
            record = _summarize_verdict(verdict) | {
                "singular": any("boundary" in text or "singular" in text for text in messages),
                "warned": not result.converged
                or any("not positive def" in text for text in messages),
                "at_witness": np.nan,
                "restarted": np.nan,
            }
            if verdict.witness is not None:
                start = np.array(verdict.start["start_params"])
                record["at_witness"] = -2 * result.model.loglike(start)
                try:
                    record["restarted"] = -2 * result.model.fit(start_params=start).llf
                except np.linalg.LinAlgError:
                    record["restarted"] = np.inf
        records.append(record)
    return pd.DataFrame(records).assign(software=f"statsmodels {statsmodels.__version__}")


def summarize_fits(fits: pd.DataFrame) -> dict[str, Any]:
    """Count `fits` by outcome. The columns `singular` and `warned` are the program's messages."""
    is_suboptimal, is_flagged = fits["gap"] > GAP_THRESHOLD, fits["singular"] | fits["warned"]
    counts = {
        "not_ok": ~fits["ok"],
        "short": is_suboptimal,
        "short_and_warned": is_suboptimal & fits["warned"],
        "short_and_only_called_singular": is_suboptimal & fits["singular"] & ~fits["warned"],
        "silently_short": is_suboptimal & ~is_flagged,
        "called_singular": fits["singular"],
        "falsely_singular": fits["singular"] & ~fits["truly_singular"],
        "warned": fits["warned"],
        "false_alarms": fits["warned"] & fits["ok"],
        "witness_lower_in_their_deviance": fits["at_witness"] < fits["deviance"],
        "restart_reached_optimum": fits["restarted"] < fits["best"] + 1e-4,
    }
    summary = {"software": fits["software"].iloc[0], "fits": len(fits)}
    summary |= {name: int(mask.sum()) for name, mask in counts.items()}
    return summary | {"largest_gap": round(float(fits["gap"].max()), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    default_output = Path(__file__).parent / "results" / "other_software.json"
    parser.add_argument("--out", type=Path, default=default_output)
    arguments = parser.parse_args()
    data_sets = [
        simulate_data(rng) for rng in np.random.default_rng(arguments.seed).spawn(arguments.sets)
    ]
    summary = {
        "sets": arguments.sets,
        "seed": arguments.seed,
        "short_means_gap_above": GAP_THRESHOLD,
    }
    summary |= {
        "lme4": summarize_fits(assess_lme4_fits(data_sets)),
        "statsmodels": summarize_fits(assess_statsmodels_fits(data_sets)),
    }
    text = json.dumps(summary, indent=2)
    arguments.out.parent.mkdir(exist_ok=True)
    arguments.out.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
