"""Font loading through HarfBuzz, and the fallback order and vertical placement of the bundled fonts."""

import ctypes
import hashlib
import os
import sys
from collections.abc import Sequence
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import regex

from ...util.errors import require

FONT_DIRECTORY = Path(__file__).parent / "fonts"

INVISIBLE_CHARACTER = regex.compile(r"\p{Default_Ignorable_Code_Point}")
CONTROL_CHARACTER = regex.compile(r"\p{Cc}")

FIRST_FONTS = ["NotoSans", "NotoEmoji", "NotoSansCJKsc", "NotoSansArabic", "NotoSansHebrew", "NotoSansDevanagari"]
LAST_FONTS = ["NotoSansSymbols", "NotoSansSymbols2", "NotoSansMath"]
"""The other fonts are tried between these two lists, in alphabetical order. Fonts share punctuation and marks, so the
order matters: `。` must not come from the Mongolian font, nor `،` from the Thaana font."""

LATIN_PLACEMENT = 1.0, 12
"""The font size relative to Latin text, and the baseline's distance from the top in sixteenths of the strip height."""

PLACEMENTS = {
    "NotoSansCJKsc": (15 / 13, 14),
    "NotoEmoji": (12 / 13, 12),
    "NotoSansArabic": (11.7 / 13, 11),
    "NotoSansTamil": (1.0, 11),
    "NotoSansThai": (1.0, 13),
    "NotoSansLao": (1.0, 13),
    "NotoSansKannada": (12 / 13, 10),
    "NotoSansTelugu": (12 / 13, 10),
    "NotoSansKhmer": (11 / 13, 11),
    "NotoSansMyanmar": (11 / 13, 11),
    "NotoSansTaiTham": (11 / 13, 11),
    "NotoSansBalinese": (10 / 13, 9),
    "NotoSansJavanese": (10 / 13, 9),
    "NotoSerifTibetan": (10 / 13, 9),
}
"""Overrides for scripts whose marks need more vertical space, or whose strokes need more pixels, than Latin's."""


def _import_uharfbuzz() -> Any:
    """Import uharfbuzz so that it binds to the HarfBuzz in its own wheel.

    The wheel exports HarfBuzz's symbols. If the process has loaded the system's HarfBuzz globally, as Pango does, the
    dynamic linker resolves them to a mix of both libraries, and the first glyph causes a segmentation fault.
    """
    deep_bind = getattr(os, "RTLD_DEEPBIND", 0)  # glibc only; macOS and Windows bind to a library by name
    if not deep_bind or not hasattr(ctypes.CDLL(None), "hb_shape"):  # deep binding also bypasses a preloaded allocator
        return import_module("uharfbuzz")
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | deep_bind)
    try:
        return import_module("uharfbuzz")
    finally:
        sys.setdlopenflags(flags)


hb = _import_uharfbuzz()
require(
    int(hb.version_string().partition(".")[0]) >= 15,  # the version in the oldest supported wheel
    "uharfbuzz was imported after the system's HarfBuzz, and would crash. Import it first, or leave that to inkmae.",
)

type Font = Any
"""A `uharfbuzz.Font`. The compiled module has no type stubs."""


class Typeface:
    """A font file with its placement in the strip. The file is opened on first use."""

    def __init__(self, path: Path, placement: tuple[float, int] = LATIN_PLACEMENT) -> None:
        self.path = path
        self.scale, self.baseline = placement

    @cached_property
    def font(self) -> Font:
        return hb.Font(hb.Face(hb.Blob.from_file_path(str(self.path))))

    @cached_property
    def sha256(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def load_user_typeface(path: str) -> Typeface:
    """Open a user's font file, and raise `UserError` unless it has TrueType or CFF outlines."""
    file = Path(path).expanduser().absolute()
    require(file.is_file(), f"The font {path} does not exist. Pass the path of a .ttf or .otf file.")
    typeface = Typeface(file)
    require(
        {"glyf", "CFF ", "CFF2"} & set(typeface.font.face.table_tags),
        f"{path} is not a font with outlines. Pass a TrueType or OpenType file (not WOFF, not a bitmap font).",
    )
    return typeface


@cache
def get_bundled_typefaces() -> tuple[Typeface, ...]:
    """Return the bundled Noto fonts in fallback order."""
    files = {path.stem.removesuffix("-Regular"): path for path in FONT_DIRECTORY.glob("*.?tf")}
    names = [*FIRST_FONTS, *sorted(files.keys() - {*FIRST_FONTS, *LAST_FONTS}), *LAST_FONTS]
    return tuple(Typeface(files[name], PLACEMENTS.get(name, LATIN_PLACEMENT)) for name in names)


def find_covering_typeface(typefaces: Sequence[Typeface], text: str) -> Typeface | None:
    """Return the first typeface that has a glyph for every visible character of `text`, or None.

    Control characters count as uncovered, although some fonts map them to a blank glyph.
    """
    if CONTROL_CHARACTER.search(text):
        return None
    code_points = list(map(ord, INVISIBLE_CHARACTER.sub("", text)))
    for typeface in typefaces:
        if all(map(typeface.font.get_nominal_glyph, code_points)):
            return typeface
    return None
