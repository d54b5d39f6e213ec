"""Image formats, modes and metadata, compared with independent decoders."""

import struct
import subprocess
import sys
import zlib
from io import BytesIO

import numpy as np
import png
import pytest
import torch
from PIL import Image, ImageCms, ImageFile, ImageOps, ImageSequence
from PIL.TiffImagePlugin import AppendingTiffWriter

from inkmae.data.images.config import SizingConfig
from inkmae.data.images.decoding import ArchiveMember, UnreadableImageError, hash_image
from inkmae.data.images.loader import Frame, ImageLoader
from inkmae.data.inputs import hash_images
from inkmae.util.errors import UserError

LOADER = ImageLoader(SizingConfig(max_patches=10_000), 16, 3)
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 35, 3), np.uint8)


def decode_image(image, loader=LOADER):
    [segment] = loader.load_segments([image])
    return segment


def encode_image(image, format="PNG", **options):
    image.save(buffer := BytesIO(), format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("source", [PIXELS[..., 0], PIXELS, np.dstack([PIXELS, PIXELS[::-1, :, 0]])])
def test_every_form_of_an_image_yields_the_same_pixels(tmp_path, source, channels):
    loader, image = ImageLoader(SizingConfig(), 16, channels), Image.fromarray(source)
    image.save(path := tmp_path / "image.png")
    white = Image.new("RGBA", image.size, "white")
    expected = np.atleast_3d(Image.alpha_composite(white, image.convert("RGBA")).convert({1: "L", 3: "RGB"}[channels]))
    tensor = torch.tensor(np.atleast_3d(source)).permute(2, 0, 1)
    for form in (source, np.atleast_3d(source), tensor, image, path, path.read_bytes()):
        assert loader.read_size(form) == (20, 35)
        np.testing.assert_array_equal(decode_image(form, loader), expected)


@pytest.mark.parametrize("image", [PIXELS / 255, PIXELS[..., :2], torch.rand(3, 8, 8), torch.tensor(PIXELS), "a.png"])
def test_other_forms_are_rejected(image):
    with pytest.raises(UserError, match=r"Cannot use .* uint8"):
        decode_image(image)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_is_applied_to_pixels_and_size(format, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    data = encode_image(Image.fromarray(PIXELS), format, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(BytesIO(data))))
    for image in (data, Image.open(BytesIO(data))):
        assert LOADER.read_size(image) == expected.shape[:2] == ((35, 20) if 5 <= orientation <= 8 else (20, 35))
        np.testing.assert_array_equal(decode_image(image), expected)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled(format):
    ramp = np.arange(256, dtype=np.uint16)[None]
    assert (decode_image(encode_image(Image.fromarray(ramp * 257), format))[..., 0] == ramp).all()


def test_a_transparent_color_shows_the_background():
    palette = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    palette.putpalette([10, 20, 30, 40, 50, 60])
    assert decode_image(encode_image(palette, transparency=1)).tolist() == [[[10, 20, 30], [255, 255, 255]]]
    deep = Image.fromarray(np.array([[0, 1]], np.uint16))
    assert decode_image(encode_image(deep, transparency=1))[..., 0].tolist() == [[0, 255]]


@pytest.mark.parametrize("profile", [None, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()])
def test_cmyk_is_converted_without_a_cmyk_profile(profile):
    data = encode_image(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=profile)
    assert decode_image(data)[0, 0] == pytest.approx([0, 255, 255], abs=2)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_size_decodes_nothing(monkeypatch, format):
    data = encode_image(Image.fromarray(PIXELS), format)
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert LOADER.read_size(data) == (20, 35)


@pytest.mark.parametrize("pillow_limit", [Image.MAX_IMAGE_PIXELS, None])
@pytest.mark.parametrize("size", [(20_000, 20_000), (2_000_000, 1)])
def test_a_huge_image_is_rejected_from_its_header(monkeypatch, pillow_limit, size):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    data = encode_image(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    with pytest.raises(UnreadableImageError, match=r"limit of .*178,956,970 pixels"):
        decode_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_errors_name_corrupt_missing_and_executable_files(tmp_path):
    (tmp_path / "cut.jpg").write_bytes(encode_image(Image.fromarray(PIXELS), "JPEG")[:-200])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "postscript.jpg").write_bytes(encode_image(Image.fromarray(PIXELS), "EPS"))
    causes = {"cut": "truncated", "empty": "not a known", "postscript": "not a known", "missing": "No such file"}
    for name, cause in causes.items():
        with pytest.raises(UnreadableImageError, match=f"{name}.jpg cannot be read.*{cause}"):
            decode_image(tmp_path / f"{name}.jpg")


def test_planning_and_decoding_import_no_torch(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "image.jpg")
    script = (
        "import pathlib, sys; from inkmae.data.images.loader import ImageLoader, SizingConfig;"
        "ImageLoader(SizingConfig(), 16, 3).load_patches([[pathlib.Path(sys.argv[1])]]);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_real_orientations_all_show_the_same_photograph(shared):
    loader = ImageLoader(SizingConfig(max_patches=54), 16, 3)
    paths = sorted((shared / "images/formats/exif").glob("*.jpg"))
    assert [loader.read_size(path) for path in paths] == [(1800, 1200)] * 8
    first, *others = (decode_image(path, loader).astype(int) for path in paths)
    assert max(np.abs(first - other).mean() for other in others) < 2


def test_real_cmyk_looks_like_its_rgb_counterpart(shared):
    cmyk, rgb = (decode_image(shared / f"images/formats/cmyk/pil_sample_{name}.jpg") for name in ("cmyk", "rgb"))
    assert np.abs(cmyk.astype(int) - rgb).mean() < 6


def test_png_suite_agrees_with_another_decoder(shared):
    paths = sorted((shared / "images/formats/png").glob("*.png"))
    assert len(paths) == 37
    for path in paths:
        width, height, rows, info = png.Reader(bytes=path.read_bytes()).asRGBA()
        decoded = np.reshape([list(row) for row in rows], (height, width, 4))
        color, alpha = np.split(decoded / (2 ** info["bitdepth"] - 1), [3], axis=2)
        np.testing.assert_allclose(decode_image(path), 255 * (color * alpha + 1 - alpha), atol=2, err_msg=path.name)


def draw_glyph(color):
    """Return RGBA pixels with a small opaque rectangle of `color` on a transparent background."""
    pixels = np.zeros((16, 32, 4), np.uint8)
    pixels[4:12, 2:10] = (*color, 255)
    return Image.fromarray(pixels)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("level", "background"), [(255, 0), (240, 0), (0, 255), (128, 255)])
def test_the_background_contrasts_with_content_on_transparency(mode, level, background):
    image = draw_glyph([level] * 3).convert(mode)
    for form in (image, encode_image(image)):
        pixels = decode_image(form)
        assert (pixels[4:12, 2:10] == level).all() and (pixels[:, 10:] == background).all()


def test_white_content_survives_beside_a_dark_logo_and_in_sixteen_bits():
    (image := draw_glyph([255] * 3)).paste((200, 0, 0, 255), (20, 4, 24, 8))
    assert decode_image(np.asarray(image))[5, [0, 5, 21]].tolist() == [[0, 0, 0], [255, 255, 255], [200, 0, 0]]
    deep = Image.fromarray(np.array([[65535, 1]], np.uint16))
    assert decode_image(encode_image(deep, transparency=1))[..., 0].tolist() == [[255, 0]]


def test_a_page_with_transparent_corners_stays_on_white():
    page = np.full((16, 32, 4), 255, np.uint8)
    page[8, 8, :3] = page[:2, :2] = 0
    assert (decode_image(page) != 255).any(2).sum() == 1


def encode_gray_tiff(row, bits, photometric=1, sample_format=1):
    """Return a one-row TIFF from raw sample bytes, since Pillow cannot write these depths."""
    width = 8 * len(row) // bits
    tags = {256: width, 257: 1, 258: bits, 262: photometric, 273: 8, 279: len(row), 339: sample_format}
    directory = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(row)) + row + struct.pack("<H", len(tags)) + directory + bytes(4)


