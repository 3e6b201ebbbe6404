"""statsmodels' MixedLM as a fitter."""

import inspect
import math
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import version
from typing import Any

import numpy as np

from convlab.errors import ConvlabError
from convlab.models.model import Model
from convlab.study.fitters import mixedlm_call
from convlab.study.fitters.anonymous import (
    AnonymousData,
    assemble_covariances,
    build_anonymous_data,
)
from convlab.study.fitters.base import ExternalFitter, call_with_warnings
from convlab.study.fitters.r_session import RSessionPool
from convlab.study.fitters.result import FitterResult, build_result
from convlab.study.sample import Sample

_OPTIMIZERS = ("bfgs", "lbfgs", "cg", "nm", "powell")
_OPTIONS = ("maxiter", "maxfun", "gtol", "xtol", "ftol", "pgtol", "factr", "m", "do_cg", "niter_sa")
"""The arguments of `MixedLM.fit` that change only the optimization."""


@dataclass(frozen=True)
class Statsmodels(ExternalFitter):
    """`MixedLM.fit`, with `optimizer` as its `method` and `options` as further arguments."""

    optimizer: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    arithmetic = "statsmodels"
    families = ("gaussian",)

    def __post_init__(self) -> None:
        if self.optimizer not in (None, *_OPTIMIZERS):
            raise ConvlabError(
                f"statsmodels has no optimizer {self.optimizer!r}. "
                f"Choose from {', '.join(_OPTIMIZERS)}."
            )
        if not isinstance(self.options, dict) or self.options.keys() - _OPTIONS:
            raise ConvlabError(
                f"statsmodels' `options` is a table with keys among {', '.join(_OPTIONS)}, "
                f"not {self.options!r}."
            )

    @property
    def name(self) -> str:
        return f"statsmodels {self.optimizer}" if self.optimizer else "statsmodels"

    def check_model(self, model: Model, sessions: RSessionPool) -> None:
        super().check_model(model, sessions)
        if not model.family.is_linear or model.design.weights is not None:
            raise ConvlabError("statsmodels' MixedLM takes no `weights` and no `link`.")
        self._build_arguments(model, build_anonymous_data(model))

    def query_version(self, sessions: RSessionPool) -> str:
        return f"statsmodels {version('statsmodels')}"

    def _build_arguments(self, model: Model, data: AnonymousData) -> tuple[dict[str, Any], int]:
        """Return the arguments of `fit_mixedlm`, and the index of the block `random`, or −1."""
        outer: str | None = data.groups[0]
        if not all(data.is_nested(inner, data.groups[0]) for inner in data.groups[1:]):
            outer = None
        candidates = [index for index, block in enumerate(data.blocks) if block.group == outer]
        main_index = max(candidates, key=lambda index: len(data.blocks[index].effects), default=-1)
        others = [block for index, block in enumerate(data.blocks) if index != main_index]
        if any(len(block.effects) > 1 for block in others):
            raise ConvlabError(
                "statsmodels allows correlated effects in one term only, whose group must contain "
                f"the other groups. It cannot fit {model.design.formula}."
            )
        arguments = {
            "fixed": data.fixed,
            "group": outer,
            "random": data.blocks[main_index].effects if outer else [],
            "components": [(block.group, block.effects[0]) for block in others],
            "reml": model.reml,
            "method": self.optimizer,
        }
        return arguments | self.options, main_index

    def fit(
        self, model: Model, sample: Sample, sessions: RSessionPool, restart_state: Any = None
    ) -> FitterResult:
        data = build_anonymous_data(model, sample.compute_row_order(model))
        arguments, main_index = self._build_arguments(model, data)
        import_module("statsmodels.regression.mixed_linear_model")  # outside the timing
        result, messages, seconds = call_with_warnings(
            lambda: mixedlm_call.fit_mixedlm(data.table, start_params=restart_state, **arguments)
        )
        covariances = list(result.vcomp)
        if main_index >= 0:
            covariances.insert(main_index, np.asarray(result.cov_re))
        report = report_mixedlm(result) | {
            "covariances": assemble_covariances(model, covariances),
            "warnings": messages,
        }
        return build_result(model, report, seconds, restart_state=result.params_object)

    def write_script(self, model: Model, sample: Sample, sessions: RSessionPool) -> dict[str, str]:
        data = build_anonymous_data(model, sample.compute_row_order(model))
        lines = [
            f"# {self.query_version(sessions)}. Run in this directory: python reproduce.py",
            "# The columns of data.csv are:",
            *data.describe_columns(),
            inspect.getsource(mixedlm_call).partition("\n")[2] + "\n",
            'data = pd.read_csv("data.csv")',
            f"print(fit_mixedlm(data, **{self._build_arguments(model, data)[0]!r}).summary())\n",
        ]
        return {"reproduce.py": "\n".join(lines), "data.csv": data.table.to_csv(index=False)}


def report_mixedlm(result: Any) -> dict[str, Any]:
    """Return the fixed effects, tests and derivatives that a `MixedLMResults` reports.

    The derivatives are in β and the relative covariances, as statsmodels' own Hessian is.
    """
    with warnings.catch_warnings(action="ignore"):
        report = {
            "dispersion": result.scale,
            "fixef": np.asarray(result.fe_params),
            "se": np.asarray(result.bse_fe),
            "df": math.inf,
            "claims_success": result.converged,
        }
        with suppress(np.linalg.LinAlgError, ValueError):  # they are undefined at a singular fit
            score = np.concatenate(result.model.score_full(result.params_object, calc_fe=True))
            hessian = result.model.hessian(result.params_object)[0]
            report |= {"gradient": -2 * score, "hessian": -2 * hessian}
    return report
