"""Random terms whose columns are the visits of a series: `ar1(0 + visit | g)` and `toep`."""

import numpy as np

from convlab.arrays import Indices
from convlab.formula.calls import Basis
from convlab.formula.design import Series
from convlab.formula.encoder import Grouping
from convlab.formula.evaluate import Evaluator
from convlab.formula.factors import Factor, Labels, build_numeric_factor
from convlab.formula.layout import Layout, Part, Variable
from convlab.formula.limits import MAX_RANDOM_COLUMNS, check_size
from convlab.formula.parse import Formula, RandomTermSpecification
from convlab.formula.syntax import Node
from convlab.formula.visits import ORDERED_STRUCTURES, Visits, order_visits

MAX_SHORT_SERIES = 40
"""With more visits, a dense covariance matrix costs several times as much as a recursion."""


def find_visit_variable(scope: Evaluator, term: RandomTermSpecification) -> Node | None:
    """Return the variable whose values are the columns of `term`, if its structure has lags.

    The lags of any other list of columns, as in `ar1(0 + x1 + x2 + x3 | g)`, follow that list.
    """
    variables = term.columns.variables
    if term.structure not in ORDERED_STRUCTURES or len(variables) != 1:
        return None
    if isinstance(scope.evaluate_variable(variables[0]), Basis):
        return None
    return variables[0]


def order_term_visits(
    scope: Evaluator, term: RandomTermSpecification, node: Node, group_codes: Indices
) -> Visits:
    """Order the visits `node` of `term`, whose intercept is ignored.

    lme4 keeps it, and so puts the lags on the first visit and the contrasts with that visit.
    """
    visits = order_visits(scope, node, group_codes)
    if not term.columns.intercept:
        return visits
    note = f"The {term.structure.removeprefix('het').removeprefix('hom')} term for '{term.group}'"
    note += f" has an effect for each visit and no intercept, as if written 0 + {node.text}."
    return visits._replace(description=f"{visits.description} {note}")


def list_other_predictors(scope: Evaluator, parsed: Formula) -> list[Node]:
    """Return the predictors of `parsed`, without those that are only the visits of a term."""
    terms = [term for term in parsed.random_terms if not find_visit_variable(scope, term)]
    parts = parsed.fixed, *(term.columns for term in terms)
    texts = {node.text for part in parts for node in part.variables}
    return [node for node in parsed.predictors if node.text in texts]


def build_visit_variable(node: Node, visits: Visits) -> tuple[str, Variable]:
    """Return a key and a description for `node` that no use of it as a predictor shares."""
    return f"visits({node.text})", Variable(node, len(visits.labels), visits.labels)


def is_long_series(term: RandomTermSpecification, visits: Visits) -> bool:
    """Return whether `term` should have a level for each cell, and not a column for each visit."""
    return term.structure == "ar1" and visits.positions[-1] >= MAX_SHORT_SERIES


def build_series(
    term: RandomTermSpecification, node: Node, visits: Visits, group: Factor
) -> tuple[Grouping, Indices, Series]:
    """Return the grouping by cells, each row's cell, and the cells' groups and times."""
    visit_count = len(visits.labels)
    keys = build_numeric_factor(group.codes.astype(np.int64) * visit_count + visits.codes)
    group_codes, visit_codes = np.divmod(keys.levels.parts[0], visit_count)
    levels = Labels(*group.levels.take(group_codes).parts, *visits.labels.take(visit_codes).parts)
    part = Part(build_visit_variable(node, visits)[0], np.tile([1.0, 0.0], (visit_count, 1)))
    layout = Layout(False, ((part,),), (node.text, f"next {node.text}"), (2,))
    grouping = Grouping(f"{term.group}:{node.text}", (*term.factors, node), levels, layout)
    series = Series(term.group, group_codes, visits.positions[visit_codes])
    return grouping, keys.codes.astype(np.int32), series


def build_visit_layout(node: Node, visits: Visits, subject: str) -> Layout:
    """Return an indicator column for each position, which is zero if no visit has it."""
    count = int(visits.positions[-1]) + 1
    hint = " Only one ar1 term with hom = TRUE may be longer."
    check_size(subject, len(visits.codes), count, MAX_RANDOM_COLUMNS, hint)
    names = [f"{node.text} (gap {position + 1})" for position in range(count)]
    for position, label in zip(visits.positions, visits.labels, strict=True):
        names[position] = node.text + label
    part = Part(build_visit_variable(node, visits)[0], np.eye(count)[visits.positions])
    return Layout(False, ((part,),), tuple(names), (count,))
