"""A study's conditions: their combinations, and their substitution into the data settings."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from msgspec import structs

from convlab.errors import ConvlabError
from convlab.formula.columns import suggest_name
from convlab.study.settings import ConditionValue, Section, reject_duplicates

type Condition = dict[str, ConditionValue]
"""One value for each of a study's conditions."""

MAX_CONDITION_COUNT = 10_000
"""Bounds the combinations, each of which has a data source that is sent to every worker."""
_NUMERIC_KEYS = (
    *("theta", "sd", "correlation", "fixef", "dispersion", "sigma"),
    *("imbalance", "scale", "offset", "truth"),
)
"""The keys of `data` in which the name of a condition can replace a number."""


def cross_conditions(values_by_name: Mapping[str, list[ConditionValue]]) -> list[Condition]:
    """Return every combination of the values, with the last condition varying fastest."""
    for name, values in values_by_name.items():
        reject_duplicates(values, f"value of the condition '{name}',")
        if any(value == "" or value != value for value in values):
            raise ConvlabError(f"The condition '{name}' has an empty or NaN value.")
        if len({float if type(value) is int else type(value) for value in values}) > 1:
            raise ConvlabError(f"The condition '{name}' mixes text, numbers or booleans.")
    if (count := math.prod(map(len, values_by_name.values()))) > MAX_CONDITION_COUNT:
        raise ConvlabError(
            f"The conditions have {count:,} combinations, and the limit is {MAX_CONDITION_COUNT:,}."
        )
    combinations = product(*values_by_name.values())
    return [dict(zip(values_by_name, values, strict=True)) for values in combinations]


def _list_references(settings: Section) -> Iterator[str]:
    for key in _NUMERIC_KEYS:
        entry = getattr(settings, key, None)
        values = entry.values() if isinstance(entry, dict) else entry
        values = values if isinstance(entry, dict | list) else [entry]
        yield from (value for value in values if isinstance(value, str))  # type: ignore[union-attr]


def reject_unused_conditions(settings: Section, names: Mapping[str, Any]) -> None:
    """Raise `ConvlabError` if the data `settings` do not refer to one of the conditions `names`."""
    references = set(_list_references(settings))
    if references <= names.keys():  # a misspelled reference gets its own message
        for name in names.keys() - references:
            raise ConvlabError(
                f"Nothing uses the condition '{name}'. In `data`, write \"{name}\" in place of the "
                "number that it should vary."
            )


def substitute_condition(settings: Section, condition: Condition) -> Any:
    """Return the data `settings` with the values of `condition` in place of their names."""

    def substitute(entry: Any, key: str) -> Any:
        if isinstance(entry, dict):
            return {name: substitute(value, key) for name, value in entry.items()}
        if isinstance(entry, list):
            return [substitute(value, key) for value in entry]
        if isinstance(entry, str) and entry not in condition:
            hint = suggest_name(entry, condition) if condition else "The study has no `conditions`."
            raise ConvlabError(f"`data.{key}` has '{entry}', which is not a condition. {hint}")
        value = condition[entry] if isinstance(entry, str) else entry
        if isinstance(value, str | bool) or not math.isfinite(value):
            raise ConvlabError(f"`data.{key}` needs a finite number, not {value!r}.")
        return float(value)

    keys = [key for key in _NUMERIC_KEYS if getattr(settings, key, None) is not None]
    return structs.replace(
        settings, **{key: substitute(getattr(settings, key), key) for key in keys}
    )
