"""Objectives with known minima. r_answers.R defines the same ones."""

import json
from pathlib import Path

import numpy as np

from convlab.optimizers import Problem

R_ANSWERS = json.loads(Path(__file__).with_name("r_answers.json").read_text())


def make_problem(objective, start, lower=0.0, gradient=None):
    start = np.array(start, dtype=float)
    return Problem(objective, gradient, start, np.broadcast_to(lower, start.shape).astype(float))


def record_calls(objective):
    """Return a wrapper of `objective`, and the list to which it appends each argument."""
    points = []

    def record_call(x):
        points.append(x.copy())
        return objective(x)

    return record_call, points


def compute_rosenbrock(x):
    return 1000 + 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def compute_rosenbrock_gradient(x):
    return np.array([-400 * x[0] * (x[1] - x[0] ** 2) - 2 * (1 - x[0]), 200 * (x[1] - x[0] ** 2)])


ROW_INDEX = np.arange(48)
FIRST_FACTOR, SECOND_FACTOR = ROW_INDEX // 6, ROW_INDEX % 6
RESPONSE = 2 * np.sin(3 * FIRST_FACTOR) + 3 * np.cos(2 * SECOND_FACTOR) + np.sin(ROW_INDEX**2)


def compute_reml(theta):
    """Compute the dense REML criterion of a balanced 8 × 6 crossed design with an intercept."""
    covariance = np.eye(48)
    for scale, group in zip(theta, (FIRST_FACTOR, SECOND_FACTOR), strict=True):
        covariance += scale**2 * np.equal.outer(group, group)
    centred = RESPONSE - RESPONSE.mean()  # balance makes the mean the GLS estimate
    sum_of_squares = centred @ np.linalg.solve(covariance, centred)
    information = np.linalg.solve(covariance, np.ones(48)).sum()
    log_determinants = np.linalg.slogdet(covariance)[1] + np.log(information)
    return log_determinants + 47 * (1 + np.log(2 * np.pi * sum_of_squares / 47))


def compute_anova_theta():
    """Compute the minimizer of `reml`: in a balanced design, the ANOVA estimates."""
    table = RESPONSE.reshape(8, 6) - RESPONSE.mean()
    row_means, column_means = table.mean(axis=1), table.mean(axis=0)
    residual_variance = ((table - row_means[:, None] - column_means) ** 2).sum() / 35
    return np.sqrt(
        [
            row_means.var(ddof=1) / residual_variance - 1 / 6,
            column_means.var(ddof=1) / residual_variance - 1 / 8,
        ]
    )
