"""Figures of rejection rates, coverage and bias, under each way of handling flagged fits."""

from collections.abc import Iterator

import pandas as pd

from convlab.report.study.facets import (
    MAX_PART_COUNT,
    REFERENCE_LINE_STYLE,
    Facet,
    FacetGrid,
    choose_factor,
    describe_omitted_parts,
)
from convlab.report.style import Plot, use_style
from convlab.study.observations import describe_levels, label_fitters, list_varying_columns
from convlab.study.outcomes import get_condition_names
from convlab.study.performance import ALPHA, HANDLINGS, stack_replicates

_MAX_PARAMETERS = 4  # the rows that remain legible on one page
_MEASURES = {  # file stem: column, axis label, reference value, caption
    "rejection": (
        "rejects",
        "Tests that reject",
        ALPHA,
        f"The proportion of tests with p < {ALPHA}: the type I error where the true value is 0, "
        "and otherwise the power.",
    ),
    "coverage": (
        "covers",
        "Coverage",
        1 - ALPHA,
        f"The proportion of {1 - ALPHA:.0%} Wald intervals that contain the true value.",
    ),
    "bias": ("deviation", "Bias", 0.0, "The mean of the estimate minus the true value."),
}


def create_performance_figures(fits: pd.DataFrame) -> Iterator[tuple[str, Plot, str]]:
    """Yield the file stem, figure and caption for each measure and each other factor's level."""
    factor = choose_factor(fits)
    replicates = stack_replicates(fits)
    replicates["optimizer"] = label_fitters(replicates)
    factors = ["model", *get_condition_names(fits), "log10size"]
    columns = [name for name in list_varying_columns(fits, factors) if name != factor.column]
    parts = [part for _, part in replicates.groupby(columns or "model", sort=False)]
    handlings = list(HANDLINGS) if fits["flagged"].eq(True).any() else ["keep", "optimum"]
    optimizers = list(replicates["optimizer"].unique())
    for stem, (column, label, reference, caption) in _MEASURES.items():
        for part_number, part in enumerate(parts[:MAX_PART_COUNT], 1):
            part = part[part[column].notna()]
            names = list(part["parameter"].unique())
            if stem == "rejection":  # a test of the intercept is rarely a study's question
                names = [name for name in names if name != "(Intercept)" or _is_null(part, name)]
            if not names:
                continue
            names.sort(key=lambda name: name == "(Intercept)")
            facets = [
                Facet(HANDLINGS[handling].capitalize(), part[part["handling"] == handling])
                for handling in handlings
            ]
            with use_style():
                grid = FacetGrid(facets, names[:_MAX_PARAMETERS], optimizers, factor)
                for row_index, name in enumerate(names[:_MAX_PARAMETERS]):
                    values = part[column].where(part["parameter"] == name)
                    if stem == "bias":
                        grid.draw_means(row_index, values)
                    else:
                        grid.draw_proportions(row_index, values, has_full_range=False)
                    for axes in grid.rows[row_index]:
                        axes.axhline(reference, **REFERENCE_LINE_STYLE)
                grid.figure.supylabel(label)
                figure = grid.finalize_figure()
            levels = describe_levels(part[columns].iloc[0].to_dict())
            text = f"{f'For {levels}. ' * bool(levels)}{caption} Bars are 95% intervals."
            if len(names) > _MAX_PARAMETERS:
                text += (
                    f" The performance table has {len(names) - _MAX_PARAMETERS} more parameters."
                )
            text += describe_omitted_parts(len(parts))
            yield stem + f"_{part_number}" * (len(parts) > 1), figure, text


def _is_null(replicates: pd.DataFrame, parameter: str) -> bool:
    return bool((replicates.loc[replicates["parameter"] == parameter, "truth"] == 0).any())
