"""Construction of model matrices from a formula and a table."""
