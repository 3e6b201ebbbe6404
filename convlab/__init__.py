"""Mixed models with a truthful verdict on convergence."""

from typing import TYPE_CHECKING

from convlab.errors import ConvergenceWarning, ConvlabError, NoOptimumError
from convlab.lazy import create_lazy_getattr
from convlab.version import __version__ as __version__

if TYPE_CHECKING:
    from convlab import bayes as bayes
    from convlab import datasets as datasets
    from convlab import optimizers as optimizers
    from convlab import study as study
    from convlab.api.advice import simplify as simplify
    from convlab.api.check import check as check
    from convlab.api.check_objective import check_objective as check_objective
    from convlab.api.compare import compare as compare
    from convlab.api.diagnose import diagnose as diagnose
    from convlab.api.files import read_table as read_table
    from convlab.api.fit import Fit as Fit
    from convlab.api.fit import fit as fit
    from convlab.api.fit_collection import FitCollection as FitCollection
    from convlab.api.fit_many import fit_many as fit_many
    from convlab.convergence.function_verdict import ObjectiveVerdict as ObjectiveVerdict
    from convlab.models.diagnostics.verdict import Verdict as Verdict
    from convlab.models.model import Model as Model
    from convlab.models.newton import Newton as Newton
    from convlab.report.slices import plot_slices as plot_slices

_MODULE_BY_NAME = {
    "Fit": "api.fit",
    "FitCollection": "api.fit_collection",
    "Model": "models.model",
    "Newton": "models.newton",
    "ObjectiveVerdict": "convergence.function_verdict",
    "Verdict": "models.diagnostics.verdict",
    "bayes": "bayes",
    "check": "api.check",
    "check_objective": "api.check_objective",
    "compare": "api.compare",
    "datasets": "datasets",
    "diagnose": "api.diagnose",
    "fit": "api.fit",
    "fit_many": "api.fit_many",
    "optimizers": "optimizers",
    "plot_slices": "report.slices",
    "read_table": "api.files",
    "simplify": "api.advice",
    "study": "study",
}
__getattr__ = create_lazy_getattr(__name__, _MODULE_BY_NAME)
__all__ = ["ConvergenceWarning", "ConvlabError", "NoOptimumError"]
__all__ += _MODULE_BY_NAME
