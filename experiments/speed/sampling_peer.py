"""Sample one model with Bambi and nutpie. `sampling.py` runs this in the peer's environment.

The argument is a directory that holds job.json and data.parquet, and receives one peer-N.npz per
repeat. The times exclude building and compiling the model.
"""

import json
import sys
import time
from pathlib import Path

import bambi
import numpy as np
import nutpie
import pandas as pd


def main(directory: Path) -> None:
    job = json.loads((directory / "job.json").read_text())
    sd_priors = {
        name: bambi.Prior("HalfStudentT", nu=df, sigma=scale)
        for name, (scale, df) in job["sd_priors"].items()
    }
    priors = {name: bambi.Prior("Normal", mu=m, sigma=s) for name, (m, s) in job["fixed"].items()}
    for name, sd_prior in sd_priors.items():
        priors[name] = sd_prior if name == "sigma" else bambi.Prior("Normal", mu=0, sigma=sd_prior)
    model = bambi.Model(
        job["formula"],
        pd.read_parquet(directory / "data.parquet"),
        family=job["family"],
        priors=priors,
        auto_scale=False,
        center_predictors=False,
        noncentered=job["noncentred"],
    )
    model.build()
    sds = [name if name == "sigma" else f"{name}_sigma" for name in sd_priors]
    names = [*job["fixed"], *sds, *(name for name in sd_priors if name != "sigma")]
    compiled = nutpie.compile_pymc_model(model.backend.model, var_names=names)
    options = {"chains": 4, "cores": 1, "progress_bar": False, "save_warmup": False}
    nutpie.sample(compiled, draws=10, tune=10, **options)
    for repeat in range(job["repeats"]):
        start_time = time.process_time()
        trace = nutpie.sample(compiled, draws=job["draws"] // 4, seed=repeat + 1, **options)
        seconds = time.process_time() - start_time
        draws = np.concatenate([np.atleast_3d(trace.posterior[name]) for name in names], axis=2)
        versions = f"Bambi {bambi.__version__}, nutpie {nutpie.__version__}"
        np.savez(directory / f"peer-{repeat}.npz", draws=draws, seconds=seconds, versions=versions)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
