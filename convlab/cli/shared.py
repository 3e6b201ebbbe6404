"""Utilities that the commands share: fast imports and JSON output."""

import gc
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from convlab.errors import NoOptimumError


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Suspend garbage collection during imports, then exclude their objects from it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def report_no_optimum_as_json(enabled: bool, key: str | None = None) -> Iterator[None]:
    """If `enabled`, print a `NoOptimumError` as a JSON verdict under `key`, then re-raise it."""
    try:
        yield
    except NoOptimumError as error:
        if enabled:
            fields = {"status": "no_optimum", "ok": False, "cause": str(error)}
            verdict = dict.fromkeys(["distance", "gap", "witness"]) | fields
            print_json({key: verdict} if key else verdict)
        raise


def print_json(value: Any) -> None:
    """Print `value`, which may contain NumPy values, as JSON with null for NaN and infinity."""
    print(json.dumps(_convert_to_json_types(value), indent=2, allow_nan=False))


def _convert_to_json_types(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json_types(item) for item in value]
    if hasattr(value, "tolist"):
        return _convert_to_json_types(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
