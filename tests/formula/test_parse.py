import random

import pytest

from convlab.errors import ConvlabError
from convlab.formula.build import build_design
from convlab.formula.parse import list_required_columns, parse_formula


def test_variables_and_labels():
    formula = "cbind(k, n - k) ~ `my x` + factor(dose) + factor(t > 1) + (day | site/id) + (1|day)"
    assert list_required_columns(formula) == ("k", "n", "my x", "dose", "t", "day", "id", "site")
    assert parse_formula(formula).labels == ("dose", "id", "site")


@pytest.mark.parametrize(
    ("formula", "caret", "expected"),
    [
        ("y ~ x + (1 | g", "              ^", "it ends"),
        ("y ~ x + * (1 | g)", "        ^", "where a term is expected"),
        ("y ~ x z + (1 | g)", "      ^", "an operator"),
        ("y ~ d$x + (1 | g)", "     ^", "it has $"),
        ("y ~ `x + (1 | g)", "    ^", "unmatched `"),
        ("y ~ x + 1 | g", "          ^", "own parentheses"),
        ("y ~ x * (1 | g)", "        ^", "only be added"),
        ("y ~ x + 2 + (1 | g)", "        ^", "not a term"),
        ("y ~ x^z + (1 | g)", "      ^", "whole number"),
        ("y ~ x + (0 | g)", "         ^", "no columns"),
        ("y ~ x + (1 | 1)", "             ^", "grouping column"),
        ("y ~ . + (1 | g)", "    ^", "name the columns"),
        ("y ~ y + (1 | g)", "    ^", "also a predictor"),
        ("y ~ x:offset(z) + (1 | g)", "      ^", "offset"),
        ("y ~ x ~ (1 | g)", "  ^", "only one ~"),
        ("~ x + (1 | g)", "^", "starts with a response"),
    ],
)
def test_caret_marks_syntax_error(formula, caret, expected):
    with pytest.raises(ConvlabError) as caught:
        parse_formula(formula)
    message, excerpt, marker = str(caught.value).split("\n")
    assert expected in message
    assert (excerpt, marker) == (f"  {formula}", f"  {caret}")


def join_names(count, separator):
    return separator.join(f"x{k}" for k in range(count))


@pytest.mark.parametrize(
    "right_side",
    [
        join_names(40, "*"),
        f"({join_names(200, '+')})^50",
        f"(1 | {join_names(10, '*')})",
        "(" * 500 + "x" + ")" * 500,
        "-" * 500 + "x",
        join_names(500, ":"),
        "(" * 30 + "x" + (":x" * 90 + ")") * 30,
        f"I({join_names(500, '+')})",
        "x+" * 125_000 + "x",
    ],
    ids=range(9),
)
def test_formula_over_size_limit_is_rejected(right_side):
    with pytest.raises(ConvlabError, match=r"limit|more than"):
        parse_formula(f"y ~ {right_side} + (1 | g)")


def test_long_sums_and_high_powers_are_accepted():
    assert len(parse_formula(f"y ~ {join_names(1500, '+')} + (1 | g)").fixed.terms) == 1500
    assert len(parse_formula("y ~ (a + b + c)^1000000000 + (1 | g)").fixed.terms) == 7


@pytest.mark.parametrize("call", ["open(x, 'w')", "__import__(x)", "x.to_csv(x)", "eval(x)"])
def test_unlisted_function_is_rejected(table, call):
    with pytest.raises(ConvlabError, match="no function"):
        build_design(f"y ~ {call} + (1 | g)", table)


def test_fuzzed_formula_is_built_or_rejected(table):
    tokens = [*"xxxaabg+++-*:/^(()),|!=<12", "age", "0", "'u'", "TRUE", "==", "%in%", "c(1,2)"]
    calls = "I log poly ns bs factor scale cbind ifelse relevel mean quantile offset c as.numeric"
    generator = random.Random(1)

    def generate_expression(depth):
        kind = generator.random()
        if depth == 0 or kind < 0.3:
            return generator.choice(["x", "a", "age", "2", "'u'", generator.choice(tokens)])
        if kind < 0.55:
            symbol = generator.choice(["+", ":", "*", "==", ">", "&", "%in%", "^"])
            return generate_expression(depth - 1) + symbol + generate_expression(depth - 1)
        arguments = ",".join(
            generate_expression(depth - 1) for _ in range(generator.choice([1, 1, 2, 3]))
        )
        return f"{generator.choice(calls.split())}({arguments})"

    built_count = 0
    for _ in range(3000):
        try:
            design = build_design(f"y ~ {generate_expression(3)} + (1 | g)", table)
        except ConvlabError:
            continue
        assert design.encoder.encode(table).fixed == pytest.approx(design.fixed)
        built_count += 1
    assert built_count > 300
