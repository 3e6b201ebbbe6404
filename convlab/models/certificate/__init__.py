"""A proof by branch and bound that a Gaussian model's deviance has no lower minimum.

Notation
--------
Rows are scaled by the square roots of their weights, so V = I + ZΣZ' for the relative covariance Σ.
Let K be an orthonormal basis of the vectors orthogonal to X. The profiled deviance is

    f(Σ) = A(Σ) + ν log r²(Σ),

where, up to a constant, A = log|V| with ν = n (ML), or A = log|K'VK| with ν = n − p (REML). A
frequency counts as that many equal rows. In both cases ν is the order of the matrix.

Proof
-----
1. *Tangents.* 1/r²(Σ) is the minimum of x'Vx over all x with X'x = 0 and x'y = 1. So each such x
   gives an affine function ℓ(Σ) = x'Vx ≥ 1/r²(Σ), and f ≥ A − ν log ℓ everywhere. The x that is
   optimal at a cell's centre makes ℓ the tangent plane there, so the error is of second order in
   the cell's width.
2. *Vertices.* exp(A/ν) is concave wherever V is positive definite, by Minkowski's determinant
   inequality. A concave function over a positive affine one is quasiconcave. So the minimum of
   A − ν log ℓ over a polytope is at a vertex, and it bounds f on the polytope.
3. *Arcs.* A 2×2 block is Σ = cI + ρvv', with c, ρ ≥ 0 and v = (cos θ, sin θ). As θ covers an
   interval of width Δ < π/2, vv' covers a circular arc. The arc lies in the triangle of its ends
   and of the apex where their tangents meet. So a box in (c, ρ, θ) lies in a polytope whose
   vertices have c and ρ at their limits and θ at an end or the apex.
4. *The apex* is M + δ(vv' − ww'), where M is the arc's midpoint, w ⊥ v, and δ = ρ(sec Δ − 1)/2. It
   can be indefinite, so A is not evaluated there but bounded. A(apex) − A(M) = Σ log(1 + e_i), for
   eigenvalues with |e_i| ≤ δμ, where 1/μ = c + 1/m and m is the largest eigenvalue of Z'Z for the
   block. If δμ < 1, V is positive definite at the apex, and log(1 + e) ≥ e − e²/(2(1 − δμ)). With
   t_v and t_w the derivatives of A at M along vv' and ww', Σ e_i = δ(t_v − t_w) and
   Σ e_i² ≤ δ²μ(t_v + t_w). If δμ ≥ 1, the cell keeps the bound of its parent.
5. *Unbounded cells.* Where some variances have no upper limit, x is chosen orthogonal to the
   columns of Z for those terms too. Then ℓ does not depend on them, while A increases with them. So
   the minimum is at their lower limits, and step 2 applies. If the columns of X and of those terms
   reproduce y, as with as many effects as rows, there is no such x and nothing is proven.
6. *Rounding.* Each bound is lowered by a multiple of the error bounds of the values and derivatives
   that it uses. The x of step 5 is computed from the rows, and used only if its inner products with
   those columns are below `ORTHOGONALITY_TOLERANCE`. It is then exactly orthogonal to columns that
   differ from the given ones by that relative amount. This is error analysis in floating point, and
   not interval arithmetic.

The first cells cover the whole parameter space, and a cell is only ever replaced by its two halves.
So the lowest of the cells' bounds is a lower bound on f whenever the search stops.
"""

from convlab.models.certificate.coverage import explain_missing_coverage
from convlab.models.certificate.search import (
    MAX_CERTIFIED_GAP,
    Certificate,
    certify_minimum,
    choose_evaluation_budget,
)

__all__ = [
    "MAX_CERTIFIED_GAP",
    "Certificate",
    "certify_minimum",
    "choose_evaluation_budget",
    "explain_missing_coverage",
]
