"""Degrees of freedom and corrected covariances for the fixed effects, when variances are estimated.

| `df`            | Gaussian model  | Generalized model |
|-----------------|-----------------|-------------------|
| "satterthwaite" | `satterthwaite` | `generalized`     |
| "kenward-roger" | `kenward_roger` | none              |

`working_model` and `information` provide the linear algebra of the last two.
"""
