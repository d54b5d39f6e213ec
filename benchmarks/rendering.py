"""Rendering speed on one core, compared with PangoCairo on whole lines of the same text and the same font files.

Both renderers warm up on other text of the language. Each round then times text that neither has seen.
Needs Debian's python3-gi, python3-gi-cairo and gir1.2-pango-1.0, and a Python of the same version as Debian's.
"""

import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import inkmae
from inkmae.data.text.renderer import Renderer
from inkmae.data.text.typefaces import FONT_DIRECTORY

from support.common import build_argument_parser, print_header, print_row, read_lines

ROUNDS = 5
BATCH_SIZE = 64
HEIGHT = 16
OTHER_LANGUAGES = {
    "Arabic": ("arb", "arb_Arab", "Noto Sans Arabic, Noto Sans 11.7px"),
    "Hindi": ("hin", "hin_Deva", "Noto Sans Devanagari, Noto Sans 13px"),
    "Thai": ("tha", "tha_Thai", "Noto Sans Thai, Noto Sans 13px"),
    "Chinese": ("zho-CN", "zho_Hans", "Noto Sans CJK SC, Noto Sans 15px"),
}


class PangoRenderer:
    """Reuses one canvas and one layout object. Unlike inkmae, it neither inverts the ink nor splits patches."""

    def __init__(self, font: str) -> None:
        import cairo
        import gi

        gi.require_version("Pango", "1.0")
        gi.require_version("PangoCairo", "1.0")
        from gi.repository import Pango, PangoCairo

        self.show_layout = PangoCairo.show_layout
        self.canvas = np.zeros((HEIGHT, 32000), np.uint8)
        surface = cairo.ImageSurface.create_for_data(self.canvas, cairo.FORMAT_A8, *self.canvas.shape[::-1])
        self.context = cairo.Context(surface)
        self.layout = PangoCairo.create_layout(self.context)
        self.layout.set_font_description(Pango.FontDescription.from_string(font))
        self.top = 12 - self.layout.get_baseline() // Pango.SCALE

    def draw_text(self, text: str) -> np.ndarray:
        """Return the ink coverage of `text` [HEIGHT, width], padded to whole patches."""
        self.layout.set_text(text, -1)
        self.context.move_to(0, self.top)
        self.show_layout(self.context, self.layout)
        width = -(-(self.layout.get_pixel_size()[0] + 2) // HEIGHT) * HEIGHT
        strip = self.canvas[:, :width].copy()
        self.canvas[:, :width] = 0
        return strip


def time_batches(draw_batch: Callable[[list[str]], object], texts: list[str]) -> float:
    """Return the CPU seconds that `draw_batch` takes for all `texts`."""
    start = time.process_time()
    for offset in range(0, len(texts), BATCH_SIZE):
        draw_batch(texts[offset : offset + BATCH_SIZE])
    return time.process_time() - start


def draw_each(draw_text: Callable[[str], object], texts: list[str]) -> None:
    """Call `draw_text` on each text, and discard the results."""
    for text in texts:
        draw_text(text)


def compare_renderers(language: str, font: str, warmup_texts: list[str], timed_texts: list[str]) -> None:
    """Print the speedup over Pango of one `inkmae.render` call per text, and of batches as the loader renders them."""
    renderer = Renderer()
    runners = [partial(draw_each, PangoRenderer(font).draw_text), partial(draw_each, inkmae.render), renderer.patches]
    for runner in runners:
        time_batches(runner, warmup_texts)
    single_speedups, batch_speedups, throughputs = [], [], []
    for index in range(ROUNDS):
        texts = timed_texts[len(timed_texts) * index // ROUNDS : len(timed_texts) * (index + 1) // ROUNDS]
        pango_seconds, single_seconds, batch_seconds = (time_batches(runner, texts) for runner in runners)
        single_speedups.append(pango_seconds / single_seconds)
        batch_speedups.append(pango_seconds / batch_seconds)
        throughputs.append(sum(map(renderer.length, texts)) / batch_seconds)
    print_row(language, *map(format_ratios, (single_speedups, batch_speedups)), f"{median(throughputs) / 1e6:.2f}")


def format_ratios(ratios: list[float]) -> str:
    """Format the median and the range of `ratios`."""
    return f"{median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"


def read_sentences(books: list[Path], count_per_book: int) -> list[str]:
    """Return the first `count_per_book` sentences of each book."""
    sentences = []
    for book in books:
        parts = [part for line in read_lines(book) for part in re.split(r"(?<=[.?!]) ", line) if part]
        sentences += parts[:count_per_book]
    return sentences


def compare_all_languages(data_directory: Path) -> None:
    """Print the table, with one row for each language."""
    print_header("Sentences", "`inkmae.render`, one per call", "In batches of 64", "Million patches/s, in batches")
    books = sorted((data_directory / "pretrain/en").glob("*.txt"))
    compare_renderers("English", "Noto Sans 13px", read_sentences(books[:12], 1000), read_sentences(books[12:], 600))
    for language, (ntrex_code, sib200_code, font) in OTHER_LANGUAGES.items():
        warmup_texts = read_lines(data_directory / f"pretrain/multilingual/ntrex/{ntrex_code}.txt")
        tables = sorted((data_directory / "classification/sib200" / sib200_code).glob("*.tsv"))
        timed_texts = [row.split("\t")[2] for table in tables for row in read_lines(table)[1:]]
        compare_renderers(language, font, warmup_texts, timed_texts)


def main() -> None:
    arguments = build_argument_parser(__doc__).parse_args()
    sys.path.append("/usr/lib/python3/dist-packages")
    with tempfile.TemporaryDirectory() as directory:
        font_config = Path(directory, "fonts.conf")  # restricts Pango to the bundled fonts
        font_config.write_text(f"<fontconfig><dir>{FONT_DIRECTORY}</dir><cachedir>{directory}</cachedir></fontconfig>")
        os.environ["FONTCONFIG_FILE"] = str(font_config)
        compare_all_languages(arguments.data)


if __name__ == "__main__":
    main()
