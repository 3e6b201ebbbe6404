"""The `CovarianceStructure` protocol: the set of covariance matrices that a random term allows.

A term with k columns has the covariance Σ = ΛΛ'. Users and bounded optimizers see its parameters θ.
The trust-region solver instead takes *steps*, which each structure defines.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor, Vector

type WhiteningKind = Literal["full", "diagonal", "scalar"]

_INTERIOR_OFFSET = 1e-3
"""A tangent space is taken where each SD is at least this fraction of its natural scale, because on
the boundary the derivatives in the solver's steps vanish."""


class Eigenbasis(NamedTuple):
    """One term's Σ = U diag(s)² U' at a batch of points, with the natural unit along each axis."""

    eigenvectors: Tensor
    """(B, k, k) U."""
    singular_values: Matrix
    """(B, k) s."""
    natural_scales: Matrix
    """(B, k) τ. See `SpectralEvaluation.natural_scales`."""
    gradient: Tensor | None = None
    """(B, k, k) the objective's derivative in τ⁻¹U'ΣUτ⁻¹. Only constrained models supply it."""
    correlations: Matrix | None = None
    """The structure's share of `SpectralParameters.correlations`."""


class CovarianceStructure(ABC):
    """A covariance structure for a term with `size` columns.

    Attributes
    ----------
    name
        The function name that selects the structure in a formula.
    whitening
        The changes of basis T under which TΣT' stays in the structure: any matrix, a diagonal one,
        or a multiple of the identity. The term's columns are whitened by one of that kind.
    is_correlated
        Whether Σ can have off-diagonal entries.
    rows, columns
        The entries of Σ's lower triangle that can be nonzero, by columns. The likelihood is
        differentiated with respect to these.
    correlation_count
        The number of final entries of θ that a point records, because Σ may not determine them.
    """

    name: str
    whitening: WhiteningKind
    is_correlated: bool
    correlation_count: int = 0

    def __init__(self, size: int) -> None:
        self.size = size
        columns, rows = np.arange(size)[:, None], np.arange(size)
        is_entry = rows >= columns if self.is_correlated else rows == columns
        self.columns, self.rows = (each.copy() for each in is_entry.nonzero())

    @abstractmethod
    def summarize_parameters(self) -> tuple[Indices, Indices]:
        """Return, for each entry of θ, the row and column of the entry of Σ that reports it."""

    def name_parameters(self, labels: Sequence[str]) -> list[str]:
        """Return a name for each entry of θ, given the `labels` of the term's columns."""
        entries = zip(*self.summarize_parameters(), strict=True)
        return [labels[i] if i == j else f"{labels[i]}.{labels[j]}" for i, j in entries]

    @property
    def lower_bounds(self) -> Vector:
        """The lower bounds of θ for the bounded optimizers."""
        return np.where(np.equal(*self.summarize_parameters()), 0.0, -np.inf)

    @property
    def upper_bounds(self) -> Vector:
        """The upper bounds of θ for the bounded optimizers."""
        return np.full(len(self.lower_bounds), np.inf)

    @property
    def has_free_entries(self) -> bool:
        """Whether θ is an unconstrained triangular square root of Σ."""
        return len(self.lower_bounds) == len(self.rows) and not self.correlation_count

    def build_entry_directions(self) -> Tensor:
        """Return E_ij + E_ji for each entry (i, j) of `rows` and `columns`."""
        entries = np.zeros((len(self.rows), self.size, self.size))
        entries[np.arange(len(entries)), self.rows, self.columns] = 1.0
        return entries + entries.mT

    def report_parameters(self, factor: Tensor, correlations: Matrix | None = None) -> Matrix:
        """Return the SD or correlation that reports each entry of θ, or NaN if it is undefined.

        `factor` is a square root of Σ, and `correlations` are those that a point records.
        """
        rows, columns = self.summarize_parameters()
        sds = np.linalg.norm(factor, axis=-1)
        products = sds[..., rows] * sds[..., columns]
        covariances = np.vecdot(factor[..., rows, :], factor[..., columns, :])
        ratios = covariances / np.where(products > 0, products, np.nan)
        return np.where(rows == columns, sds[..., rows], ratios.clip(-1, 1))

    @abstractmethod
    def build_factor(self, theta: Matrix) -> Tensor:
        """Return Λ(θ). Leading axes of `theta` are kept."""

    @abstractmethod
    def extract_parameters(self, factor: Tensor) -> Matrix:
        """Return the θ of Σ = `factor` `factor`', for any square root of a Σ in the structure."""

    def pull_back_gradient(self, theta: Matrix, factor_gradient: Tensor) -> Matrix:
        """Return the gradient in θ, given the gradient in the entries of Λ(θ).

        A structure defines either this or `compute_gradient`.
        """
        raise NotImplementedError

    def compute_gradient(
        self, theta: Matrix, covariance_gradient: Tensor, factor_gradient: Tensor
    ) -> Matrix:
        """Return the gradient in θ, given G = ∂/∂Σ and ∂/∂Λ = 2GΛ.

        A structure whose Λ(θ) has no derivative on a bound uses the first.
        """
        return self.pull_back_gradient(theta, factor_gradient)

    def differentiate_covariance(self, theta: Matrix) -> Tensor:
        """Return ∂Σ/∂θ, as (parameters, k, k), for one `theta`."""
        factor, entries = self.build_factor(theta), self.build_entry_directions()
        thetas = np.broadcast_to(theta, (len(entries), len(theta)))
        changes = np.zeros((len(theta), self.size, self.size))
        gradients = self.compute_gradient(thetas, entries / 2, entries @ factor)
        changes[:, self.rows, self.columns] = changes[:, self.columns, self.rows] = gradients.T
        return changes

    def project(self, factor: Tensor) -> Tensor:
        """Return a square root of a Σ in the structure that is close to `factor` `factor`'."""
        return self.build_factor(self.extract_parameters(factor))

    def select_zero_axes(self, is_negligible: Mask) -> Mask:
        """Return which of the (B, k) negligible singular values count as zero.

        Setting them to zero must leave Σ in the structure. The default is all of them or none, so a
        structure that contains singular matrices other than 0 overrides this.
        """
        return is_negligible & is_negligible.all(axis=1, keepdims=True)

    def build_retraction(self, basis: Eigenbasis) -> Any:
        """Return the `basis` argument of the methods below: a batch that describes the points."""
        return basis

    @abstractmethod
    def apply_step(self, basis: Any, step: Matrix) -> Tensor:
        """Return a square root of Σ after `step`, which has an entry for each entry of θ.

        Every step must give a Σ in the structure. A unit step should change Σ by about its natural
        scales, and the boundary must be reachable in a finite step.
        """

    def differentiate_step(self, basis: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first and second derivatives of `apply_step` at a zero step.

        Let S = τ⁻¹U'ΣUτ⁻¹ be the scaled covariance, and `gradient` the objective's derivative G
        with respect to S. The coordinates are S's entries at `rows` and `columns`, with those on
        the diagonal halved.

        Returns
        -------
        jacobian : (B, coordinates, steps)
            The derivative of the coordinates with respect to the step.
        curvature : (B, steps, steps)
            The Hessian of tr(GS) with respect to the step, for a constant G.
        """
        changes, curvature = self.differentiate_covariance_step(basis, gradient)
        return changes[:, :, self.rows, self.columns].mT / self._multiplicities, curvature

    @property
    def _multiplicities(self) -> Matrix:
        return 1.0 + (self.rows == self.columns)[:, None]

    def differentiate_covariance_step(self, basis: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return `differentiate_step`, with the Jacobian as (B, steps, k, k) changes in S.

        A structure defines either of the two methods.
        """
        jacobian, curvature = self.differentiate_step(basis, gradient)
        changes = np.zeros((len(jacobian), jacobian.shape[2], self.size, self.size))
        changes[:, :, self.rows, self.columns] = jacobian.mT
        return changes + changes.mT, curvature

    def build_tangents(self, basis: Any) -> Tensor:
        """Return (B, steps, k, k) changes in S that span the tangent space, even on a bound."""
        interior = np.hypot(basis.singular_values, _INTERIOR_OFFSET * basis.natural_scales)
        basis = basis._replace(singular_values=interior)
        return self.differentiate_covariance_step(basis, np.zeros(basis.eigenvectors.shape))[0]
