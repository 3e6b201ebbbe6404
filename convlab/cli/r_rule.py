"""`convlab r-rule`."""

from convlab.interop.newton_decrement import RULE_SCRIPT


def r_rule() -> int:
    """Print a standalone R function that checks the convergence of lmer and glmer fits.

    Save it to a file, `source` that in R, and call `check_newton_decrement(fit)`.
    """
    print(RULE_SCRIPT.read_text("utf-8"), end="")
    return 0
