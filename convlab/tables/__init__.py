"""Readers for data files and in-memory tables, and the bundled data sets."""
