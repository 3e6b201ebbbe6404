"""A parser for R's expression grammar, whose nodes deparse to the text that R prints."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from convlab.errors import ConvlabError

MAX_LENGTH = 250_000
"""Allows the maximum number of terms, with names of 120 characters."""
MAX_NESTING = 100
"""Keeps recursion over a syntax tree within Python's default limit."""

_NAME = r"(?:[^\W\d_]|\.(?!\d))[\w.]*"
_TOKEN = re.compile(
    rf"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?L?)
    |(?P<name>(?:(?:base|stats|splines)::)?{_NAME}|_[\w.]*|`[^`]+`)
    |(?P<string>"[^"]*"|'[^']*')
    |(?P<symbol>%in%|%%|%/%|\|\||\*\*|[<>=!]=|[-+*/^:~|&!<>=(),])
    |(?P<invalid>\S)""",
    re.VERBOSE,
)
_INFIX_PRECEDENCE = (
    {"~": 1, "|": 2, "||": 2, "&": 3}
    | dict.fromkeys(["==", "!=", "<", "<=", ">", ">="], 5)
    | {"+": 6, "-": 6, "*": 7, "/": 7, "%in%": 8, "%%": 8, "%/%": 8, ":": 9, "^": 11}
)
_PREFIX_PRECEDENCE = {"!": 4, "-": 10, "+": 10}
_UNSPACED_OPERATORS = {"/", "^", ":", "%%", "%/%"}
_ERROR_CONTEXT_LENGTH = 60


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A node of a syntax tree: a name, a constant, an operator or a function call."""

    kind: Literal["name", "constant", "operator", "call"]
    head: str
    """The column, operator or function. A pair of parentheses is the operator `(`."""
    position: int
    """The index in the formula of the node's first character, or of its infix operator."""
    deparsed: str | None
    """The value of `text`. None for an infix operator: a long sum would take quadratic memory."""
    arguments: tuple[Node, ...] = ()
    keywords: tuple[str, ...] = ()
    """Each argument's name in a call, or the empty string."""
    value: float | bool | str = 0.0
    depth: int = 0

    @cached_property
    def text(self) -> str:
        """The expression as R deparses it, which determines the names of design columns."""
        node, suffixes = self, []
        while node.deparsed is None:
            operator = node.head if node.head in _UNSPACED_OPERATORS else f" {node.head} "
            node, right = node.arguments
            suffixes.append(operator + right.text)
        return node.deparsed + "".join(reversed(suffixes))

    @property
    def operator(self) -> str:
        """The operator, or the empty string for any other kind of node."""
        return self.head if self.kind == "operator" else ""

    @property
    def function(self) -> str:
        """The function called, or the empty string for any other kind of node."""
        return self.head if self.kind == "call" else ""

    @property
    def label(self) -> str:
        """`text`, without backticks if the node is a name."""
        return self.head if self.kind == "name" else self.text

    def iterate_nodes(self) -> Iterator[Node]:
        """Yield this node and its descendants in preorder."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.arguments))


def build_name_node(name: str, position: int) -> Node:
    """Return the node for column `name`, which deparses in backticks if R requires them."""
    return Node("name", name, position, name if re.fullmatch(_NAME, name) else f"`{name}`")


def build_syntax_error(formula: str, position: int, message: str) -> ConvlabError:
    """Return an error with `message` and an excerpt of `formula` with a caret at `position`."""
    start = max(0, position - _ERROR_CONTEXT_LENGTH)
    excerpt = re.sub(r"\s", " ", formula[start : position + _ERROR_CONTEXT_LENGTH])
    return ConvlabError(f"{message}\n  {excerpt}\n  {' ' * (position - start)}^")


def parse_expression(formula: str, constants: Mapping[str, float] | None = None) -> Node:
    """Parse an expression with R's operator precedence, without evaluating it.

    Parameters
    ----------
    formula
        The expression.
    constants
        The names that denote numbers instead of columns.

    Returns
    -------
    Node
        The root of the syntax tree.

    Raises
    ------
    ConvlabError
        If `formula` is malformed, or exceeds `MAX_LENGTH` or `MAX_NESTING`.
    """
    if len(formula) > MAX_LENGTH:
        raise ConvlabError(f"The formula is longer than the limit of {MAX_LENGTH:,} characters.")
    parser = _Parser(formula, constants or {})
    tree = parser.parse_expression(min_precedence=0, nesting=0)
    if parser.next_token.kind != "end":
        raise parser.build_token_error("an operator such as +")
    return tree


class _Token(NamedTuple):
    kind: str
    text: str
    position: int


class _Parser:
    """A precedence-climbing parser over a stack of tokens."""

    def __init__(self, formula: str, constants: Mapping[str, float]) -> None:
        self.formula = formula
        self.constants = constants
        tokens = [
            _Token(str(match.lastgroup), "^" if match[0] == "**" else match[0], match.start())
            for match in _TOKEN.finditer(formula)
        ]
        self.tokens = [_Token("end", "", len(formula.rstrip())), *reversed(tokens)]

    @property
    def next_token(self) -> _Token:
        return self.tokens[-1]

    def accept_symbol(self, symbol: str) -> bool:
        """Consume the next token if it is `symbol`, and return whether it was."""
        if is_match := self.next_token.text == symbol:
            self.tokens.pop()
        return is_match

    def build_token_error(self, expected: str) -> ConvlabError:
        kind, text, position = self.next_token
        actual = "it ends" if kind == "end" else f"it has {text}"
        if text in ("`", "'", '"'):
            actual, expected = f"it has an unmatched {text}", "a name or a value"
        message = f"Malformed formula: {actual} where {expected} is expected."
        return build_syntax_error(self.formula, position, message)

    def parse_expression(self, min_precedence: int, nesting: int) -> Node:
        """Parse operands joined by operators whose precedence exceeds `min_precedence`."""
        if nesting > MAX_NESTING:
            message = f"The formula nests deeper than the limit of {MAX_NESTING}."
            raise build_syntax_error(self.formula, self.next_token.position, message)
        left = self.parse_operand(nesting + 1)
        while (precedence := _INFIX_PRECEDENCE.get(self.next_token.text, 0)) > min_precedence:
            _, symbol, position = self.tokens.pop()
            is_right_associative = symbol == "^"
            right = self.parse_expression(precedence - is_right_associative, nesting + 1)
            left = _build_operator_node(symbol, position, None, left, right)
        return left

    def parse_operand(self, nesting: int) -> Node:
        kind, text, position = self.next_token
        if kind not in ("number", "name", "string") and text not in ("(", *_PREFIX_PRECEDENCE):
            raise self.build_token_error("a term")
        self.tokens.pop()
        if kind == "number":
            value = float(text.removesuffix("L"))
            return Node("constant", "", position, _format_number(value), value=value)
        if kind == "string":
            return Node("constant", "", position, f'"{text[1:-1]}"', value=text[1:-1])
        if text in ("TRUE", "FALSE"):
            return Node("constant", "", position, text, value=text == "TRUE")
        if kind == "name":
            if self.accept_symbol("("):
                return self.parse_call(text, position, nesting)
            if text in self.constants:
                return Node("constant", "", position, text, value=self.constants[text])
            return build_name_node(text.strip("`"), position)
        if text in _PREFIX_PRECEDENCE:
            operand = self.parse_expression(_PREFIX_PRECEDENCE[text], nesting)
            return _build_operator_node(text, position, text + operand.text, operand)
        operand = self.parse_expression(_INFIX_PRECEDENCE["~"], nesting)
        if not self.accept_symbol(")"):
            raise self.build_token_error("an operator or )")
        return _build_operator_node("(", position, f"({operand.text})", operand)

    def parse_call(self, function: str, position: int, nesting: int) -> Node:
        arguments: list[Node] = []
        keywords: list[str] = []
        while not self.accept_symbol(")"):
            if arguments and not self.accept_symbol(","):
                raise self.build_token_error("a comma or )")
            has_keyword = self.next_token.kind == "name" and self.tokens[-2].text == "="
            keywords.append(self.tokens.pop().text if has_keyword else "")
            if has_keyword:
                self.tokens.pop()
            argument = self.parse_expression(_INFIX_PRECEDENCE["~"], nesting)
            if has_keyword and argument.kind == "name" and argument.text in ("T", "F"):
                is_true = argument.text == "T"
                argument = Node("constant", "", argument.position, argument.text, value=is_true)
            arguments.append(argument)
        argument_list = ", ".join(
            f"{keyword} = {argument.text}" if keyword else argument.text
            for keyword, argument in zip(keywords, arguments, strict=True)
        )
        depth = 1 + max((argument.depth for argument in arguments), default=0)
        name, text = function.rpartition("::")[2], f"{function}({argument_list})"
        return Node("call", name, position, text, tuple(arguments), tuple(keywords), depth=depth)


def _build_operator_node(symbol: str, position: int, text: str | None, *operands: Node) -> Node:
    depth = 1 + max(operand.depth for operand in operands)
    return Node("operator", symbol, position, text, operands, depth=depth)


def _format_number(value: float) -> str:
    """Format `value` as R does: 15 significant digits, in scientific notation if shorter."""
    value = float(f"{value:.15g}")
    positional = np.format_float_positional(value, trim="-")
    return min(positional, np.format_float_scientific(value, trim="-"), key=len)
