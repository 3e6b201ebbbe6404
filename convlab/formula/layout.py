"""The columns of a model matrix: R's rules for coding factors, and their evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import product
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np

from convlab.arrays import Mask, Matrix
from convlab.formula import sparsity
from convlab.formula.contrasts import build_contrast_matrix
from convlab.formula.factors import Factor, Labels
from convlab.formula.limits import MAX_MODEL_BYTES, check_size
from convlab.formula.parse import Terms
from convlab.formula.sparsity import ModelMatrix
from convlab.formula.syntax import Node
from convlab.linalg.parallel import map_tasks, split_sum

_MIN_WIDTH_FOR_HINT = 20
"""A size error names the term or factor that caused it if it is wider than this."""


class Variable(NamedTuple):
    """The description of a predictor in the fitted data."""

    node: Node
    width: int
    """The number of its columns, or of its levels."""
    levels: Labels | None = None
    contrasts: Any = None


class Part(NamedTuple):
    """One variable of a term, with its coding in that term."""

    variable: str
    coding: Matrix | None
    """Levels × columns for a factor, and None for numbers."""


@dataclass(frozen=True, eq=False)
class Layout:
    """The columns of a model matrix. Within a term, the first variable varies fastest."""

    intercept: bool
    terms: tuple[tuple[Part, ...], ...]
    names: tuple[str, ...]
    ends: tuple[int, ...]
    """The index after each term's last column."""
    is_sparse: bool = False
    """Whether the matrix for the fitted data is large and mostly zeros."""

    def build_matrix(self, inputs: Mapping[str, np.ndarray], row_count: int) -> Matrix:
        """Build the column-major model matrix from each variable's numbers or level codes."""
        matrix = np.empty((row_count, len(self.names)), order="F")

        def fill_rows(rows: slice) -> None:
            start, own_inputs = int(self.intercept), {k: v[rows] for k, v in inputs.items()}
            matrix[rows, :start] = 1
            for parts, end in zip(self.terms, self.ends, strict=True):
                _fill_term_columns(matrix[rows, start:end].T, parts, own_inputs)
                start = end

        map_tasks(fill_rows, split_sum(row_count, 1))
        return matrix

    def build_sparse_matrix(self, inputs: Mapping[str, np.ndarray], row_count: int) -> ModelMatrix:
        """Build the result of `build_matrix` in sparse storage."""
        from scipy import sparse

        from convlab.formula.sparse_matrix import SparseMatrix, multiply_rows

        def build_part(part: Part) -> sparse.csr_array:
            source = inputs[part.variable]
            if part.coding is None:
                return sparse.csr_array(source.reshape(row_count, -1), dtype=float)
            return sparse.csr_array(part.coding)[source]

        blocks = [sparse.csr_array(np.ones((row_count, 1)))] if self.intercept else []
        blocks += [reduce(multiply_rows, map(build_part, parts)) for parts in self.terms]
        return SparseMatrix(sparse.hstack(blocks, format="csr"))

    def classify_columns(self) -> tuple[Mask, Mask]:
        """Return masks of the columns built from factors only, and from factors and numbers."""
        by_term = [np.mean([part.coding is not None for part in term]) for term in self.terms]
        factor_fraction = np.repeat([0, *by_term], np.diff([0, self.intercept, *self.ends]))
        return factor_fraction == 1, (factor_fraction > 0) & (factor_fraction < 1)

    def is_prefix_of(self, other: Layout) -> bool:
        """Return whether these columns are the first columns of `other`."""
        if self.intercept != other.intercept or self.names != other.names[: len(self.names)]:
            return False
        return all(
            part.variable == other_part.variable
            and (part.coding is None or np.array_equal(part.coding, np.asarray(other_part.coding)))
            for term, other_term in zip(self.terms, other.terms, strict=False)
            for part, other_part in zip(term, other_term, strict=False)
        )


