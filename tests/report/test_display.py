import io
import re
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest

import convlab
from convlab.datasets import load
from convlab.report import slices
from convlab.report.tables import format_numbers
from convlab.report.tidy import compute_residual_order_statistics

SLEEP_FORMULA = "Reaction ~ Days + (Days | Subject)"
MARKUP_LABELS = ["<b>", "$x$", "=1+1", r"$\frac$", "<script>alert(1)</script>", "[/b]"]


@pytest.fixture(scope="module")
def sleep_fit():
    return convlab.fit(SLEEP_FORMULA, load("sleepstudy"))


@pytest.fixture(scope="module")
def markup_fit():
    data = load("Dyestuff").rename(columns={"Yield": r"$\y$<i>"})
    data["Batch"] = data["Batch"].cat.rename_categories(MARKUP_LABELS)
    data["kind"] = np.resize(["!", *MARKUP_LABELS], len(data))
    return convlab.fit(r"`$\y$<i>` ~ kind + (1 | Batch)", data)


def normalize_whitespace(value):
    return " ".join(str(value).split())


def test_summary_values_match_lme4(sleep_fit):
    for line in [
        "REML criterion: 1743.6",
        "-3.954 -0.463 0.023 0.463 5.179",
        "Days 35.07 5.922 0.07 Residual 654.94 25.592",
        "(Intercept) 251.405 6.825 17.0 36.838",
        "Days -0.138",
        "180 observations, grouped by Subject (18 levels, 10 each)",
        "Verdict: Converged.",
    ]:
        assert line in normalize_whitespace(sleep_fit)


@pytest.mark.parametrize(
    ("name", "formula", "first_row", "expected"),
    [
        ("Pastes", "strength ~ (1 | batch/cask)", 0, ["cask:batch is nested in batch"]),
        ("Pastes", "strength ~ (1 | batch) + (1 | cask)", 0, ["batch is fully crossed with cask"]),
        ("Pastes", "strength ~ (1 | cask) + (1 | batch)", 2, ["batch is partly crossed with cask"]),
        (
            "grouseticks",
            "TICKS ~ (1 | LOCATION) + (1 | BROOD) + (1 | I(HEIGHT > 450))",
            0,
            ["BROOD is nested in LOCATION", "LOCATION is nested in I(HEIGHT > 450)"],
        ),
    ],
)
def test_grouping_structure_is_inferred_from_data(name, formula, first_row, expected):
    assert convlab.fit(formula, load(name)[first_row:]).to_dict()["grouping"] == expected


def test_summary_reports_dropped_rows_and_columns():
    data = load("sleepstudy").assign(w=1.0, Hours=lambda data: 24 * data["Days"])
    data.loc[:2, "Reaction"], data.loc[50, "w"] = np.nan, 0
    fit = convlab.fit("Reaction ~ Days + Hours + (1 | Subject)", data, weights="w")
    for text in normalize_whitespace(fit), fit.summary().methods():
        assert "3 rows with a missing value in " in text and "1 row with a weight" in text
        assert "determine: Hours" in text and "176 weighted observations" in text
    assert list(fit.tidy("rows").index) == [i for i in range(3, 180) if i != 50]


def test_residual_quantiles_count_frequencies():
    data = load("Dyestuff").assign(n=np.arange(30) % 4)
    fit = convlab.fit("Yield ~ (1 | Batch)", data, frequencies="n")
    repeated = fit.pearson_residuals.repeat(data["n"][data["n"] > 0])
    probabilities = np.linspace(0, 1, 12)
    actual = compute_residual_order_statistics(fit, probabilities * (len(repeated) - 1))
    np.testing.assert_allclose(actual, np.quantile(repeated, probabilities))


def test_no_optimum_shows_no_tests(tmp_path):
    data = load("Dyestuff2").assign(high=lambda data: data["Yield"] > 5)
    with pytest.warns(convlab.ConvergenceWarning):
        fit = convlab.fit("high ~ Yield + (1 | Batch)", data, family="binomial")
    fit.report(tmp_path / "out.html", tests=3, intervals="profile")
    for text in str(fit), (tmp_path / "out.html").read_text(encoding="utf-8"):
        assert "No optimum" in text and "Pr(" not in text


