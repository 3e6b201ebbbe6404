"""Reference deviances from dense n × n matrices, and a minimizer. Independent of convlab."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from cases import INVERSE_LINKS, Case
from scipy import linalg, optimize, special

Array = np.ndarray


class Parameters(NamedTuple):
    """The factor F of each covariance FF', with √dispersion as a final 1 × 1 factor, and β."""

    factors: list[Array]
    fixed: Array


def _orthonormalize(columns: Array) -> tuple[Array, Array]:
    """Return the QR factors of `columns`, scaled so that Q has unit mean square."""
    q, r = np.linalg.qr(columns)
    return q * len(q) ** 0.5, r / len(q) ** 0.5


class DenseModel(ABC):
    """A model with K = ZΣZ', in which the columns of X and of each term are orthonormalized."""

    def __init__(self, case: Case) -> None:
        table = {name: column.to_numpy() for name, column in case.table.items()}
        table["(Intercept)"] = np.ones(len(case.table))
        self.case, self.y, self.w = case, table["y"], table["w"]
        self.x, self.x_root = _orthonormalize(np.column_stack([table["(Intercept)"], table["x"]]))
        self.blocks, self.variance_floors = [], []
        for group, slopes, correlated in case.terms:
            names, codes = ("(Intercept)", *slopes), table[group]
            for part in [names] if correlated else [(name,) for name in names]:
                values, root = _orthonormalize(np.column_stack([table[name] for name in part]))
                self.blocks.append((group, part, values, root, codes[:, None] == codes))
                self.variance_floors.append(len(set(codes)) / self.w.sum())

    def convert_parameters(
        self, theta: Mapping[str, float], fixef: Array, dispersion: float
    ) -> Parameters:
        """Convert `theta`, `fixef` and `dispersion` from data units to the orthonormal basis."""
        factors = []
        for group, names, _, root, _ in self.blocks:
            triangle = np.zeros(root.shape)
            for i, j in zip(*np.tril_indices(len(names)), strict=True):
                triangle[i, j] = theta[f"{group}.{names[i]}" + f".{names[j]}" * int(i != j)]
            factors.append(root @ triangle)
        return Parameters(factors, np.empty(0))

    def compute_covariance(self, parameters: Parameters) -> Array:
        """Return K = ZΣZ'."""
        parts = zip(self.blocks, parameters.factors, strict=False)
        return sum(
            same_level * (values @ f @ (values @ f).T) for (_, _, values, _, same_level), f in parts
        )

    def pull_back_gradient(self, gradient: Array) -> list[Array]:
        """Convert `gradient`, ∂deviance/∂K, to G = ∂deviance/∂Σ for each block."""
        return [
            values.T @ (gradient * same_level) @ values
            for _, _, values, _, same_level in self.blocks
        ]

    @abstractmethod
    def evaluate(self, parameters: Parameters) -> tuple[float, list[Array], Array]:
        """Return the deviance, G for each block, and the gradient in β."""


class Gaussian(DenseModel):
    """log|V| [+ log|X'V⁻¹X|] + ν (1 + log(2π y'Py/ν)), with V = W⁻¹ + K."""

    fixed_scale = 1.0

    def evaluate(self, parameters: Parameters) -> tuple[float, list[Array], Array]:
        root, failed = linalg.lapack.dpotrf(
            self.compute_covariance(parameters) + np.diag(1 / self.w), lower=1
        )
        if failed:
            return math.inf, [], parameters.fixed
        inverse_root = linalg.lapack.dtrtri(root, lower=1)[0]
        inverse, reml, y = inverse_root.T @ inverse_root, self.case.reml, self.y - self.y.mean()
        basis, triangle = np.linalg.qr(inverse_root @ np.column_stack([self.x, y]))
        pivots = np.abs(triangle.diagonal())
        df = len(y) - 2 * reml
        projected_basis = inverse_root.T @ basis
        deviance = 2 * np.log(root.diagonal()).sum()
        deviance += df * (1 + np.log(2 * np.pi * pivots[-1] ** 2 / df))
        deviance += 2 * reml * np.log(pivots[:-1] * np.abs(self.x_root.diagonal())).sum()
        return (
            deviance,
            self.pull_back_gradient(
                inverse - projected_basis * [reml, reml, df] @ projected_basis.T
            ),
            parameters.fixed,
        )


