"""The report of a calibration: as text, as an HTML page, and as a directory of files."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from convlab.report.page import HtmlPage
from convlab.report.study.files import CompactHtmlPage, add_figures, encode_json, encode_tables
from convlab.report.study.formatting import INTERVAL_NOTE, format_rate_table
from convlab.report.study.output_directory import OutputDirectory
from convlab.report.tables import format_table
from convlab.study.calibration import Calibration
from convlab.study.cross_validation import is_flagged_below_threshold
from convlab.study.outcomes import STATISTICS
from convlab.study.transfer import Transfer

_FILE_NAME_PATTERN = (
    r"calibration\.(html|json)"
    r"|(thresholds|separation|roc|transfer|rates)\.csv"
    r"|rates_by_(log10size|optimizer|arithmetic|model|study|condition)\.csv"
    r"|(rates|rates_by_size|rates_by_condition|transfer|roc)\.(png|svg)"
)
_LINE_WIDTH = 100


def format_calibration(calibration: Calibration) -> str:
    """Return the counts, each rule's error rates and each statistic's separation, as text."""
    blocks = [textwrap.fill(text, _LINE_WIDTH) for text in _describe_counts(calibration)]
    for heading, table in _build_summary_tables(calibration):
        blocks.append(f"{textwrap.fill(heading, _LINE_WIDTH)}:\n{format_table(table)}")
    if calibration.flags.notna().any().any():
        blocks.append(INTERVAL_NOTE)
    return "\n\n".join(blocks)


def build_calibration_page(calibration: Calibration) -> HtmlPage:
    """Return the content of `format_calibration` as an HTML page."""
    page = CompactHtmlPage("Where should the warning threshold be?")
    for text in _describe_counts(calibration):
        page.add_paragraph(text, "bad" if text == calibration.shortfall else "")
    for heading, table in _build_summary_tables(calibration):
        page.add_heading(heading)
        page.add_table(table)
    page.add_paragraph(INTERVAL_NOTE, "note")
    return page


def check_calibration_directory(output_directory: Path) -> None:
    """Raise `ConvlabError` if `write_calibration` would refuse to write to `output_directory`."""
    _get_output_directory(output_directory).check()


def write_calibration(calibration: Calibration, output_directory: Path) -> None:
    """Write calibration.html, calibration.json, tables and figures to `output_directory`.

    An earlier calibration there is replaced. If a file of the user's would be replaced, nothing is
    written and `ConvlabError` is raised.
    """
    from convlab.report.study.calibration_figures import create_calibration_figures

    check_calibration_directory(output_directory)
    rates_by_column = {name: calibration.rates(name) for name in calibration.breakdowns}
    tables = {
        "thresholds": calibration.thresholds,
        "separation": calibration.separation,
        "roc": calibration.roc.set_index("statistic"),
        "rates": calibration.rates(),
    }
    # The conditions share one file, because their names need not be valid file names.
    conditions = calibration.conditions
    for name, rates in rates_by_column.items():
        if name not in conditions:
            tables[f"rates_by_{name}"] = rates
    if conditions:
        tables["rates_by_condition"] = calibration.rates(*conditions)
    if transfer_rates := {name: each.rates for name, each in calibration.transfers.items()}:
        tables["transfer"] = pd.concat(transfer_rates, names=["column"])
    files = encode_tables({name: table.reset_index() for name, table in tables.items()})
    files["calibration.json"] = encode_json(calibration.to_dict())
    page = build_calibration_page(calibration)
    add_figures(create_calibration_figures(calibration), files, page)
    for name, rates in transfer_rates.items():
        if len(rates):
            page.add_heading(f"Each {_get_display_name(name)} left out")
            page.add_table(_format_threshold_table(rates.reset_index(), ["rule", "left_out"]))
    for name, rates in rates_by_column.items():
        if len(rates):
            page.add_heading(f"By {_get_display_name(name)}")
            page.add_table(format_rate_table(rates.reset_index(), ["rule", name]))
    files["calibration.html"] = page.render_document().encode()
    _get_output_directory(output_directory).write(files)


def _get_output_directory(path: Path) -> OutputDirectory:
    return OutputDirectory(path, "calibration", _FILE_NAME_PATTERN)


def _describe_counts(calibration: Calibration) -> list[str]:
    """Return a paragraph on the numbers of fits, and one for each threshold that is missing."""
    counts = calibration.counts
    categories = ", ".join(
        f"{counts[name]:,} {name}"
        for name in ("bad", "good", "failed", "undefined")
        if counts[name] or name == "bad"
    )
    text = f"{counts['fits']:,} fits: {categories}. A fit is bad if {calibration.truth}."
    paragraphs = [text, *filter(None, [calibration.shortfall]), *calibration.notes]
    for name, transfer in calibration.transfers.items():
        thresholds = transfer.rates["threshold"].groupby("left_out", dropna=False).count()
        untested = thresholds.index[thresholds == 0]
        if (len(untested) or thresholds.empty) and not calibration.shortfall:
            values = ", ".join(map(str, untested)) or "any one"
            paragraphs.append(
                f"Transfer by {_get_display_name(name)} is not tested on {values}: without its "
                "fits, too few remain to choose a threshold."
            )
    return paragraphs


def _get_display_name(column: str) -> str:
    return "size" if column == "log10size" else column


def _build_summary_tables(calibration: Calibration) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the heading and content of each nonempty table of the summary."""
    rates = calibration.rates().reset_index()
    rates = rates[rates["bad"] + rates["good"] > 0]
    fixed, calibrated = rates[~rates["calibrated"]], rates[rates["calibrated"]]
    if len(fixed):
        yield "Fixed rules", format_rate_table(fixed, ["rule"])
    if len(calibrated):
        table = _format_threshold_table(calibrated.join(calibration.thresholds, "rule"), ["rule"])
        target = f"{100 * calibration.miss_rate:.3g}%"
        yield f"Thresholds for a miss rate of {target}, with errors on held-out replicates", table
    for name, transfer in calibration.transfers.items():
        if len(transfer.totals):
            name = _get_display_name(name)
            heading = f"Transfer: errors on each {name}, with the threshold chosen without it"
            yield heading, _format_transfer_table(transfer, name)
    if len(separation := calibration.separation):
        columns = {
            "statistic": [STATISTICS.get(name, name) for name in separation.index],
            "area under ROC": [f"{area:.4f}" for area in separation["auc"]],
            "fewest misjudged": separation["misjudged"].to_numpy(),
            "by flagging": [
                ""
                if pd.isna(best)
                else f"{'<' if is_flagged_below_threshold(str(name)) else '>'} {best:.3g}"
                for name, best in separation["best"].items()
            ],
        }
        yield "How well each statistic separates, in hindsight", pd.DataFrame(columns)


def _format_threshold_table(rates: pd.DataFrame, key_columns: list[str]) -> pd.DataFrame:
    table = format_rate_table(rates, key_columns)
    table.insert(len(key_columns), "flag when", rates.apply(_format_condition, axis=1).to_numpy())
    return table


def _format_transfer_table(transfer: Transfer, name: str) -> pd.DataFrame:
    """Return each rule's total errors, and its highest rates on any one value left out."""
    totals = transfer.totals
    table = format_rate_table(totals.reset_index(), ["rule"])
    highest = transfer.rates[["miss_rate", "false_alarm_rate"]].groupby("rule").max()
    table[f"worst {name}: missed, flagged"] = [
        ", ".join("-" if pd.isna(rate) else f"{rate:.0%}" for rate in rates)
        for rates in highest.loc[totals.index].to_numpy()
    ]
    return table


def _format_condition(rule: pd.Series) -> str:
    if pd.isna(rule.threshold):
        return ""
    text = f"{'>' if rule.flag_when == 'above' else '<'} {rule.threshold:.3g}"
    return text + (f" × rows^{rule.power:g}" if rule.power else "")
