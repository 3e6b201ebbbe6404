"""Diagonal, autoregressive and compound-symmetric residuals, in time linear in the rows.

For the standardized residuals z of one subject in time order, both correlations have the form

    z_t = γ_t m_t + s_t e_t,    m_t = κ m_{t−1} + z_{t−1},

with independent innovations e of unit variance. The *predictor* m is the previous residual for ar1
(κ = 0), and the sum of all earlier ones for cs (κ = 1). So e = Wz with W = s⁻¹(I − γN), where N
maps z to m, and every product with W, its inverse L or their transposes is one first-order
recursion. So is one with G = ṡ/s + (γ̇/s)NL, and the derivative in ρ is E = G + G'.
"""

from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor
from convlab.covariance.correlation import Autoregression
from convlab.covariance.residual import ResidualStructure
from convlab.families import apply_weights
from convlab.formula.design import Design
from convlab.linalg.jit import jit_no_alloc
from convlab.models.likelihood.residual.blocks import BlockCovariance, BlockLayout


class _Innovations(NamedTuple):
    """The coefficients of the recursion, as (members, kinds of row)."""

    gain: np.ndarray
    """γ."""
    sd: np.ndarray
    """s."""
    gain_slope: np.ndarray
    """γ̇/s."""
    log_sd_slope: np.ndarray
    """ṡ/s."""


class _Filter(NamedTuple):
    """The map from x to y with y_t = a_t x_t + b_t m_t and m_{t+1} = (κ + f_t) m_t + c_t x_t.

    The coefficients are (members, kinds of row), and m is 0 in the first row of each block.
    """

    direct: Matrix
    """a."""
    output: Matrix
    """b."""
    input: Matrix
    """c."""
    feedback: Matrix
    """f."""


def _compute_autoregression(rho: Matrix, gaps: Matrix, /) -> _Innovations:
    """Return the coefficients of rows that are `gaps` after the previous one, or first if 0."""
    is_later, lags = gaps > 0, np.maximum(gaps, 1)
    gain = is_later * rho**lags
    with np.errstate(divide="ignore"):
        sd = np.sqrt(np.where(is_later, -np.expm1(2 * lags * np.log(np.abs(rho))), 1.0))
    gain_slope = gaps * rho ** (lags - 1) / sd
    return _Innovations(gain, sd, gain_slope, -gain * gain_slope / sd)


def _compute_compound_symmetry(rho: Matrix, counts: Matrix, /) -> _Innovations:
    """Return the coefficients of rows that follow `counts` others of their subject."""
    before, after = 1 + (counts - 1) * rho, 1 + counts * rho
    sd = np.sqrt((1 - rho) * after / before)
    log_sd_slope = (counts / after - (counts - 1) / before - 1 / (1 - rho)) / 2
    return _Innovations(rho / before, sd, 1 / (before**2 * sd), log_sd_slope)


class SeriesLayout(BlockLayout):
    """The rows of `design` by subject and time. B is R, and includes no random term.

    The first `covariance_size`² variables, which are those of Σ, therefore have no effect.
    """

    def __init__(self, design: Design, structure: ResidualStructure, covariance_size: int) -> None:
        self.structure, self.first_variable = structure, covariance_size**2
        term, row_count = structure.term, len(design.fixed)
        self.rows = term.order if structure.is_correlated else np.arange(row_count)
        weights = apply_weights(
            apply_weights(np.ones(row_count), design.weights), design.frequencies
        )
        self.scales = np.sqrt(weights[self.rows])
        self.sd_indices = structure.locate_sds(term.codes[self.rows])
        self.sd_counts = np.bincount(self.sd_indices, design.frequencies)
        self.continues: Mask = np.zeros(row_count, bool)
        """Whether a row is in the same block as the one before it."""
        self.values_per_row = 4 + structure.parameter_count
        if not structure.is_correlated:
            return
        self.continues[1:] = np.diff(term.group_codes[self.rows]) == 0
        if isinstance(structure.correlation, Autoregression):
            assert term.positions is not None
            self.memory, self.compute_innovations = 0.0, _compute_autoregression
            kinds = np.diff(term.positions[term.codes[self.rows]], prepend=0) * self.continues
        else:
            self.memory, self.compute_innovations = 1.0, _compute_compound_symmetry
            kinds = (
                np.arange(row_count)
                - np.flatnonzero(~self.continues)[np.cumsum(~self.continues) - 1]
            )
        # Rows with the same gap, or the same number of earlier rows, have the same coefficients.
        counts = np.bincount(kinds)
        (used,) = counts.nonzero()
        self.kinds, self.kind_counts = used.astype(float), counts[used].astype(float)
        self.kind_indices = (np.cumsum(counts > 0) - 1)[kinds]

    def factorize(self, variables: Matrix) -> BlockCovariance:
        kind = _SerialCovariance if self.structure.is_correlated else _DiagonalCovariance
        return kind(self, variables[:, self.first_variable :])

    def sum_by_sd(self, values: Matrix) -> Matrix:
        """Sum (members, rows) `values` over the rows that have each SD."""
        if self.structure.sd_count == 1:
            return values.sum(axis=1, keepdims=True)
        return np.array([np.bincount(self.sd_indices, each) for each in values])


