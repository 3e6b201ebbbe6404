"""Serialization of the tables, figures and JSON files that accompany a report's page."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import pandas as pd

from convlab.output import write_atomically
from convlab.report.page import HtmlPage
from convlab.study.directory import escape_spreadsheet_formulas

if TYPE_CHECKING:
    from convlab.report.style import Plot

FORMAT_VERSION = 1
_FIGURE_DPI = 300
_COMPACT_STYLESHEET = (
    ".convlab table { font-size: .78em } .convlab table :is(th, td) { padding: .2em .6em }"
)


class CompactHtmlPage(HtmlPage):
    """A page whose tables have a small font, so that many columns fit."""

    def render_fragment(self) -> str:
        """Return the page's content, followed by the additional style rules."""
        return f"{super().render_fragment()}\n<style>{_COMPACT_STYLESHEET}</style>"


def encode_json(content: Mapping[str, Any]) -> bytes:
    """Return `content` as JSON with a `format_version`. A non-finite number becomes null."""
    content = {"format_version": FORMAT_VERSION, **content}
    encoded = msgspec.json.encode(content, enc_hook=lambda number: number.item())
    return msgspec.json.format(encoded, indent=1) + b"\n"


def encode_tables(tables: Mapping[str, pd.DataFrame]) -> dict[str, bytes]:
    """Return each of `tables` as NAME.csv, escaped so that no spreadsheet evaluates a label."""
    return {
        f"{name}.csv": escape_spreadsheet_formulas(table)
        .to_csv(index=False, float_format="%.8g", lineterminator="\n")
        .encode()
        for name, table in tables.items()
    }


def add_figures(
    figures: Iterable[tuple[str, Plot, str]], files: dict[str, bytes], page: HtmlPage
) -> None:
    """Add each (name, figure, caption) of `figures` to `page`, and to `files` as PNG and SVG."""
    from convlab.report.style import render_png, render_svg

    for name, figure, caption in figures:
        figure.freeze_layout()
        files[f"{name}.png"] = render_png(figure, _FIGURE_DPI)
        files[f"{name}.svg"] = render_svg(figure, _FIGURE_DPI)
        page.add_image(files[f"{name}.png"], figure.get_figwidth(), caption)


def write_json(content: Mapping[str, Any], path: Path) -> None:
    """Write `content` to `path` atomically, in the format of `encode_json`."""
    write_atomically(path, encode_json(content))


def write_tables(tables: Mapping[str, pd.DataFrame], output_directory: Path) -> None:
    """Write `tables` to `output_directory` atomically, in the format of `encode_tables`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, content in encode_tables(tables).items():
        write_atomically(output_directory / name, content)
