"""Detection of fixed factors that are nested in others, such as classes in schools."""

import itertools

import pandas as pd

from convlab.formula.encoder import Encoder
from convlab.formula.factors import format_label


class FactorNesting:
    """The factors in which each fixed factor is nested, and the levels that occur together.

    A factor is nested in another if each of its levels occurs with only one level of the other, or
    if it appears only in terms that contain the other, as `b` does in `a / b`.
    """

    def __init__(self, encoder: Encoder) -> None:
        factors = [name for name, value in encoder.predictors.items() if isinstance(value, tuple)]
        observed = encoder.observed.combinations
        self.combinations = None
        """The labels of the observed combinations, or None if the model determines all of them."""
        if observed is not None:
            labels = (map(format_label, part.tolist()) for part in observed.parts)
            self.combinations = pd.DataFrame(dict(zip(factors, map(list, labels), strict=True)))
        terms = encoder.fixed_terms
        term_sets = {name: {t.name for t in terms if name in t.predictors} for name in factors}
        self.parents: dict[str, list[str]] = {name: [] for name in encoder.predictors}
        """For each predictor, all factors in which it is nested, directly or not."""
        for is_nested in (
            self._determines_level,
            lambda inner, outer: set() < term_sets[inner] < term_sets[outer],
        ):
            # Later factors come first, so that of two equivalent factors the later one is nested.
            for inner, outer in itertools.permutations(reversed(factors), 2):
                if inner not in self.parents[outer] and is_nested(inner, outer):
                    self._add_parent(inner, outer)

    def _determines_level(self, inner: str, outer: str) -> bool:
        """Return whether each level of `inner` occurs with a single level of `outer`."""
        if self.combinations is None:
            return False
        return self.combinations[[inner, outer]].drop_duplicates()[inner].is_unique

    def _add_parent(self, inner: str, outer: str) -> None:
        """Record that `inner` is nested in `outer`, and keep `parents` transitively closed."""
        added = [*self.parents[outer], outer]
        for name, parents in self.parents.items():
            if name == inner or inner in parents:
                self.parents[name] = list(dict.fromkeys([*parents, *added]))

    def include_parents(self, names: list[str]) -> list[str]:
        """Return `names`, with each one's missing parents inserted before it, outermost first."""
        expanded = (
            each
            for name in names
            for each in (*self.sort_outermost_first(self.parents[name]), name)
            if each == name or each not in names
        )
        return list(dict.fromkeys(expanded))

    def sort_outermost_first(self, names: list[str]) -> list[str]:
        """Return `names` in an order in which every factor follows its parents."""
        return sorted(names, key=lambda name: len(self.parents[name]))
