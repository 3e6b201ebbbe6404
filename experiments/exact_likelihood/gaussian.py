"""The REML criterion of a Gaussian random-intercept model in closed form, and its minimum."""

import numpy as np
from scipy.optimize import minimize_scalar

from experiments.exact_likelihood.designs import Case, Parameters, build_fixed_matrix

# Ratios of the group SD to the residual SD, 5% apart. Every local minimum among them is refined.
SD_RATIOS = np.r_[0, np.geomspace(1e-3, 1e2, 237)]


class RestrictedLikelihood:
    """The REML criterion of `case`, from the group sums and the cross-products of [X y]."""

    def __init__(self, case: Case) -> None:
        columns = np.column_stack([build_fixed_matrix(case.data), case.data["y"]])
        groups = case.data["g"].to_numpy()
        self.sizes = np.bincount(groups)
        self.sums = np.column_stack([np.bincount(groups, column) for column in columns.T])
        self.cross_products = columns.T @ columns
        self.residual_df = len(columns) - (columns.shape[1] - 1)

    def compute_deviance(self, parameters: Parameters) -> float:
        """Return the criterion, plus the squared Mahalanobis distance of β from its GLS value."""
        variance = parameters.dispersion
        products, log_determinant = self._eliminate(parameters.covariances["g"].item() / variance)
        coefficients = np.r_[-parameters.fixed_effects, 1]
        squares = coefficients @ products @ coefficients
        return (
            log_determinant + self.residual_df * np.log(2 * np.pi * variance) + squares / variance
        )

    def find_minimum(self) -> float:
        """Return the global minimum of the criterion."""
        values = np.array([self._compute_profiled_deviance(ratio) for ratio in SD_RATIOS])
        is_minimum = (values[1:-1] <= values[:-2]) & (values[1:-1] <= values[2:])
        refined = [
            minimize_scalar(self._compute_profiled_deviance, bounds=SD_RATIOS[[i, i + 2]]).fun
            for i in np.flatnonzero(is_minimum)
        ]
        return float(min([values.min(), *refined]))

    def _eliminate(self, variance_ratio: float) -> tuple[np.ndarray, float]:
        """Return [X y]'V⁻¹[X y] and log|V| + log|X'V⁻¹X|, for V = I + `variance_ratio`·ZZ'."""
        shrinkage = variance_ratio / (1 + variance_ratio * self.sizes)
        products = self.cross_products - (self.sums.T * shrinkage) @ self.sums
        log_determinant = np.log1p(variance_ratio * self.sizes).sum()
        return products, log_determinant + np.linalg.slogdet(products[:-1, :-1]).logabsdet

    def _compute_profiled_deviance(self, sd_ratio: float) -> float:
        products, log_determinant = self._eliminate(sd_ratio**2)
        variance = np.linalg.cholesky(products)[-1, -1] ** 2 / self.residual_df
        return log_determinant + self.residual_df * (1 + np.log(2 * np.pi * variance))
