"""The methods of `Fit` that predict and simulate responses."""

from typing import Any

import pandas as pd

from convlab.api.inference import FitInference
from convlab.errors import translate_memory_error
from convlab.inference.distributions import (
    check_choice,
)
from convlab.inference.prediction import Predictor
from convlab.inference.reference_grid import Names
from convlab.inference.refit import require_optimum
from convlab.inference.scales import Scales, label_scale
from convlab.inference.simulation import Simulator
from convlab.inference.wald import DfMethod, WaldInference
from convlab.linalg.threads import single_threaded_blas


class FitPrediction(FitInference):
    """Adds predictions, with their intervals, and simulation."""

    @translate_memory_error("this call of predict")
    @single_threaded_blas
    def predict(
        self,
        data: Any = None,
        *,
        groups: bool | Names = True,
        new_groups: str = "error",
        conditional: bool = False,
        scale: str = "response",
        interval: str | None = None,
        level: float = 0.95,
        weights: str | None = None,
        seed: int | None = 0,
        df: DfMethod = "auto",
    ) -> pd.Series | pd.DataFrame:
        """Predict the mean response, optionally with intervals.

        Parameters
        ----------
        data : table, optional
            The rows to predict. By default, the fitted rows.
        groups : bool, str or iterable of str
            The grouping factors whose random effects are included: all, none, or those named.
        new_groups : {"error", "population"}
            Whether a new level of a grouping factor is an error or has an effect of zero.
        conditional : bool
            With correlated residuals, whether to predict each row's residual too, from the fitted
            rows of its subject. That suits a missed or future visit. A fitted visit gets its
            observed response.
        scale : {"response", "link"}
            The scale of the results.
        interval : {None, "confidence", "prediction"}
            No interval, an interval for the mean, or an interval for a new observation.
        level : float
            The coverage of the intervals.
        weights : str, optional
            The column of `data` that holds the weights or trials, for prediction intervals.
        seed : int or None
            The random seed for prediction intervals of non-Gaussian models, which are simulated.
        df : {"auto", "satterthwaite", "kenward-roger", "asymptotic"}
            As in `coefficients`, for intervals that include no grouping factor's effects. The
            others, and conditional ones, allow for the error in all variance parameters, unless it
            is "asymptotic".

        Returns
        -------
        Series or DataFrame
            The predictions, or with `interval` the columns estimate, se, lower and upper. Rows with
            a missing predictor are NaN.

        Raises
        ------
        ConvlabError
            If a row has an unknown level or is not estimable, or required `weights` are missing.
        NoOptimumError
            If `interval` is given and the model has no optimum.
        """
        check_choice("scale", scale, ("response", "link"))
        check_choice("interval", interval, (None, "confidence", "prediction"))
        if interval:
            require_optimum(self.verdict)
        wald = self._get_wald(df) if interval else WaldInference(self, df)
        predictor = Predictor(wald, data, groups, new_groups, conditional)
        if interval is None:
            return predictor.predict_mean(scale)
        if interval == "prediction":
            table = predictor.compute_prediction_intervals(scale, level, weights, seed)
        else:
            table = predictor.compute_confidence_intervals(scale, level)
        if scale == "link":
            return self._label_link_scale(table)
        return label_scale(table, Scales(self.model.design, self.model.family).mean_name)

    @translate_memory_error("this call of simulate")
    @single_threaded_blas
    def simulate(
        self, draws: int = 1, *, seed: int | None = None, conditional: bool = False
    ) -> pd.DataFrame:
        """Simulate responses from the fitted model.

        Parameters
        ----------
        draws : int
            The number of responses.
        seed : int, optional
            The random seed.
        conditional : bool
            Whether to keep the fitted random effects instead of drawing new ones.

        Returns
        -------
        DataFrame
            One column per draw. Each row of the data is repeated according to its frequency.

        Raises
        ------
        ConvlabError
            If `draws` or `seed` is out of range, the result exceeds the memory limit, or a
            simulated mean is outside the family's range.
        """
        return Simulator(self, seed, conditional).draw_table(draws)
