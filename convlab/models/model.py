"""A mixed model: a design and its likelihood, as a function of θ."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from convlab.arrays import Matrix, Vector
from convlab.errors import ConvlabError
from convlab.families import Family, resolve_family
from convlab.formula.build import build_design
from convlab.formula.design import Design
from convlab.linalg.threads import single_threaded_blas
from convlab.models.criterion import Information, Quadrature, build_likelihood, resolve_criterion
from convlab.models.deviance_function import DevianceFunction
from convlab.models.fixed_theta import minimize_at_theta
from convlab.models.likelihood.accurate import build_accurate_likelihood
from convlab.models.likelihood.base import Likelihood, LikelihoodEvaluation
from convlab.models.likelihood.laplace import LaplaceLikelihood
from convlab.models.likelihood.profiled import ProfiledEvaluation
from convlab.models.values import Values, order_values
from convlab.tables.frames import convert_to_frame

_BOUND_TOLERANCE = 1e-3
"""A correlation this far beyond a bound counts as on it, as when −1/6 is printed as −0.167."""
_MAX_THETA_MAGNITUDE = 1e100
"""Much beyond this, variances overflow."""


class ModelEvaluation(NamedTuple):
    """The result of `Model.evaluate`. Where `deviance` is infinite, the other fields are NaN."""

    deviance: float
    fixef: Vector
    effects: Vector
    """The conditional modes of the random effects, for the whitened columns of Z."""
    dispersion: float


class Model:
    """A mixed model and its data, not yet fitted.

    Parameters
    ----------
    formula : str
        The model in lme4's syntax.
    data : table
        A pandas, polars or Arrow table, or a mapping from names to columns.
    family, link : str
        The response distribution, and its link function. The default link is R's.
    reml : bool
        Whether a Gaussian model uses the REML criterion instead of the likelihood.
    weights : str, optional
        A column of precision weights, or of binomial trials.
    frequencies : str, optional
        A column with the number of times that each row occurs.
    contrasts : mapping, optional
        The coding of each factor.
    residual : str, optional
        The covariance of a Gaussian model's residuals, such as "us(visit | subject)",
        "ar1(visit | subject)" or "diag(arm)". With one, `formula` needs no random term.
    information : {"observed", "expected"}
        The weights in the Laplace approximation's determinant. lme4 uses "expected".
    quadrature : int or str
        The number of adaptive Gauss–Hermite points along each effect of a single grouping factor.
        1 is the Laplace approximation. "accurate" is quadrature with error control for one factor
        or nested factors, and otherwise expectation propagation, which can also be named.
    solver : {"auto", "cholesky", "iterative"}
        "cholesky" is exact. "iterative" estimates the log-determinant, and is far faster for
        crossed factors with thousands of levels each. "auto" chooses by the predicted cost.

    Raises
    ------
    ConvlabError
        If the formula, the data or an option is invalid.
    """

    reml: bool
    information: Information
    quadrature: Quadrature
    likelihood: Likelihood
    _table_index: pd.Index | None = None

    @single_threaded_blas
    def __init__(
        self,
        formula: str,
        data: Any,
        *,
        family: str | Family = "gaussian",
        link: str | None = None,
        reml: bool = True,
        weights: str | None = None,
        frequencies: str | None = None,
        contrasts: Mapping[str, Any] | None = None,
        residual: str | None = None,
        information: Information = "observed",
        quadrature: Quadrature = 1,
        solver: str = "auto",
    ) -> None:
        family, table = resolve_family(family, link), convert_to_frame(data)
        design = build_design(
            formula,
            table,
            weights=weights,
            frequencies=frequencies,
            contrasts=contrasts,
            residual=residual,
        )
        design = replace(design, solver=solver)
        self._build_likelihood(design, family, reml, information, quadrature)
        self._table_index = table.index

    @classmethod
    def from_design(
        cls,
        design: Design,
        family: Family,
        *,
        reml: bool = True,
        information: Information = "observed",
        quadrature: Quadrature = 1,
    ) -> Self:
        """Build a model from matrices that did not come from a formula.

        Parameters
        ----------
        design : Design
            The response and the model matrices.
        family : Family
            The response distribution, with its link.
        reml, information, quadrature
            As in `Model`.

        Returns
        -------
        Model
        """
        model = cls.__new__(cls)
        model._build_likelihood(design, family, reml, information, quadrature)
        return model

    def _build_likelihood(
        self,
        design: Design,
        family: Family,
        reml: bool,
        information: Information,
        quadrature: Quadrature,
    ) -> None:
        options = resolve_criterion(family, reml, information, quadrature)
        self.reml, self.information, self.quadrature = options
        self.likelihood = build_likelihood(design, family, *options)

    def integrate_accurately(self) -> Self:
        """Return the model with `quadrature="accurate"`, sharing its matrices.

        Returns
        -------
        Model
            This model itself if its likelihood is exact, or is integrated accurately already.
        """
        if isinstance(self.quadrature, str) or not isinstance(self.likelihood, LaplaceLikelihood):
            return self
        other = copy.copy(self)
        other.likelihood, other.quadrature = build_accurate_likelihood(self.likelihood), "accurate"
        return other

    @property
    def integration_method(self) -> str:
        """One of "exact", "laplace", "quadrature" and "expectation_propagation"."""
        return self.likelihood.integration_method

    @property
    def solver(self) -> str:
        """The method in use for the random effects' equations: "cholesky" or "iterative"."""
        return "iterative" if self.likelihood.random.is_iterative else "cholesky"

    def with_settings(
        self,
        *,
        reml: bool | None = None,
        information: Information | None = None,
        quadrature: Quadrature | None = None,
        solver: str | None = None,
    ) -> Self:
        """Return the same design and row labels under another criterion.

        Parameters
        ----------
        reml, information, quadrature, solver : optional
            As in `Model`. A setting that is not given is kept.

        Returns
        -------
        Model
        """
        other = self.from_design(
            self.design if solver is None else replace(self.design, solver=solver),
            self.family,
            reml=self.reml if reml is None else reml,
            information=self.information if information is None else information,
            quadrature=self.quadrature if quadrature is None else quadrature,
        )
        other._table_index = self._table_index
        return other

    def with_design(self, design: Design) -> Self:
        """Return the same criterion and row labels for other terms, rows or weights.

        Parameters
        ----------
        design : Design
            Its `rows` refer to this model's table.

        Returns
        -------
        Model
        """
        quadrature = self.quadrature
        if self.integration_method == "expectation_propagation":
            quadrature = "expectation_propagation"  # "accurate" could now select quadrature
        other = copy.copy(self)
        other._build_likelihood(design, self.family, self.reml, self.information, quadrature)
        return other

    def with_response(self, response: Vector | Matrix) -> Self:
        """Return the same model for another response, sharing everything that it can.

        Parameters
        ----------
        response : array
            A value for each row in use, in the form of `design.response`.

        Returns
        -------
        Model
        """
        other = copy.copy(self)
        other.likelihood = self.likelihood.replace_design(replace(self.design, response=response))
        return other

    @property
    def design(self) -> Design:
        """The response and the model matrices."""
        return self.likelihood.design

    @property
    def family(self) -> Family:
        """The response distribution, with its link."""
        return self.likelihood.family

    @property
    def theta_names(self) -> tuple[str, ...]:
        """The names of θ's entries, in lme4's order, and then any of a residual covariance."""
        likelihood = self.likelihood
        return (
            likelihood.parameter_names if self.family.is_linear else likelihood.random.theta_names
        )

    @property
    def row_labels(self) -> pd.Index:
        """The table's index, for the rows in use."""
        if self._table_index is None:
            return pd.RangeIndex(len(self.design.fixed))
        rows = self.design.rows
        return self._table_index if rows is None else self._table_index[rows]

    @single_threaded_blas
    def deviance(
        self, theta: Values, fixef: Values | None = None, dispersion: float | None = None
    ) -> float:
        """Compute the REML criterion or −2 log-likelihood.

        Parameters
        ----------
        theta : sequence, mapping or Series
            The covariance parameters.
        fixef, dispersion : optional
            The fixed effects and the dispersion. Those that are not given are profiled out.

        Returns
        -------
        float
            Infinite where the model is not defined.

        Raises
        ------
        ConvlabError
            If a value is invalid, or a name is unknown or missing.
        """
        if not self.family.is_linear:
            return float(self.evaluate_likelihood(theta, fixef, dispersion).value[0])
        self._validate_dispersion(dispersion)
        evaluation = DevianceFunction(self.likelihood).evaluate(self.read_theta(theta))
        assert isinstance(evaluation, ProfiledEvaluation)
        if not math.isfinite(deviance := float(evaluation.value[0])):
            return math.inf
        return deviance + evaluation.compute_deviance_offset(self.read_fixef(fixef), dispersion)

    @single_threaded_blas
    def gradient(self, theta: Values) -> Vector:
        """Compute the exact gradient in θ of the profiled deviance.

        Parameters
        ----------
        theta : sequence, mapping or Series
            The covariance parameters.

        Returns
        -------
        array
            In the order of `theta_names`.

        Raises
        ------
        ConvlabError
            If `theta` is invalid, or the deviance is infinite there.
        """
        function, parameters = self._profile_parameters(theta)
        return function.compute_gradient(parameters)[: len(self.theta_names)]

    @single_threaded_blas
    def hessian(self, theta: Values) -> Matrix:
        """Compute the Hessian in θ of the profiled deviance, from differences of the gradient.

        Parameters
        ----------
        theta : sequence, mapping or Series
            The covariance parameters.

        Returns
        -------
        array
            With rows and columns in the order of `theta_names`.

        Raises
        ------
        ConvlabError
            If `theta` is invalid, or the deviance is infinite there.
        """
        function, parameters = self._profile_parameters(theta)
        # The long steps of the high-order formula could leave the range of another family's link.
        joint = function.compute_hessian(parameters, high_order=self.family.is_linear)
        size = len(self.theta_names)
        profiled = np.linalg.solve(joint[size:, size:], joint[size:, :size])
        return joint[:size, :size] - joint[:size, size:] @ profiled

    def _profile_parameters(self, theta: Values) -> tuple[DevianceFunction, Vector]:
        """Return the deviance function, and its parameters that are optimal given `theta`."""
        theta = self.read_theta(theta)
        function, parameters = DevianceFunction(self.likelihood), theta
        if not self.family.is_linear:
            profiled = require_finite(self.evaluate_likelihood(theta))
            parameters = self.likelihood.convert_to_parameters(profiled.point)[0]
            parameters[: len(theta)] = theta
            function = DevianceFunction(self.likelihood, known=(parameters, profiled))
        require_finite(function.evaluate(parameters))
        return function, parameters

    @single_threaded_blas
    def evaluate(
        self, theta: Values, fixef: Values | None = None, dispersion: float | None = None
    ) -> ModelEvaluation:
        """Compute the deviance together with the fixed and random effects.

        Parameters
        ----------
        theta, fixef, dispersion
            As in `deviance`, except that a Gaussian model always profiles out β and σ².

        Returns
        -------
        ModelEvaluation
            With the fields `deviance`, `fixef`, `effects` and `dispersion`.

        Raises
        ------
        ConvlabError
            If a value is invalid, or a name is unknown or missing.
        """
        result = self.evaluate_likelihood(theta, fixef, dispersion)
        if not math.isfinite(deviance := float(result.value[0])):
            sizes = (
                len(self.design.fixed_names),
                sum(len(t.levels) * len(t.columns) for t in self.design.terms),
            )
            beta, effects = (np.full(size, np.nan) for size in sizes)
            return ModelEvaluation(math.inf, beta, effects, math.nan)
        dispersion = float(result.dispersion[0])
        return ModelEvaluation(deviance, result.fixef[0], result.effects[0], dispersion)

    def evaluate_likelihood(
        self, theta: Values, fixef: Values | None = None, dispersion: float | None = None
    ) -> LikelihoodEvaluation:
        """Return the likelihood's own record behind `evaluate`, as a batch of one."""
        theta, beta = self.read_theta(theta), self.read_fixef(fixef)
        self._validate_dispersion(dispersion)
        return minimize_at_theta(self.likelihood, theta, beta, dispersion)

    def _validate_dispersion(self, dispersion: float | None) -> None:
        if dispersion is None:
            return
        if not self.family.has_dispersion:
            raise ConvlabError(f"The {self.family.name} family has no dispersion to give.")
        is_valid = isinstance(dispersion, Real) and (
            0 < dispersion < math.inf or (self.family.dispersion_can_vanish and dispersion == 0)
        )
        if not is_valid:
            raise ConvlabError(f"The dispersion must be positive and finite, not {dispersion}.")

    def read_theta(self, theta: Values) -> Vector:
        """Validate θ.

        Parameters
        ----------
        theta : sequence, mapping or Series
            Values by name, or in the order of `theta_names`.

        Returns
        -------
        array
            In the order of `theta_names`.

        Raises
        ------
        ConvlabError
            If a value is invalid, or a name is unknown or missing.
        """
        values = order_values(theta, self.theta_names, "theta")
        if np.abs(values).max(initial=0.0) > _MAX_THETA_MAGNITUDE:
            raise ConvlabError(
                f"theta is too extreme: it must be within ±{_MAX_THETA_MAGNITUDE:g}."
            )
        lower, upper = self.likelihood.lower_bounds, self.likelihood.upper_bounds
        for index in np.flatnonzero(np.isfinite(upper)):
            if (
                not lower[index] - _BOUND_TOLERANCE
                <= values[index]
                <= upper[index] + _BOUND_TOLERANCE
            ):
                raise ConvlabError(
                    f"{self.theta_names[index]} must be between {lower[index]:.3g} and "
                    f"{upper[index]:.3g}, not {values[index]:.6g}."
                )
        return values

    def read_fixef(self, fixef: Values | None) -> Vector | None:
        """Validate the fixed effects.

        Parameters
        ----------
        fixef : sequence, mapping, Series or None
            Values by name, or in the order of the fixed columns.

        Returns
        -------
        array or None
            In the order of the fixed columns, or None if `fixef` is None.

        Raises
        ------
        ConvlabError
            If a value is invalid, or a name is unknown or missing.
        """
        return None if fixef is None else order_values(fixef, self.design.fixed_names, "fixef")

    def __repr__(self) -> str:
        return f"<convlab.Model {self.design.formula!r}, {self.family.name}>"


def require_finite[E: LikelihoodEvaluation](evaluation: E) -> E:
    """Return `evaluation`, or raise ConvlabError if the model is not defined at its point."""
    if not np.isfinite(evaluation.value).all():
        raise ConvlabError(
            "The deviance cannot be evaluated at these parameters: they are too extreme, or put "
            "a mean outside the range of the link."
        )
    return evaluation
