import io

import matplotlib.image
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from convlab.report import fonts
from convlab.report.style import create_panels, render_png, set_category_ticks, use_style

# In a private use area, so that no installed font has them.
FIRST_CHARACTER, SECOND_CHARACTER = "\U000f1234", "\U000f1235"


def write_font(path, character):
    """Write a font whose only glyph is a filled square for `character`."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in [(0, 1000), (1000, 1000), (1000, 0)]:
        pen.lineTo(corner)
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap({ord(character): "square"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=1000, descent=0)
    builder.setupNameTable({"familyName": path.stem, "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


@pytest.fixture
def new_system_fonts(tmp_path, monkeypatch):
    """Simulate fonts, one of them damaged, installed after matplotlib cached its font list."""
    write_font(tmp_path / "First.ttf", FIRST_CHARACTER)
    write_font(tmp_path / "Second.ttf", SECOND_CHARACTER)
    (tmp_path / "Damaged.ttf").write_bytes(b"not a font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: list(tmp_path.glob("*.ttf")))
    monkeypatch.setattr(font_manager.fontManager, "ttflist", font_manager.fontManager.ttflist[:])
    fonts._register_system_fonts.cache_clear()
    yield
    fonts._register_system_fonts.cache_clear()


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize("freeze_layout", [False, True])
def test_labels_use_installed_fonts_for_missing_glyphs(new_system_fonts, freeze_layout):
    with use_style():
        figure, (axes,) = create_panels()
        set_category_ticks(axes.yaxis, [f"Москва {FIRST_CHARACTER}", f"θ {SECOND_CHARACTER}"])
        axes.text(0.5, 0.5, FIRST_CHARACTER, size=72, transform=figure.transFigure)
    if freeze_layout:
        figure.freeze_layout()
    pixels = matplotlib.image.imread(io.BytesIO(render_png(figure, dpi=50)))
    row, column = pixels.shape[0] // 2, pixels.shape[1] // 2
    assert not pixels[row - 45 : row - 5, column + 5 : column + 45, :3].any()  # the black square
    for file_format in ("pdf", "svg"):
        figure.savefig(io.BytesIO(), format=file_format)


def test_character_in_no_font_warns():
    with use_style():
        figure, (axes,) = create_panels()
        axes.set_title("\U000f4321")
    with pytest.warns(UserWarning, match="Glyph"):
        render_png(figure, dpi=50)
