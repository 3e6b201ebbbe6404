"""`convlab datasets`."""

import sys

from convlab.cli.shared import suspend_garbage_collection
from convlab.errors import ConvlabError


def datasets(name: str | None = None, /, *, csv: bool = False) -> int:
    """List the bundled data sets, or describe one.

    Parameters
    ----------
    name
        The data set to describe.
    csv
        Print its rows as CSV instead.
    """
    with suspend_garbage_collection():
        from convlab.tables.datasets import describe, load, names

    if name is None:
        if csv:
            raise ConvlabError("--csv needs the name of a data set.")
        for dataset in map(describe, names()):
            print(f"{dataset.name:<13}{dataset.summary}")
    elif csv:
        load(name).to_csv(sys.stdout, index=False, lineterminator="\n")
    else:
        print(describe(name))
    return 0
