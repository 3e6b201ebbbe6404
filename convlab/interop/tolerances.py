"""The allowances for the numerical error of another program's deviance."""

MAX_WIDENED_TOLERANCE = 0.1
"""The limit, in standard errors, on a tolerance that is widened for an inexact criterion."""
_ABSOLUTE_DEVIANCE_TOLERANCE = 1e-4
"""A smaller difference between two deviances corresponds to less than 0.01 standard errors."""
_RELATIVE_DEVIANCE_TOLERANCE = 1e-9
"""The allowance for error that accumulates in a sum over many observations."""


def compute_deviance_tolerance(deviance: float) -> float:
    """Return the largest difference from `deviance` that counts as reproducing it."""
    return _ABSOLUTE_DEVIANCE_TOLERANCE + _RELATIVE_DEVIANCE_TOLERANCE * abs(deviance)