_INVERSE_LINK_DERIVATIVES = {
    "logit": lambda eta, mean: (mean * special.expit(-eta), 1 - 2 * mean),
    "probit": lambda eta, mean: (np.exp(-(eta**2) / 2) / (2 * np.pi) ** 0.5, -eta),
    "cloglog": lambda eta, mean: (np.exp(eta - np.exp(eta)), 1 - np.exp(eta)),
    "log": lambda eta, mean: (mean, 1),
    "identity": lambda eta, mean: (1, 0),
    "inverse": lambda eta, mean: (-(mean**2), -2 * mean),
}
"""For each link, μ' and μ''/μ' as functions of η and μ."""
_FAILURE_PROBABILITIES = {
    "logit": lambda eta: special.expit(-eta),
    "probit": lambda eta: special.ndtr(-eta),
    "cloglog": lambda eta: np.exp(-np.exp(np.minimum(eta, 5.5))),
}


class Laplace(DenseModel):
    """−2ℓ(η) + a'Ka + log|I + KW| at the mode η = Xβ + Ka, where a is the score."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.has_dispersion = case.family in ("negative_binomial", "gamma")
        self.fixed_scale = {"identity": 3.0, "inverse": 0.02}.get(case.link, 1.0)
        self.variance_floors = [floor * self.fixed_scale**2 for floor in self.variance_floors]
        self.variance_floors += [0.01 * (case.family != "gamma")] * self.has_dispersion
        self.warm_start = np.zeros(len(self.y))

    def convert_parameters(
        self, theta: Mapping[str, float], fixef: Array, dispersion: float
    ) -> Parameters:
        factors = super().convert_parameters(theta, fixef, dispersion).factors
        factors += [np.array([[dispersion**0.5]])] * self.has_dispersion
        return Parameters(factors, self.x_root @ np.asarray(fixef))

    def compute_log_likelihood(self, eta: Array, phi: float) -> float:
        y, w, mean, family = self.y, self.w, INVERSE_LINKS[self.case.link](eta), self.case.family
        if family == "binomial":
            successes = w * y
            failures = w * (1 - y)
            failure = _FAILURE_PROBABILITIES[self.case.link](eta)
            log_binomial_coefficient = -np.log1p(w) - special.betaln(successes + 1, failures + 1)
            return (
                log_binomial_coefficient
                + special.xlogy(successes, mean)
                + special.xlogy(failures, failure)
            ).sum()
        if family == "gamma":
            shape, ratio = w / phi, y / mean
            return (
                shape * (np.log(shape * ratio) - ratio) - special.gammaln(shape) - np.log(y)
            ).sum()
        phi = phi or 1e-100
        log_rising_factorial = np.append(0, np.log1p(phi * np.arange(y.max())).cumsum())[y]
        tail = (y + 1 / phi) * np.log1p(phi * mean)
        return w @ (log_rising_factorial + y * np.log(mean) - tail - special.gammaln(y + 1))

    def compute_score_and_information(self, eta: Array, phi: float) -> Array:
        """Return each row's score and observed information at `eta`, with dispersion `phi`."""
        mean, family = INVERSE_LINKS[self.case.link](eta), self.case.family
        mean_derivative, derivative_ratio = _INVERSE_LINK_DERIVATIVES[self.case.link](eta, mean)
        a, b = {"binomial": (1, -1), "gamma": (0, phi)}.get(family, (1, phi))
        variance, residual = mean * (a + b * mean), self.y - mean
        if family == "binomial":
            failure = _FAILURE_PROBABILITIES[self.case.link](eta)
            variance, residual = mean * failure + 1e-300, self.y * failure - (1 - self.y) * mean
        ratio = mean_derivative / variance
        score = self.w * residual * ratio
        return np.array(
            [
                score,
                self.w * mean_derivative * ratio
                + score * (ratio * (a + 2 * b * mean) - derivative_ratio),
            ]
        )

    def find_mode(self, k: Array, fixed: Array, phi: float) -> tuple[Array, float] | None:
        """Return a and the penalized deviance by Newton's method with step halving, or None."""

        def compute_penalized_deviance(a: Array) -> float:
            value = a @ k @ a - 2 * self.compute_log_likelihood(fixed + k @ a, phi)
            return value if np.isfinite(value) else math.inf

        value, a = min(
            ((compute_penalized_deviance(a), a) for a in (self.warm_start, 0 * self.warm_start)),
            key=lambda x: x[0],
        )
        for _ in range(100 if value < math.inf else 0):
            score, weights = self.compute_score_and_information(fixed + k @ a, phi)
            for curvature in (weights, np.abs(weights)):
                try:
                    step = np.linalg.solve(np.eye(len(a)) + curvature[:, None] * k, score - a)
                except np.linalg.LinAlgError:  # huge weights have absorbed the identity
                    return None
                if (decrement := (score - a) @ k @ step) > -1e-13:
                    break
            for _ in range(40):
                if (trial := compute_penalized_deviance(a + step)) < value + 1e-9:
                    break
                step /= 2
            else:
                return None
            a, value = a + step, trial
            if decrement < 1e-11:
                return a, value
        return None

    def find_mode_by_continuation(
        self, k: Array, fixed: Array, phi: float, mode: tuple[Array, float] | None
    ) -> tuple[Array, float] | None:
        """Return the better of `mode` and the mode found by continuation from K = 0 to `k`."""
        saved_warm_start, self.warm_start = self.warm_start, 0 * self.warm_start
        # Start from a constant η in the link's domain, at which no probability underflows.
        start = 0.0 if self.case.family == "binomial" else np.abs(fixed).mean()
        for fraction in np.concatenate([np.logspace(-12, -1, 12), np.linspace(0.15, 1, 18)]):
            if (
                step := self.find_mode(fraction * k, start + fraction * (fixed - start), phi)
            ) is None:
                break
            self.warm_start = step[0]
        self.warm_start = saved_warm_start
        return min(filter(None, [mode, step]), key=lambda candidate: candidate[1], default=None)

    def evaluate(self, parameters: Parameters) -> tuple[float, list[Array], Array]:
        k, fixed = self.compute_covariance(parameters), self.x @ parameters.fixed
        phi = parameters.factors[-1].item() ** 2 if self.has_dispersion else 0.0
        mode = self.find_mode(k, fixed, phi)
        if mode is None or not self.warm_start.any():
            mode = self.find_mode_by_continuation(k, fixed, phi, mode)
        if mode is None:
            return math.inf, [], parameters.fixed
        self.warm_start, value = mode
        eta, h = fixed + k @ self.warm_start, 1e-5 * self.fixed_scale
        a, weights = self.warm_start, self.compute_score_and_information(eta, phi)[1]
        matrix = np.eye(len(a)) + weights[:, None] * k
        inverse, (sign, log_determinant) = np.linalg.inv(matrix), np.linalg.slogdet(matrix)
        if not sign > 0:
            return math.inf, [], parameters.fixed
        leverage = (k * inverse.T).sum(axis=1)
        weight_derivative = (
            self.compute_score_and_information(eta + h, phi)
            - self.compute_score_and_information(eta - h, phi)
        )[1] / (2 * h)
        adjoint = inverse @ (leverage * weight_derivative)
        outer_product = np.outer(adjoint - a, a)
        gradients = self.pull_back_gradient(
            inverse * weights + (outer_product + outer_product.T) / 2
        )
        if self.has_dispersion:
            h = 1e-5 * (phi + self.variance_floors[-1])
            score_change, weight_change = self.compute_score_and_information(
                eta, phi + h
            ) - self.compute_score_and_information(eta, phi - h)
            log_likelihood_change = self.compute_log_likelihood(
                eta, phi + h
            ) - self.compute_log_likelihood(eta, phi - h)
            change = (
                leverage @ weight_change + adjoint @ k @ score_change - 2 * log_likelihood_change
            )
            gradients.append(np.array([[change / (2 * h)]]))
        return value + log_determinant, gradients, self.x.T @ (adjoint - 2 * a)


