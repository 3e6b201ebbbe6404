"""Synthetic tables of fits, in which the bad fits are known by construction."""

from itertools import product

import numpy as np
import pandas as pd


def make_synthetic_fits(reps=20, sizes=(2, 4, 6), seed=0, bad_share=0.3):
    """Only nlminb has bad fits. Gradients are near rows × 1e-8, or 100 times that if bad."""
    rng = np.random.default_rng(seed)
    grid = product(sizes, range(1, reps + 1), ("nlminb", "nelder_mead", "bobyqa"))
    fits = pd.DataFrame(grid, columns=["log10size", "rep", "optimizer"])
    bad = (fits["optimizer"] == "nlminb") & (rng.random(len(fits)) < bad_share)
    rows = 10.0 ** fits["log10size"]
    gradient = rows * 1e-8 * np.where(bad, 100, 1) * rng.uniform(0.5, 2, len(fits))
    error = np.where(bad, 0.05, 1e-5) * rng.uniform(0.5, 2, len(fits))
    return fits.assign(
        model="m",
        arithmetic="stable",
        outcome="ok",
        rows=rows,
        theta_a=2 * (1 + error),
        best_a=2.0,
        distance=3 * error,
        one_step_distance=3 * error,
        max_gradient=gradient,
        max_scaled_gradient=gradient,
        max_min_gradient=gradient,
        min_eig_fd=1.3 + rows * 1e-5,
        min_eig_richardson=1.3,
        min_eig_exact=1.3,
        deviance_noise=rows * 1e-15,
        seconds_fit=0.3,
        seconds_richardson=0.1,
    )


def mark_as_failed(fits, is_failed, outcome="timeout"):
    """Return `fits` with `outcome` and no numeric results in the rows where `is_failed` is set."""
    label_columns = ["model", "arithmetic", "optimizer", "log10size", "rep"]
    results = fits.drop(columns=label_columns).mask(pd.Series(is_failed, fits.index), axis=0)
    return (
        fits[label_columns]
        .join(results)
        .assign(outcome=np.where(is_failed, outcome, fits["outcome"]))
    )
