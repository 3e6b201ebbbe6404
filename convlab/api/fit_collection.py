"""The result of fitting many responses."""

from collections.abc import Hashable, Iterator
from typing import Any, cast

import pandas as pd

from convlab.api.response_fitter import ResponseFitter, summarize_in_blocks
from convlab.errors import emit_convergence_warning
from convlab.formula.columns import suggest_name
from convlab.inference.response_tables import ResponseSummary, build_tables


class FitCollection:
    """The fits of one model to many responses, as tables. `fits[name]` is one response's `Fit`.

    Attributes
    ----------
    verdicts : DataFrame
        For each response: status, ok, distance, the result of each check, and the `cause` if it is
        not ok. The status "failed" is a response that allowed no fit.
    criteria : DataFrame
        For each response: deviance, observations and integration_method.
    estimates : DataFrame
        Responses × parameters: the fixed effects, the SDs and correlations under θ's names, and the
        "Residual" SD or the "dispersion". A row is NaN if there is no optimum.
    coefficients : DataFrame
        The rows of `Fit.coefficients`, indexed by response and term. A failed response has none,
        and a coefficient with no finite estimate is NaN.
    """

    def __init__(self, fitter: ResponseFitter, summaries: list[ResponseSummary]) -> None:
        self._fitter = fitter
        tables = build_tables(
            summaries, fitter.frames[0].columns.to_flat_index().rename("response")
        )
        self.verdicts, self.criteria, self.estimates, self.coefficients = tables

    @property
    def counts(self) -> dict[str, int]:
        """The number of responses with each status."""
        return {str(status): n for status, n in self.verdicts["status"].value_counts().items()}

    def to_frame(self) -> pd.DataFrame:
        """Join the tables into one, as for a file.

        Returns
        -------
        DataFrame
            A row for each response and fixed effect, or one row for a failed response. The columns
            are response, term, those of `coefficients`, the variance parameters of `estimates`,
            and those of `criteria` and `verdicts`.
        """
        tests = self.coefficients.reset_index("term")
        variances = self.estimates.drop(columns=tests["term"].unique())
        by_response = pd.concat([variances, self.criteria, self.verdicts], axis=1)
        return tests.join(by_response, how="right").reset_index()

    def __len__(self) -> int:
        return len(self.verdicts)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.verdicts.index)

    def __getitem__(self, name: Hashable) -> Any:
        """Fit the response `name` again on its own, and return the whole `Fit`."""
        names = self.verdicts.index
        if name not in names:
            raise KeyError(
                f"There is no response {name!r}. {suggest_name(str(name), map(str, names))}"
            )
        return self._fitter.fit_response(cast(int, names.get_loc(name)))

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.items())
        return f"Fits to {len(self):,} response{'s' * (len(self) != 1)}: {counts}."


def collect_fits(fitter: ResponseFitter, worker_count: int | None) -> FitCollection:
    """Fit all responses of `fitter` in blocks, and warn once if any verdict is not ok."""
    fits = FitCollection(fitter, summarize_in_blocks(fitter, worker_count))
    if problem_count := int((~fits.verdicts["ok"]).sum()):
        emit_convergence_warning(
            f"{fits} The verdict is not ok for {problem_count:,}: see `verdicts`."
        )
    return fits
