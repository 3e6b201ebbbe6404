"""Predictions for fitted or new rows, with confidence and prediction intervals."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from convlab.arrays import Indices, Matrix, Vector
from convlab.errors import ConvlabError
from convlab.families import Family
from convlab.formula.encoder import EncodedTerm
from convlab.inference.dense_series import read_series_parameters
from convlab.inference.distributions import (
    compute_normal_critical_value,
    compute_t_critical_value,
    compute_tail_probability,
)
from convlab.inference.prediction_error import EffectRows, PredictionError, ResidualPredictionError
from convlab.inference.prediction_residuals import NewResiduals, ResidualRegression
from convlab.inference.prediction_rows import PredictionRows
from convlab.inference.principal_components import compute_term_factors
from convlab.inference.series_interpolation import AdjacentCells
from convlab.inference.simulation import resolve_seed
from convlab.inference.small_sample.level_df import count_level_df
from convlab.inference.variance_uncertainty import average_over_posterior
from convlab.inference.wald import WaldInference
from convlab.linalg.design_pattern import Grouping
from convlab.models.estimate import Estimate
from convlab.models.likelihood.row_vectors import build_sparse_design

_DRAW_COUNT = 10_000
"""Simulated observations per row. A 2.5% tail then has a Monte Carlo error of 0.16%."""
_CHUNK_ROW_COUNT = 100
"""Rows that are simulated together, which limits each array of draws to 8 MB."""


class Predictor:
    """The linear predictor of the rows of `data`, including the random effects of `groups`.

    Omitted grouping factors and new levels have the population mean effect, 0. If `conditional`,
    each row's residual is predicted too, from the fitted residuals with which it is correlated.
    """

    def __init__(
        self,
        wald: WaldInference,
        data: Any,
        groups: bool | str | Iterable[str],
        new_groups: str,
        conditional: bool = False,
    ) -> None:
        self.wald, self.estimate, model = wald, wald.estimate, wald.estimate.model
        self.rows = PredictionRows(model, data, groups, new_groups)
        self.family, self.random = model.family, model.likelihood.random
        self._compute_eta(conditional)

    def _compute_eta(self, conditional: bool) -> None:
        rows = self.rows
        self.eta = rows.fixed @ self.estimate.fixef_values + rows.offset
        self._terms = list(rows.terms)
        self._later_cells: EncodedTerm | None = None
        self._series_variances: Vector | float = 0.0
        if rows.adjacent_cells:
            self._interpolate_series(rows.adjacent_cells)
        terms = zip(self.random.terms, self._terms, strict=True)
        for fitted_term, term in (*terms, (self.random.series, self._later_cells)):
            if fitted_term is not None and term is not None:
                effects = self.random.extract_term_effects(
                    self.estimate.evaluation.effects[0], fitted_term
                )
                contribution = np.einsum("ij,ij->i", term.values, effects.take(term.codes, axis=0))
                self.eta += (term.codes >= 0) * contribution
        self._regression: ResidualRegression | None = None
        if conditional:
            self._regression = self._regress_residuals()
            self.eta += self._regression.coefficients @ self.estimate.residuals.to_numpy()

    def _interpolate_series(self, cells: AdjacentCells) -> None:
        """Express the effect of the long series in each row by those of its two `cells`."""
        assert self.random.series is not None
        index = self.random.terms.index(self.random.series)
        sd, rho = read_series_parameters(compute_term_factors(self.estimate)[index])
        weights, remainder = cells.compute_weights(rho)
        term, is_new = self._terms[index], cells.codes[0] < 0
        assert term is not None
        self._terms[index] = replace(term, values=term.values * (weights[0] + is_new)[:, None])
        self._later_cells = replace(
            term, values=term.values * weights[1, :, None], codes=np.maximum(cells.codes[1], 0)
        )
        self._series_variances = sd**2 * remainder * ~is_new

    def _locate_residuals(self) -> NewResiduals:
        rows, fitted = self.rows, self.estimate.fitted_residual
        assert fitted is not None
        return NewResiduals(fitted, None if rows.are_fitted else rows.select_complete_rows())

    def _regress_residuals(self) -> ResidualRegression:
        design = self.estimate.model.design
        if design.residual is None:
            raise ConvlabError(
                "conditional=True is for a model with the option residual. Predictions already "
                "include the random effects of groups."
            )
        if None in self.rows.terms:
            raise ConvlabError("conditional=True uses every random effect, so groups must be True.")
        if design.weights is not None:
            raise ConvlabError("conditional=True does not support a model with weights.")
        return self._locate_residuals().regress_on_fitted_rows(len(self.rows))

    def predict_mean(self, scale: str) -> pd.Series:
        """Return the predicted mean of each row on `scale`, "link" or "response"."""
        values = self.eta if scale == "link" else self.family.compute_clipped_mean(self.eta)
        return self.rows.restore_index(pd.DataFrame({"estimate": values}))["estimate"]

    def compute_confidence_intervals(self, scale: str, level: float) -> pd.DataFrame:
        """Return intervals for the mean."""
        rows = self.rows
        is_conditional = rows.groups or self._regression is not None
        df = self._compute_new_level_df(()) if is_conditional else self.wald.compute_df(rows.fixed)
        errors = self._compute_errors(
            Predictor._compute_error_variances, self._compute_error_variances(), df, level
        )
        table = self._build_intervals(*errors)
        return rows.restore_index(
            table if scale == "link" else transform_to_response_scale(table, self.family)
        )

    def compute_prediction_intervals(
        self, scale: str, level: float, weights: str | None, seed: int | None
    ) -> pd.DataFrame:
        """Return intervals for a new observation, from a new level of each omitted group.

        They are t intervals in a Gaussian model, and otherwise quantiles of observations
        simulated with `seed`. `weights` names the column of weights or trials.
        """
        rows, family, dispersion = self.rows, self.family, self.estimate.dispersion
        check_observation_scale(scale, family)
        row_weights, omitted_terms = rows.resolve_weights(weights), rows.build_omitted_terms()
        df = self._compute_new_level_df(omitted_terms)

        def compute_variances(predictor: Predictor) -> Vector:
            variances = predictor._compute_error_variances()
            for term_index, values in omitted_terms.items():
                variances += predictor._compute_population_variances(term_index, values)
            if family.is_linear:
                variances += predictor._compute_residual_variances(row_weights)[0]
            return variances

        variances = compute_variances(self)
        if family.is_linear:
            noise, noise_df = self._compute_residual_variances(row_weights)
            with np.errstate(divide="ignore", invalid="ignore"):  # Satterthwaite's df
                df = variances**2 / ((variances - noise) ** 2 / df + noise**2 / noise_df)
        se, half_widths = self._compute_errors(compute_variances, variances, df, level)
        if family.is_linear:
            return rows.restore_index(self._build_intervals(se, half_widths))
        # Draws of η from t would have no finite mean, so normal ones get its quantile instead.
        eta_sds = half_widths / compute_normal_critical_value(level)
        rng, tail = np.random.default_rng(resolve_seed(seed)), compute_tail_probability(level)
        summaries = np.empty((len(rows), 3))
        for start in range(0, len(rows), _CHUNK_ROW_COUNT):
            chunk = slice(start, start + _CHUNK_ROW_COUNT)
            sds = eta_sds[chunk]
            eta = rng.normal(self.eta[chunk], sds, (_DRAW_COUNT, len(sds)))
            resample_invalid_eta_in_place(eta, family, rng)
            draws = family.simulate_responses(
                eta, rows.build_observations(row_weights[chunk]), dispersion, rng
            )
            limits = np.quantile(draws, [tail, 1 - tail], axis=0, method="inverted_cdf")
            summaries[chunk] = np.column_stack([draws.std(axis=0), *limits])
        table = pd.DataFrame(summaries, columns=["se", "lower", "upper"])
        table.insert(0, "estimate", family.compute_clipped_mean(self.eta))
        return rows.restore_index(table)

    def _compute_residual_variances(self, weights: Vector) -> tuple[Vector, Vector | float]:
        """Return the variance of each row's residual, and its df. A common σ² is taken as known."""
        if self.estimate.fitted_residual is None:
            return self.estimate.dispersion / weights, np.inf
        variances, df = self._locate_residuals().compute_variances(len(self.rows))
        variances = variances if self._regression is None else self._regression.variances
        return variances / weights, np.inf if self.wald.method == "asymptotic" else df

    def _compute_new_level_df(self, omitted_term_indices: Collection[int]) -> Vector:
        """Return, for each row, the fewest df of a variance from which it draws a new level.

        A factor's variance has its level count, less the fixed columns that are constant within its
        levels. The result is infinite for a row without a new level, and for asymptotic inference.
        """
        df, fixed = np.full(len(self.rows), np.inf), self.estimate.model.design.fixed
        for index, (layout, term) in enumerate(
            zip(self.random.terms, self.rows.terms, strict=True)
        ):
            is_new = (
                np.full(len(df), index in omitted_term_indices) if term is None else term.codes < 0
            )
            if is_new.any() and self.wald.method != "asymptotic":
                level_df = max(count_level_df(fixed, layout.term.codes), 1)
                df[is_new] = np.minimum(df[is_new], level_df)
        return df

    def _compute_errors(
        self,
        compute_variances: Callable[[Predictor], Vector],
        variances: Vector,
        df: Vector,
        level: float,
    ) -> tuple[Vector, Vector]:
        """Return each row's standard error, and the half-width of its interval.

        The plug-in `variances` and their `df` give a t interval. If the rows depend on predicted
        effects or residuals, the error is also averaged over the variance parameters, by applying
        `compute_variances` at other values of them. Each row gets the wider of the two intervals.
        """

        def compute_squared_errors(estimate: Estimate) -> Vector:
            if estimate is self.estimate:
                return variances
            other = copy.copy(self)
            other.estimate, other.random = estimate, estimate.model.likelihood.random
            other._compute_eta(has_regression)
            return compute_variances(other) + (other.eta - self.eta) ** 2

        se, has_regression = np.sqrt(np.maximum(variances, 0)), self._regression is not None
        half_widths = np.where(se > 0, se * compute_t_critical_value(level, df), 0.0)
        wald, likelihood = self.wald, self.estimate.model.likelihood
        if not (self.rows.groups or has_regression) or wald.method == "asymptotic" or wald.limit:
            return se, half_widths
        errors = average_over_posterior(self.estimate, compute_squared_errors, has_regression)
        averaged = np.sqrt(np.maximum(errors, se**2))
        dispersion_df = np.minimum(
            likelihood.observation_count - len(likelihood.design.fixed_names),
            np.inf if self._regression is None else self._regression.df,
        )
        critical_value = compute_t_critical_value(
            level, dispersion_df if self.family.is_linear else math.inf
        )
        is_wider = averaged * critical_value > half_widths
        return np.where(is_wider, averaged, se), np.maximum(averaged * critical_value, half_widths)

    def _compute_error_variances(self) -> Vector:
        """Return the prediction error variance of each η, including the effects of new levels."""
        rows, random = self.rows, self.random
        if not rows.groups:
            return self.wald.compute_variances(
                self._subtract_regression(rows.fixed, self.estimate.model.design.fixed)
            )
        values = np.zeros((len(random.whitening), len(rows)))
        new_level_variances = np.zeros(len(rows)) + self._series_variances
        levels = dict.fromkeys(random.symbolic.groupings, np.zeros(len(rows), int))
        for term_index, (fitted_term, term) in enumerate(
            zip(random.terms, self._terms, strict=True)
        ):
            if term is None:
                continue
            is_new = term.codes < 0
            new_level_variances[is_new] += self._compute_population_variances(
                term_index, term.values[is_new]
            )
            fitted_term.whitening.transform_columns(
                term.values * ~is_new[:, None], values[fitted_term.span]
            )
            levels[fitted_term.grouping] = np.maximum(term.codes, 0)
        codes = None if rows.are_fitted else levels
        if self.estimate.fitted_residual is None:
            error = PredictionError(self.estimate)
            fixed = error.compute_adjusted_fixed(rows.fixed, values, codes)
            effect_variances = error.compute_effect_variances(values, codes)
            if random.series and (later := self._later_cells) and later.values.any():
                later_values, grouping = np.zeros_like(values), random.series.grouping
                random.series.whitening.transform_columns(
                    later.values, later_values[random.series.span]
                )
                later_codes = levels | {grouping: later.codes}
                fixed = error.compute_adjusted_fixed(fixed, later_values, later_codes)
                effect_variances += error.compute_effect_variances(later_values, later_codes)
                for other in levels:
                    effect_variances += 2 * error.compute_cross_covariances(
                        EffectRows(other, values, levels[other]),
                        EffectRows(grouping, later_values, later.codes),
                    )
        else:
            fixed, effect_variances = self._decompose_correlated_error(values, codes)
        fixed_variances = WaldInference(self.estimate, "asymptotic").compute_variances(fixed)
        return fixed_variances + effect_variances + new_level_variances

    def _decompose_correlated_error(
        self, values: Matrix, codes: Mapping[Grouping, Indices] | None
    ) -> tuple[Matrix, Vector]:
        """Return the a and z'Pz of `PredictionError`, in a model with a residual covariance."""
        groupings, error = self.random.symbolic.groupings, ResidualPredictionError(self.estimate)
        random = self._subtract_regression(
            build_sparse_design(groupings, values, codes),
            build_sparse_design(groupings, self.random.compute_values()),
        )
        fixed = self._subtract_regression(self.rows.fixed, self.estimate.model.design.fixed)
        return error.compute_adjusted_fixed(fixed, random), error.compute_effect_variances(random)

    def _subtract_regression(self, new: Any, fitted: Any) -> Any:
        """Return `new` rows of X or Z, less the share of the `fitted` ones' residuals."""
        return new if self._regression is None else new - self._regression.coefficients @ fitted

    def _compute_population_variances(self, term_index: int, values: Matrix) -> Vector:
        """Return z'Ψz for each row z of `values`, from a factor of Ψ to avoid cancellation."""
        block, estimate = self.random.terms[term_index].span, self.estimate
        loadings = values @ self.random.build_factor(estimate.theta_values)[block, block]
        return estimate.sigma**2 * np.vecdot(loadings, loadings)

    def _build_intervals(self, se: Vector, half_width: Vector) -> pd.DataFrame:
        """Return the link-scale estimate, se, lower and upper."""
        limits = {"lower": self.eta - half_width, "upper": self.eta + half_width}
        return pd.DataFrame({"estimate": self.eta, "se": se} | limits)


