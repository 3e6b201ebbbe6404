"""Import and verification of fits from other software."""

from pathlib import Path

R_SCRIPT = Path(__file__).with_name("convlab.R")
"""The R script that defines `convlab_check`, `convlab_restart` and `convlab_export`."""
R_PACKAGE = Path(__file__).with_name("rpackage")
"""The source of the R package with the same functions. The script loads its code from here."""
