"""Recognition of the report files of convlab 0.1.0, which wrote no manifest.

That version wrote the HTML page last, and embedded each PNG image and each paragraph of
findings.txt in it, so those files are compared with the page. The others are recognized by their
format, provided that they are no newer than the page.
"""

import csv
import html
import io
import re
from base64 import b64encode
from collections.abc import Iterable
from pathlib import Path

# Copying a directory gives its files new modification times, in any order but close together.
_COPY_DURATION_SECONDS = 60
_PAGE_PATTERN = re.compile(
    r'<!DOCTYPE html>\n<html lang="en">\n.*<div class="convlab tex2jax_ignore mathjax_ignore">\n'
    r".*</div>\n<style>\.convlab table [^\n]*</style>\n</body>\n</html>\n",
    re.DOTALL,
)
_CSV_HEADER_PATTERN = re.compile(
    r"rule,[\w,]*fits,failed,undefined,bad,caught,missed,good,false_alarms,miss_rate,miss_low,"
    r"miss_high,false_alarm_rate,false_alarm_low,false_alarm_high"
    r"|rule,statistic,by_size,flag_when,threshold,power"
    r"|statistic,threshold,caught,false_alarms"
    r"|statistic,auc,misjudged,best"
    r"|model,arithmetic,(optimizer,)?(log10size,)?fits,failed(,.*)?"
)
_JSON_PREFIX = '{\n "format_version": 1,\n'
# matplotlib's metadata, without the date and creator that it writes by default.
_SVG_METADATA = """<cc:Work>
    <dc:type rdf:resource="http://purl.org/dc/dcmitype/StillImage"/>
    <dc:format>image/svg+xml</dc:format>
   </cc:Work>"""


def find_legacy_files(directory: Path, page_name: str, names: Iterable[str]) -> set[str]:
    """Return those of the regular files `names` in `directory` that convlab 0.1.0 wrote.

    `page_name` is the report's HTML page. Without it, no file is recognized.
    """
    names, page_path = set(names), directory / page_name
    if page_name not in names:
        return set()
    page = page_path.read_text("utf-8", errors="replace")
    if not _PAGE_PATTERN.fullmatch(page):
        return set()
    latest_time = page_path.stat().st_mtime + _COPY_DURATION_SECONDS
    return {name for name in names if _is_legacy_file(directory / name, page, latest_time)}


def _is_legacy_file(path: Path, page: str, latest_time: float) -> bool:
    if path.suffix == ".png":
        return f'base64,{b64encode(path.read_bytes()).decode()}"' in page
    if path.stat().st_mtime > latest_time:
        return False
    text = path.read_text("utf-8", errors="replace")
    match path.suffix:
        case ".html":
            return text == page
        case ".json":
            return text.startswith(_JSON_PREFIX) and text.endswith("\n}\n")
        case ".svg":
            return _SVG_METADATA in text and text.endswith("</svg>\n")
        case ".csv":
            return _is_legacy_table(text)
        case ".txt":
            return _are_paragraphs_in_page(text, page)
    return False


def _is_legacy_table(text: str) -> bool:
    """Return whether `text` has a known header, and equally many fields in every row."""
    if not _CSV_HEADER_PATTERN.fullmatch(text.partition("\n")[0]):
        return False
    try:
        return len({len(row) for row in csv.reader(io.StringIO(text))}) == 1
    except csv.Error:
        return False


def _are_paragraphs_in_page(text: str, page: str) -> bool:
    """Return whether each paragraph of `text` is a whole element of `page`, apart from wrapping."""
    page = "".join(page.split())
    paragraphs = ("".join(block.removeprefix("- ").split()) for block in text.split("\n\n"))
    return all(paragraph and f">{html.escape(paragraph)}</" in page for paragraph in paragraphs)