def check_observation_scale(scale: str, family: Family) -> None:
    """Raise `ConvlabError` if `scale` is "link" for an observation of a non-Gaussian `family`."""
    if scale == "link" and not family.is_linear:
        raise ConvlabError("A new observation has an interval only on the response scale.")


def transform_to_response_scale(table: pd.DataFrame, family: Family) -> pd.DataFrame:
    """Apply the inverse link to the estimates and limits of `table`, and the delta method to se."""
    eta = table["estimate"].to_numpy()
    limits = family.compute_clipped_mean(table[["lower", "upper"]].to_numpy())
    return table.assign(
        estimate=family.compute_clipped_mean(eta),
        se=table["se"] * np.abs(family.link.compute_mean_derivative(eta)),
        lower=limits.min(axis=1),
        upper=limits.max(axis=1),
    )


def resample_invalid_eta_in_place(eta: Matrix, family: Family, rng: np.random.Generator) -> None:
    """Replace each draw of `eta` that is outside the link's domain by a valid one, in place.

    `eta` is draws × rows. Replacements are sampled with `rng` from the valid draws of the same row.
    """
    for draws in eta.T if family.requires_positive_eta else ():
        outside = draws <= 0
        if outside.any() and not outside.all():
            draws[outside] = rng.choice(draws[~outside], outside.sum())
