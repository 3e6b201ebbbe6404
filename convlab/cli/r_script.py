"""`convlab r-script`."""

from convlab.interop import R_PACKAGE, R_SCRIPT


def r_script(*, package: bool = False) -> int:
    """Print the path of the R script that checks fits made in R.

    In R: `source(PATH)`, then `convlab_check(fit)`.

    Parameters
    ----------
    package
        Print the directory of the R package with the same functions, for `R CMD INSTALL`.
    """
    print(R_PACKAGE if package else R_SCRIPT)
    return 0
