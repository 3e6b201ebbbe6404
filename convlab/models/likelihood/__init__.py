"""The deviances of mixed models, as objectives with exact gradients.

The model is η = offset + Xβ + Zb, where each level's effects are b = Λu with spherical effects
u ~ N(0, I), or N(0, σ²I) in a Gaussian model. With row weights W, every deviance needs the Cholesky
factor R of C = Λ'Z'WZΛ + I. The columns of X and Z are whitened first.
"""
