"""Reading a result of statsmodels' MixedLM by its attributes, without importing statsmodels."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from convlab.arrays import Indices, Matrix
from convlab.convergence.coefficients import CoefficientTable
from convlab.errors import ConvlabError
from convlab.families import resolve_family
from convlab.formula.design import Design, RandomTerm
from convlab.interop.covariance import (
    compute_cholesky_factor,
    compute_invertible_factors,
    compute_joint_fixef_covariance,
    pack_theta,
    split_covariance,
)
from convlab.interop.external_fit import ExternalFit, StartValues, require_full_rank
from convlab.interop.printed import evaluate_estimate
from convlab.models.estimate import Estimate
from convlab.models.model import Model

_MIN_RELATIVE_VARIANCE = 2e-10
"""statsmodels computes wrong fixed effects if a relative variance is below half of this."""


@dataclass(frozen=True, eq=False)
class MixedLMFit(ExternalFit):
    """A fit by MixedLM, whose parameters are row-major lower triangles, relative to the scale."""

    use_sqrt: bool
    """Whether the triangle is that of the Cholesky factor, or of the covariance itself."""

    inverts_covariance = True

    def compute_start_values(self, target: Estimate) -> StartValues:
        packed: list[float] = []
        for factor in compute_invertible_factors(target):
            block = factor @ factor.T
            if np.linalg.eigvalsh(block)[0] < _MIN_RELATIVE_VARIANCE:
                block += _MIN_RELATIVE_VARIANCE * np.eye(len(block))
            block = compute_cholesky_factor(*split_covariance(block)) if self.use_sqrt else block
            packed += block[np.tril_indices(len(block))].tolist()
        return {"start_params": packed}

    def compute_fixef_covariance(self, target: Estimate) -> Matrix:
        return compute_joint_fixef_covariance(target)

    def format_restart_code(self, target: Estimate) -> str:
        values = ", ".join(f"{x:.12g}" for x in self.compute_start_values(target)["start_params"])
        arguments = f"start_params=np.array([{values}]), reml={target.model.reml}"
        return f"result = result.model.fit({arguments})"


def is_mixedlm(result: Any) -> bool:
    """Return whether `result` has the attributes of a result of `MixedLM.fit`."""
    return hasattr(result, "cov_re_unscaled") and hasattr(result, "vcomp")


def read_mixedlm(result: Any) -> MixedLMFit:
    """Convert a statsmodels result, keeping its reported fixed effects and scale.

    Parameters
    ----------
    result : MixedLMResults
        The result of `MixedLM.fit`.

    Returns
    -------
    MixedLMFit

    Raises
    ------
    ConvlabError
        If the fit is penalized or constrained, or has an unsupported variance component.
    """
    external_model = result.model
    if not hasattr(result, "freepat"):  # only `fit` sets it
        raise ConvlabError("A fit by fit_regularized is penalised, so it cannot be checked.")
    features = {
        "parameters fixed by free": result.freepat,
        "cov_pen": result.cov_pen,
        # fe_pen is stored only on the model, where each fit overwrites it.
        "fe_pen, which this model's latest fit had": external_model.fe_pen,
    }
    if unsupported := [name for name, value in features.items() if value is not None]:
        raise ConvlabError(
            "This statsmodels fit cannot be checked, because convlab cannot represent a model "
            f"with {unsupported[0]}."
        )
    model = Model.from_design(
        _build_design(external_model), resolve_family("gaussian"), reml=result.reml
    )
    relative = result.params_object
    covariances = [np.asarray(relative.cov_re)] * bool(external_model.k_re)
    covariances += [np.array([[variance]]) for variance in relative.vcomp]
    factors = (compute_cholesky_factor(*split_covariance(matrix)) for matrix in covariances)
    fixef = model.read_fixef(np.asarray(result.fe_params))
    estimate = evaluate_estimate(
        model, pack_theta(model.design.terms, factors), fixef, result.scale
    )
    coefficients = np.asarray(result.fe_params)
    covariance = np.asarray(result.cov_params())[: len(coefficients), : len(coefficients)]
    return MixedLMFit(
        "statsmodels",
        estimate,
        _compute_reported_deviance(result),
        external_model.use_sqrt,
        reported=CoefficientTable.from_covariance(
            model.design.fixed_names,
            coefficients,
            covariance,
        ),
    )


def _compute_reported_deviance(result: Any) -> float:
    """Evaluate statsmodels' deviance. `result.llf` uses the settings of the model's latest fit."""
    external_model = copy.copy(result.model)
    external_model.reml, external_model.cov_pen = result.reml, None
    with warnings.catch_warnings(action="ignore"):
        try:
            return -2 * float(external_model.loglike(result.params_object, profile_fe=False))
        except np.linalg.LinAlgError:
            return np.nan


def _build_design(external_model: Any) -> Design:
    fixed, names = np.asfortranarray(external_model.exog, dtype=float), external_model.exog_names
    names = tuple("(Intercept)" if name == "Intercept" else str(name) for name in names)
    require_full_rank(fixed, names)
    group_rows = [
        np.asarray(external_model.row_indices[label]) for label in external_model.group_labels
    ]
    terms = [_build_group_term(external_model, group_rows)] if external_model.k_re else []
    for index, name in enumerate(external_model.exog_vc.names):
        is_duplicate = any(term.group == name for term in terms)
        group = f"{name} (component {index + 1})" if is_duplicate else str(name)
        terms.append(_build_component_term(group, external_model.exog_vc.mats[index], group_rows))
    return Design(
        formula=str(getattr(external_model, "formula", "")),
        response_name=str(external_model.endog_names),
        response=np.asarray(external_model.endog, dtype=float),
        fixed=fixed,
        fixed_names=names,
        terms=tuple(terms),
    )


def _build_group_term(external_model: Any, group_rows: list[Indices]) -> RandomTerm:
    values, group = np.asarray(external_model.exog_re, dtype=float), "Group"
    columns = [str(name) for name in external_model.data.exog_re_names]
    if (values[:, 0] == 1).all():
        # A formula names the random intercept after the grouping column.
        group, columns[0] = (
            columns[0] if hasattr(external_model, "formula") else group,
            "(Intercept)",
        )
    codes = np.empty(len(values), np.int32)
    for code, row_indices in enumerate(group_rows):
        codes[row_indices] = code
    return RandomTerm(
        group, tuple(columns), values, codes, [*map(str, external_model.group_labels)]
    )


def _build_component_term(name: str, matrices: list[Any], group_rows: list[Indices]) -> RandomTerm:
    """Convert a variance component to a scalar term, with a level for each group and column."""
    entries = sparse.coo_array(sparse.block_diag([sparse.coo_array(block) for block in matrices]))
    entries.eliminate_zeros()
    entry_rows = np.concatenate(group_rows)[entries.row]
    if not len(entry_rows) or np.bincount(entry_rows).max() > 1:
        raise ConvlabError(
            f"The variance component '{name}' cannot be checked: convlab represents one that gives "
            "each row one effect, such as '0 + C(a)', '0 + x' or '0 + C(a):x'."
        )
    levels, entry_codes = np.unique(entries.col, return_inverse=True)
    values, codes = np.zeros((entries.shape[0], 1)), np.zeros(entries.shape[0], np.int32)
    values[entry_rows, 0], codes[entry_rows] = entries.data, entry_codes
    column = "(Intercept)" if (values == 1).all() else "slope"
    return RandomTerm(name, (column,), values, codes, [*map(str, levels)])
