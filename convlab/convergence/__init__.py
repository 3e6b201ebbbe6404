"""Convergence diagnostics for any objective. Nothing here depends on mixed models."""
