"""Expectation propagation (EP) for generalized mixed models of any design.

`regions` defines the approximation, `tilted` integrates the likelihood over one region, and
`fixed_point` solves the moment-matching equations. `likelihood` makes the result an objective.
`exact_gradient`, with `cumulants` and `sampling`, estimates how far an approximation is from the
exact likelihood.
"""
