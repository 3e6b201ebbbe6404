"""Batched sparse Cholesky factorization of C = Λ'Z'WZΛ + I. Only this package imports numba.

Z is the random-effects design matrix, W is diagonal, and Λ repeats one small square block for every
level of a grouping factor. The random effects are b = Λu, where u is called spherical.

Algorithm
---------
The factorization R'R = C is multifrontal. Columns are eliminated in *nodes* of an assembly tree.
Each level of the first grouping factor is a *leaf*: these levels share no rows of the data, so
their part of C is block diagonal. The levels of the other factors are merged into supernodes, or
*fronts*. A node's *pivot columns* p are its own columns, and its *boundary* r is the set of later
columns in which its rows of R are nonzero. The *pivot* of column i is the number R_ii².

Λ is applied to a node only when the node is eliminated, so Λ may be singular and is never inverted.
With F the Schur complement of Z'WZ that the earlier nodes leave, each node computes

    R_pp'R_pp = Λ_p'F_pp Λ_p + I,      U = R_pp⁻ᵀΛ_p'F_pr,      F_rr ← F_rr − U'U.

U is stored in place of the off-diagonal block R_pr = UΛ_r. To solve Cu = Λ'g + c for vectors g
and c, with the intermediate result z = Ru, the triangular solves are

    forward, leaves first:  z_p = R_pp⁻ᵀ(Λ_p'g_p + c_p),   g_r ← g_r − U'z_p;
    backward, root first:   u_p = R_pp⁻¹(z_p − U b_r),      b_p = Λ_p u_p.

The selected inverse is the part of S = ΛC⁻¹Λ' on the pattern of R. Takahashi's recurrence computes
it root first, because a node's boundary lies within its parent's pivot columns and boundary:

    (C⁻¹)_pp = R_pp⁻¹(I + U S_rr U')R_pp⁻ᵀ,   S_pp = Λ_p (C⁻¹)_pp Λ_p',   S_pr = −Λ_p R_pp⁻¹U S_rr.

Gradients need the diagonal blocks of I − C⁻¹, which cancel as Λ tends to 0. To avoid that, each
column's R_ii² − 1 is saved before 1 is added, and the blocks are computed from it. For large Λ the
Schur complements cancel instead, and the same kernels then run in double-double `precision`.

Storage
-------
A vector of length q holds the grouping factors in turn, each as coefficients × levels. A symmetric
or triangular q × q matrix is one flat array, in either of two formats:

- *Block storage* has one small dense block for each level, and for each pair of levels that share
  a row of the data. Sums over rows use it.
- *Panel storage* has the pattern of R, fill-in included. Z'WZ, R and S use it. In order, it holds:

  1. the leaves' diagonal blocks, as size × size × leaves, so that loops over leaves vectorize
     (in R, a leaf's diagonal entries are stored as their reciprocals);
  2. each leaf's off-diagonal panel, size × boundary;
  3. each front's panel, pivot columns × (pivot columns + boundary), of which the upper trapezoid is
     used;
  4. in a dense layout, the leaves' total update −U'U (see `dense_off_diagonal`).

Modules
-------
Interface    `design_pattern` (products with Z), `solver` (protocols), `cholesky`, `dense`,
             `covariance_derivatives`, `batch` (broadcasting), `precision`
Threads      `threads` (the limit on BLAS), `parallel`, `cholesky_tasks`
Iterative    `iterative`, the solver for wide crossings, which has a docstring of its own
Analysis     `level_pairs`, `symbolic`, `ordering` (elimination tree), `layout` (storage)
Kernels      `design_kernels` (products with Z); `cholesky_kernels`, which calls `block_diagonal`,
             `off_diagonal_blocks` and `dense_off_diagonal` for leaves and `multifrontal` and
             `dense_panels` for fronts; `vector_ops`, `elementary`, `blas`
Compilation  `jit` (decorators), `compile_cache`, `indexing`; `pipeline` and `contiguous_indexing`,
             which only tested versions of numba use
"""
