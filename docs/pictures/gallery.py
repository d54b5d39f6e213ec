"""Draw the figures of docs/rendering.md. Usage: python docs/pictures/gallery.py"""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from inkmae.data.text.layouts import LAYOUTS
from inkmae.data.text.patch_grid import draw_patch_grid
from inkmae.data.text.strip import Strip
from inkmae.data.text.typefaces import FONT_DIRECTORY
from inkmae.inference.render import render

SCRIPTS = {
    "Latin": "Tiếng Việt, Yorùbá",
    "Greek, Cyrillic": "Ελληνικά русский",
    "Armenian, Georgian": "հայերեն ქართული",
    "Arabic": "السلام عليكم في العالم",
    "Hebrew": "שלום עולם (2024)",
    "Syriac, Thaana, N'Ko": "ܣܘܪܝܝܐ ދިވެހި ߒߞߏ",
    "Devanagari": "हिन्दी किताब क्षत्रिय",
    "Bengali, Odia": "বাংলা বিশ্ব ଓଡ଼ିଆ",
    "Gurmukhi, Gujarati": "ਪੰਜਾਬੀ ગુજરાતી",
    "Tamil, Malayalam": "தமிழ் മലയാളം",
    "Telugu, Kannada": "తెలుగు రాష్ట్రం ಕನ್ನಡ",
    "Sinhala, Tibetan": "ශ්‍රී ලංකා བོད་སྐད",
    "Thai, Lao": "ภาษาไทยที่นี่ ພາສາລາວ",
    "Khmer, Myanmar": "ភាសាខ្មែរ မြန်မာစာ",
    "Ethiopic, Coptic": "አማርኛ ⲙⲉⲧⲣⲉⲙⲛⲭⲏⲙⲓ",
    "Cherokee, Inuktitut": "ᏣᎳᎩ ᐃᓄᒃᑎᑐᑦ",
    "Mongolian, Tifinagh": "ᠮᠣᠩᠭᠣᠯ ⵜⴰⵎⴰⵣⵉⵖⵜ",
    "Chinese, Japanese": "汉字，ひらがな。",
    "Korean": "한국어 문장",
    "Emoji, symbols, no font": "👩‍💻 🇰🇪 ∑ ♞ \ue000\ue001",
}
LABEL_WIDTH, ROW_HEIGHT = 180, 42


def save_figure(strips: dict[str, Strip], columns: int, file_name: str) -> None:
    """Save the labeled `strips` in `columns` columns, next to this script."""
    images = {label: draw_patch_grid(strip, zoom=2, patches_per_row=32) for label, strip in strips.items()}
    width, rows = LABEL_WIDTH + max(image.width for image in images.values()), -(-len(strips) // columns)
    canvas = Image.new("RGB", (columns * width + 8, rows * ROW_HEIGHT + 8), "white")
    font = ImageFont.truetype(FONT_DIRECTORY / "NotoSans-Regular.ttf", 14)
    for index, (label, image) in enumerate(images.items()):
        x, y = index // rows * width, index % rows * ROW_HEIGHT + 8
        ImageDraw.Draw(canvas).text((x + LABEL_WIDTH - 10, y + 17), label, "dimgray", font, anchor="rm")
        canvas.paste(image, (x + LABEL_WIDTH, y))
    canvas.save(Path(__file__).with_name(file_name), optimize=True)


if __name__ == "__main__":
    save_figure({label: render(text, layout="monospace") for label, text in SCRIPTS.items()}, 2, "scripts.png")
    pair = "“Pixels,” in 中文字 or العربية", "A pair"
    save_figure({name: render(*pair, layout=name) for name in LAYOUTS}, 1, "layouts.png")
