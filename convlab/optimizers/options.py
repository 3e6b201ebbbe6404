"""Option validation and termination messages shared by the bound-constrained optimizers."""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import ClassVar, Literal, get_args

from convlab.errors import ConvlabError

type GradientSource = Literal["exact", "numerical"]

INFINITE_START = "the objective is not finite at the start"
EVALUATION_LIMIT = "evaluation limit reached"


@dataclass(frozen=True)
class Options:
    """A base class that validates each field according to its name."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if field.name == "gradient":
                is_valid = value in get_args(GradientSource.__value__)
                expected = '"exact" or "numerical"'
            elif field.name.startswith("max_"):
                is_valid = is_number and isinstance(value, Integral) and int(value) >= 1
                expected = "a whole number, 1 or more"
            elif field.name.endswith("_step"):
                is_valid, expected = is_number and 0 < value < math.inf, "a finite number above 0"
            else:
                is_valid, expected = (
                    is_number and 0 <= value < math.inf,
                    "a finite number, 0 or more",
                )
            if not is_valid:
                raise ConvlabError(f"{self.name}: {field.name} must be {expected}, not {value!r}.")
