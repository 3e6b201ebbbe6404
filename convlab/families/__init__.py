"""Response distributions: log-densities and their derivatives in the linear predictor.

A new family is a subclass of `Family` in its own module, and an entry in `FAMILIES`.
"""

from convlab.errors import ConvlabError
from convlab.families.base import (
    Dispersion,
    DispersionDerivatives,
    Expansion,
    ExpectedInformation,
    Family,
)
from convlab.families.binomial import Binomial
from convlab.families.counts import NegativeBinomial, Poisson
from convlab.families.gamma import Gamma
from convlab.families.gaussian import Gaussian
from convlab.families.links import Link
from convlab.families.observations import Observations, apply_weights

__all__ = [
    "FAMILIES",
    "Binomial",
    "Dispersion",
    "DispersionDerivatives",
    "Expansion",
    "ExpectedInformation",
    "Family",
    "Gamma",
    "Gaussian",
    "Link",
    "NegativeBinomial",
    "Observations",
    "Poisson",
    "apply_weights",
    "resolve_family",
]

FAMILIES: dict[str, type[Family]] = {
    family_class.name: family_class
    for family_class in (Gaussian, Binomial, Poisson, NegativeBinomial, Gamma)
}


def resolve_family(family: str | Family, link: str | None = None) -> Family:
    """Look up a family and its link by name, in any letter case.

    Parameters
    ----------
    family
        A key of `FAMILIES`, or a family instance.
    link
        The name of one of the family's links. The default is the instance's link, or R's default.

    Returns
    -------
    Family

    Raises
    ------
    ConvlabError
        If the family is unknown or does not support the link.
    """
    if isinstance(family, Family):
        if link is None:
            return family
        family_class = type(family)
    elif isinstance(family, str) and family.lower() in FAMILIES:
        family_class = FAMILIES[family.lower()]
    else:
        raise ConvlabError(f"Unknown family {family!r}. Choose from {', '.join(FAMILIES)}.")
    links = {candidate.name: candidate for candidate in family_class.links}
    link_name = family_class.links[0].name if link is None else str(link).lower()
    if link_name not in links:
        raise ConvlabError(
            f"The {family_class.name} family has no link {link!r}. Choose from {', '.join(links)}."
        )
    return family_class(links[link_name])
