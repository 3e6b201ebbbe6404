"""Run the fits and the reference on one simulated data set."""

import time

from threadpoolctl import threadpool_limits

from experiments.exact_likelihood.designs import simulate_case
from experiments.exact_likelihood.fitters import FitRecord, record_convlab_fit
from experiments.exact_likelihood.reference import compute_reference
from experiments.exact_likelihood.summary import Trial


def run_trial(
    design: str, seed: int, r_fits: dict[str, FitRecord], includes_laplace: bool = True
) -> Trial:
    """Fit `simulate_case(design, seed)` with convlab, and measure those fits and `r_fits`."""
    case = simulate_case(design, seed)
    fits = {"default": record_convlab_fit(case)}
    if includes_laplace:
        fits["laplace"] = record_convlab_fit(case, quadrature=1)
    fits |= r_fits
    estimates = {name: fit.parameters for name, fit in fits.items() if fit.parameters is not None}
    with threadpool_limits(1):
        start_time = time.process_time()
        reference = compute_reference(case, estimates)
    return Trial(design, seed, fits, reference, time.process_time() - start_time)
