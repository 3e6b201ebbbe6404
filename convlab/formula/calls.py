"""The context in which a formula's function is called, and the types of its values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.errors import ConvlabError
from convlab.formula.columns import Columns
from convlab.formula.factors import Factor
from convlab.formula.syntax import Node


@dataclass(frozen=True, eq=False)
class Basis:
    """A variable with several columns."""

    values: Matrix

    def __len__(self) -> int:
        return len(self.values)


class Scope(Protocol):
    """The part of `Evaluator` with which a function evaluates its arguments."""

    columns: Columns
    frequencies: Vector | None
    transform_states: dict[str, Any]

    def evaluate_expression(self, node: Node) -> Any: ...

    def evaluate_numbers(self, node: Node) -> Any: ...

    def evaluate_vector(self, node: Node) -> Vector: ...

    def evaluate_factor(self, node: Node) -> Factor: ...


@dataclass(frozen=True, eq=False)
class Call:
    """One function call in a formula."""

    scope: Scope
    node: Node

    def build_error(self, message: str) -> ConvlabError:
        """Return an error that quotes the call, followed by `message`."""
        return ConvlabError(f"In {self.node.text}: {message}.")

    def get_or_fit_state(self, fit_state: Callable[[], Any]) -> Any:
        """Return the call's stored state. On the fitted data, `fit_state` computes it."""
        if self.node.text not in self.scope.transform_states:
            self.scope.transform_states[self.node.text] = fit_state()
        return self.scope.transform_states[self.node.text]

    def evaluate_constants(self, node: Node) -> tuple[Any, ...]:
        """Evaluate an argument that must be a constant or `c(...)`."""
        value = self.scope.evaluate_expression(node)
        if not (isinstance(value, tuple) or np.isscalar(value)):
            raise self.build_error(f"{node.text} must be a constant, not a column")
        return value if isinstance(value, tuple) else (value,)

    def evaluate_reals(self, node: Node) -> Vector:
        """Evaluate an argument that must be one or more finite numbers."""
        values = self.evaluate_constants(node)
        if any(isinstance(value, str) or not np.isfinite(value) for value in values):
            raise self.build_error(f"{node.text} must be numbers")
        return np.array(values, dtype=float)

    def evaluate_integer(
        self, node: Node | None, default: int, minimum: int, maximum: float = np.inf
    ) -> int:
        """Evaluate an optional argument that must be an integer from `minimum` to `maximum`."""
        if node is None:
            return default
        values = self.evaluate_reals(node)
        if len(values) != 1 or values[0] % 1 or not minimum <= values[0] <= maximum:
            bounds = (
                f"from {minimum} to {maximum}" if maximum < np.inf else f"of at least {minimum}"
            )
            raise self.build_error(f"{node.text} must be a whole number {bounds}")
        return int(values[0])

    def evaluate_flag(self, node: Node | None) -> bool:
        """Evaluate an optional logical argument, whose default is FALSE."""
        return bool(self.evaluate_integer(node, 0, 0, 1))
