"""Tables of marginal means, slopes, ratios and comparisons, with Wald tests and intervals."""

from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pandas as pd

from convlab.arrays import Matrix, Vector
from convlab.errors import ConvlabError
from convlab.inference.distributions import check_choice
from convlab.inference.multiplicity import Adjustment, adjust_for_multiplicity
from convlab.inference.reference_grid import LinearFunctions, ReferenceGrid
from convlab.inference.scales import Ratio, Scales, label_scale
from convlab.inference.wald import WaldInference

_TRANSFORMED_COLUMNS = ["estimate", "lower", "upper"]


class Effects:
    """The tables of effects of one fit. Each names its scale, and is NaN where not estimable."""

    def __init__(self, wald: WaldInference, level: float) -> None:
        model = wald.estimate.model
        self._wald, self._level, self._scales = wald, level, Scales(model.design, model.family)

    def tabulate_means(self, grid: ReferenceGrid, scale: str) -> pd.DataFrame:
        """Return the mean of each cell of `grid`, with its interval."""
        check_choice("scale", scale, ("link", "response"))
        scales = self._scales
        table = self._compute_tests(grid.build_means()).drop(columns=["statistic", "p_value"])
        if scale == "link":
            return label_scale(table, scales.link_name)
        values = scales.transform_to_response(table[_TRANSFORMED_COLUMNS].to_numpy())
        derivatives = scales.differentiate_response(table["estimate"].to_numpy())
        return label_scale(_replace_values(table, values, derivatives), scales.response_name)

    def tabulate_slopes(self, grid: ReferenceGrid, covariate: str, scale: str) -> pd.DataFrame:
        """Return the slope in `covariate` in each cell of `grid`, with its test and interval."""
        check_choice("scale", scale, ("link", "ratio"))
        table = self._compute_tests(grid.build_slopes(covariate))
        if scale == "link":
            return label_scale(table, self._scales.format_name(scale, covariate))
        return _convert_to_ratios(table, self._scales.get_ratio(), covariate)

    def tabulate_coefficient_ratios(self) -> pd.DataFrame:
        """Return the exponentiated fixed effects, with their tests and intervals."""
        ratio, names = self._scales.get_ratio(), self._wald.estimate.fixef.index
        table = self._wald.compute_t_tests(np.eye(len(names)), names, self._level)
        return _convert_to_ratios(table, ratio, None)

    def tabulate_comparisons(
        self,
        grid: ReferenceGrid,
        *,
        control: Any,
        slope: str | None,
        scale: str,
        adjust: Adjustment | None,
    ) -> pd.DataFrame:
        """Compare the means or slopes of the cells of `grid`. The options are `Fit.pairwise`'s."""
        check_choice("scale", scale, ("link", "ratio", *(["response"] if slope is None else [])))
        if adjust is None:
            adjust = "tukey" if control is None else "dunnett"
        check_choice("adjust", adjust, get_args(Adjustment.__value__))
        if adjust == "dunnett" and control is None:
            control = tuple(grid.cells[name].iloc[0] for name in grid.names)
        elif adjust == "tukey" and control is not None:
            raise ConvlabError("adjust='tukey' is for all pairs. With control, use 'dunnett'.")
        ratio = self._scales.get_ratio() if scale == "ratio" else None
        pairs = grid.list_comparisons(control, "-" if ratio is None else "/")
        cells = grid.build_means() if slope is None else grid.build_slopes(slope)
        if scale == "response":
            cells = self._linearize_response(cells)
        differences = cells.subtract_pairs(pairs)
        matrix = differences.matrix
        table = adjust_for_multiplicity(
            self._compute_tests(differences),
            pairs.strata,
            adjust,
            self._level,
            lambda rows: self._wald.compute_covariance(matrix[rows]),
        )
        if ratio is not None:
            return _convert_to_ratios(table, ratio, slope)
        return label_scale(table, self._scales.format_difference_name(scale, slope))

    def _compute_tests(self, functions: LinearFunctions) -> pd.DataFrame:
        table = self._wald.compute_t_tests(
            functions.matrix, functions.labels, self._level, functions.offsets
        )
        table.loc[~functions.is_estimable | table["estimate"].isna().to_numpy()] = np.nan
        return table

    def _linearize_response(self, means: LinearFunctions) -> LinearFunctions:
        """Return the tangents of the back-transformed `means` at the estimate: the delta method."""
        eta = self._compute_tests(means)["estimate"].to_numpy()
        derivatives = self._scales.differentiate_response(eta)
        return replace(
            means,
            full_matrix=np.nan_to_num(derivatives)[:, None] * means.full_matrix,
            offsets=self._scales.transform_to_response(eta) - derivatives * (eta - means.offsets),
        )


def _replace_values(table: pd.DataFrame, values: Matrix, derivatives: Vector) -> pd.DataFrame:
    """Return `table` with `values` as its `_TRANSFORMED_COLUMNS`, and a delta-method se."""
    return table.assign(
        estimate=values[:, 0],
        se=table["se"] * np.abs(derivatives),
        lower=values[:, 1:].min(axis=1),
        upper=values[:, 1:].max(axis=1),
    )


def _convert_to_ratios(table: pd.DataFrame, ratio: Ratio, covariate: str | None) -> pd.DataFrame:
    """Exponentiate the differences in `table`, or its slopes in `covariate`. Tests are kept."""
    with np.errstate(over="ignore"):
        values = np.exp(ratio.multiplier * table[_TRANSFORMED_COLUMNS].to_numpy())
    table = _replace_values(table, values, ratio.multiplier * values[:, 0])
    return label_scale(table, ratio.format_name(covariate))