@pytest.mark.parametrize(
    "data",
    [
        encode_gray_tiff(bytes([0, 85, 170, 255]), 8),
        encode_gray_tiff(bytes([255, 170, 85, 0]), 8, photometric=0),
        encode_gray_tiff(bytes.fromhex("05af"), 4),
        encode_gray_tiff(bytes.fromhex("000555aaafff"), 12),
        encode_gray_tiff(bytes.fromhex("ffffaaaa55550000"), 16, photometric=0),
        encode_gray_tiff(struct.pack("<4h", 0, 10922, 21845, 32767), 16, sample_format=2),
    ],
)
def test_tiff_depth_and_polarity_are_applied(data):
    for form in (data, Image.open(BytesIO(data))):
        assert decode_image(form)[0, :, 0].tolist() == [0, 85, 170, 255]


def test_eight_bit_values_in_a_32_bit_tiff_are_rejected():
    with pytest.raises(UnreadableImageError, match="32-bit"):
        decode_image(encode_image(Image.fromarray(PIXELS[..., 0].astype(np.int32)), "TIFF"))


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP", "AVIF"])
def test_multi_frame_files_are_an_error_unless_frames_are_selected(tmp_path, format):
    first, second = Image.new("RGB", (16, 16), "black"), Image.new("RGB", (16, 16), "white")
    first.save(path := tmp_path / "frames", format, save_all=True, append_images=[second])
    with Image.open(path) as image:
        for form in (path, path.read_bytes(), image):
            for read in (LOADER.read_size, decode_image, lambda form: LOADER.load_patches([[form]], skip_corrupt=True)):
                with pytest.raises(UserError, match=r"several pages.*--sizing\.multi_frame"):
                    read(form)
        assert [frame.mean() > 128 for frame in LOADER.load_segments(ImageSequence.all_frames(image))] == [False, True]
        image.seek(1)
        assert decode_image(image).mean() > 250
    assert decode_image(path, ImageLoader(SizingConfig(multi_frame="first"), 16, 3)).mean() < 5


