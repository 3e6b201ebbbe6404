"""The responses of `Fit.refit_many`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from convlab.api.response_fitter import ResponseFitter, ResponseGroup, extract_numbers
from convlab.errors import ConvlabError
from convlab.inference.refit import complete_response, convert_response, match_response_rows
from convlab.models.estimate import Estimate
from convlab.models.many_responses import FitError


@dataclass(frozen=True, eq=False)
class ManyRefitter(ResponseFitter):
    """Refits the model of `estimate` from its point. `refit` does so for one response."""

    estimate: Estimate
    refit: Callable[[Any], Any]
    labels: pd.Index | None
    """The responses' row labels, or None if they are matched by position."""

    def fit_response(self, index: int) -> Any:
        column = self.frames[0].iloc[:, index]
        return self.refit(column.to_numpy() if self.labels is None else column)

    def group_responses(self, errors: dict[int, FitError]) -> Iterator[ResponseGroup]:
        (frame,), responses = self.frames, {}
        model, start, row_indices = match_response_rows(self.estimate, len(frame), self.labels)
        numbers = extract_numbers(frame)
        for index in range(frame.shape[1]):
            try:
                values = (
                    convert_response(frame.iloc[:, index], model.design.response_levels)
                    if numbers is None
                    else numbers[index]
                )
                responses[index] = complete_response(model, values[row_indices])
            except ConvlabError as error:
                errors[index] = error
        if responses:
            yield ResponseGroup(list(responses), model, np.array(list(responses.values())), start)
