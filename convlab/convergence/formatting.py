"""Numbers and lists in the sentences of a verdict."""

import math
from collections.abc import Sequence


def format_rounded(value: float, digits: int = 2) -> str:
    """Round to `digits` significant digits, without an exponent for hundreds and thousands."""
    return f"{float(f'{value:.{digits}g}'):g}"


def format_distance(distance: float) -> str:
    """Format a distance in standard errors, whose digits below 0.01 mean nothing."""
    return "under 0.01" if distance < 0.01 else format_rounded(distance)


def format_value(value: float) -> str:
    """Format a parameter's value to four significant digits."""
    return "undefined" if math.isnan(value) else f"{value:.4g}"


def join_phrases(phrases: Sequence[str]) -> str:
    """Join `phrases` with commas and a final "and"."""
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
