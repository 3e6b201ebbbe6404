"""Description of a set of rows by conditions on the predictors, such as "site = B & x >= 3"."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Mask
from convlab.models.diagnostics.predictors import Covariate, FactorValues, Predictors

_MAX_LISTED_CONDITIONS = 6
_MAX_LISTED_CLAUSES = 8
_MAX_LISTED_ROWS = 5
_MAX_DISCRETE_VALUES = 12
"""A covariate with at most this many distinct values is also treated as a factor. In a design with
no encoder, that covers the contrast columns of all but the largest factors."""
_MIN_COVARIATE_COVERAGE = 0.1
"""The fraction of the rows that a condition on a covariate's value must select. The extreme values
of any column are likely to select a few of them by chance."""


class _Condition(NamedTuple):
    text: str
    mask: Mask


def describe_rows(is_selected: Mask, predictors: Predictors, table_rows: Indices) -> str:
    """Describe the selected rows by a greedy cover with conditions that no other row meets.

    Parameters
    ----------
    is_selected
        The rows to describe; at least one.
    predictors
        The variables that the conditions may use.
    table_rows
        Each row's index in the user's table, for rows that no condition covers.

    Returns
    -------
    str
        A noun phrase, such as "the 8 rows where site = B".
    """
    if is_selected.all():
        return "all rows"
    phrases: list[str] = []
    is_uncovered = is_selected.copy()
    conditions = _find_conditions(is_selected, predictors)
    for text, mask in sorted(conditions, key=lambda condition: -condition.mask.sum()):
        if len(phrases) < _MAX_LISTED_CONDITIONS and (mask & is_uncovered).any():
            phrases.append(f"the {_format_row_count(mask)} where {text}")
            is_uncovered &= ~mask
    if is_uncovered.any():
        qualifier = "more" if phrases else "set apart by several columns"
        row_numbers = [str(row + 1) for row in table_rows[is_uncovered][: _MAX_LISTED_ROWS + 1]]
        if len(row_numbers) > _MAX_LISTED_ROWS:
            row_numbers[-1] = "..."
        listing = f"row{'s' * (len(row_numbers) > 1)} {', '.join(row_numbers)}"
        phrases.append(f"{_format_row_count(is_uncovered)} {qualifier} ({listing})")
    return ", and in ".join(phrases)


def _format_row_count(mask: Mask) -> str:
    return "1 row" if mask.sum() == 1 else f"{mask.sum():,} rows"


def _find_conditions(is_selected: Mask, predictors: Predictors) -> list[_Condition]:
    """List candidate conditions, in order of preference among those that select equally many."""
    factors = [factor for factor in predictors.factors.values() if factor.codes.min() >= 0]
    discrete = [
        factor
        for covariate in predictors.covariates
        if not covariate.factor_names and (factor := _convert_to_factor(covariate))
    ]
    indicators = [factor for factor in discrete if len(factor.levels) == 2]
    covariate_conditions = [
        condition
        for covariate in predictors.covariates
        for condition in _find_tail_conditions(is_selected, covariate, predictors.factors)
    ]
    if len(discrete) > len(indicators):
        covariate_conditions += _find_cell_conditions(is_selected, discrete + factors)
    min_count = _MIN_COVARIATE_COVERAGE * is_selected.sum()
    return [
        *_find_cell_conditions(is_selected, indicators + factors),
        *(condition for condition in covariate_conditions if condition.mask.sum() >= min_count),
    ]


def _convert_to_factor(covariate: Covariate) -> FactorValues | None:
    values, codes = np.unique(covariate.values, return_inverse=True)
    if not 1 < len(values) <= _MAX_DISCRETE_VALUES:
        return None
    return FactorValues(covariate.name, codes, [_format_number(value) for value in values])


def _format_number(value: float) -> str:
    return f"{value + 0.0:.12g}"  # The addition removes the sign of a negative zero.


def _find_tail_conditions(
    is_selected: Mask, covariate: Covariate, factors: dict[str, FactorValues]
) -> Iterator[_Condition]:
    """Yield the tails of `covariate` that hold only selected rows, in each cell of its factors."""
    strata = [factors[name] for name in covariate.factor_names]
    codes = np.array([factor.codes for factor in strata], int).reshape(-1, len(is_selected)).T
    is_unknown = (codes < 0).any(axis=1)
    for cell in np.unique(codes[is_selected & ~is_unknown], axis=0):
        in_cell = (codes == cell).all(axis=1)
        # A row of unknown level may be in this cell, so a tail must not extend to it.
        is_excluded = (in_cell & ~is_selected) | is_unknown
        if not is_excluded.any():
            continue
        clauses = [_format_level(factor, code) for factor, code in zip(strata, cell, strict=True)]
        for sign, relation in ((1, ">="), (-1, "<=")):
            signed_values = sign * covariate.values
            in_tail = in_cell & (signed_values > signed_values[is_excluded].max())
            if in_tail.any():
                tail_values = signed_values[in_tail]
                operator = relation if np.ptp(tail_values) else "="
                bound = f"{covariate.name} {operator} {_format_number(sign * tail_values.min())}"
                yield _Condition(" & ".join([*clauses, bound]), in_tail)


def _format_level(factor: FactorValues, code: int) -> str:
    return f"{factor.name} = {factor.levels[code]}"


def _find_cell_conditions(
    is_selected: Mask, factors: Sequence[FactorValues]
) -> Iterator[_Condition]:
    """Yield combinations of levels that hold only selected rows, each with no redundant factor."""
    if not factors:
        return
    codes = np.column_stack([factor.codes for factor in factors])
    is_untried = is_selected.copy()
    for _ in range(2 * _MAX_LISTED_CONDITIONS):
        if not is_untried.any():
            return
        cell = codes[is_untried.argmax()]
        is_mismatch = codes != cell
        mismatch_counts = is_mismatch.sum(axis=1)
        if is_selected[mismatch_counts == 0].all():
            # Backward elimination. The clause that excludes the fewest rows is tried first.
            kept_indices = []
            for index in np.argsort(is_mismatch.sum(axis=0), kind="stable"):
                if is_selected[mismatch_counts == is_mismatch[:, index]].all():
                    mismatch_counts -= is_mismatch[:, index]
                else:
                    kept_indices.append(index)
            clauses = [_format_level(factors[i], cell[i]) for i in sorted(kept_indices)]
            if (omitted_count := len(clauses) - _MAX_LISTED_CLAUSES) > 1:
                clauses[_MAX_LISTED_CLAUSES:] = [f"{omitted_count} more such conditions"]
            yield _Condition(" & ".join(clauses), mismatch_counts == 0)
        is_untried &= mismatch_counts > 0
