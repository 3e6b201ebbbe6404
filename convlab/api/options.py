"""Validation of the options that `fit`, `check` and `agree` pass to `Model`."""

from collections.abc import Mapping
from inspect import getfullargspec, unwrap
from typing import Any

from convlab.errors import translate_memory_error
from convlab.inference.lookup import require_known_name
from convlab.models.model import Model

_MODEL_OPTION_NAMES = getfullargspec(unwrap(Model.__init__)).kwonlyargs


def create_model(formula: str, data: Any, options: Mapping[str, Any]) -> Model:
    """Return `Model(formula, data, **options)`.

    An unknown name in `options` raises a `ConvlabError` that suggests the closest valid name.
    """
    for name in options:
        require_known_name(name, _MODEL_OPTION_NAMES, "model option")
    with translate_memory_error(f"the matrices of the model {formula}"):
        return Model(formula, data, **options)
