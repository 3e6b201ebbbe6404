"""The `residual=` option: its syntax, and its evaluation on the data."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from convlab.arrays import Indices
from convlab.errors import ConvlabError
from convlab.formula.design import ResidualTerm
from convlab.formula.evaluate import Evaluator
from convlab.formula.factors import Factor, Labels, cross_factors
from convlab.formula.parse import list_columns, parse_structure
from convlab.formula.syntax import Node, build_syntax_error, parse_expression
from convlab.formula.visits import ORDERED_STRUCTURES, order_visits

_STRUCTURE_NAMES = ("us", "diag", "cs", "ar1", "toep")
_EXAMPLES = '"us(visit | subject)", "ar1(visit | subject)" or "diag(arm)"'


@dataclass(frozen=True, eq=False)
class ResidualSpecification:
    """A parsed `residual=`, such as `ar1(visit | subject)`."""

    text: str
    structure: str
    variables: tuple[Node, ...]
    """The factors whose combinations are the levels, such as `visit`."""
    groups: tuple[Node, ...]
    """The factors whose combinations are the subjects. A single series has none."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the data columns that are used."""
        return list_columns([*self.variables, *self.groups])

    @property
    def labels(self) -> tuple[str, ...]:
        """The columns that only identify subjects or strata, unlike visits, which have an order."""
        nodes = self.groups + self.variables * self.structure.endswith("diag")
        return tuple(node.head for node in nodes if node.kind == "name")


def parse_residual(text: str) -> ResidualSpecification:
    """Parse the option `residual`.

    Raises
    ------
    ConvlabError
        If `text` is not one structure applied to `visit | subject`, or to `visit` alone.
    """
    if not isinstance(text, str):
        raise ConvlabError(f"residual is text such as {_EXAMPLES}, not {type(text).__name__}.")
    return _parse_text(text)


@lru_cache(maxsize=256)
def _parse_text(text: str) -> ResidualSpecification:
    call = parse_expression(text, {})
    if call.function not in _STRUCTURE_NAMES or not call.arguments or call.keywords[0]:
        message = f"residual is one of {', '.join(_STRUCTURE_NAMES)}, as in {_EXAMPLES}."
        raise build_syntax_error(text, call.position, message)
    structure, variable = parse_structure(text, call), call.arguments[0]
    groups: tuple[Node, ...] = ()
    if variable.operator == "|":
        variable, group = variable.arguments
        groups = _list_factors(text, group, (":", "/"))
    # A random term is usually written with `0 + visit`, so that spelling is accepted too.
    if variable.operator == "+" and variable.arguments[0].text == "0":
        variable = variable.arguments[-1]
    variables = _list_factors(text, variable, (":",))
    if structure in ORDERED_STRUCTURES and len(variables) > 1:
        message = f"{call.function}() counts lags in one variable, not in a combination."
        raise build_syntax_error(text, variable.position, message)
    if call.function not in ("diag", "ar1") and not groups:
        message = f"{call.function}() needs the subject, as in {call.function}(visit | subject)."
        raise build_syntax_error(text, call.position, message)
    return ResidualSpecification(call.text, structure, variables, groups)


def _list_factors(text: str, node: Node, operators: tuple[str, ...]) -> tuple[Node, ...]:
    """Return the variables that `operators` combine in `node`."""
    if node.operator in operators or node.operator == "(":
        return tuple(
            each for part in node.arguments for each in _list_factors(text, part, operators)
        )
    if node.kind not in ("name", "call") or not list_columns([node]):
        message = f"A column, or a combination such as a:b, is expected in place of {node.text}."
        raise build_syntax_error(text, node.position, message)
    return (node,)


def evaluate_combinations(scope: Evaluator, nodes: tuple[Node, ...]) -> Factor:
    """Return the combinations of the factors `nodes` that occur in the rows of `scope`."""
    return cross_factors([scope.evaluate_factor(node) for node in nodes]).drop_unused_levels()


def build_residual_term(specification: ResidualSpecification, scope: Evaluator) -> ResidualTerm:
    """Evaluate `specification` on the rows of `scope`.

    Raises
    ------
    ConvlabError
        If correlated residuals have frequencies, a subject has a visit twice, no subject has two
        rows, or the visits have no order that the structure needs.
    """
    structure, variables, groups = (
        specification.structure,
        specification.variables,
        specification.groups,
    )
    variable, group = (":".join(node.label for node in nodes) for nodes in (variables, groups))
    subjects = evaluate_combinations(scope, groups) if groups else None
    group_codes = (
        np.zeros(scope.columns.row_count, np.int32) if subjects is None else subjects.codes
    )
    positions, description = None, ""
    if structure in ORDERED_STRUCTURES:
        codes, levels, positions, description = order_visits(scope, variables[0], group_codes)
    else:
        codes, levels = _order_levels(scope, specification, group_codes)
    term = ResidualTerm(
        specification.text,
        structure,
        variable,
        levels,
        codes.astype(np.intp),
        positions,
        group or "the series",
        ("",) if subjects is None else subjects.levels,
        group_codes.astype(np.intp),
        description,
    )
    if not structure.endswith("diag"):
        _validate_correlated_rows(term, scope)
    return term


def _order_levels(
    scope: Evaluator, specification: ResidualSpecification, group_codes: Indices
) -> tuple[Indices, Labels]:
    """Return the codes and levels for a structure without lags: in order of time, if evident."""
    factor = evaluate_combinations(scope, specification.variables)
    if factor.source == "text" and len(specification.variables) == 1:
        with suppress(ConvlabError):
            return order_visits(scope, specification.variables[0], group_codes)[:2]
    return factor.codes, factor.levels


def _validate_correlated_rows(term: ResidualTerm, scope: Evaluator) -> None:
    columns, subject = scope.columns, f"residual={term.text!r}"
    if scope.frequencies is not None and (is_repeated := scope.frequencies > 1).any():
        raise ConvlabError(
            f"{subject} needs one row for each {term.variable} of {term.group}, but frequencies "
            f"repeats {columns.describe_first_row(is_repeated)}. Only diag allows frequencies."
        )
    is_same_group = np.diff(term.group_codes[term.order]) == 0
    if (is_duplicate := is_same_group & (np.diff(term.codes[term.order]) == 0)).any():
        indices = term.order[is_duplicate.argmax() :][:2]
        first, second = (
            columns.describe_first_row(np.arange(len(term.codes)) == i) for i in indices
        )
        owner = f"{term.group} {term.group_levels[int(term.group_codes[indices[0]])]}".strip()
        raise ConvlabError(
            f"{subject} needs one row for each {term.variable} of {term.group}, but {owner} has "
            f"{term.variable} {term.levels[int(term.codes[indices[0]])]} in both {first} and "
            f"{second}. If these are different series, combine the columns that identify one after "
            "the bar, as in subject:period."
        )
    if not is_same_group.any():
        raise ConvlabError(
            f"Each level of '{term.group}' has one row, so {subject} has no correlation to "
            "estimate. Check that the subject follows the bar."
        )
