"""Textbook formulas with dense n × n matrices, for V = Σ ψᵢ Vᵢ."""

import numpy as np


def build_covariance_terms(fit):
    """Return the variances and covariances of `fit`, and the derivative of V in each."""
    values, matrices = [], []
    for term, covariance in zip(fit.model.design.terms, fit.covariances, strict=True):
        is_same_level = np.equal.outer(term.codes, term.codes)
        for i, j in zip(*np.tril_indices(len(term.columns)), strict=True):
            product = np.outer(term.values[:, i], term.values[:, j]) * is_same_level
            values.append(covariance.iloc[i, j])
            matrices.append(product if i == j else product + product.T)
    return values, matrices


class DenseModel:
    """Φ = (X'V⁻¹X)⁻¹ and the REML information, where V = `constant` + Σ `values` × `matrices`."""

    def __init__(self, fixed, values, matrices, constant=0.0):
        self.matrices = np.array(matrices)
        self.precision = np.linalg.inv(constant + np.tensordot(values, self.matrices, 1))
        self.weighted = self.precision @ fixed
        self.covariance = np.linalg.inv(fixed.T @ self.weighted)
        self.projection = self.precision - self.weighted @ self.covariance @ self.weighted.T
        products = self.projection @ self.matrices
        self.information = np.einsum("aij,bji->ab", products, products) / 2
        self.fixed_terms = self.weighted.T @ self.matrices @ self.weighted

    def compute_df(self):
        gradients = (self.covariance @ self.fixed_terms @ self.covariance).diagonal(0, 1, 2)
        variances = (gradients * np.linalg.solve(self.information, gradients)).sum(axis=0)
        return 2 * self.covariance.diagonal() ** 2 / variances

    def compute_kenward_roger_covariance(self):
        vectors, weights = self.matrices @ self.weighted, np.linalg.inv(self.information)
        added = np.einsum("ab,aip,biq->pq", weights, vectors, self.projection @ vectors)
        return self.covariance + 2 * self.covariance @ added @ self.covariance

    def compute_restricted_step(self):
        """Return the scoring step from an interior ML optimum towards that of REML."""
        score = np.einsum("pq,aqp->a", self.covariance, self.fixed_terms) / 2
        return np.linalg.solve(self.information, score)