def minimize_deviance(
    model: Gaussian | Laplace, parameters: Parameters, step_bound: float, target_decrease: float
) -> tuple[Parameters, float]:
    """Return a local minimum and its deviance, by L-BFGS-B rounds bounded by `step_bound`.

    Stops early once the deviance has decreased by more than `target_decrease`.
    """
    value = initial_value = model.evaluate(parameters)[0]
    for _ in range(200 if math.isfinite(initial_value) else 0):
        previous_value = value
        parameters, value = _run_bounded_lbfgs(
            model, _step_off_boundary(model, parameters), step_bound
        )
        if previous_value - value < 1e-8 or initial_value - value > target_decrease:
            break
    return parameters, value


def compute_scaling_factors(model: DenseModel, parameters: Parameters) -> list[Array]:
    """Return a Cholesky factor of each Σ + cI, where c is about one level's sampling variance."""
    pairs = zip(parameters.factors, model.variance_floors, strict=True)
    return [
        np.linalg.cholesky(f @ f.T + (c + 1e-13 * (f**2).sum()) * np.eye(len(f))) for f, c in pairs
    ]


def _step_off_boundary(model: DenseModel, parameters: Parameters) -> Parameters:
    """Add t·vv' to each Σ, for G's lowest eigenvector v, increasing t while the deviance falls."""
    value, gradients, _ = model.evaluate(parameters)
    if not math.isfinite(value):
        return parameters
    for index, (scaling, gradient) in enumerate(
        zip(compute_scaling_factors(model, parameters), gradients, strict=True)
    ):
        eigenvalues, eigenvectors = np.linalg.eigh(scaling.T @ gradient @ scaling)
        origin = parameters.factors[index]
        for length in [0.003, 0.01, 0.03, 0.1] if eigenvalues[0] < -1e-4 else []:
            factors = list(parameters.factors)
            augmented = np.column_stack([origin, length * scaling @ eigenvectors[:, 0]])
            factors[index] = np.linalg.qr(augmented.T, mode="r").T
            trial = Parameters(factors, parameters.fixed)
            if not (trial_value := model.evaluate(trial)[0]) < value:
                break
            parameters, value = trial, trial_value
    return parameters


