"""The names and the order of the columns of fits.csv."""

from collections.abc import Iterable, Mapping
from typing import Any

type Row = dict[str, Any]

EXTERNAL_ARITHMETICS = ("lme4", "glmmTMB", "nlme", "statsmodels", "function")
"""The values of `arithmetic` for fitters that compute their own deviance."""
INFERENCE_PREFIXES = ("estimate_", "se_", "df_", "p_value_")
TEXT_COLUMNS = (
    *("model", "optimizer", "arithmetic", "outcome", "error", "message", "status"),
    *("engine_warning", "fitter_gradient", "fitter_hessian"),
)

_LABELS = "model log10size size rep optimizer arithmetic"
_RESULTS = """outcome error rows parameters
    claims_success message evaluations deviance status gap distance one_step_distance relative_error
    singular max_gradient max_scaled_gradient max_min_gradient max_cholesky_gradient
    max_min_cholesky_gradient min_eig_fd max_eig_fd min_eig_richardson min_eig_exact deviance_noise
    flagged_2014 flagged_size_scaled flagged_lme4 engine_warning"""
_FORMAT_2_RESULTS = """flagged newton_decrement fitter_gradient fitter_hessian resolution
    optimum_deviance optimum_distance fixef_error relative_se_error restart_flagged
    restart_deviance restart_singular optimum_singular"""
_TIMINGS = "seconds_fit seconds_fd seconds_richardson seconds_exact seconds_verdict"
_PREFIXES = (
    *("theta_", "best_", "true_"),
    *(stage + prefix for stage in ("", "optimum_", "restart_") for prefix in INFERENCE_PREFIXES),
)
_DERIVED = """condition failed data_set cluster bad good undefined fits rule fitter parameter
    handling estimate se df p_value truth deviation squared_deviation covers rejects failure cell
    estimates tests bias rmse coverage power rate low high event pairs first second caught missed
    study left_out"""
"""The names that the journal and the report's tables add."""


def list_fit_columns(names: Iterable[str], conditions: Iterable[str], format: int) -> list[str]:
    """Return the columns of a directory's `format`, given the `names` in its journal's rows."""
    results = _RESULTS.split() + (_FORMAT_2_RESULTS.split() if format > 1 else [])
    names = list(names)
    by_parameter = [name for prefix in _PREFIXES for name in names if name.startswith(prefix)]
    return [*_LABELS.split(), *conditions, *results, *by_parameter, *_TIMINGS.split()]


def is_reserved_column(name: str) -> bool:
    """Return whether convlab may write a column called `name`."""
    is_listed = name in f"{_LABELS} {_RESULTS} {_FORMAT_2_RESULTS} {_DERIVED}".split()
    return is_listed or name.startswith(
        (*_PREFIXES, "seconds_", "wald_se_", "optimum_", "restart_")
    )


def prefix_keys(prefix: str, values: Mapping[Any, Any]) -> Row:
    """Return `values` with `prefix` before each key."""
    return {f"{prefix}{name}": value for name, value in values.items()}
