"""A self-contained HTML page: no scripts, no links to other files, and all text escaped."""

from base64 import b64encode
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from convlab.errors import ConvlabError
from convlab.output import check_output_file, write_atomically
from convlab.report.tables import format_cells, is_numeric_text
from convlab.report.text import ParagraphStyle

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLESHEET = """
.convlab h1 { font-size: 1.45em; line-height: 1.3; overflow-wrap: anywhere }
.convlab h2 { font-size: 1.1em; margin: 1.7em 0 .5em }
.convlab p { overflow-wrap: anywhere }
.convlab .wide { overflow-x: auto }
.convlab table { border-collapse: collapse; margin: .5em 0; font-variant-numeric: tabular-nums;
  border-top: 1.5px solid; border-bottom: 1.5px solid }
.convlab th, .convlab td { padding: .2em .8em; text-align: left; white-space: pre }
.convlab thead th { border-bottom: 1px solid }
.convlab tbody th { font-weight: normal }
.convlab .number { text-align: right }
.convlab .good, .convlab .bad, .convlab .quote { padding: .7em 1em; border-left: 4px solid }
.convlab .good { border-color: #009E73; background: #009E7318 }
.convlab .bad { border-color: #D55E00; background: #D55E0018 }
.convlab .quote { border-color: #999; background: #99999918 }
.convlab .note, .convlab figcaption { font-size: .88em; opacity: .75 }
.convlab pre { white-space: pre-wrap; overflow-wrap: anywhere }
.convlab figure { margin: 1.5em 0; break-inside: avoid }
.convlab img { max-width: 100% }
"""
_DOCUMENT_TEMPLATE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 50em; margin: 2em auto; padding: 0 1em }}
</style>
</head>
<body>
{body}
</body>
</html>
"""
_PIXELS_PER_INCH = 114  # a figure of 7 inches then fills the body's 800 pixels


class HtmlPage:
    """A builder that appends sections below `title`."""

    def __init__(self, title: str) -> None:
        self.title = title
        self._elements = [f"<h1>{escape(title)}</h1>"]

    def add_heading(self, text: str) -> None:
        """Start a section with the heading `text`."""
        self._elements.append(f"<h2>{escape(text)}</h2>")

    def add_paragraph(self, text: str, style: ParagraphStyle = "") -> None:
        """Append `text`. The `style` "good", "bad" or "quote" adds a box, and "note" is small."""
        self._elements.append(f'<p class="{style}">{escape(text)}</p>')

    def add_preformatted(self, text: str) -> None:
        """Append `text` with its whitespace preserved."""
        self._elements.append(f"<pre>{escape(text)}</pre>")

    def add_table(self, table: pd.DataFrame) -> None:
        """Append `table`, formatted by `format_cells`."""
        cells = format_cells(table)
        attributes = [' class="number"' * is_numeric_text(column) for _, column in cells.items()]

        def render_row(tag: str, row: list[str]) -> str:
            elements = (
                f"<{tag}{attribute}>{escape(cell)}</{tag}>"
                for attribute, cell in zip(attributes, row, strict=True)
            )
            return f"<tr>{''.join(elements)}</tr>"

        head = render_row("th", list(cells.columns))
        body = "\n".join(render_row("td", row) for row in cells.to_numpy().tolist())
        self._elements.append(
            f'<div class="wide"><table><thead>{head}</thead><tbody>\n{body}</tbody></table></div>'
        )

    def add_figure(self, figure: Figure, caption: str) -> None:
        """Embed a matplotlib `figure` as a PNG image, above `caption`."""
        from convlab.report.style import render_png

        self.add_image(render_png(figure, dpi=200), figure.get_figwidth(), caption)

    def add_image(self, png_bytes: bytes, width_inches: float, caption: str) -> None:
        """Embed `png_bytes` at a width of `width_inches`, above `caption`."""
        source = "data:image/png;base64," + b64encode(png_bytes).decode()
        width = round(width_inches * _PIXELS_PER_INCH)
        self._elements.append(
            f'<figure><img src="{source}" width="{width}" alt="{escape(caption)}">'
            f"<figcaption>{escape(caption)}</figcaption></figure>"
        )

    def render_fragment(self) -> str:
        """Return the HTML to embed in another page, such as a notebook."""
        # The two `_ignore` classes stop MathJax from typesetting text between dollar signs.
        opening_tag = '<div class="convlab tex2jax_ignore mathjax_ignore">'
        return "\n".join([f"<style>{_STYLESHEET}</style>", opening_tag, *self._elements, "</div>"])

    def render_document(self) -> str:
        """Return the complete HTML document."""
        return _DOCUMENT_TEMPLATE.format(title=escape(self.title), body=self.render_fragment())

    def write(self, path: str | Path) -> None:
        """Write the document to `path` atomically, or raise `ConvlabError`."""
        try:
            write_atomically(Path(path), self.render_document().encode())
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ConvlabError(f"{path} cannot be written: {error.strerror}.") from error


def check_page_path(path: Path) -> None:
    """Raise `ConvlabError` if `path` is not writable, or is a nonempty file that is not HTML."""
    check_output_file(path)
    if path.suffix.lower() in (".html", ".htm") or not path.is_file() or not path.stat().st_size:
        return
    doctype = _DOCUMENT_TEMPLATE.splitlines()[0].encode()
    with path.open("rb") as file:
        if file.read(len(doctype)) != doctype:
            raise ConvlabError(
                f"{path} exists and is not an HTML page, so it was left unchanged. "
                "Choose a name that ends in .html."
            )
