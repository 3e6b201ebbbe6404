"""The `fit_many` function: one model for many responses."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from convlab.api.fit import Fit, build_fit
from convlab.api.fit_collection import FitCollection, collect_fits
from convlab.api.options import create_model
from convlab.api.response_fitter import (
    ResponseFitter,
    ResponseGroup,
    convert_to_response_frame,
    extract_numbers,
)
from convlab.arrays import Indices
from convlab.convergence.assessment import TOLERANCE
from convlab.errors import ConvlabError, NoOptimumError, translate_memory_error
from convlab.families import resolve_family
from convlab.formula.build import build_design
from convlab.formula.columns import suggest_name
from convlab.formula.parse import drop_response, list_columns, list_names, parse_response
from convlab.inference.refit import align_by_label
from convlab.inference.wald import DfMethod, validate_df_method
from convlab.linalg.threads import single_threaded_blas
from convlab.models.criterion import Quadrature
from convlab.models.default_fit import FitSettings
from convlab.models.diagnostics.verdict import Certify, validate_verdict_settings
from convlab.models.many_responses import FitError
from convlab.models.model import Model
from convlab.models.newton import Newton
from convlab.optimizers.solver import compute_function_tolerance
from convlab.tables.frames import convert_to_frame

_DEFAULT_VARIABLE = "response"
"""The left side of a formula that has none."""
_DESIGN_OPTIONS = ("weights", "frequencies", "contrasts", "residual")


@translate_memory_error("this call of fit_many")
@single_threaded_blas
def fit_many(
    formula: str,
    data: Any,
    responses: Any,
    *,
    df: DfMethod = "auto",
    workers: int | None = None,
    tolerance: float = TOLERANCE,
    starts: int = 0,
    quadrature: Quadrature | Literal["auto"] = "auto",
    certify: Certify = False,
    **options: Any,
) -> FitCollection:
    """Fit one mixed model to each of many responses, with the checks and tests of `fit`.

    Parameters
    ----------
    formula : str
        The model, in lme4's syntax. The variable on its left stands for each response in turn, as
        `y` does in `log(y + 1) ~ x + (1 | g)` or `cbind(y, n - y) ~ x + (1 | g)`.
    data : table
        The other columns that `formula` names.
    responses : list of str, table, array or tuple
        Names of columns of `data`, or a table or matrix with a column for each response. A pandas
        DataFrame is aligned with `data` by its index, and any other by position. A tuple of tables
        supplies several variables, as for `cbind(successes, failures)`. Each response omits the
        rows in which it is missing.
    df : {"auto", "satterthwaite", "kenward-roger", "asymptotic"}
        The method of the tests, as in `Fit.coefficients`.
    workers : int, optional
        The maximum number of processes, by default one per core. They are started only if that
        saves time, and do not affect the results.
    tolerance, starts, quadrature, certify, **options
        As in `fit`, for each response.

    Returns
    -------
    FitCollection
        A response that allows no fit, such as a constant one, has the status "failed" and a cause.
        One `ConvergenceWarning` is issued if any verdict is not ok.

    Raises
    ------
    ConvlabError
        If the formula, a predictor or an option is invalid, or `responses` does not match `data`.
    """
    validate_verdict_settings(tolerance, starts, certify)
    if isinstance(formula, str) and formula.lstrip().startswith("~"):
        formula = f"{_DEFAULT_VARIABLE} {formula.lstrip()}"
    left_names, table = list_columns([parse_response(formula)]), convert_to_frame(data)
    right_names = list_names(drop_response(formula))
    if isinstance(responses, list | tuple | pd.Index) and all(map(np.isscalar, responses)):
        frames = [convert_to_response_frame(_select_columns(table, list(responses)))]
        table = table.drop(columns=frames[0].columns.difference(list(right_names)))
    else:
        parts = responses if isinstance(responses, tuple) else (responses,)
        frames = [_align_rows(part, table.index) for part in parts]
    variables = _choose_variables(left_names, right_names, table, len(frames))
    if any(not frame.columns.equals(frames[0].columns) for frame in frames):
        raise ConvlabError("The tables in `responses` must have the same columns, in one order.")

    is_automatic = quadrature == "auto"
    fitter = _FormulaFitter(
        tuple(frames),
        Newton(decrease=compute_function_tolerance(tolerance)),
        FitSettings(tolerance, starts, certify or False, is_automatic),
        df,
        formula,
        table.drop(columns=list(variables), errors="ignore"),
        variables,
        options | {"quadrature": 1 if is_automatic else quadrature},
    )
    fitter.validate_design()
    return collect_fits(fitter, workers)


def _select_columns(table: pd.DataFrame, names: list[Any]) -> pd.DataFrame:
    for name in names:
        if name not in table:
            hint = suggest_name(str(name), map(str, table.columns))
            raise ConvlabError(f"The response '{name}' is not a column of the data. {hint}")
    return table[names]


def _align_rows(responses: Any, index: pd.Index) -> pd.DataFrame:
    """Return `responses` as a frame whose rows are those of the table with this `index`."""
    frame = convert_to_response_frame(responses)
    hint = " Transpose it, so that each response is a column." * (frame.shape[1] == len(index))
    if not isinstance(responses, pd.DataFrame | pd.Series):
        if len(frame) != len(index):
            raise ConvlabError(
                f"`responses` has {len(frame):,} rows, and the data have {len(index):,}.{hint}"
            )
        return frame.set_axis(index)
    if frame.index.equals(index):
        return frame
    if (order := align_by_label(frame.index, index)) is not None:
        return frame.iloc[order]
    absent = index.difference(frame.index, sort=False)
    fault = (
        f"lacks the data's label {absent.tolist()[0]!r}"
        if len(absent)
        else "differs from the data's, and a label repeats"
    )
    hint = hint or " To pair the rows by position, pass its to_numpy()."
    raise ConvlabError(f"The index of `responses` {fault}.{hint}")


def _choose_variables(
    left_names: tuple[str, ...], right_names: tuple[str, ...], table: pd.DataFrame, count: int
) -> tuple[str, ...]:
    """Return the `count` variables that the responses supply: first those that `table` lacks."""
    absent = [name for name in left_names if name not in table]
    if not len(absent) <= count <= len(left_names):
        raise ConvlabError(
            f"`responses` supplies {count} of the variables on the left of the formula, which are "
            f"{', '.join(left_names) or 'none'}. The data lack {', '.join(absent) or 'none'}."
        )
    chosen = sorted(left_names, key=lambda name: name in table)[:count]
    for name in chosen:
        if name in right_names:
            raise ConvlabError(f"'{name}' stands for each response, so it cannot be a predictor.")
    return tuple(name for name in left_names if name in chosen)


@dataclass(frozen=True, eq=False)
class _FormulaFitter(ResponseFitter):
    """Fits `formula` to `table`, with a column of each frame as the corresponding variable."""

    formula: str
    table: pd.DataFrame
    variables: tuple[str, ...]
    options: Mapping[str, Any]

    def validate_design(self) -> None:
        """Raise `ConvlabError` for a fault that no response could avoid."""
        family = resolve_family(self.options.get("family", "gaussian"), self.options.get("link"))
        validate_df_method(self.df, family)
        example = np.random.default_rng(0).choice(family.example_responses, len(self.table))
        table = self.table.assign(**{self.variables[0]: example})
        formula = f"`{self.variables[0]}` ~{self.formula.partition('~')[2]}"
        with suppress(NoOptimumError):
            create_model(formula, table, self.options)

    @single_threaded_blas
    def fit_response(self, index: int) -> Fit:
        return build_fit(self._create_model(index), self.newton, self.settings, None)

    def order_responses(self) -> Indices:
        """Sort by the pattern of missing values, and then by size, which sets the whitening."""
        frame = self.frames[0]
        patterns = pd.factorize(
            np.array(list(map(bytes, np.packbits(frame.isna().to_numpy(bool), axis=0).T)), object)
        )[0]
        with np.errstate(all="ignore"):
            means = (
                frame.mean(numeric_only=True)
                .reindex(frame.columns)
                .to_numpy(float, na_value=np.nan)
            )
        return np.lexsort([means, patterns])

    def group_responses(self, errors: dict[int, FitError]) -> Iterator[ResponseGroup]:
        groups: dict[Hashable, dict[int, np.ndarray]] = {}
        is_plain = parse_response(self.formula).kind == "name"
        numbers = extract_numbers(self.frames[0]) if is_plain else None
        for index in range(self.frames[0].shape[1]):
            try:
                values, levels = (
                    self._evaluate_response(index) if numbers is None else (numbers[index], ())
                )
            except ConvlabError as error:
                errors[index] = error
            else:
                groups.setdefault((np.isnan(values).tobytes(), levels), {})[index] = values
        for members in groups.values():
            # The first valid response provides the model.
            for index in list(members):
                try:
                    model = self._create_model(index)
                except ConvlabError as error:
                    errors[index] = error.with_traceback(None)
                    del members[index]
                else:
                    responses, rows = np.array(list(members.values())), model.design.rows
                    yield ResponseGroup(
                        list(members), model, responses if rows is None else responses[:, rows]
                    )
                    break

    def _build_table(self, index: int) -> pd.DataFrame:
        columns = (frame.iloc[:, index].array for frame in self.frames)
        return self.table.assign(**dict(zip(self.variables, columns, strict=True)))

    def _create_model(self, index: int) -> Model:
        return create_model(self.formula, self._build_table(index), self.options)

    def _evaluate_response(self, index: int) -> tuple[np.ndarray, tuple[str, ...]]:
        """Return the left side of the formula, with NaN in unused rows, and its levels."""
        options = {name: self.options.get(name) for name in _DESIGN_OPTIONS}
        design = build_design(self.formula, self._build_table(index), **options)
        values = np.full((len(self.table), *design.response.shape[1:]), np.nan)
        values[slice(None) if design.rows is None else design.rows] = design.response
        return values, design.response_levels
