"""Wald tests of user-specified contrasts of the fixed effects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from convlab.arrays import Matrix, Vector
from convlab.errors import ConvlabError
from convlab.formula.design import Design
from convlab.inference.column_names import NamePattern, resolve_name, split_column_names
from convlab.inference.wald import WaldInference
from convlab.models.values import order_values


def build_contrast_table(
    wald: WaldInference, weights: Any, level: float, joint: bool
) -> pd.DataFrame:
    """Return a t test and an interval at `level` for each contrast, or one F test if `joint`.

    `weights` has any of the forms that `Fit.contrast` accepts. The joint test omits each contrast
    that is a linear combination of earlier ones.
    """
    matrix, labels = parse_contrasts(wald.estimate.model.design, weights)
    if not joint:
        return wald.compute_t_tests(matrix, labels, level)
    # Scale by the least-squares SEs, so that the rank does not depend on the covariates' units.
    scaled = matrix * np.linalg.norm(wald.estimate.model.likelihood.fixed_basis.inverse, axis=1)
    scaled /= np.linalg.norm(scaled, axis=1, keepdims=True)
    ranks = [np.linalg.matrix_rank(scaled[: index + 1]) for index in range(len(matrix))]
    return pd.DataFrame([wald.compute_f_test(matrix[np.diff(ranks, prepend=0) > 0])], ["joint"])


def parse_contrasts(design: Design, weights: Any) -> tuple[Matrix, pd.Index]:
    """Return the contrasts × fixed effects matrix of `weights`, and the contrasts' labels."""
    components = split_column_names(design)
    patterns = {name: [components[name]] for name in design.fixed_names}
    contrasts = _label_contrasts(weights)
    matrix = np.array([_parse_contrast(contrast, patterns) for contrast in contrasts.values()])
    return matrix, pd.Index(list(contrasts), name="contrast")


def _label_contrasts(weights: Any) -> dict[Any, Any]:
    """Return a mapping from label to contrast. Unlabelled contrasts are numbered from 0."""
    if isinstance(weights, pd.DataFrame):
        if not weights.index.is_unique:
            raise ConvlabError("The contrasts' labels must be unique.")
        weights = dict(weights.iterrows())
    is_mapping = isinstance(weights, Mapping)
    if not (is_mapping or isinstance(weights, pd.Series | np.ndarray | list | tuple)):
        raise ConvlabError(f'A contrast is weights such as {{"Days": 7}}, not {weights!r}.')
    entries = list(weights.values() if is_mapping else weights)
    if all(np.isscalar(entry) for entry in entries):
        return {0: weights}
    return dict(weights) if is_mapping else dict(enumerate(entries))


def _parse_contrast(weights: Any, patterns: Mapping[str, NamePattern]) -> Vector:
    """Return one contrast as a vector in the order of `patterns`, with 0 for omitted names."""
    is_positional = isinstance(weights, pd.Series) and isinstance(weights.index, pd.RangeIndex)
    if isinstance(weights, Mapping | pd.Series) and not is_positional:
        named_weights = {}
        for key, weight in weights.items():
            name = resolve_name(key, patterns, "fixed effect")
            if name in named_weights:
                raise ConvlabError(f"A contrast has two weights for the fixed effect {name!r}.")
            named_weights[name] = weight
        weights = dict.fromkeys(patterns, 0.0) | named_weights
    vector = order_values(weights, list(patterns), "A contrast")
    if not vector.any():
        raise ConvlabError("A contrast needs a weight that is not zero.")
    return vector
