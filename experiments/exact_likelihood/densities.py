"""Log densities of the response given the linear predictor η, written independently of convlab."""

import numpy as np
from scipy.special import digamma, gammaln, log_ndtr

# Bounds η before exp(η) is taken. Beyond it, a density is 0 or 1 to double precision.
MAX_EXPONENT = 200.0


def compute_log_density(
    family: str, link: str, y: np.ndarray, eta: np.ndarray, dispersion: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return log p(y | η), and its derivatives in η and in `dispersion` (None if it has none)."""
    eta = eta if link == "probit" else np.clip(eta, -MAX_EXPONENT, MAX_EXPONENT)
    shape, sign = 1 / dispersion, 2 * y - 1
    match family, link:
        case "binomial", "logit":
            odds = np.exp(-sign * eta)
            return -np.log1p(odds), sign * odds / (1 + odds), None
        case "binomial", "probit":
            value = log_ndtr(sign * eta)
            return value, sign * np.exp(-(eta**2) / 2 - value) / np.sqrt(2 * np.pi), None
        case "binomial", "cloglog":
            hazard = np.exp(eta)
            log_probability = np.log(-np.expm1(-hazard))
            event_score = np.exp(eta - hazard - log_probability)
            return np.where(y, log_probability, -hazard), np.where(y, event_score, -hazard), None
        case "poisson", "log":
            mean = np.exp(eta)
            return y * eta - mean - gammaln(y + 1), y - mean, None
        case "negative_binomial", "log":
            mean = np.exp(eta)
            log_ratio, score = np.log1p(mean / shape), (y - mean) / (1 + mean / shape)
            constant = gammaln(y + shape) - gammaln(shape) - gammaln(y + 1) - y * np.log(shape)
            shape_score = digamma(y + shape) - digamma(shape) - log_ratio - score / shape
            return constant + y * eta - (y + shape) * log_ratio, score, -(shape**2) * shape_score
        case "gamma", "log":
            ratio = y * np.exp(-eta)
            kernel = np.log(shape * y) - eta - ratio
            value = shape * kernel - np.log(y) - gammaln(shape)
            return value, shape * (ratio - 1), -(shape**2) * (kernel + 1 - digamma(shape))
    raise ValueError(f"No reference density for family={family!r} with link={link!r}.")


def compute_row_information(family: str, link: str, y: np.ndarray, dispersion: float) -> np.ndarray:
    """Return each row's approximate curvature of -log p(y | η) in η, to choose the grid step."""
    if family == "binomial":
        return np.full(len(y), 0.25 if link == "logit" else 1.0)
    if family == "gamma":
        return np.full(len(y), 1 / dispersion)
    return y if family == "poisson" else y / (1 + dispersion * y)
