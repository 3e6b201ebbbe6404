"""Designs built directly from arrays, and the list of families under test."""

import numpy as np
import pytest

from convlab.families import FAMILIES
from convlab.formula.design import Design

for_each_family = pytest.mark.parametrize(
    "family",
    [family_class(link) for family_class in FAMILIES.values() for link in family_class.links],
    ids=lambda family: f"{family.name}-{family.link.name}",
)


def make_design(response, fixed=None, terms=(), **fields):
    """Build a design with `response`, and the columns `fixed` (by name) or else an intercept."""
    response = np.asarray(response, dtype=float)
    fixed = {"(Intercept)": np.ones(len(response))} if fixed is None else fixed
    matrix = np.array(list(fixed.values()), dtype=float).reshape(len(fixed), len(response)).T
    for name in {"weights", "frequencies"} & fields.keys():
        fields[name] = np.asarray(fields[name], dtype=float)
    return Design("y ~ .", "y", response, matrix, tuple(fixed), terms, **fields)
