"""Gaussian designs whose deviance often has several minima, and a dense deviance to check them."""

import numpy as np
import pandas as pd

from convlab.models.fitting import run_optimizer
from convlab.models.newton import Newton


def simulate_unbalanced(seed, large_size=40, small_count=20, small_sd=1.0):
    """Two large groups with no effect and many of size 1 or 2 with one."""
    rng = np.random.default_rng(seed)
    sizes = np.r_[large_size, large_size, rng.integers(1, 3, small_count)]
    effects = np.r_[0, 0, small_sd * rng.normal(size=small_count)]
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, h = rng.normal(size=len(g)), rng.integers(0, 3, len(g))
    return pd.DataFrame({"g": g, "h": h, "x": x, "y": effects[g] + rng.normal(size=len(g))})


def find_local_minimum(model, start=None):
    return run_optimizer(model, Newton(guard=False), start).estimate.evaluation


def compute_dense_deviance(model, theta):
    """Return the textbook profiled deviance at lme4's `theta`, with rows repeated by frequency."""
    design, theta = model.design, list(theta)
    rows = np.arange(len(design.fixed))
    if design.frequencies is not None:
        rows = rows.repeat(design.frequencies.astype(int))
    x, y = design.fixed[rows], design.response[rows]
    if design.offset is not None:
        y = y - design.offset[rows]
    covariance = np.diag(np.ones(len(rows)) if design.weights is None else 1 / design.weights[rows])
    for term in design.terms:
        size, codes = len(term.columns), term.codes[rows]
        factor = np.zeros((size, size))
        for column in range(size):
            for row in range(column, size if term.structure == "us" else column + 1):
                factor[row, column] = theta.pop(0)
        loadings = term.values[rows] @ factor
        covariance += (codes[:, None] == codes) * (loadings @ loadings.T)
    cholesky = np.linalg.cholesky(covariance)
    x, y = np.linalg.solve(cholesky, x), np.linalg.solve(cholesky, y)
    residual = y - x @ np.linalg.lstsq(x, y)[0]
    is_restricted = model.likelihood.is_restricted
    df = len(y) - is_restricted * x.shape[1]
    determinants = 2 * np.log(cholesky.diagonal()).sum()
    determinants += is_restricted * np.linalg.slogdet(x.T @ x)[1]
    return determinants + df * (1 + np.log(2 * np.pi * (residual @ residual) / df))