class _DiagonalCovariance(BlockCovariance):
    """Independent rows, with the SDs D."""

    def __init__(self, layout: SeriesLayout, parameters: Matrix) -> None:
        self.layout, self.sds = layout, layout.structure.split(parameters)[0]
        self.log_determinant = 2 * np.log(self.sds) @ layout.sd_counts
        self.cancellation = np.ones(len(parameters))
        self.value_growth = self.cancellation * layout.sd_counts.sum()

    def _expand_to_rows(self, values: np.ndarray) -> np.ndarray:
        """Convert (..., SDs) `values` to a shape that broadcasts with (..., m, rows)."""
        if values.shape[-1] > 1:
            values = values.take(self.layout.sd_indices, axis=-1)
        return values[..., None, :]

    def _assemble_gradient(self, *parts: Matrix) -> Matrix:
        return np.concatenate([np.zeros((len(self.sds), self.layout.first_variable)), *parts], 1)

    def _select_log_sd_changes(self, directions: Tensor) -> Tensor:
        """Return Ḋ/D, in a shape that broadcasts with (members, c, m, rows)."""
        changes = self.layout.structure.split(directions[..., self.layout.first_variable :])[0]
        return self._expand_to_rows(changes / self.sds[:, None])

    def whiten(self, vectors: Tensor, is_transposed: bool = False) -> Tensor:
        return vectors * self._expand_to_rows(1 / self.sds)

    def correlate(self, vectors: Tensor) -> Tensor:
        return vectors * self._expand_to_rows(self.sds)

    def compute_traces(self) -> Matrix:
        return self._assemble_gradient(2 * self.layout.sd_counts / self.sds)

    def contract_derivatives(self, left: Tensor, right: Tensor) -> Matrix:
        return self._assemble_gradient(
            2 * self.layout.sum_by_sd(_sum_products(left, right)) / self.sds
        )

    def apply_derivatives(self, directions: Tensor, vectors: Tensor) -> Tensor:
        return 2 * self._select_log_sd_changes(directions) * vectors[:, None]


