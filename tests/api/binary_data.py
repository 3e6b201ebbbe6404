"""Binary data for which the Laplace approximation is poor, and their exact likelihood."""

import numpy as np
import pandas as pd
from scipy import optimize, special

PAIRS_FORMULA = "y ~ x + (1 | g)"
CROSSED_FORMULA = "y ~ x + (1 | g) + (1 | h)"


def simulate_pairs(seed=1, pair_count=60):
    """Return pairs `g` with an SD of 2, crossed with six levels `h` with an SD of 1."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(pair_count), 2)
    x, h = rng.normal(size=len(g)), rng.integers(6, size=len(g))
    eta = 0.3 + x + 2 * rng.normal(size=pair_count)[g] + rng.normal(size=6)[h]
    return pd.DataFrame({"y": rng.binomial(1, special.expit(eta)), "x": x, "g": g, "h": h})


def compute_exact_deviance(model, parameters):
    """Integrate a random-intercept logit `model` at `parameters`, (SD, β), on a fine fixed grid."""
    design, (nodes, spacing) = model.design, np.linspace(-8, 8, 401, retstep=True)
    eta = (design.fixed @ parameters[1:])[:, None] + parameters[0] * nodes
    codes = design.terms[0].codes
    log_densities = np.tile(-(nodes**2 + np.log(2 * np.pi)) / 2, (codes.max() + 1, 1))
    np.add.at(log_densities, codes, special.log_expit((2 * design.response[:, None] - 1) * eta))
    return -2 * special.logsumexp(log_densities, axis=1, b=spacing).sum()


def minimize_exact_deviance(model, start, fixed_index=None):
    """Return SciPy's minimum of the exact deviance, holding `start[fixed_index]` constant."""
    bounds = [(value, value) if k == fixed_index else (None, None) for k, value in enumerate(start)]
    return optimize.minimize(
        lambda parameters: compute_exact_deviance(model, parameters),
        start,
        method="SLSQP",
        bounds=bounds,
        tol=1e-10,
    )
