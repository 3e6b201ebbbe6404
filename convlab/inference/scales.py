"""The scales on which effects are reported, their names, and the maps between them."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from convlab.arrays import Vector
from convlab.errors import ConvlabError
from convlab.families import Family
from convlab.formula.columns import Columns
from convlab.formula.design import Design
from convlab.formula.evaluate import Evaluator
from convlab.formula.parse import list_columns, parse_response
from convlab.formula.syntax import Node


class _Inverse(NamedTuple):
    """The inverse of one monotone operation in the response, and the inverse's derivative."""

    apply: Callable[[Vector], Vector]
    differentiate: Callable[[Vector], Vector]
    slope: float | None = None
    """The derivative, if it is constant."""


class Ratio(NamedTuple):
    """The ratio exp(`multiplier` × d) that a difference d of linear predictors stands for."""

    name: str
    multiplier: float = 1.0

    def format_name(self, covariate: str | None) -> str:
        """Return the name of the ratio between two means, or per unit of `covariate`."""
        return self.name if covariate is None else f"{self.name} per unit of {covariate}"


_INVERSES = {
    "log": _Inverse(np.exp, np.exp),
    "log1p": _Inverse(np.expm1, np.exp),
    "qlogis": _Inverse(special.expit, lambda x: special.expit(x) * special.expit(-x)),
    "asin": _Inverse(lambda x: np.sin(np.clip(x, -math.pi / 2, math.pi / 2)), np.cos),
    "asinh": _Inverse(np.sinh, np.cosh),
    "atanh": _Inverse(np.tanh, lambda x: np.cosh(x) ** -2),
}
_LOGARITHM_BASES = {"log2": 2.0, "log10": 10.0}


class Scales:
    """The link, response and ratio scales of a model.

    The response scale undoes the link, and then as much of the formula's left side as is monotone
    in one argument: `log(y + 1)` is mapped to `y`, and `log(y / n)` to `y/n`. A left side that
    only changes the units, such as `I(y / 1000)`, is kept.
    """

    def __init__(self, design: Design, family: Family) -> None:
        self._design, self._family = design, family

    @cached_property
    def _steps(self) -> list[tuple[_Inverse, Node]]:
        """Each inverse operation, outermost first, with the expression whose value it gives."""
        design = self._design
        if design.encoder is None or self._family.is_discrete:
            return []
        steps = _invert_response(parse_response(design.formula), design.response, design)
        return steps if any(inverse.slope is None for inverse, _ in steps) else []

    @property
    def mean_name(self) -> str:
        """The quantity that the inverse link gives: a probability, or the formula's left side."""
        return "probability" if self._family.mean_is_probability else self._design.response_name

    @property
    def link_name(self) -> str:
        """The quantity that the linear predictor models, such as "log odds" or "log(y)"."""
        link = self._family.link.name
        if link == "logit":
            return "log odds"
        return self.mean_name if link == "identity" else f"{link}({self.mean_name})"

    @property
    def response_name(self) -> str:
        """The quantity that `transform_to_response` gives."""
        return f"{self._steps[-1][1].label} (back-transformed)" if self._steps else self.mean_name

    def format_name(self, scale: str, covariate: str | None = None) -> str:
        """Return the name of a mean on the "link" or "response" `scale`, or of its slope."""
        name = self.link_name if scale == "link" else self.response_name
        return name if covariate is None else f"slope of {name} in {covariate}"

    def format_difference_name(self, scale: str, covariate: str | None = None) -> str:
        """Return the name of a difference between two of the quantities of `format_name`."""
        return f"difference in {self.format_name(scale, covariate)}"

    def transform_to_response(self, eta: Vector) -> Vector:
        """Map linear predictors of any shape to the response scale, clipped to its range."""
        with np.errstate(divide="ignore", over="ignore"):
            values = self._family.compute_clipped_mean(eta)
            for inverse, _ in self._steps:
                values = inverse.apply(values)
        return values

    def differentiate_response(self, eta: Vector) -> Vector:
        """Return the derivative of `transform_to_response` at `eta`."""
        with np.errstate(divide="ignore", over="ignore"):
            values = self._family.compute_clipped_mean(eta)
            derivative = self._family.link.compute_mean_derivative(eta)
            for inverse, _ in self._steps:
                values, derivative = (
                    inverse.apply(values),
                    derivative * inverse.differentiate(values),
                )
        return derivative

    def get_ratio(self) -> Ratio:
        """Return the ratio that a difference on the link scale gives, or raise `ConvlabError`."""
        family, link = self._family, self._family.link.name
        if link in ("logit", "cloglog"):
            return Ratio("odds ratio" if link == "logit" else "hazard ratio")
        if link == "log" and family.is_discrete:
            return Ratio("risk ratio" if family.mean_is_probability else "rate ratio")
        if link == "log":
            return Ratio(f"ratio of mean {self.mean_name}")
        multiplier = 1.0
        for inverse, argument in self._steps if link == "identity" else []:
            if inverse is _INVERSES["qlogis"]:
                return Ratio("odds ratio", multiplier)
            if inverse in (_INVERSES["log"], _INVERSES["log1p"]):
                shift = "" if inverse is _INVERSES["log"] else " + 1"
                return Ratio(f"ratio of geometric mean {argument.label}{shift}", multiplier)
            if inverse.slope is None:
                break
            multiplier *= inverse.slope
        raise ConvlabError(
            f"Differences in {self.link_name} do not correspond to ratios. Ratios need a log, "
            "logit or cloglog link, or a response such as log(y)."
        )