def _run_bounded_lbfgs(
    model: Gaussian | Laplace, parameters: Parameters, step_bound: float
) -> tuple[Parameters, float]:
    """Run L-BFGS-B on F + SX, for the scaling factor S and a square X within ±`step_bound`."""
    scalings = compute_scaling_factors(model, parameters)
    initial_value = model.evaluate(parameters)[0]
    block_ends = np.cumsum([scaling.size for scaling in scalings])
    best = [parameters, initial_value]
    step_scale = 0.1  # shortens L-BFGS-B's first step, which has length 1

    def evaluate_objective(x: Array) -> tuple[float, Array]:
        *steps, shift = np.split(step_scale * x, block_ends)
        parts = zip(parameters.factors, scalings, steps, strict=True)
        factors = [f + scaling @ step.reshape(scaling.shape) for f, scaling, step in parts]
        trial = Parameters(factors, parameters.fixed + model.fixed_scale * shift)
        value, gradients, fixed = model.evaluate(trial)
        if not math.isfinite(value):
            return best[1] - initial_value + 10, 0 * x
        if value < best[1]:
            best[:] = trial, value
        gradient = [
            2 * (u.T @ g @ f).ravel() for u, g, f in zip(scalings, gradients, factors, strict=True)
        ]
        return value - initial_value, step_scale * np.concatenate(
            [*gradient, model.fixed_scale * fixed]
        )

    size = block_ends[-1] + len(parameters.fixed)
    options = {"ftol": 1e-11, "gtol": 1e-6, "maxfun": 60, "maxls": 8, "maxcor": 20}
    bounds = optimize.Bounds(
        np.full(size, -step_bound / step_scale), np.full(size, step_bound / step_scale)
    )
    optimize.minimize(evaluate_objective, np.zeros(size), jac=True, bounds=bounds, options=options)
    return best[0], best[1]
