"""Font fallback: installed fonts for the characters that a figure's own font lacks."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

_PLACEHOLDER_FAMILIES = ("Last Resort", "LastResort", ".LastResort")  # every glyph is a box
_REGULAR_WEIGHT = 400
_UNREADABLE_FONT_ERRORS = (OSError, RuntimeError, ValueError)  # damaged, bitmap-only or removed


def add_fallback_fonts(figure: Figure) -> None:
    """Append installed font families to each text in `figure` whose fonts lack a glyph.

    matplotlib draws each character with the first family in a text's list that has it. For a
    character that no installed font has, it emits its own warning.
    """
    missing_by_text = {text: _find_missing_code_points(text) for text in figure.findobj(Text)}
    if missing_code_points := frozenset().union(*missing_by_text.values()):
        fallback_families = _select_families(missing_code_points)
        for text in filter(missing_by_text.get, missing_by_text):
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *fallback_families])))


def _find_missing_code_points(text: Text) -> frozenset[int]:
    """Return the non-ASCII code points in `text` for which none of its fonts has a glyph."""
    code_points = frozenset(
        ord(character) for character in text.get_text() if not character.isascii()
    )
    for family in text.get_fontfamily():
        if not code_points:
            break
        properties = text.get_fontproperties().copy()
        properties.set_family(family)
        font_path = font_manager.findfont(properties)
        code_points -= _find_glyphs(font_path.path, font_path.face_index, code_points)
    return code_points


def _select_families(code_points: frozenset[int]) -> list[str]:
    """Return font families that cover `code_points`, by greedy set cover."""
    _register_system_fonts()
    # Among fonts of equal coverage, the first in this order is chosen.
    entries = sorted(
        (
            entry
            for entry in font_manager.fontManager.ttflist
            if entry.style == "normal" and not entry.name.startswith(_PLACEHOLDER_FAMILIES)
        ),
        key=lambda entry: (entry.weight != _REGULAR_WEIGHT, "Sans" not in entry.name, entry.name),
    )
    coverage: dict[str, frozenset[int]] = {}
    for entry in entries:
        if entry.name not in coverage:
            coverage[entry.name] = _find_glyphs(entry.fname, entry.index, code_points)
    families = []
    while code_points:
        family = max(coverage, key=lambda name: len(coverage[name] & code_points))
        if not coverage[family] & code_points:
            break
        families.append(family)
        code_points -= coverage[family]
    return families


def _find_glyphs(path: str, face_index: int, code_points: frozenset[int]) -> frozenset[int]:
    """Return those of `code_points` for which the font at `path` has a glyph."""
    try:
        font = FT2Font(path, face_index=face_index)
    except _UNREADABLE_FONT_ERRORS:
        return frozenset()
    return frozenset(filter(font.get_char_index, code_points))


@cache
def _register_system_fonts() -> None:
    """Register the fonts that were installed after matplotlib built its persistent font list."""
    registered_paths = {Path(entry.fname) for entry in font_manager.fontManager.ttflist}
    for path in sorted(set(map(Path, font_manager.findSystemFonts())) - registered_paths):
        with suppress(*_UNREADABLE_FONT_ERRORS):
            font_manager.fontManager.addfont(path)
