"""Formatting of the tables of counts and error rates in study and calibration reports."""

import pandas as pd

INTERVAL_NOTE = "In brackets, 95% intervals that allow for fits sharing a data set."


def format_rate_table(rates: pd.DataFrame, key_columns: list[str]) -> pd.DataFrame:
    """Format `rates`, from `error_rates`, with each count, rate and interval in one cell."""
    table = rates[key_columns].reset_index(drop=True)
    for heading, count, total, prefix in (
        ("bad fits missed", "missed", "bad", "miss"),
        ("good fits flagged", "false_alarms", "good", "false_alarm"),
    ):
        columns = [count, total, f"{prefix}_rate", f"{prefix}_low", f"{prefix}_high"]
        table[heading] = [_format_rate(*row) for row in rates[columns].itertuples(index=False)]
    for name in ("failed", "undefined"):
        if rates[name].any():
            table[name] = rates[name].to_numpy()
    return format_key_columns(table)


def _format_rate(count: int, total: int, rate: float, lower: float, upper: float) -> str:
    if not total:
        return "0/0"
    interval = f"{_format_percentage(lower)}–{_format_percentage(upper)}"
    return f"{count}/{total} = {_format_percentage(rate)}% ({interval})"


def _format_percentage(proportion: float) -> str:
    """Round to a whole percentage, with decimals near 0 and 100 so that those values are exact."""
    percentage = 100 * proportion
    if 0 < percentage < 9.95:
        return f"{percentage:.1f}" if percentage >= 0.05 else f"{percentage:.1g}"
    return f"{min(percentage, 99.9):.1f}" if 99.5 <= percentage < 100 else f"{percentage:.0f}"


def format_performance_table(performance: pd.DataFrame) -> pd.DataFrame:
    """Format the main measures, for the parameters that have a true value or a test of interest."""
    keys = list(performance.columns[: performance.columns.get_loc("handling")])  # type: ignore[misc]
    is_tested = (performance["tests"] > 0) & (performance["parameter"] != "(Intercept)")
    performance = performance[performance["truth"].notna() | is_tested]
    table = performance[[*keys, "handling"]].copy()
    table["fits used"] = (
        (performance["fits"] * (1 - performance["failure_rate"])).round().astype(int)
    )
    for measure, heading, scale, styles in (
        ("bias", "bias", 1, (".2g", ".1g")),
        ("coverage", "coverage %", 100, (".1f", ".1f")),
        ("rejection_rate", "rejected %", 100, (".1f", ".1f")),
        ("singular_rate", "singular %", 100, (".1f", ".1f")),
    ):
        pairs = (scale * performance[[measure, f"{measure}_mcse"]]).itertuples(index=False)
        cells = [
            " ± ".join(
                format(x, style) for x, style in zip(pair, styles, strict=True) if pd.notna(x)
            )
            for pair in pairs
        ]
        if any(cells):
            table[heading] = cells
    values = table.drop(columns=[*keys, "handling"])
    kept_values = values.groupby([table[name] for name in keys], dropna=False).transform("first")
    table = table[(table["handling"] == "keep") | (values != kept_values).any(axis=1)]
    if (table.groupby("optimizer")["arithmetic"].nunique() == 1).all():
        table = table.drop(columns="arithmetic")
    return format_key_columns(
        table.drop(columns=["log10size"] * (table["log10size"].nunique() < 2))
    )


def format_key_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with sizes in place of `log10size`, and without constant label columns."""
    constant_columns = [
        name for name in ("model", "arithmetic") if name in table and table[name].nunique() < 2
    ]
    # Conditions precede these columns. As text they keep the digits that the study file gave them.
    first_index = min(
        table.columns.get_indexer_for(
            table.columns.intersection(["log10size", "arithmetic", "optimizer"])
        ),
        default=0,
    )
    conditions = list(table.columns[:first_index])
    table = table.drop(columns=constant_columns).reset_index(drop=True)
    for name in table.columns.intersection(conditions):
        table[name] = table[name].astype(str)
    if "log10size" in table:
        table["log10size"] = [f"{10**size:,.0f}" for size in table["log10size"]]
    return table.rename(columns=lambda name: name.removeprefix("log10").replace("_", " "))
