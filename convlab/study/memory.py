"""Estimates of a study's memory requirement, made from its plan before any data set is drawn."""

import psutil

from convlab.errors import ConvlabError
from convlab.study.cgroup import read_cgroup_available_bytes
from convlab.study.plan import Plan
from convlab.study.sample import Sample
from convlab.study.sources import FunctionSource, ResamplingSource

_BYTES_PER_RESULT = 16_000
"""The memory for one fit's row in the journal, the table and the report."""
_BYTES_PER_WORKER = 300e6
"""The memory of a worker process with its libraries loaded and no data."""
_COMPILATION_BYTES = 600e6
"""The additional peak memory of a worker while it compiles kernels."""
_FUNCTION_SOURCE_COLUMN_COUNT = 30
"""The doubles per row assumed for a data function, whose columns are unknown in advance."""
_WORK_VECTOR_COUNT = 20
"""The vectors with one double per row that a fit allocates."""
_BYTES_PER_ORDER_ENTRY = 9
"""The memory per row for the summation order of the sequential arithmetic, with temporaries."""


def read_available_bytes() -> float:
    """Return the available system memory, or the remainder of a cgroup limit if that is smaller."""
    return min(psutil.virtual_memory().available, read_cgroup_available_bytes())


def check_result_memory(fit_count: int) -> None:
    """Raise `ConvlabError` if the rows of `fit_count` fits would exceed the available memory."""
    required_bytes, available_bytes = fit_count * _BYTES_PER_RESULT, read_available_bytes()
    if required_bytes > available_bytes:
        raise ConvlabError(
            f"The results of {fit_count:,} fits need about {required_bytes / 1e9:,.1f} GB of "
            f"memory, and {available_bytes / 1e9:,.1f} GB is available. Use fewer replicates."
        )


def compute_worker_limit(plan: Plan, available_bytes: float) -> int:
    """Return how many workers can each hold the plan's largest data set in `available_bytes`.

    Raises `ConvlabError` if one cannot, unless the data are smaller than an idle worker.
    """
    size = max(plan.sizes)
    data_bytes = plan.source.estimate_row_count(size) * _estimate_bytes_per_row(plan)
    required_bytes = _BYTES_PER_WORKER + data_bytes
    if required_bytes > available_bytes and data_bytes > _BYTES_PER_WORKER:
        raise ConvlabError(
            f"A data set of size {size:,} needs about {required_bytes / 1e9:,.1f} GB of memory, "
            f"and {available_bytes / 1e9:,.1f} GB is available. Use smaller sizes, or resample "
            "rows under the `stable` arithmetic, whose memory does not depend on the size."
        )
    return max(int(available_bytes // (required_bytes + _COMPILATION_BYTES)), 1)


def _estimate_bytes_per_row(plan: Plan) -> float:
    """Estimate the memory per row for three copies of the table and design, and work vectors."""
    source, arithmetics = plan.source, {treatment.arithmetic for treatment in plan.treatments}
    if isinstance(source, FunctionSource):
        return 8 * _FUNCTION_SOURCE_COLUMN_COUNT
    template = source.template
    order_bytes = _BYTES_PER_ORDER_ENTRY if "sequential" in arithmetics else 0
    if not plan.external_fitters and isinstance(source, ResamplingSource) and not template.group:
        return order_bytes  # resampled rows are stored as frequencies
    column_count = 0
    for model in plan.models:
        design = Sample(template.table).build_model(model).design
        width = len(design.fixed_names) + sum(len(term.columns) for term in design.terms)
        column_count = max(column_count, width + template.table.shape[1])
    mean_frequency = template.row_frequencies.mean() if template.group else 1
    copy_count = 3 * mean_frequency if plan.external_fitters else 1  # they get expanded rows
    return 8 * (3 * column_count + _WORK_VECTOR_COUNT) * copy_count + order_bytes * mean_frequency
