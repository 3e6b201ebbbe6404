"""The public functions and classes, which combine the computations with their reports."""
