"""The choice among the small-sample methods, for each member of a batch of estimates."""

from functools import cached_property

import numpy as np

from convlab.arrays import Mask
from convlab.covariance.parametrization import BOUNDARY_THRESHOLD
from convlab.formula.design import Design
from convlab.inference.small_sample.few_series import has_few_series
from convlab.inference.small_sample.generalized import build_generalized_distribution
from convlab.inference.small_sample.kenward_roger import (
    KenwardRogerDistribution,
    build_kenward_roger_distribution,
)
from convlab.inference.small_sample.level_df import count_level_df
from convlab.inference.small_sample.residual import build_residual_distribution
from convlab.inference.small_sample.sampling import SamplingDistribution
from convlab.inference.small_sample.satterthwaite import build_satterthwaite_distribution
from convlab.models.estimate_batch import EstimateBatch
from convlab.models.guard_starts import has_convex_deviance
from convlab.models.likelihood.gaussian import GaussianLikelihood

_MAX_IGNORED_INFLATION = 1.04
"""A standard error that is too small by this factor raises a type I error of 5% to at most 6%."""
_MAX_FEW_LEVELS = 100
"""Kenward and Roger's inflation is of the order of 1 / levels, so it is not computed for more."""
_MAX_FEW_LEVEL_DF = 2
"""With more df for a variance, treating its zero estimate as known keeps a 5% test below 6%."""


def supports_batches(design: Design) -> bool:
    """Return whether `MethodSelection` takes more than one estimate of `design`."""
    has_long_series = any(term.series for term in design.terms)
    return design.residual is None and not (has_long_series or has_few_series(design))


class MethodSelection:
    """The sampling distributions of `estimates` under a `DfMethod`, each computed on first use.

    For "kenward-roger" the estimates must be by REML.
    """

    def __init__(self, estimates: EstimateBatch, method: str) -> None:
        self._estimates, self._model, self._method = estimates, estimates.model, method

    @cached_property
    def uses_kenward_roger(self) -> Mask:
        """For "auto", whether Satterthwaite's method is too confident.

        With correlated effects or a residual covariance, β̂ depends on their estimates, and
        Satterthwaite's covariance omits that error. Kenward and Roger's is used where it is
        materially larger. Their method is also used where a variance with very few df is estimated
        as zero, since Satterthwaite's df then jump to those of the residual.
        """
        model, count = self._model, len(self._estimates)
        if self._method != "auto" or not model.design.fixed_names:
            return np.full(
                count, self._method == "kenward-roger" and bool(model.design.fixed_names)
            )
        if not model.reml:
            return np.zeros(count, bool)
        mask = self._has_uncertain_zero_variance()
        if self._depends_on_correlations():
            mask |= self.kenward_roger.compute_max_inflation() > _MAX_IGNORED_INFLATION
        return mask

    def _has_uncertain_zero_variance(self) -> Mask:
        design, evaluation = self._model.design, self._estimates.evaluation
        mask = np.zeros(len(evaluation), bool)
        for layout in self._model.likelihood.random.terms if design.residual is None else ():
            if len(layout.term.levels) > len(design.fixed_names) + _MAX_FEW_LEVEL_DF:
                continue
            ratios = evaluation.point.singular_values / evaluation.natural_scales
            is_zero = (ratios[:, layout.span] <= BOUNDARY_THRESHOLD).any(axis=1)
            if is_zero.any():
                level_df = count_level_df(design.fixed, layout.term.codes)
                mask |= is_zero & (0 < level_df <= _MAX_FEW_LEVEL_DF)
        return mask

    def _depends_on_correlations(self) -> bool:
        if self._model.design.residual is not None:
            return True
        likelihood = self._model.likelihood
        assert isinstance(likelihood, GaussianLikelihood)
        has_uncertain_correlation = any(
            layout.span in likelihood.random.parametrization.correlated_spans
            and layout.structure.has_free_entries
            and len(layout.term.levels) <= _MAX_FEW_LEVELS
            for layout in likelihood.random.terms
        )
        return has_uncertain_correlation and not has_convex_deviance(likelihood)

    @cached_property
    def kenward_roger(self) -> KenwardRogerDistribution:
        """The distributions of the members with `uses_kenward_roger`."""
        if self._model.design.residual is None:
            return build_kenward_roger_distribution(self._estimates)
        single = build_residual_distribution(self._estimates.extract_estimate(0))
        return KenwardRogerDistribution(
            single.covariance[None], single.plugin_covariance[None], single.derivatives[None]
        )

    @cached_property
    def default(self) -> SamplingDistribution:
        """The distributions of the other members."""
        estimates = self._estimates
        if self._method == "asymptotic" or not self._model.design.fixed_names:
            return SamplingDistribution.from_known_covariance(estimates.whitened_covariance)
        if self._model.design.residual is not None:
            plugin = estimates.whitened_covariance
            return SamplingDistribution(plugin, plugin, self.kenward_roger.derivatives)
        if self._model.family.is_linear:
            return build_satterthwaite_distribution(estimates)
        return build_generalized_distribution(estimates)
