"""Mixed-model objectives and their diagnostics."""
