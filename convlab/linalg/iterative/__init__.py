"""An iterative `LinearSolver` for crossed grouping factors whose Cholesky factor would be dense.

Time and memory are linear in the numbers of rows and levels. Solves are accurate to a tolerance,
whereas log |C| and the entries of C⁻¹ are unbiased estimates from fixed random probes.

Elimination
-----------
The levels of the first grouping factor, the *leaves*, are eliminated exactly. Let D₁ be their block
diagonal part of C, S = C₂₂ − C₂₁D₁⁻¹C₁₂ the Schur complement of the *later* factors, and D₂ the
diagonal blocks of S, one for each level. With the symmetric roots P = D₁^(−1/2) and Q = D₂^(−1/2),

    B = PC₁₂Q,      QSQ = I − E,      log |C| = log |D₁| + log |D₂| + tr log(I − E).

E is never formed: a product with it is two passes over the pairs of levels that share a row. Its
diagonal blocks are zero, and it is small if the levels have many partners, so conjugate gradients
on I − E converge in a few iterations.

Estimation
----------
The *probes* z have weights c such that Σ czz' has the expectation I. Each needs one solve,
y = (I − E)⁻¹Ez. Then Y = (I − E)⁻¹ − I is estimated by Σ cyz', and

    diagonal blocks of Y:   Σ c(Ey)z',
    tr log(I − E):          Σ cz'(log(I − E) + E)z,  by Gauss quadrature from the same iteration.

Both omit the term of first order in E, whose expectation is zero and which would cause most of the
variance. With H = I + Y, the later factors' part of C⁻¹ is QHQ, the leaves' part is P(I + BHB')P,
and the part between them is −PBHQ. The products of B with I are computed exactly.

A probe is a vector over the levels of one factor, on one of its coefficients, and every coefficient
gets the same vectors. Together with the symmetric roots, this makes each estimate a smooth function
of ΛΛ' that does not depend on the choice of Λ, even where Λ is singular. Finite differences of the
gradient are therefore as reliable as with an exact method.

A factor with few levels has its unit vectors as probes, which is exact. Any other has a *deflation
basis*, whose vectors are probes of weight 1, and random signs projected off that basis. The basis
holds the few directions in which I − E is nearly singular, such as the shift of all effects of one
factor against those of another. A factor that is nested in others has separate probes for each of
its `strata`. The random probes form independent *replicates*, whose spread measures the error of
any result.

Modules
-------
`selection` (the choice of solver), `solver` (the protocols), `pattern`, `schur` (elimination and
solves), `conjugate_gradients`, `probes`, `strata`, `estimation`, `deflation`, `row_variances`,
`kernels`, `lanes`
"""
