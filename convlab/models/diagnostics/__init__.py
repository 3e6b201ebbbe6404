"""Diagnostics that depend on the structure of a mixed model."""
