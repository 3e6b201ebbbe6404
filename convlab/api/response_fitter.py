"""The loop that fits a table of responses, in blocks that can run in parallel."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from convlab.arrays import Indices, Tensor
from convlab.covariance.evaluation import SpectralParameters
from convlab.errors import ConvlabError
from convlab.inference.response_tables import ResponseSummary, summarize_verdicts
from convlab.inference.wald import DfMethod
from convlab.inference.workers import run_tasks
from convlab.models.default_fit import FitSettings
from convlab.models.many_responses import FitError, fit_responses
from convlab.models.model import Model
from convlab.models.newton import Newton
from convlab.optimizers.batch import split_range
from convlab.report.progress import show_progress
from convlab.tables.frames import convert_to_frame

_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE, _BLOCK_VALUES = 8, 500, 200_000
"""A block is the unit of progress and of parallel work, and its responses share their models.
Within the two limits on its responses, it holds about this many values."""


@dataclass(frozen=True, eq=False)
class ResponseGroup:
    """Responses that use the same rows of one design."""

    indices: list[int]
    model: Model
    responses: Tensor
    start: SpectralParameters | None = None


@dataclass(frozen=True, eq=False)
class ResponseFitter(ABC):
    """Fits the columns of `frames`. Each frame holds one of the variables of every response."""

    frames: tuple[pd.DataFrame, ...]
    newton: Newton
    settings: FitSettings
    df: DfMethod

    @abstractmethod
    def fit_response(self, index: int) -> Any:
        """Return the `Fit` of one response."""

    @abstractmethod
    def group_responses(self, errors: dict[int, FitError]) -> Iterator[ResponseGroup]:
        """Yield every response in a group, or else add its index to `errors`."""

    def order_responses(self) -> Indices:
        """Return an order in which responses that can share a batch are adjacent."""
        return np.arange(self.frames[0].shape[1])

    def summarize_responses(self) -> list[ResponseSummary]:
        """Fit all responses, and return their rows of the tables."""
        summarize = partial(summarize_verdicts, settings=self.settings, df=self.df)
        results: dict[int, Any] = {}
        for group in self.group_responses(results):
            arguments = self.newton, self.settings, summarize, group.start
            results.update(
                zip(
                    group.indices,
                    fit_responses(group.model, group.responses, *arguments),
                    strict=True,
                )
            )
        return [
            each if isinstance(each, ResponseSummary) else ResponseSummary.from_error(each)
            for _, each in sorted(results.items())
        ]


def summarize_in_blocks(fitter: ResponseFitter, worker_count: int | None) -> list[ResponseSummary]:
    """Fit all responses of `fitter`, and return their summaries in the order of its columns."""
    order, (row_count, response_count) = fitter.order_responses(), fitter.frames[0].shape
    block_size = min(max(_BLOCK_VALUES // max(row_count, 1), _MIN_BLOCK_SIZE), _MAX_BLOCK_SIZE)
    blocks = (
        replace(fitter, frames=tuple(frame.iloc[:, order[chunk]] for frame in fitter.frames))
        for chunk in split_range(response_count, block_size)
    )
    block_count, summaries = math.ceil(response_count / block_size), []
    with show_progress("Responses", response_count) as advance:
        for block in run_tasks(
            ResponseFitter.summarize_responses, blocks, block_count, worker_count
        ):
            summaries += block
            advance(len(block))
    return [summaries[index] for index in np.argsort(order)]


def convert_to_response_frame(responses: Any) -> pd.DataFrame:
    """Return a table or matrix of `responses` as a frame with a distinct name for each column."""
    if isinstance(responses, np.ndarray | list):
        if np.ndim(responses) != 2:
            raise ConvlabError("A matrix of responses needs two dimensions: rows × responses.")
        frame = pd.DataFrame(responses)
    elif isinstance(responses, pd.Series):
        frame = responses.to_frame()
    else:
        try:
            frame = convert_to_frame(responses).copy(deep=False)
        except ConvlabError as error:
            raise ConvlabError(f"`responses` is not a table or a NumPy matrix. {error}") from None
    if not frame.shape[1]:
        raise ConvlabError("`responses` has no columns.")
    if frame.columns.has_duplicates:
        raise ConvlabError(
            f"`responses` has two columns named {frame.columns[frame.columns.duplicated()][0]!r}."
        )
    return frame


def extract_numbers(frame: pd.DataFrame) -> Tensor | None:
    """Return the columns of `frame` as rows of floats, or None unless all are real numbers."""
    if not all(dtype.kind in "biuf" for dtype in set(frame.dtypes)):
        return None
    return np.ascontiguousarray(frame.to_numpy(float, na_value=np.nan).T)