def build_layout(
    terms: Terms,
    variables: Mapping[str, Variable],
    row_count: int,
    subject: str,
    max_columns: int,
    allows_sparse: bool = False,
) -> Layout:
    """Determine the names and factor codings of a model matrix's columns.

    Parameters
    ----------
    terms
        The expanded terms.
    variables
        The description of each variable, keyed by its text.
    row_count, subject, max_columns
        The arguments of `check_size`.
    allows_sparse
        Whether the matrix may be stored sparsely, so that only its nonzero entries count.

    Returns
    -------
    Layout
        The columns.

    Raises
    ------
    ConvlabError
        If the matrix would exceed a size limit, or a factor's contrasts are invalid.
    """
    factors = frozenset(text for text, each in variables.items() if each.levels is not None)
    coded_terms = choose_codings(terms, factors)
    widths = [
        prod(variables[text].width - uses_contrasts for text, uses_contrasts in term)
        for term in coded_terms
    ]
    column_count, hint = terms.intercept + sum(widths), ""
    if column_count > _MIN_WIDTH_FOR_HINT:
        hint = _describe_widest_term(coded_terms[widths.index(max(widths))], variables)
    check_size(subject, 0, column_count, max_columns, hint)

    names = ["(Intercept)"] if terms.intercept else []
    parts: dict[tuple[str, bool], Part] = {}
    part_names: dict[tuple[str, bool], list[str]] = {}
    ends = []
    for term in coded_terms:
        for key in term:
            if key not in parts:
                parts[key], part_names[key] = _build_part(variables[key[0]], key[1])
        combinations = product(*[part_names[key] for key in term[::-1]])
        names += [":".join(combination[::-1]) for combination in combinations]
        ends.append(len(names))
    term_parts = tuple(tuple(parts[key] for key in term) for term in coded_terms)
    is_sparse = allows_sparse and row_count * column_count >= sparsity.MIN_SPARSE_STORAGE_SIZE
    if is_sparse:
        nonzero_count = terms.intercept + sum(
            width * prod(map(_estimate_density, term))
            for width, term in zip(widths, term_parts, strict=True)
        )
        density = nonzero_count / column_count
        if is_sparse := sparsity.has_faster_sparse_products(row_count, column_count, density):
            subject, column_count = f"{subject}, without its zeros,", ceil(nonzero_count)
    check_size(subject, row_count, column_count, max_columns, hint, MAX_MODEL_BYTES)
    return Layout(terms.intercept, term_parts, tuple(names), tuple(ends), is_sparse)


def _estimate_density(part: Part) -> float:
    """Return the fraction of nonzero entries in `part`, if its levels are equally common."""
    return 1.0 if part.coding is None else np.count_nonzero(part.coding) / part.coding.size


def get_matrix_input(value: Any) -> np.ndarray:
    """Return the level codes or the numbers of an evaluated variable."""
    if isinstance(value, np.ndarray):
        return value
    return value.codes if isinstance(value, Factor) else value.values


@lru_cache(maxsize=256)
def choose_codings(terms: Terms, factors: frozenset[str]) -> list[list[tuple[str, bool]]]:
    """Return each term's variables, with whether each is coded by contrasts or by indicators.

    This is R's marginality rule: a factor is coded by contrasts if the rest of its term is
    contained in an earlier term. Without an intercept, the first factor is coded by indicators.
    """
    coded_terms: list[list[tuple[str, bool]]] = []
    earlier_terms: list[set[str]] = [set()]
    needs_constant = not terms.intercept
    for term in terms.terms:
        texts = {node.text for node in term}
        coded_terms.append([])
        for node in term:
            margin = texts - {node.text}
            uses_contrasts = node.text in factors and any(map(margin.issubset, earlier_terms))
            if needs_constant and node.text in factors:
                uses_contrasts = needs_constant = False
            coded_terms[-1].append((node.text, uses_contrasts))
        earlier_terms.append(texts)
    return coded_terms


def _describe_widest_term(term: list[tuple[str, bool]], variables: Mapping[str, Variable]) -> str:
    widest = max((variables[text] for text, _ in term), key=lambda variable: variable.width)
    hint = f" Its largest term is {':'.join(text for text, _ in term)}."
    if widest.levels is not None and widest.width > _MIN_WIDTH_FOR_HINT:
        hint += (
            f" '{widest.node.label}' has {widest.width:,} levels; if it is an identifier, "
            f"use it as a group: (1 | {widest.node.text})."
        )
    return hint


def _build_part(variable: Variable, uses_contrasts: bool) -> tuple[Part, list[str]]:
    """Return the coding of `variable` in a term, and the names of its columns."""
    text, coding = variable.node.text, None
    if variable.levels is None:
        suffixes = [str(k + 1) for k in range(variable.width)] if variable.width > 1 else [""]
    elif uses_contrasts:
        coding, suffixes = build_contrast_matrix(text, variable.levels, variable.contrasts)
    else:
        coding, suffixes = np.eye(variable.width), list(variable.levels)
    return Part(text, coding), [text + suffix for suffix in suffixes]


def _fill_term_columns(
    target: Matrix, parts: tuple[Part, ...], inputs: Mapping[str, np.ndarray]
) -> None:
    """Write the Khatri–Rao product of the parts' columns into the rows of `target`, in place."""
    block_size = 0
    for variable, coding in parts:
        source = inputs[variable]
        if coding is None:
            source = source[None] if source.ndim == 1 else source.T
        else:
            source = source.astype(np.intp, copy=False)
        width = len(source) if coding is None else coding.shape[1]
        # In reverse order, because block 0 is an input to every block.
        for k in reversed(range(width)):
            if block_size:
                column = source[k] if coding is None else coding[:, k].take(source)
                block = target[k * block_size : (k + 1) * block_size]
                np.multiply(target[:block_size], column, out=block)
            elif coding is None:
                target[k] = source[k]
            else:
                coding[:, k].take(source, out=target[k], mode="clip")
        block_size = max(block_size, 1) * width
