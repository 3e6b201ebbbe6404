"""Generalized mixed models from dense matrices and SciPy's densities, without convlab."""

import numpy as np
import pandas as pd
from scipy import special, stats

from tests.models.exact_gaussian import build_random_columns


def _invert_logit(eta):
    mean = special.expit(eta)
    return mean, mean * (1 - mean), mean * (1 - mean) * (1 - 2 * mean)


def _invert_probit(eta):
    density = np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)
    return special.ndtr(eta), density, -eta * density


def _invert_cloglog(eta):
    hazard = np.exp(eta)
    return -np.expm1(-hazard), np.exp(eta - hazard), np.exp(eta - hazard) * (1 - hazard)


# For each link: μ(η) with dμ/dη and d²μ/dη², a typical η, and a change in η that stays in range.
LINKS = {
    "logit": (_invert_logit, -0.3, 1.0),
    "probit": (_invert_probit, -0.2, 0.5),
    "cloglog": (_invert_cloglog, -0.8, 0.4),
    "log": (lambda eta: (np.exp(eta),) * 3, 1.5, 0.5),
    "identity": (lambda eta: (eta, 1.0, 0.0), 12.0, 1.0),
    "inverse": (lambda eta: (1 / eta, -(eta**-2), 2 * eta**-3), 0.1, 0.008),
    "sqrt": (lambda eta: (eta**2, 2 * eta, 2.0), 3.5, 0.3),
}
FAMILIES_AND_LINKS = [("binomial", link) for link in list(LINKS)[:3]] + [
    (family, link)
    for family in ("poisson", "negative_binomial", "gamma")
    for link in list(LINKS)[3:]
]
DISPERSION = 0.16


class DenseModel:
    """Simulated rows for y ~ x + offset(o) + terms, with weights `w` and frequencies `n`."""

    def __init__(self, family, link, terms, row_count=40):
        self.family, self.link, self.terms = family, link, terms
        self.inverse_link, typical_eta, self.eta_unit = LINKS[link]
        rng = np.random.default_rng(5)
        table = pd.DataFrame({"a": np.arange(row_count) % 5, "b": rng.integers(3, size=row_count)})
        table["x"] = rng.uniform(-0.5, 1.5, row_count)
        table["o"] = self.eta_unit * rng.normal(0, 0.1, row_count)
        self.w, self.n = table["w"], table["n"] = rng.integers(1, 4, (2, row_count))
        effects = rng.normal(size=5)[table.a] + 0.4 * table.x.to_numpy()
        mean = self.inverse_link(typical_eta + self.eta_unit * effects)[0]
        if family == "binomial":
            self.y = rng.binomial(self.w, mean) / self.w
        else:
            self.y = rng.gamma(1 / DISPERSION, mean * DISPERSION)
            self.y = self.y if family == "gamma" else rng.poisson(self.y)
        self.table = table.assign(y=self.y)
        self.z, self.factor_indices = build_random_columns(table, terms)
        dispersion_root = [DISPERSION**0.5] * (family in ("gamma", "negative_binomial"))
        self.other_parameters = np.array([typical_eta, 0.3 * self.eta_unit, *dispersion_root])
        self.options = {"family": family, "link": link, "weights": "w", "frequencies": "n"}

    def build_parameters(self, theta):
        """Return (θ, β, √dispersion) for `theta` in multiples of `eta_unit`, and their scales."""
        parameters = np.concatenate([self.eta_unit * np.array(theta), self.other_parameters])
        return parameters, np.where(np.arange(len(parameters)) < len(theta) + 2, self.eta_unit, 0.3)

    def unpack_parameters(self, parameters):
        """Return ZΛ, offset + Xβ and the dispersion."""
        factor = np.zeros([self.z.shape[1]] * 2)
        for value, indices in zip(parameters, self.factor_indices, strict=False):
            factor[indices] = value
        intercept, coefficient, *dispersion_root = parameters[len(self.factor_indices) :]
        fixed = self.table.o.to_numpy() + intercept + coefficient * self.table.x.to_numpy()
        return self.z @ factor, fixed, dispersion_root[0] ** 2 if dispersion_root else 0.0

    def compute_log_density(self, eta, dispersion, rows=slice(None)):
        y, w, mean = self.y[rows], self.w[rows], self.inverse_link(eta)[0]
        if self.family == "binomial":
            density = stats.binom.logpmf(np.rint(y * w), w, mean)
        elif self.family == "gamma":
            density = stats.gamma.logpdf(y, w / dispersion, scale=mean * dispersion / w)
        elif dispersion:
            density = w * stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + dispersion * mean))
        else:
            density = w * stats.poisson.logpmf(y, mean)
        in_range = (eta > 0) | (self.link not in ("identity", "inverse", "sqrt"))
        return np.where(in_range, self.n[rows] * density, -np.inf).sum(axis=-1)

    def compute_row_derivatives(self, eta, dispersion):
        """Return each row's score, observed information and expected information."""
        mean, first_derivative, second_derivative = self.inverse_link(eta)
        linear, square = {"binomial": (1, -1), "gamma": (0, dispersion)}.get(
            self.family, (1, dispersion)
        )
        variance, total_weight = linear * mean + square * mean**2, self.w * self.n
        residual, expected = (
            total_weight * (self.y - mean) / variance,
            total_weight * first_derivative**2 / variance,
        )
        correction = residual * (
            first_derivative**2 * (linear + 2 * square * mean) / variance - second_derivative
        )
        return residual * first_derivative, expected + correction, expected

    def compute_laplace_deviance(self, parameters, information):
        z, fixed, dispersion = self.unpack_parameters(parameters)
        u, identity = np.zeros(z.shape[1]), np.eye(z.shape[1])
        for _ in range(300):
            score, observed, expected = self.compute_row_derivatives(fixed + z @ u, dispersion)
            step = np.linalg.solve(z.T * observed @ z + identity, z.T @ score - u)
            if np.abs(step).max() < 1e-13:
                weights = observed if information == "observed" else expected
                determinant = np.linalg.slogdet(z.T * weights @ z + identity)[1]
                return u @ u - 2 * self.compute_log_density(fixed + z @ u, dispersion) + determinant
            u += step / max(1, 2 * np.abs(step).max())
        raise AssertionError("the reference's Newton iteration for the modes did not converge")

    def integrate_deviance(self, parameters, spacing):
        """Return the deviance for the single factor `a`, by the trapezoidal rule."""
        z, fixed, dispersion = self.unpack_parameters(parameters)
        size, axis = z.shape[1] // 5, np.arange(-9, 9, spacing)
        grid = np.stack(np.meshgrid(*[axis] * size), axis=-1).reshape(-1, size)
        log_weights, total = (stats.norm.logpdf(grid) + np.log(spacing)).sum(axis=1), 0.0
        for level in range(5):
            rows = (self.table.a == level).to_numpy()
            eta = fixed[rows] + grid @ z[rows, level * size : (level + 1) * size].T
            with np.errstate(all="ignore"):
                total += special.logsumexp(
                    self.compute_log_density(eta, dispersion, rows) + log_weights
                )
        return -2 * total


def compute_numerical_gradient(function, x, scales, step=1e-3):
    """Return the gradient by five-point central differences."""
    changes = [
        8 * (function(x + h) - function(x - h)) - function(x + 2 * h) + function(x - 2 * h)
        for h in np.diag(step * scales)
    ]
    return np.array(changes) / (12 * step * scales)
