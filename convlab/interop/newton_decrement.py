"""The location of the standalone convergence check for lme4."""

from pathlib import Path

RULE_SCRIPT = Path(__file__).with_suffix(".R")
"""The R script that defines `check_newton_decrement(fit)`."""
