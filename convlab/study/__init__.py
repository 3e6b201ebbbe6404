"""Simulation studies, calibration of thresholds, and optimizer agreement.

The public names are imported on first use. `__init__.pyi` declares them for type checkers.
"""

from convlab.lazy import create_lazy_getattr

_MODULE_BY_NAME = {
    "Agreement": "api.agree",
    "Calibration": "api.calibrate",
    "agree": "api.agree",
    "assert_agreement": "api.agree",
    "assert_no_regression": "api.agree",
    "StudyComparison": "api.compare_studies",
    "calibrate": "api.calibrate",
    "compare": "api.compare_studies",
    "consensus_error": "study.consensus",
    "draw_data": "api.study",
    "load": "study.directory",
    "run": "api.study",
    "run_suite": "api.agree",
    "write_reproduction": "api.study",
}
__getattr__ = create_lazy_getattr(__name__, _MODULE_BY_NAME)
__all__ = list(_MODULE_BY_NAME)