class _SerialCovariance(_DiagonalCovariance):
    """DCD, for a correlation matrix C = LL' with one parameter."""

    def __init__(self, layout: SeriesLayout, parameters: Matrix) -> None:
        super().__init__(layout, parameters)
        self.innovations = layout.compute_innovations(parameters[:, -1:], layout.kinds)
        precisions = 1 / self.innovations.sd
        self.log_determinant -= 2 * np.log(precisions) @ layout.kind_counts
        self.cancellation = precisions.max(axis=1) ** 2
        self.value_growth = precisions @ layout.kind_counts

    def _apply_filter(self, coefficients: _Filter, vectors: Tensor, is_transposed: bool) -> Tensor:
        layout, out = self.layout, np.empty((len(self.sds), *vectors.shape[1:]))
        rows = layout.kind_indices, layout.continues, layout.memory
        _run_filter(np.ascontiguousarray(vectors), *coefficients, *rows, is_transposed, out)
        return out

    def _decorrelate(self, vectors: Tensor, is_transposed: bool = False) -> Tensor:
        """Multiply by W or W'."""
        gain, sd, _, _ = self.innovations
        zeros = np.zeros(sd.shape)
        return self._apply_filter(
            _Filter(1 / sd, -gain / sd, zeros + 1, zeros), vectors, is_transposed
        )

    def _correlate(self, vectors: Tensor, is_transposed: bool = False) -> Tensor:
        """Multiply by L or L'."""
        gain, sd, _, _ = self.innovations
        return self._apply_filter(_Filter(sd, gain, sd, gain), vectors, is_transposed)

    def _differentiate(self, vectors: Tensor, is_transposed: bool = False) -> Tensor:
        """Multiply by G or G'."""
        gain, sd, gain_slope, log_sd_slope = self.innovations
        return self._apply_filter(
            _Filter(log_sd_slope, gain_slope, sd, gain), vectors, is_transposed
        )

    def whiten(self, vectors: Tensor, is_transposed: bool = False) -> Tensor:
        if is_transposed:
            return super().whiten(self._decorrelate(vectors, True))
        return self._decorrelate(super().whiten(vectors))

    def correlate(self, vectors: Tensor) -> Tensor:
        return super().correlate(self._correlate(vectors))

    def compute_traces(self) -> Matrix:
        rho = 2 * self.innovations.log_sd_slope @ self.layout.kind_counts[:, None]
        return self._assemble_gradient(2 * self.layout.sd_counts / self.sds, rho)

    def contract_derivatives(self, left: Tensor, right: Tensor) -> Matrix:
        """The derivative in the SDs is E = W(Ḋ/D)L + its transpose."""
        layout, pairs = self.layout, [(left, right), (right, left)][: 1 + (left is not right)]
        halves = sum(_sum_products(a, self._differentiate(b)) for a, b in pairs)
        rho = 2 / len(pairs) * np.sum(halves, axis=1, keepdims=True)
        if layout.structure.sd_count == 1:
            products = _sum_products(left, right)
        else:
            terms = [
                _sum_products(self._decorrelate(a, True), self._correlate(b)) for a, b in pairs
            ]
            products = np.mean(terms, axis=0)
        return self._assemble_gradient(2 * layout.sum_by_sd(products) / self.sds, rho)

    def apply_derivatives(self, directions: Tensor, vectors: Tensor) -> Tensor:
        rho = self._differentiate(vectors) + self._differentiate(vectors, True)
        result = directions[:, :, -1:, None] * rho[:, None]
        if self.layout.structure.sd_count == 1:
            return result + super().apply_derivatives(directions, vectors)
        changes, shape = self._select_log_sd_changes(directions), (len(rho), -1, rho.shape[2])
        lower = self._decorrelate((changes * self._correlate(vectors)[:, None]).reshape(shape))
        upper = (changes * self._decorrelate(vectors, True)[:, None]).reshape(shape)
        return result + (lower + self._correlate(upper, True)).reshape(result.shape)


def _sum_products(left: Tensor, right: Tensor) -> Matrix:
    """Return Σⱼ leftⱼ rightⱼ for each row."""
    return np.einsum("bjn,bjn->bn", left, right)


@jit_no_alloc
def _run_filter(
    vectors: Tensor,
    direct: Matrix,
    output: Matrix,
    inputs: Matrix,
    feedback: Matrix,
    kind_indices: Indices,
    continues: Mask,
    memory: float,
    is_transposed: bool,
    out: Tensor,
) -> None:
    """Apply a `_Filter`. Its transpose runs backwards, with b and c exchanged."""
    member_count, vector_count, row_count = out.shape
    for member in range(member_count):
        a, f = direct[member], feedback[member]
        b = inputs[member] if is_transposed else output[member]
        c = output[member] if is_transposed else inputs[member]
        for index in range(vector_count):
            source, target, state = vectors[member % len(vectors), index], out[member, index], 0.0
            for step in range(row_count):
                row = row_count - 1 - step if is_transposed else step
                kind, value = kind_indices[row], source[row]
                if not (is_transposed or continues[row]):
                    state = 0.0
                target[row] = a[kind] * value + b[kind] * state
                state = (memory + f[kind]) * state + c[kind] * value
                if is_transposed and not continues[row]:
                    state = 0.0
