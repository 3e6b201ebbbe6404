"""An interpreter for the expressions in a formula. It never executes user text as Python."""

import inspect
from functools import cache
from typing import Any

import numpy as np

from convlab.arrays import Vector
from convlab.errors import ConvlabError
from convlab.formula.calls import Basis, Call
from convlab.formula.columns import Columns, suggest_name
from convlab.formula.factors import Factor, build_numeric_factor, format_label
from convlab.formula.functions import ELEMENTWISE_FUNCTIONS, FUNCTIONS
from convlab.formula.syntax import Node
from convlab.tables.numbers import MAX_EXACT_INTEGER

_ARITHMETIC_OPERATORS: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
}
_COMPARISON_OPERATORS: dict[str, np.ufunc] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
_LOGICAL_OPERATORS: dict[str, np.ufunc] = {
    "&": np.logical_and,
    "|": np.logical_or,
    "!": np.logical_not,
}
_MAX_RANGE_LENGTH = 10_000
_get_signature = cache(inspect.signature)


class Evaluator:
    """Evaluates syntax trees over the columns of a table.

    Parameters
    ----------
    columns
        The data.
    frequencies
        The number of occurrences of each row, which weights means, knots and other statistics.
    transform_states
        The state of each data-dependent transform, such as a mean or knots, keyed by the call's
        text. Missing entries are added. Pass the fitted state to transform new data identically.
    """

    def __init__(
        self,
        columns: Columns,
        frequencies: Vector | None = None,
        transform_states: dict[str, Any] | None = None,
    ) -> None:
        self.columns = columns
        self.frequencies = frequencies
        self.transform_states = {} if transform_states is None else transform_states
        self._cache: dict[str, Any] = {}

    def evaluate_expression(self, node: Node) -> Any:
        """Evaluate any expression. A constant gives a Python scalar, and `c(...)` a tuple."""
        if node.kind == "name":
            return self.columns.values[node.head]
        if node.kind == "constant":
            return node.value
        if node.text not in self._cache:
            with np.errstate(all="ignore"):
                evaluate = self._evaluate_call if node.kind == "call" else self._evaluate_operator
                self._cache[node.text] = evaluate(node)
        return self._cache[node.text]

    def evaluate_variable(self, node: Node) -> np.ndarray | Factor | Basis:
        """Evaluate `node` to a factor, or to finite numbers or logicals, for each row."""
        value = self.evaluate_expression(node)
        if node.kind == "name" or isinstance(value, Factor):
            return value
        if not isinstance(value, np.ndarray | Basis) or len(value) != self.columns.row_count:
            raise ConvlabError(f"{node.text} does not give a value for each row.")
        self._check_finite(value.values if isinstance(value, Basis) else value, node)
        return value

    def evaluate_vector(self, node: Node) -> Vector:
        """Evaluate `node` to one finite number for each row."""
        self.evaluate_variable(node)
        return self._evaluate_finite(node)

    def evaluate_factor(self, node: Node) -> Factor:
        """Evaluate `node` to a factor. Distinct numbers become its levels."""
        value = self.evaluate_variable(node)
        if isinstance(value, Factor):
            return value
        if isinstance(value, Basis):
            raise ConvlabError(f"{node.text} has several columns, so it cannot be a factor.")
        factor = build_numeric_factor(value)
        if value.dtype.kind == "f" and (np.abs(factor.levels.parts[0]) >= MAX_EXACT_INTEGER).any():
            raise ConvlabError(
                f"'{node.label}' stores labels as floating-point numbers above 2^53, where "
                "rounding can merge them. Store them as nullable integers (Int64) or text."
            )
        return factor

    def evaluate_numbers(self, node: Node) -> Any:
        """Evaluate `node` to a number or a vector. NaN is allowed, as `ifelse` may discard it."""
        value = self.evaluate_expression(node)
        if isinstance(value, Factor):
            return self.columns.convert_to_numbers(value, node.label)
        if isinstance(value, str | tuple | Basis):
            raise ConvlabError(f"A number or a numeric column is expected in place of {node.text}.")
        return np.asarray(value, dtype=float)[()]

    def _evaluate_finite(self, node: Node) -> Any:
        values = self.evaluate_numbers(node)
        if node.kind != "name" or isinstance(self.evaluate_expression(node), Factor):
            self._check_finite(values, node)
        return values

    def _check_finite(self, values: np.ndarray, node: Node) -> None:
        is_finite = np.isfinite(values)
        if is_finite.all():
            return
        problem = "undefined" if np.isnan(np.asarray(values)[~is_finite][0]) else "infinite"
        if values.ndim == 0:
            raise ConvlabError(f"{node.label} is {problem}.")
        row = self.columns.describe_first_row(~is_finite.reshape(len(is_finite), -1).all(axis=1))
        raise ConvlabError(f"{node.label} is {problem} in {row}.")

    def _evaluate_operator(self, node: Node) -> Any:
        symbol, operands = node.head, node.arguments
        if symbol == "(":
            return self.evaluate_expression(operands[0])
        if symbol in _ARITHMETIC_OPERATORS:
            numbers = [self.evaluate_numbers(operand) for operand in operands]
            return _ARITHMETIC_OPERATORS[symbol](*([0.0] if len(numbers) == 1 else []), *numbers)
        if symbol == "%in%":
            return self._evaluate_membership(node)
        if symbol == ":":
            start, stop = map(self._evaluate_finite, operands)
            if np.ndim(start) or np.ndim(stop) or not 0 <= stop - start <= _MAX_RANGE_LENGTH:
                raise ConvlabError(f"{node.text} is not a short increasing range, such as 1:5.")
            return tuple((start + np.arange(np.floor(stop - start) + 1)).tolist())
        if symbol in _LOGICAL_OPERATORS:
            return _LOGICAL_OPERATORS[symbol](*map(self._evaluate_finite, operands))
        if symbol not in _COMPARISON_OPERATORS:
            raise ConvlabError(f"{symbol} cannot be used inside {node.text}.")
        return _COMPARISON_OPERATORS[symbol](*self._evaluate_comparands(node))

    def _evaluate_membership(self, node: Node) -> np.ndarray:
        factor, constants = (
            self.evaluate_factor(node.arguments[0]),
            self.evaluate_expression(node.arguments[1]),
        )
        if isinstance(constants, np.ndarray | Factor | Basis):
            raise ConvlabError(f"In {node.text}, %in% needs constants such as c(1, 2).")
        members = constants if isinstance(constants, tuple) else (constants,)
        labels = set(map(format_label, members))
        is_member = np.array([level in labels for level in factor.levels], bool)
        if (codes := factor.levels.value_codes) is not None:
            is_member |= np.isin(codes, [each for each in members if not isinstance(each, str)])
        return is_member[factor.codes]

    def _evaluate_comparands(self, node: Node) -> list[Any]:
        """Evaluate both operands of a comparison to numbers, days, labels or level ranks."""
        operands = node.arguments
        values = [self.evaluate_expression(operand) for operand in operands]
        is_label = [isinstance(value, Factor | str) for value in values]
        factor = next((value for value in values if isinstance(value, Factor)), None)
        if factor is not None and factor.source == "time":
            return [self._evaluate_days(operand) for operand in operands]
        has_numeric_levels = factor is not None and (
            factor.source == "text" or factor.levels.value_codes is not None
        )
        if node.head in ("==", "!="):
            if all(is_label) or (any(is_label) and not has_numeric_levels):
                return [self._evaluate_labels(operand) for operand in operands]
        elif any(is_label):
            if node.text not in self.transform_states and factor is not None and factor.ordered:
                self.transform_states[node.text] = {
                    level: rank for rank, level in enumerate(factor.levels)
                }
            if node.text in self.transform_states:
                get_ranks = np.vectorize(self.transform_states[node.text].__getitem__, otypes=[int])
                try:
                    return [get_ranks(self._evaluate_labels(operand)) for operand in operands]
                except KeyError as error:
                    message = f"In {node.text}, {error} is not one of the levels."
                    raise ConvlabError(message) from None
        return [self._evaluate_finite(operand) for operand in operands]

    def _evaluate_labels(self, node: Node) -> np.ndarray:
        value = self.evaluate_expression(node)
        if np.isscalar(value):
            return np.array(format_label(value), dtype=object)
        factor = self.evaluate_factor(node)
        return np.array(list(factor.levels), dtype=object)[factor.codes]

    def _evaluate_days(self, node: Node) -> Any:
        value = self.evaluate_expression(node)
        if not isinstance(value, str):
            return self._evaluate_finite(node)
        try:
            return (np.datetime64(value) - np.datetime64(0, "D")) / np.timedelta64(1, "D")
        except ValueError:
            raise ConvlabError(f'{node.text} is not a date such as "2020-03-31".') from None

    def _evaluate_call(self, node: Node) -> Any:
        if node.head in ELEMENTWISE_FUNCTIONS:
            if len(node.arguments) != 1:
                raise ConvlabError(f"In {node.text}, {node.head}() takes one argument.")
            return ELEMENTWISE_FUNCTIONS[node.head](self.evaluate_numbers(node.arguments[0]))
        if node.head not in FUNCTIONS:
            advice = suggest_name(node.head, [*FUNCTIONS, *ELEMENTWISE_FUNCTIONS])
            raise ConvlabError(f"Formulas have no function {node.head}(). {advice}")
        function = FUNCTIONS[node.head]
        pairs = list(zip(node.keywords, node.arguments, strict=True))
        positional = [argument for keyword, argument in pairs if not keyword]
        named = {key.replace(".", "_").lower(): argument for key, argument in pairs if key}
        call = Call(self, node)
        try:
            _get_signature(function).bind(call, *positional, **named)
        except TypeError as error:
            raise call.build_error(str(error)) from None
        return function(call, *positional, **named)
