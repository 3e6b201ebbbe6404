"""Recovery of each row's factor levels and covariates from the fixed-effects matrix.

A design keeps no copy of the data, but the encoding can be inverted. In the columns of a term and
of its marginal terms, a row equals the coding of its cell (its combination of levels) times the
term's covariate, or times 1 if there is none. So its direction identifies the cell, under any
contrasts.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Vector
from convlab.formula.design import Design
from convlab.formula.encoder import Encoder
from convlab.formula.rank import iterate_row_chunks
from convlab.formula.sparsity import ModelMatrix, scale_rows

_DIRECTION_TOLERANCE = 1e-9
"""Cells whose codings are unit vectors within this distance cannot be distinguished."""
_PROJECTED_DIMENSION = 6
"""Directions are compared after a random projection, as a k-d tree is slow in many dimensions."""


class FactorValues(NamedTuple):
    """A factor's level in each row."""

    name: str
    codes: Indices
    """Indices into `levels`; -1 where the matrix does not determine the level."""
    levels: Sequence[str]


class Covariate(NamedTuple):
    """A numeric predictor, or a column that could not be decoded."""

    name: str
    values: Vector
    factor_names: tuple[str, ...] = ()
    """The factors with which it interacts."""


class Predictors(NamedTuple):
    """The variables behind some columns of the fixed-effects matrix."""

    factors: dict[str, FactorValues]
    covariates: list[Covariate]


def compute_row_norms(matrix: ModelMatrix) -> Vector:
    """Return the length of each row of `matrix`."""
    return np.sqrt((matrix * matrix).sum(axis=1))


def normalize_rows(matrix: ModelMatrix) -> ModelMatrix:
    """Scale each nonzero row of `matrix` to length 1."""
    norms = compute_row_norms(matrix)
    return scale_rows(matrix, 1 / np.where(norms > 0, norms, 1))


def recover_predictors(design: Design, row_indices: Indices, column_mask: Mask) -> Predictors:
    """Decode the terms that own some columns of the fixed-effects matrix.

    Parameters
    ----------
    design
        If it has no encoder for its columns, each column is returned as a covariate.
    row_indices
        The rows to decode.
    column_mask
        Selects columns of `design.fixed`.

    Returns
    -------
    Predictors
        With one value for each of `row_indices`.
    """
    fixed, encoder = design.fixed[row_indices], design.encoder
    factors: dict[str, FactorValues] = {}
    covariates = []
    is_undecoded = column_mask.copy()
    if encoder is not None and _get_kept_names(encoder) == design.fixed_names:
        for term in encoder.fixed_terms:
            factor_names, numeric_names = _split_variables(encoder, term.variables)
            columns = list(term.columns)
            if not (factor_names and column_mask[columns].any()):
                continue
            # A lower-order term has the levels even if its own coefficients are not selected.
            for subset in [*([name] for name in factor_names), factor_names]:
                if not all(name in factors and factors[name].codes.min() >= 0 for name in subset):
                    factors |= _decode_cells(encoder, fixed, subset, [])[0]
            if numeric_names:
                decoded, values = _decode_cells(encoder, fixed, factor_names, numeric_names)
                factors = decoded | factors
                if values is not None:
                    name = ":".join(numeric_names)
                    covariates.append(Covariate(name, values, tuple(factor_names)))
            is_undecoded[columns] &= not factors.keys() >= set(factor_names)
    plain_columns = [
        Covariate(design.fixed_names[index], np.asarray(fixed[:, [index]])[:, 0])
        for index in np.flatnonzero(is_undecoded)
    ]
    return Predictors(factors, plain_columns + covariates)


def _get_kept_names(encoder: Encoder) -> tuple[str, ...]:
    names = encoder.layout.names
    return names if encoder.aliasing is None else tuple(names[i] for i in encoder.aliasing.kept)


def _restore_aliased_columns(encoder: Encoder, fixed: Matrix) -> Matrix:
    if (aliasing := encoder.aliasing) is None:
        return fixed
    full_matrix = np.empty((len(fixed), len(encoder.layout.names)))
    full_matrix[:, aliasing.kept] = fixed
    full_matrix[:, aliasing.dropped] = fixed @ aliasing.coefficients
    return full_matrix


def _split_variables(encoder: Encoder, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split `names` into factors and numeric variables."""
    factor_names = [name for name in names if encoder.variables[name].levels is not None]
    return factor_names, [name for name in names if name not in factor_names]


def _decode_cells(
    encoder: Encoder, fixed: ModelMatrix, factor_names: list[str], numeric_names: list[str]
) -> tuple[dict[str, FactorValues], Vector | None]:
    """Find each row's levels of `factor_names`, and its product of `numeric_names`.

    It uses the terms that have exactly those numeric variables and no other factors. The result is
    ({}, None) if they do not distinguish all cells, or if a numeric variable has several columns.
    """
    from scipy.spatial import KDTree

    variables, layout = encoder.variables, encoder.layout
    if any(variables[name].width > 1 for name in numeric_names):
        return {}, None
    shape = [variables[name].width for name in factor_names]
    cell_count = prod(shape)
    cell_codes = np.indices(shape).reshape(len(shape), cell_count)
    grid = {
        name: np.ones((cell_count, variable.width))
        if variable.levels is None
        else np.zeros(cell_count, dtype=int)
        for name, variable in variables.items()
    } | dict(zip(factor_names, cell_codes, strict=True))

    term_variables = [set(term.variables) for term in encoder.fixed_terms if term.variables]
    is_marginal = [names - set(factor_names) == set(numeric_names) for names in term_variables]
    term_widths = np.diff([0, layout.intercept, *layout.ends])
    is_used = np.repeat([False, *is_marginal], term_widths)

    def select_used_columns(full_matrix: Matrix) -> Matrix:
        used = full_matrix[:, is_used]
        return used if numeric_names else np.column_stack([np.ones(len(used)), used])

    codings = select_used_columns(layout.build_matrix(grid, cell_count))
    projection = np.random.default_rng(0).normal(size=(codings.shape[1], _PROJECTED_DIMENSION))
    directions = normalize_rows(codings @ projection)
    tree = KDTree(np.vstack([directions, -directions]))
    if tree.query(directions, k=2)[0][:, 1].min() < _DIRECTION_TOLERANCE:
        return {}, None
    cell_indices, values = np.empty(len(fixed), int), np.empty(len(fixed))
    for chunk in iterate_row_chunks(fixed):
        rows = select_used_columns(_restore_aliased_columns(encoder, np.asarray(fixed[chunk])))
        indices = tree.query(normalize_rows(rows @ projection))[1] % cell_count
        cell_indices[chunk], own = np.where(rows.any(axis=1), indices, -1), codings[indices]
        values[chunk] = np.vecdot(rows, own) / np.vecdot(own, own)
    factors = {
        name: FactorValues(
            name, np.where(cell_indices >= 0, codes[cell_indices], -1), variables[name].levels or ()
        )
        for name, codes in zip(factor_names, cell_codes, strict=True)
    }
    return factors, values