def test_a_loaded_gif_is_readable_after_its_file_is_closed():
    with Image.open(BytesIO(encode_image(Image.new("L", (4, 4), 7), "GIF"))) as image:
        image.load()
    assert (decode_image(image) == 7).all()


def test_mpo_previews_are_not_pages():
    image = Image.fromarray(PIXELS)
    data = encode_image(image, "MPO", save_all=True, append_images=[image.reduce(2)])
    np.testing.assert_array_equal(decode_image(data), decode_image(encode_image(image, "JPEG")))


@pytest.mark.parametrize("order", [1, -1])
def test_tiff_thumbnails_are_not_pages(order):
    page = Image.fromarray(PIXELS)
    with AppendingTiffWriter(file := BytesIO()) as writer:
        for image, subfile_type in [(page, 0), (page.reduce(4), 1)][::order]:
            image.save(writer, "TIFF", tiffinfo={254: subfile_type})
            writer.newFrame()
    assert LOADER.read_size(file.getvalue()) == (20, 35)
    np.testing.assert_array_equal(decode_image(file.getvalue()), PIXELS)


def test_the_hash_depends_on_content_only(tmp_path):
    data = encode_image(Image.fromarray(PIXELS))
    (tmp_path / "a.png").write_bytes(data)
    (tmp_path / "shard").write_bytes(b"header" + data + b"trailer")
    files = {
        hash_image(form) for form in (data, tmp_path / "a.png", ArchiveMember(tmp_path / "shard", 6, len(data), "a"))
    }
    arrays = {hash_image(form) for form in (PIXELS, Image.fromarray(PIXELS), torch.tensor(PIXELS).permute(2, 0, 1))}
    others = {hash_image(form) for form in (255 - PIXELS, PIXELS.reshape(35, 20, 3), data + b"\0")}
    assert len(files) == len(arrays) == 1 and len(files | arrays | others) == 5
    assert hash_images([Frame(data), data]) == [*files, *files] and hash_images(("a", "pair")) == []
