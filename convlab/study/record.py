"""The content of study.json: a study's settings and the versions of the code that ran it."""

import hashlib
import json
import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from convlab.study.directory import FORMAT, SOURCE_KEY
from convlab.study.faults import NUMERICAL_LIBRARIES
from convlab.study.plan import Plan
from convlab.study.plugins import compute_fingerprint
from convlab.study.settings import ModelSettings, Study
from convlab.study.sources import FunctionSource, SimulationSource
from convlab.version import __version__

_EXCLUDED_PACKAGES = ("api", "bayes", "cli", "interop", "report")
"""The subpackages that no fit runs. Every other source file is hashed, so a new one is included."""
_OPTIONAL_DATA_KEYS = (
    *("missing", "encoding", "date_order", "imbalance", "scale", "offset"),
    *("truth", "sd", "correlation", "sigma"),
)
"""Stored only if set, because format 1 was first written without them."""


def compute_source_digest(package_directory: Path) -> str:
    """Return a digest of the Python and R files in `package_directory` that can affect a fit."""
    sources = {
        path.relative_to(package_directory).parts: path
        for pattern in ("*.py", "*.R")
        for path in package_directory.rglob(pattern)
    }
    digest = hashlib.sha256()
    for parts, path in sorted(sources.items()):
        if parts[0] not in _EXCLUDED_PACKAGES:
            digest.update(path.read_text("utf-8").encode())  # text mode normalizes line endings
    return digest.hexdigest()[:16]


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of the software that a row depends on, as of the first call."""
    return {
        "convlab": __version__,
        SOURCE_KEY: compute_source_digest(Path(__file__).parents[1]),
        "python": ".".join(platform.python_version_tuple()[:2]),
        **{name: version(name) for name in NUMERICAL_LIBRARIES},
    }


def make_record(study: Study, plan: Plan) -> dict[str, Any]:
    """Return the content of study.json. Runs with equal `settings` belong to the same study."""
    optimizers = {
        specification.label: specification.optimizer for _, _, specification in plan.treatments
    }
    settings = {
        "seed": plan.seed,
        "sizes": list(plan.sizes),
        "data": _describe_data_source(study, plan),
        "models": list(map(_describe_model, study.models)),
        "arithmetics": study.arithmetics,
        "optimizers": {
            label: compute_fingerprint(optimizer) for label, optimizer in optimizers.items()
        },
        "time_limit": plan.time_limit,
    } | ({"conditions": study.conditions} if study.conditions else {})
    record = {
        "format": FORMAT,
        "title": study.title,
        "replicates": study.replicates,
        "bad": msgspec.to_builtins(study.bad),
        "settings": settings,
        "versions": get_versions()
        | {f"fitter {label}": version for label, version in plan.fitter_versions.items()},
    }
    return json.loads(json.dumps(record))  # so that it compares equal to a stored record


def _describe_model(model: ModelSettings) -> dict[str, Any]:
    """`residual` is stored only if set, because format 1 was first written without it."""
    settings = msgspec.to_builtins(model)
    return (
        settings
        if model.residual
        else {key: settings[key] for key in settings if key != "residual"}
    )


def _describe_data_source(study: Study, plan: Plan) -> dict[str, Any]:
    """Return the settings of the data source, with a digest of its table or function."""
    source = plan.source
    settings = {
        key: value
        for key, value in msgspec.structs.asdict(study.data).items()
        if value is not None or key not in _OPTIONAL_DATA_KEYS
    }
    if isinstance(source, FunctionSource):
        return compute_fingerprint(
            {"source": "function"} | settings | {"function": source.function}
        )
    if settings.get("model"):
        settings["model"] = _describe_model(settings["model"])
    table, table_name = source.template.table, settings["table"]
    levels = [list(column.cat.categories) for _, column in table.select_dtypes("category").items()]
    digest = hashlib.sha256(pd.util.hash_pandas_object(table).to_numpy().tobytes())
    digest.update(repr([list(table), levels]).encode())
    return msgspec.to_builtins(settings | {"table": None}) | {
        "source": "simulate" if isinstance(source, SimulationSource) else "resample",
        "table": Path(table_name).name if isinstance(table_name, str | Path) else None,
        "contents": digest.hexdigest()[:16],
    }
