"""The limit of a model whose fixed effects separate some rows, such as a cell of zero counts.

Along the separating directions of β, the likelihood of each separated row tends to 1, and that of
the other rows does not change. The supremum of the likelihood is therefore the maximum for the
other rows alone, and a function of β has a finite estimate if those rows determine it (Geyer,
2009).
"""

from dataclasses import dataclass, replace

import numpy as np

from convlab.arrays import Indices, Mask, Matrix
from convlab.errors import ConvlabError
from convlab.formula.design import Design, RandomTerm
from convlab.formula.rank import find_independent_columns, reduce_rows_by_qr
from convlab.formula.sparsity import select_submatrix
from convlab.models.default_fit import FitSettings, fit_model
from convlab.models.diagnostics.separation import find_separation
from convlab.models.diagnostics.verdict import Verdict
from convlab.models.estimate import Estimate
from convlab.models.model import Model
from convlab.models.newton import Newton

_ESTIMABILITY_TOLERANCE = 1e-8
"""A whitened hypothesis whose relative component along the separating directions is smaller than
this has that component from rounding error only."""


@dataclass(frozen=True, eq=False)
class SeparationLimit:
    """The fit of `model` to the rows that are not separated."""

    model: Model
    """The model of all rows."""
    verdict: Verdict
    """The verdict on the fit to the other rows. It has an optimum."""
    column_indices: Indices
    """The fixed columns that remain linearly independent, which are those of that fit."""
    directions: Matrix
    """Orthonormal columns that span the separating directions of the whitened β."""
    separated_row_count: int

    @property
    def optimum(self) -> Estimate:
        """The estimate for the other rows. Its deviance is the infimum of that of `model`."""
        assert self.verdict.optimum is not None
        return self.verdict.optimum

    def is_estimable(self, hypothesis: Matrix) -> Mask:
        """Return whether each row of Lβ, with L = `hypothesis`, has a finite limit."""
        whitened = hypothesis @ self.model.likelihood.fixed_basis.inverse
        components = np.linalg.norm(whitened @ self.directions, axis=1)
        return components <= _ESTIMABILITY_TOLERANCE * np.linalg.norm(whitened, axis=1)


def find_separation_limit(verdict: Verdict, settings: FitSettings) -> SeparationLimit | None:
    """Fit the rows that are not separated, with the `settings` of the fit behind `verdict`.

    The result is None unless some rows are separated and the model of the others has an optimum.
    """
    model = verdict.estimate.model
    if verdict.optimum is not None:
        return None
    separation = find_separation(model.design, model.family, model.likelihood.observations)
    if separation is None or separation.is_complete:
        return None
    row_indices = np.delete(np.arange(len(model.design.fixed)), separation.row_indices)
    fixed = model.design.fixed[row_indices]
    column_indices = find_independent_columns(fixed)[0]
    design = _select_submatrix(model.design, row_indices, column_indices)
    if any(len(term.levels) < 2 for term in design.terms):
        return None
    try:
        remaining = Model.from_design(
            design, model.family, information=model.information, quadrature=model.quadrature
        )
        limit_verdict = fit_model(remaining, Newton(), settings)[1]
    except ConvlabError:  # the other rows do not define a model, so `verdict` stands
        return None
    if limit_verdict.optimum is None:
        return None
    whitened = reduce_rows_by_qr(fixed) @ model.likelihood.fixed_basis.inverse
    directions = np.linalg.svd(whitened).Vh[len(column_indices) :].T
    return SeparationLimit(
        model, limit_verdict, column_indices, directions, len(separation.row_indices)
    )


def _select_submatrix(design: Design, row_indices: Indices, column_indices: Indices) -> Design:
    """Return `design` with only these rows and fixed columns, and without unused levels."""

    def select_rows(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else values[row_indices]

    def select_term_rows(term: RandomTerm) -> RandomTerm:
        used_codes, codes = np.unique(term.codes[row_indices], return_inverse=True)
        levels = [term.levels[code] for code in used_codes.tolist()]
        values = term.values[row_indices]
        series = term.series and term.series.select_cells(used_codes)
        return replace(
            term, values=values, codes=codes.astype(np.int32), levels=levels, series=series
        )

    return replace(
        design,
        response=design.response[row_indices],
        fixed=select_submatrix(design.fixed, row_indices, column_indices),
        fixed_names=tuple(design.fixed_names[index] for index in column_indices),
        terms=tuple(map(select_term_rows, design.terms)),
        offset=select_rows(design.offset),
        weights=select_rows(design.weights),
        frequencies=select_rows(design.frequencies),
        rows=row_indices if design.rows is None else design.rows[row_indices],
        encoder=None,
    )
