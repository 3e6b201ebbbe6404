"""Size limits for model matrices, which are checked before allocation."""

from convlab.errors import ConvlabError

MAX_COLUMNS = 5_000
MAX_RANDOM_COLUMNS = 100
MAX_BYTES = 4 * 2**30
MAX_MODEL_BYTES = 16 * 2**30
"""The limit for a model's own matrix, of which a Gaussian fit keeps only one copy. A sparse one
counts only its nonzero entries."""


def check_size(
    subject: str,
    row_count: int,
    column_count: int,
    limit: int = MAX_COLUMNS,
    hint: str = "",
    max_bytes: int = MAX_BYTES,
) -> None:
    """Check the size of a matrix of doubles.

    Parameters
    ----------
    subject
        The matrix's description, which starts the error message.
    row_count, column_count
        The matrix's shape.
    limit
        The limit on `column_count`.
    hint
        Text that is appended to the error message.
    max_bytes
        The limit on the matrix's size.

    Raises
    ------
    ConvlabError
        If the matrix exceeds `limit` or `max_bytes`.
    """
    if column_count > limit:
        count = f"{column_count:,}" if column_count < 10**15 else "over 10^15"
        raise ConvlabError(f"{subject} needs {count} columns; the limit is {limit:,}.{hint}")
    if (byte_count := 8 * row_count * column_count) > max_bytes:
        raise ConvlabError(
            f"{subject} needs {byte_count / 2**30:.1f} GiB for {row_count:,} rows of "
            f"{column_count:,} columns; the limit is {max_bytes // 2**30} GiB.{hint}"
        )