def label_scale(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return `table` with the scale `name` as the name of its column axis, which pandas prints."""
    return table.rename_axis(columns=name)


def _invert_response(node: Node, values: Vector, design: Design) -> list[tuple[_Inverse, Node]]:
    """Return the steps that undo the expression `node`, whose observed values are `values`."""
    steps: list[tuple[_Inverse, Node]] = []
    while True:
        constants = [_evaluate_constant(argument) for argument in node.arguments]
        if constants.count(None) != 1:
            return steps
        argument = node.arguments[constants.index(None)]
        if (inverses := _invert_operation(node, constants, values, design)) is None:
            return steps
        for inverse in inverses:
            steps.append((inverse, argument))
            values = inverse.apply(values)
        node = argument


def _invert_operation(
    node: Node, constants: list[float | None], values: Vector, design: Design
) -> list[_Inverse] | None:
    """Return the inverses of the root of `node` in its one argument that is None in `constants`."""
    match node.head, *constants:
        case "(" | "I" | "+", None:
            return [_invert_affine(1)]
        case "-", None:
            return [_invert_affine(-1)]
        case ("+", None, float(shift)) | ("+", float(shift), None):
            return [_invert_affine(1, shift)]
        case "-", None, float(shift):
            return [_invert_affine(1, -shift)]
        case "-", float(shift), None:
            return [_invert_affine(-1, shift)]
        case ("*", None, float(factor)) | ("*", float(factor), None) if factor:
            return [_invert_affine(factor)]
        case "/", None, float(divisor):
            return [_invert_affine(1 / divisor)]
        case "scale", None, *_ if design.encoder and node.text in design.encoder.transform_states:
            origin, divisor = design.encoder.transform_states[node.text]
            return [_invert_affine(1 / divisor, -origin / divisor)]
        case "/", float(numerator), None if numerator:
            reciprocal = _invert_power(-1, values / numerator)
            return reciprocal and [_invert_affine(numerator), *reciprocal]
        case "^", None, float(power) if power % 2:  # an even power loses the sign
            return _invert_power(power, values)
        case "sqrt", None:
            return _invert_power(0.5, values)
        case "log", None, float(base):
            return [_invert_affine(1 / math.log(base)), _INVERSES["log"]]
        case name, None if name in _LOGARITHM_BASES:
            return [_invert_affine(1 / math.log(_LOGARITHM_BASES[name])), _INVERSES["log"]]
        case name, None if name in _INVERSES:
            return [_INVERSES[name]]
    return None


def _invert_affine(factor: float, shift: float = 0.0) -> _Inverse:
    """Return the inverse of y ↦ `factor` y + `shift`."""
    return _Inverse(lambda x: (x - shift) / factor, lambda x: np.ones_like(x) / factor, 1 / factor)


def _invert_power(power: float, values: Vector) -> list[_Inverse] | None:
    """Return the inverse of y ↦ y^`power` on the side of 0 where `values` lie, if there is one."""
    if values.min() < 0 < values.max():
        return None
    sign = -1.0 if values.min() < 0 else 1.0

    def clip_magnitude(x: Vector) -> Vector:
        return np.abs(np.maximum(sign * x, 0))

    return [
        _Inverse(
            lambda x: sign * clip_magnitude(x) ** (1 / power),
            lambda x: clip_magnitude(x) ** (1 / power - 1) / power,
        )
    ]


def _evaluate_constant(node: Node) -> float | None:
    """Return the number that `node` denotes, or None if it depends on the data or is no number."""
    if list_columns([node]):
        return None
    value = Evaluator(Columns(pd.DataFrame(), [])).evaluate_expression(node)
    return None if isinstance(value, str | tuple) else float(value)