def test_tidy_random_effects_keep_their_labels(sleep_fit):
    table = sleep_fit.tidy("random").set_index(["level", "term"])
    assert table.loc[("308", "Days"), ["estimate", "sd"]].tolist() == pytest.approx(
        [9.199, 2.305], abs=1e-3
    )
    assert len(table) == 36 and sleep_fit.tidy("model")["status"].tolist() == ["converged"]


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.links = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_html_escapes_labels_and_is_self_contained(markup_fit):
    report = ParsedHtml(
        markup_fit.summary(tests=2, intervals="wald").build_page().render_document()
    )
    for page in report, ParsedHtml(markup_fit._repr_html_()):
        assert not {"b", "i", "script", "link"} & page.tags
        assert {f"kind{name}" for name in MARKUP_LABELS} <= set(page.text)
    assert len(report.links) == 4 and all(link.startswith("data:") for link in report.links)


def test_plots_disable_mathtext_and_preserve_rc_params(markup_fit):
    original_settings, svg_buffer = dict(matplotlib.rcParams), io.StringIO()
    figure = markup_fit.plot("caterpillar")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg_buffer, format="svg")
    assert set(MARKUP_LABELS) <= set(ParsedHtml(svg_buffer.getvalue()).text)
    assert markup_fit.plot("profile")._repr_png_().startswith(b"\x89PNG")
    assert dict(matplotlib.rcParams) == original_settings


def test_summary_escapes_control_characters():
    data = load("Dyestuff").assign(kind=np.resize(["\x01", "\x1b[2Jb\nc"], 30))
    assert not re.search("\x1b", str(convlab.fit("Yield ~ kind + (1 | Batch)", data)))


def test_slices_are_minimal_at_the_optimum(sleep_fit):
    min_changes = slices.compute_slices(sleep_fit.verdict).groupby("parameter")["change"].min()
    assert set(min_changes.index) == set(sleep_fit.theta.index)
    np.testing.assert_allclose(min_changes, 0, atol=1e-7)


def test_witness_slice_descends_from_singular_estimate(sleep_fit):
    verdict = convlab.check(SLEEP_FORMULA, load("sleepstudy"), theta=[0, 0, 0.3])
    table = slices.compute_slices(verdict).set_index("parameter")
    path = table.loc[slices.WITNESS_SLICE, "change"].to_numpy()
    assert path[[0, -1]] == pytest.approx([0, -verdict.gap], abs=1e-6)
    value, change = table.loc["Subject.Days"].iloc[0]
    expected = sleep_fit.model.deviance([0, 0, value]) - sleep_fit.model.deviance([0, 0, 0.3])
    assert change == pytest.approx(expected)
    witness_lines = [
        line for line in convlab.plot_slices(verdict).axes[1].lines if line.get_label() == "witness"
    ]
    assert witness_lines[0].get_xydata().tolist() == [[verdict.witness.iloc[0], -verdict.gap]]


def test_plots_of_many_rows_limit_the_point_count():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(20_000) % 100, "y": rng.normal(size=20_000)})
    fit = convlab.fit("y ~ (1 | g)", data.assign(y=data["y"] + data["g"] % 3))
    plotted_values = fit.plot("qq").axes[0].lines[-1].get_ydata()
    assert len(plotted_values) < 5000
    assert [plotted_values[0], plotted_values[-1]] == [
        fit.pearson_residuals.min(),
        fit.pearson_residuals.max(),
    ]
    assert sum(fit.plot("residuals").axes[0].collections[0].get_array()) == 20_000


def test_format_numbers_keeps_two_significant_digits():
    rng = np.random.default_rng(1)
    for values in rng.normal(size=(200, 3)) * 10.0 ** rng.integers(-9, 12, (200, 3)):
        np.testing.assert_allclose(
            [float(text) for text in format_numbers(values)], values, rtol=0.05
        )


@pytest.mark.parametrize("call", [("plot", "pie"), ("plot", "caterpillar", "x"), ("tidy", "all")])
def test_unknown_choices_are_listed(sleep_fit, call):
    with pytest.raises(convlab.ConvlabError, match="is one of"):
        getattr(sleep_fit, call[0])(*call[1:])


def test_summary_rejects_unknown_option(sleep_fit):
    with pytest.raises(convlab.ConvlabError, match="no option 'test'"):
        sleep_fit.summary(test=3)


def test_report_replaces_only_html_pages(tmp_path):
    fit = convlab.fit("Yield ~ (1 | Batch)", load("Dyestuff"))
    for name in ("data.csv", "data"):
        (tmp_path / name).write_text("y,g\n1,a\n")
        with pytest.raises(convlab.ConvlabError, match="not an HTML page"):
            fit.report(tmp_path / name)
        assert (tmp_path / name).read_text() == "y,g\n1,a\n"
    (tmp_path / "page").write_text("<!DOCTYPE html>\nold")
    fit.report(tmp_path / "page")
    assert "Batch" in (tmp_path / "page").read_text(encoding="utf-8")
