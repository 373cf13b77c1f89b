"""Finds an installed font that has the glyphs for a text.

Matplotlib takes longer to import than a prediction takes, so only non-ASCII text imports it.
"""

from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_MATPLOTLIB: Any = find_spec("matplotlib")
_DEFAULT_FONT = str(Path(_MATPLOTLIB.origin).with_name("mpl-data") / "fonts/ttf/DejaVuSans.ttf")


def _has_glyphs(path: str, text: str) -> bool:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):
        return False
    return font.scalable and all(font.get_char_index(ord(character)) for character in text)


@lru_cache(maxsize=1)
def _list_system_fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    return sorted(findSystemFonts(), key=lambda path: ("Regular" not in path, path))


@lru_cache(maxsize=4096)
def find_renderable_text(text: str) -> tuple[str, str]:
    """Returns the text to draw and the path of a font for it.

    If no installed font has all glyphs, those that the default font lacks become \\uXXXX escapes.
    """
    if (text.isascii() and text.isprintable()) or _has_glyphs(_DEFAULT_FONT, text):
        return text, _DEFAULT_FONT
    if path := next((path for path in _list_system_fonts() if _has_glyphs(path, text)), None):
        return text, path
    characters = (
        c if _has_glyphs(_DEFAULT_FONT, c) else c.encode("unicode_escape").decode() for c in text
    )
    return "".join(characters), _DEFAULT_FONT
