"""The true parameter values of a data set, expressed in the parameters of a fitted model."""

from dataclasses import dataclass

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.errors import ConvlabError
from convlab.formula.columns import suggest_name
from convlab.formula.sparsity import are_matrices_equal
from convlab.interop.covariance import get_theta_indices, split_covariance
from convlab.models.estimate import Estimate
from convlab.models.model import Model

_SPAN_TOLERANCE = 1e-8
"""A residual or a coefficient's contribution below this fraction of ‖η‖ is rounding error."""
_RESIDUAL_SD = "sd_Residual"


def summarize_variances(estimate: Estimate) -> dict[str, float]:
    """Return the SDs and correlations of `estimate`, as `sd_NAME` and `cor_NAME` by θ's names."""
    components = estimate.variance_components
    prefixes = np.where(components["with"].isna(), "sd_", "cor_")
    rows = zip(prefixes, components.index, components["sd_or_corr"], strict=True)
    return {f"{prefix}{name}": float(value) for prefix, name, value in rows}


@dataclass(frozen=True, eq=False)
class StatedTruth:
    """True values that the study file states, by parameter name."""

    values: dict[str, float]

    def express_for(self, model: Model) -> dict[str, float]:
        """Return the true values by the parameter names of `model`."""
        return self.values

    def check_names(self, models: list[Model]) -> None:
        """Raise `ConvlabError` if a name is a parameter of none of `models`."""
        names = [name for model in models for name in model.design.fixed_names]
        for model in models:
            names += [prefix + name for name in model.theta_names for prefix in ("sd_", "cor_")]
        for name in self.values.keys() - {*names, _RESIDUAL_SD}:
            hint = suggest_name(name, names)
            raise ConvlabError(f"`data.truth` has '{name}', a parameter of no model. {hint}")


@dataclass(frozen=True, eq=False)
class SimulatedTruth:
    """The `parameters` from which a response was simulated."""

    parameters: Estimate
    is_transformed: bool
    """Whether predictors were scaled or offset after the simulation."""

    def express_for(self, model: Model) -> dict[str, float]:
        """Return the true values by the parameter names of `model`.

        If `model` can represent the true linear predictor, its true fixed effects are those that
        do, whatever its coding. Otherwise they are matched by name, as the variances are, unless a
        scale or an offset has changed what the names mean.
        """
        true_family, family = self.parameters.model.family, model.family
        if (true_family.name, true_family.link.name) != (family.name, family.link.name):
            return {}
        true_names = self.parameters.model.design.fixed_names
        values = dict(zip(true_names, self.parameters.fixef_values.tolist(), strict=True))
        values |= summarize_variances(self.parameters)
        if self.is_transformed:
            values = {name: values[name] for name in values.keys() & {_RESIDUAL_SD}}
            values |= self._transform_variances(model)
        elif model.design.fixed_names == true_names and (
            are_matrices_equal(model.design.fixed, self.parameters.model.design.fixed)
        ):
            return values
        coefficients = _solve_exactly(np.asarray(model.design.fixed), self._compute_target(model))
        if coefficients is None:
            return values
        return values | dict(zip(model.design.fixed_names, coefficients.tolist(), strict=True))

    def _transform_variances(self, model: Model) -> dict[str, float]:
        """Return the SDs and correlations for the transformed columns Z of `model`.

        If ZT gives the simulation's columns, the covariance Σ becomes TΣT'. The result is empty
        if the random terms differ in another way, or if their structure cannot express TΣT'.
        """
        true_model, rows = self.parameters.model, model.design.rows
        if model.theta_names != true_model.theta_names:
            return {}
        values, names = {}, iter(model.theta_names)
        for term, true_term, covariance in zip(
            model.design.terms, true_model.design.terms, self.parameters.covariances, strict=True
        ):
            true_columns = true_term.values if rows is None else true_term.values[rows]
            columns = [_solve_exactly(term.values, column) for column in true_columns.T]
            if term.structure not in ("us", "diag") or any(each is None for each in columns):
                return {}
            transform = np.array(columns).T
            sds, correlations = split_covariance(transform @ covariance.to_numpy() @ transform.T)
            if term.structure == "diag" and not np.allclose(correlations, np.eye(len(sds))):
                return {}
            for row, column in zip(*get_theta_indices(term), strict=True):
                if row == column:
                    values[f"sd_{next(names)}"] = float(sds[row])
                else:
                    is_defined = sds[row] * sds[column] > 0
                    correlation = correlations[row, column] if is_defined else np.nan
                    values[f"cor_{next(names)}"] = float(correlation)
        return values

    def _compute_target(self, model: Model) -> Vector:
        """Return the true offset + Xβ, minus the offset of `model`, for the rows that it uses."""
        true_design, design = self.parameters.model.design, model.design
        target = true_design.fixed @ self.parameters.fixef_values
        target += 0 if true_design.offset is None else true_design.offset
        target = target if design.rows is None else target[design.rows]
        return target if design.offset is None else target - design.offset


type Truth = StatedTruth | SimulatedTruth


def _solve_exactly(matrix: Matrix, target: Vector) -> Vector | None:
    """Return x such that `matrix` x = `target`, with exact zeros, or None if there is none."""
    norms = np.linalg.norm(matrix, axis=0)
    contributions = np.linalg.lstsq(matrix / norms, target)[0]
    tolerance = _SPAN_TOLERANCE * np.linalg.norm(target)
    if np.linalg.norm(matrix / norms @ contributions - target) > tolerance:
        return None
    return np.where(np.abs(contributions) <= tolerance, 0.0, contributions / norms)
