"""Lookups that raise a descriptive error if the requested item does not exist."""

from collections.abc import Collection

from convlab.errors import ConvlabError
from convlab.formula.columns import suggest_name
from convlab.formula.design import Design
from convlab.formula.encoder import Encoder


def require_known_name(name: object, names: Collection[str], kind: str) -> str:
    """Return `name` if it is in `names`, or else raise `ConvlabError` with the closest match.

    `kind` is the noun for the error message, such as "parameter".
    """
    if not isinstance(name, str) or name not in names:
        raise ConvlabError(f"There is no {kind} {name!r}. {suggest_name(str(name), names)}")
    return name


def get_encoder(design: Design) -> Encoder:
    """Return the encoder of `design`, or raise `ConvlabError` if it has no formula."""
    if design.encoder is None:
        raise ConvlabError("This needs a model that was built from a formula and a table.")
    return design.encoder
