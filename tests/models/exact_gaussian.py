"""A linear mixed model's deviance in 100-digit arithmetic, from dense matrices, without convlab."""

from itertools import combinations_with_replacement

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 100
STEP = mp.mpf(10) ** -30
convert_to_mpf = np.vectorize(mp.mpf, otypes=[object])


def build_random_columns(table, terms):
    """Return Z, and the indices in Λ of each entry of θ. A term is (group, columns, correlated)."""
    columns, factor_indices = [], []
    for group, names, correlated in terms:
        size, levels = len(names), table[group].unique()
        level_starts = len(columns) + size * np.arange(len(levels))
        for level in levels:
            columns += [(table[group] == level) * table.get(name, 1.0) for name in names]
        for j in range(size):
            factor_indices += [
                (level_starts + i, level_starts + j)
                for i in range(j, size if correlated else j + 1)
            ]
    return np.column_stack(columns), factor_indices


class ExactGaussian:
    """y ~ 1 + x + terms, for rows that occur `n` times, with any weights `w` and offset `o`."""

    def __init__(self, table, terms, reml=True):
        z, self.factor_indices = build_random_columns(table, terms)
        ones = np.ones(len(table))
        counts, weights = (convert_to_mpf(ones * table.get(name, 1.0)) for name in "nw")
        response = convert_to_mpf(table.y) - convert_to_mpf(ones * table.get("o", 0.0))
        columns = np.column_stack(
            [convert_to_mpf(z), convert_to_mpf(ones), convert_to_mpf(table.x), response]
        )
        self.products = np.full([columns.shape[1]] * 2, mp.zero)
        for row, total_weight in zip(columns, counts * weights, strict=True):
            nonzero = np.flatnonzero(row)
            self.products[np.ix_(nonzero, nonzero)] += np.outer(
                row[nonzero] * total_weight, row[nonzero]
            )
        self.size, self.reml, self.df = z.shape[1], reml, counts.sum() - 2 * reml
        self.constant = -mp.fdot(counts, map(mp.log, weights))

    def compute_cholesky(self, theta):
        """Return the lower Cholesky factor of [ZΛ X y]'W[ZΛ X y], with I added to ZΛ's block."""
        matrix = self.products
        for _ in range(2):
            scaled = matrix.copy()
            scaled[: self.size] = mp.zero
            for value, (rows, columns) in zip(theta, self.factor_indices, strict=True):
                scaled[columns] += matrix[rows] * value
            matrix = scaled.T
        cholesky = []
        for i, row in enumerate(matrix):
            factor_row = []
            for j in range(i):
                factor_row.append((row[j] - mp.fdot(factor_row, cholesky[j])) / cholesky[j][j])
            cholesky.append(
                [*factor_row, mp.sqrt(row[i] + (i < self.size) - mp.fdot(factor_row, factor_row))]
            )
        return cholesky

    def compute_deviance(self, theta):
        pivots = [
            factor_row[-1] ** 2 for factor_row in self.compute_cholesky(convert_to_mpf(theta))
        ]
        determinant = mp.fprod(pivots[: self.size + 2 * self.reml])
        residual_term = self.df * (1 + mp.log(2 * mp.pi * pivots[-1] / self.df))
        return self.constant + mp.log(determinant) + residual_term

    def compute_fixed_effects(self, theta):
        """Return β and its standard errors."""
        *_, first, second, last = self.compute_cholesky(convert_to_mpf(theta))
        inverse = mp.matrix([[first[-1], second[-2]], [0, second[-1]]]) ** -1
        errors = [last[-1] * mp.norm(inverse[i, :]) / mp.sqrt(self.df) for i in range(2)]
        return np.array(list(inverse * mp.matrix(last[-3:-1])), float), np.array(errors, float)

    def compute_derivatives(self, theta):
        """Return the deviance, and its gradient and Hessian by differences, to 16 digits."""
        theta, steps = convert_to_mpf(theta), convert_to_mpf(np.eye(len(theta))) * STEP
        centre = self.compute_deviance(theta)
        forward, backward = (
            np.array([self.compute_deviance(theta + h * s) for h in steps]) for s in (1, -1)
        )
        hessian = np.empty_like(steps)
        for i, j in combinations_with_replacement(range(len(theta)), 2):
            if i == j:
                change = forward[i] + backward[i] - 2 * centre
            else:
                change = (
                    self.compute_deviance(theta + steps[i] + steps[j])
                    - forward[i]
                    - forward[j]
                    + centre
                )
            hessian[i, j] = hessian[j, i] = change / STEP**2
        return centre, ((forward - backward) / (2 * STEP)).astype(float), hessian.astype(float)
