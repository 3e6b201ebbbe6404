"""The Laplace deviance and its Hessian from dense matrices in 60-digit arithmetic.

It shares no code with convlab. With large counts, double precision cannot resolve the curvature in
a group-level effect by second differences.
"""

import mpmath
import numpy as np

from tests.models.exact_gaussian import build_random_columns

DIGITS = 60
DIFFERENCE_STEP = "1e-15"
to_precise = np.frompyfunc(lambda value: mpmath.mpf(float(value)), 1, 1)


def expand_binomial(eta, y, trials, link):
    """Return one row's log-density without its constant, its score and its information."""
    if link == "logit":
        mean = 1 / (1 + mpmath.exp(-eta))
        first, second = mean * (1 - mean), mean * (1 - mean) * (1 - 2 * mean)
    else:
        hazard = mpmath.exp(eta)
        mean, first = -mpmath.expm1(-hazard), hazard * mpmath.exp(-hazard)
        second = first * (1 - hazard)
    success, failure = y / mean, (trials - y) / (1 - mean)
    information = (success / mean + failure / (1 - mean)) * first**2 - (success - failure) * second
    log_density = y * mpmath.log(mean) + (trials - y) * mpmath.log(1 - mean)
    return log_density, (success - failure) * first, information


def expand_log_link(eta, y, size, family):
    """As `expand_binomial`, for the families with a log link. `size` is 1 / dispersion."""
    mean = mpmath.exp(eta)
    if family == "poisson":
        return y * eta - mean, y - mean, mean
    if family == "gamma":
        return -size * (eta + y / mean), size * (y / mean - 1), size * y / mean
    share = mean / (size + mean)
    log_density = y * eta - (y + size) * mpmath.log(size + mean)
    return log_density, y - (y + size) * share, (y + size) * share * (1 - share)


def solve_positive_definite(matrix, vector):
    """Return the solution and the determinant, by Gaussian elimination."""
    rows = np.column_stack([matrix, vector])
    for i in range(len(rows)):
        for j in np.flatnonzero(rows[i + 1 :, i]) + i + 1:
            rows[j, i:] -= rows[i, i:] * (rows[j, i] / rows[i, i])
    solution = rows[:, -1]
    for i in reversed(range(len(rows))):
        solution[i] = (solution[i] - mpmath.fdot(rows[i, i + 1 : -1], solution[i + 1 :])) / rows[
            i, i
        ]
    return solution, mpmath.fprod(rows.diagonal())


class PreciseLaplace:
    """The model `y ~ x + arm + terms`. Its parameters are θ, β and any √dispersion."""

    def __init__(self, data, terms, family, link):
        self.family, self.link = family, link
        z, self.theta_positions = build_random_columns(data, terms)
        self.z, self.z_columns = to_precise(z), [np.flatnonzero(row) for row in z]
        self.fixed = to_precise(np.column_stack([np.ones(len(data)), data.x, data.arm]))
        self.y, self.trials = to_precise(data.y.to_numpy()), to_precise(data.trials.to_numpy())
        self.modes = to_precise(np.zeros(z.shape[1]))

    def expand(self, eta, size):
        rows = zip(eta, self.y, self.trials, strict=True)
        if self.family == "binomial":
            return np.array([expand_binomial(*row, self.link) for row in rows]).T
        return np.array([expand_log_link(*row[:2], size, self.family) for row in rows]).T

    def sum_dispersion_terms(self, size):
        if self.family not in ("gamma", "negative_binomial"):
            return 0
        shared = len(self.y) * (size * mpmath.log(size) - mpmath.loggamma(size))
        if self.family == "gamma":
            return shared + size * sum(map(mpmath.log, self.y))
        return shared + sum(mpmath.loggamma(y + size) for y in self.y)

    def compute_deviance(self, parameters):
        """Return the deviance up to a constant, and keep the modes as the next start."""
        theta_count, factor = len(self.theta_positions), np.zeros([len(self.modes)] * 2, object)
        for value, position in zip(parameters, self.theta_positions, strict=False):
            factor[position] = value
        z = [
            self.z[i, columns] @ factor[np.ix_(columns, columns)]
            for i, columns in enumerate(self.z_columns)
        ]
        rows = list(zip(z, self.z_columns, strict=True))
        fixed, size = self.fixed @ parameters[theta_count : theta_count + 3], parameters[-1] ** -2
        for _ in range(200):
            eta = fixed + [values @ self.modes[columns] for values, columns in rows]
            log_density, score, information = self.expand(eta, size)
            matrix, gradient = to_precise(np.eye(len(self.modes))), -self.modes
            for i, (values, columns) in enumerate(rows):
                matrix[np.ix_(columns, columns)] += np.outer(values, values * information[i])
                gradient[columns] += values * score[i]
            step, determinant = solve_positive_definite(matrix, gradient)
            if (length := max(abs(step))) < 1e-42:
                log_likelihood = log_density.sum() + self.sum_dispersion_terms(size)
                return self.modes @ self.modes - 2 * log_likelihood + mpmath.log(determinant)
            self.modes = self.modes + step / max(1, 2 * length)
        raise AssertionError("The reference found no modes.")

    @mpmath.workdps(DIGITS)
    def compute_covariance_and_distance(self, parameters):
        """Return 2H⁻¹ and √(g'H⁻¹g / 2), by finite differences."""
        x, step = to_precise(parameters), mpmath.mpf(DIFFERENCE_STEP)
        steps, centre = np.eye(len(x), dtype=int).astype(object) * step, self.compute_deviance(x)
        forward = [self.compute_deviance(x + h) - centre for h in steps]
        hessian = mpmath.matrix(len(x))
        for i, j in zip(*np.tril_indices(len(x)), strict=True):
            change = self.compute_deviance(x + steps[i] + steps[j]) - centre
            hessian[i, j] = hessian[j, i] = (change - forward[i] - forward[j]) / step**2
        gradient = np.array([f / step - hessian[i, i] * step / 2 for i, f in enumerate(forward)])
        covariance = 2 * np.array((hessian**-1).tolist())
        distance = mpmath.sqrt(abs(gradient @ covariance @ gradient)) / 2
        return covariance.astype(float), float(distance)
