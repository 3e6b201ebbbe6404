"""Bootstrap replicates of a user's function of a fit."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from convlab.arrays import Tensor, Vector
from convlab.covariance.evaluation import SpectralParameters
from convlab.errors import ConvlabError
from convlab.inference.replicates import Refitter, Replicate
from convlab.inference.simulation import Simulator
from convlab.models.default_fit import FitSettings, fit_model
from convlab.models.diagnostics.verdict import Verdict
from convlab.models.fitting import Run
from convlab.models.model import Model
from convlab.models.newton import Newton

_MAX_BATCH_SIZE = 10
"""These refits run one at a time, so a batch is only the unit of progress and of parallel work."""


class StatisticRefitter(Refitter):
    """Applies `statistic` to the fit that `build_fit` makes of each converged refit.

    `names` are the labels that every result must have. An exception in `statistic` propagates.
    """

    def __init__(
        self,
        simulator: Simulator,
        tolerance: float,
        row_probabilities: Vector | None,
        *,
        statistic: Callable[[Any], Any],
        build_fit: Callable[[Run, Verdict, FitSettings], Any],
        names: pd.Index,
    ) -> None:
        super().__init__(simulator, tolerance, row_probabilities)
        self._statistic, self._build_fit, self.names = statistic, build_fit, names
        self.batch_size = min(self.batch_size, _MAX_BATCH_SIZE)

    def _refit_responses(
        self, model: Model, start: SpectralParameters, responses: Tensor
    ) -> list[Replicate]:
        return [self._refit_response(model, start, response) for response in responses]

    def _refit_response(
        self, model: Model, start: SpectralParameters, response: np.ndarray
    ) -> Replicate:
        settings = FitSettings(self.tolerance)
        try:
            run, verdict = fit_model(
                model.with_response(response), Newton(guard=False), settings, start
            )
        except ConvlabError as error:
            return Replicate.from_error(error)
        values = None
        if verdict.has_converged:
            result = convert_statistic(self._statistic(self._build_fit(run, verdict, settings)))
            if not result.index.equals(self.names):
                raise ConvlabError(
                    f"statistic returned {len(result)} values for a replicate, whose labels differ "
                    f"from those of its {len(self.names)} values for the fit."
                )
            values = result.to_numpy()
        return Replicate(values, verdict.status, verdict.distance, verdict.cause)


def convert_statistic(result: Any) -> pd.Series:
    """Return the `result` of a user's statistic as labelled floats, or raise `ConvlabError`."""
    requirement = "statistic must return a number, or a sequence, mapping or Series of numbers"
    try:
        is_scalar = not isinstance(result, Mapping) and np.ndim(result) == 0
        return pd.Series({"statistic": float(result)} if is_scalar else result, dtype=float)
    except (TypeError, ValueError) as error:
        raise ConvlabError(f"{requirement}, not this {type(result).__name__}.") from error
