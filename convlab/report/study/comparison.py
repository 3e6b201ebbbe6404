"""The text of a comparison of two studies."""

from convlab.report.study.formatting import format_key_columns
from convlab.report.text import TextDocument
from convlab.study.comparison import PairedStudies


def format_comparison(comparison: PairedStudies) -> str:
    """Return the conclusion of `comparison`, and its tables, without the unchanged events."""
    events, regression_count = comparison.events, len(comparison.regressions)
    groups = events[events["event"] == events["event"].iloc[0]]
    scope = f"in {regression_count} of {len(groups)} groups" if regression_count else "overall"
    document = TextDocument(
        "No significant regression from the first study to the second."
        if comparison.ok
        else f"Regression: more fits are bad or fail {scope}."
    )
    text = f"{groups['pairs'].sum():,} fits are paired. A fit is bad if {comparison.definition}."
    if any(comparison.unpaired):
        first_count, second_count = comparison.unpaired
        text += (
            f" {first_count:,} fits of the first and {second_count:,} of the second have no pair."
        )
    worse, better, p_value = comparison.overall
    if worse or better:
        text += (
            f" Over all sizes, {worse:,} replicates have more bad or failed fits in the second "
            f"study and {better:,} have fewer (sign test, p = {p_value:.2g})."
        )
    document.add_paragraph(text)
    has_changed = (events["first_only"] + events["second_only"] > 0).to_numpy()
    if has_changed.any():
        document.add_heading("Changes, with McNemar's exact test and Holm's correction")
        table = format_key_columns(events)[has_changed].reset_index(drop=True)
        document.add_table(table.rename(columns={"p value": "p_value"}))
    else:
        document.add_paragraph("The same fits are bad, failed, flagged and singular in both.")
    document.add_heading("The second study relative to the first; shifts are in standard errors")
    document.add_table(format_key_columns(comparison.differences))
    return str(document)
