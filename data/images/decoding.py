"""Decoding of an image in any accepted form to upright 8-bit pixels, as an image viewer displays it.

EXIF orientation is applied, 12-bit and 16-bit values are scaled, CMYK follows its ICC profile, and transparency is
composited onto white, or onto black if the content itself is white. Gamma, RGB profiles and non-square pixels are
ignored, and floating-point files are rejected. A JPEG file may be decoded at a reduced scale, but never a PIL image.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from PIL.ContainerIO import ContainerIO
from PIL.TiffImagePlugin import TiffImageFile

from ...util.errors import UserError
from ..patches import BACKGROUND, Pixels
from .sizing import Size

if TYPE_CHECKING:
    from torch import Tensor

MAX_PIXELS = 178_956_970
"""A larger image is rejected from its header. This equals Pillow's default limit, which a program can disable."""
MAX_SIDE = 1_000_000
"""Resizing allocates the long side of the input times the short side of the output."""
NEAR_WHITE = 224
"""From this luminance on, content would be nearly invisible on a white background."""

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
"""An allowlist, because Pillow would otherwise also execute PostScript."""
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".avif")

_EXIF_TRANSPOSES = {  # by EXIF orientation; those from 5 on swap height and width
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, slots=True)
class ArchiveMember:
    """An encoded image at a byte range of a larger file, such as a tar shard."""

    file: Path
    offset: int
    length: int
    name: str  # for messages

    def read_bytes(self) -> bytes:
        """Return the encoded image."""
        with self.file.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


ImageReference = Path | ArchiveMember
type AnyImage = Image.Image | ImageReference | bytes | Pixels | Tensor


class UnreadableImageError(UserError):
    """An image that is missing, corrupt or too large. Training logs it and continues."""


class LazyImage(NamedTuple):
    """An image whose header has been read, and whose pixels may not have been decoded yet."""

    content: Image.Image | Pixels
    size: Size  # after the EXIF orientation is applied
    name: str
    orientation: int = 1
    is_owned: bool = False  # opened by this module, so that `decode` may modify `content`
    is_multi_frame: bool = False  # it has more pages or frames than the one that `decode` returns

    def decode(self, channels: int, min_size: Size) -> tuple[Pixels, float]:
        """Return upright pixels `[H, W, channels]` and their scale. A JPEG may be reduced as far as `min_size`."""
        image = self.content
        mode = "L" if channels == 1 else "RGB"
        scale = 1.0
        if isinstance(image, np.ndarray):
            if image.shape[2] in (1, channels):
                return image if image.shape[2] == channels else image.repeat(channels, axis=2), scale
            image = Image.fromarray(image)
        with _wrap_read_errors(self.name):
            width = image.width
            draft_size = min_size if self.orientation >= 5 else (min_size[1], min_size[0])
            if self.is_owned and (draft := image.draft(mode, draft_size)):
                scale = draft[1][2] / width
            image.load()
            image = _convert_mode(image, mode)
        if self.orientation in _EXIF_TRANSPOSES:
            image = image.transpose(_EXIF_TRANSPOSES[self.orientation])
        return np.atleast_3d(np.asarray(image)), scale


def open_image(image: AnyImage, header_only: bool = False) -> LazyImage:
    """Read an image's header. With `header_only`, the rest of a file is not read, so the result cannot be decoded."""
    if not isinstance(image, Image.Image | ImageReference | bytes):
        pixels = _view_as_array(image)
        return _check_size(LazyImage(pixels, (pixels.shape[0], pixels.shape[1]), "An array"))
    name = _get_name(image)
    with _wrap_read_errors(name):
        if isinstance(image, Image.Image):
            return _read_header(image, name, is_owned=False)
        if isinstance(image, Path) and header_only:
            with image.open("rb") as file:
                return _read_header(Image.open(file, formats=FORMATS), name)
        if isinstance(image, ArchiveMember) and header_only:
            with image.file.open("rb") as file:
                return _read_header(Image.open(ContainerIO(file, image.offset, image.length), formats=FORMATS), name)
        encoded = image if isinstance(image, bytes) else image.read_bytes()
        return _read_header(Image.open(BytesIO(encoded), formats=FORMATS), name)


def hash_image(image: AnyImage) -> str:
    """Return 32 hex digits that depend on an image's content, and not on its name or location.

    A path, a tar member or bytes is hashed without decoding. A PIL image, an array or a tensor is hashed by its pixels.
    """
    if isinstance(image, ImageReference):
        with _wrap_read_errors(_get_name(image)):
            image = image.read_bytes()
    if not isinstance(image, bytes):
        opened = open_image(image)
        image = repr(opened.size).encode() + opened.decode(3, opened.size)[0].tobytes()
    return hashlib.sha256(image).hexdigest()[:32]


def _get_name(image: Image.Image | ImageReference | bytes) -> str:
    """Return the name of `image` for error messages."""
    if isinstance(image, Image.Image):
        return str(getattr(image, "filename", "") or "A PIL image")
    if isinstance(image, bytes):
        return f"An image of {len(image):,} bytes"
    return image.name if isinstance(image, ArchiveMember) else str(image)


def _read_header(image: Image.Image, name: str, is_owned: bool = True) -> LazyImage:
    """Read the size, orientation and frame count of an opened image."""
    is_multi_frame = False
    # A caller who has seeked has selected a frame. The other frames of an MPO photograph are previews or depth maps.
    if image.tell() == 0 and image.format != "MPO":
        with suppress(ValueError):  # raised for a loaded PIL image whose file is closed
            is_multi_frame = getattr(image, "is_animated", False)
            if is_multi_frame and isinstance(image, TiffImageFile):
                is_multi_frame = _seek_first_page(image) > 1
    # Pillow transposes a TIFF itself, and its PNG class would decode the whole image in search of EXIF data.
    orientation = 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    orientation = orientation if orientation in _EXIF_TRANSPOSES else 1
    size = image.size if orientation >= 5 else (image.height, image.width)
    return _check_size(LazyImage(image, size, name, orientation, is_owned, is_multi_frame))


def _seek_first_page(image: TiffImageFile) -> int:
    """Seek to the first frame that is not a thumbnail, pyramid level or mask, and return the count of such pages."""
    pages = []
    with suppress(EOFError):
        for index in count():
            with suppress(SyntaxError):  # Pillow has no mode for a mask, but has read its tags by then
                image.seek(index)
            is_reduced_or_mask = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101
            if not is_reduced_or_mask and image.tag_v2.get(ExifTags.Base.SubfileType) != 2:
                pages.append(index)
    image.seek(pages[0] if pages else 0)
    return len(pages)


def _check_size(image: LazyImage) -> LazyImage:
    """Return `image`, or raise `UnreadableImageError` if it is empty or too large."""
    height, width = image.size
    if not 0 < height * width <= MAX_PIXELS or max(height, width) > MAX_SIDE:
        limits = f"1 to {MAX_PIXELS:,} pixels and at most {MAX_SIDE:,} a side"
        raise UnreadableImageError(f"{image.name} is {width}x{height}. Use an image within the limit of {limits}.")
    return image


@contextmanager
def _wrap_read_errors(name: str) -> Iterator[None]:
    """Convert the exceptions of file access and of Pillow to `UnreadableImageError`."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"{name} exceeds the limit of {MAX_PIXELS:,} pixels. Scale it down.") from error
    except Exception as error:  # Pillow's parsers raise nearly every exception type on corrupt input
        cause = "not a known image format" if isinstance(error, UnidentifiedImageError) else error
        cause = getattr(error, "strerror", None) or cause
        raise UnreadableImageError(
            f"{name} cannot be read as an image ({cause}). Check the path and the file."
        ) from error


def _view_as_array(image: "Pixels | Tensor") -> Pixels:
    """Return a view `[H, W, C]` of a uint8 array `[H, W]` or `[H, W, C]`, or of a uint8 tensor `[C, H, W]`."""
    pixels = None
    if isinstance(image, np.ndarray):
        pixels = image[..., None] if image.ndim == 2 else image
    elif str(getattr(image, "dtype", None)) == "torch.uint8" and image.ndim == 3:
        pixels = image.cpu().numpy().transpose(1, 2, 0)
    if pixels is not None and pixels.dtype == np.uint8 and pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4):
        return pixels
    actual = f"{image.dtype} of shape {list(image.shape)}" if hasattr(image, "dtype") else type(image).__name__
    raise UserError(
        f"Cannot use {actual} as an image. Pass a PIL image, a Path, encoded bytes, a uint8 array [H, W] or "
        "[H, W, C], or a uint8 tensor [C, H, W], with C of 1, 3 or 4."
    )


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    """Convert to the mode L or RGB. Pillow's `convert` alone would clip 16 bits, and ignore alpha and ICC profiles."""
    if image.mode == "F":
        raise ValueError("floating-point pixels have no standard range")
    if image.mode.startswith("I"):
        image = _scale_to_eight_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # like a viewer, ignore a profile that is corrupt or not for CMYK
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        foreground = image.convert("RGBA")
        image = Image.new("RGB", image.size, (_choose_background(foreground),) * 3)
        image.paste(foreground, mask=foreground)
    return image if image.mode == mode else image.convert(mode)


def _choose_background(image: Image.Image) -> int:
    """Return the gray level to composite an RGBA image onto: white, unless that would erase its content.

    That is the case if all content is near white, or if most of it is and the image is mostly transparent. A white
    page with dark text and transparent corners is neither, so it stays on white.
    """
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return BACKGROUND
    opacities = np.bincount(np.asarray(image.convert("L")).ravel(), np.asarray(alpha).ravel(), 256)  # by luminance
    dark, light = opacities[:NEAR_WHITE].sum(), opacities[NEAR_WHITE:].sum()
    is_mostly_transparent = dark + light < 255 * image.width * image.height / 2
    return 0 if light > dark and (dark == 0 or is_mostly_transparent) else BACKGROUND


def _scale_to_eight_bits(image: Image.Image) -> Image.Image:
    """Convert an integer grayscale image to the mode L, or to LA if it has a transparent value.

    Pillow leaves a TIFF of over 8 bits as it is stored, so its bit depth, sign and polarity are applied here.
    """
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, [16])[0]
    is_signed = tags.get(ExifTags.Base.SampleFormat, [1])[0] == 2
    white = 2 ** min(bits - is_signed, 16) - 1
    values = np.asarray(image).astype(np.int32)
    if values.min() < 0 or values.max() > white:
        raise ValueError("its values do not fit 16 bits")
    if bits > 16 and 0 < values.max() <= 255:
        raise ValueError("its 32-bit values of at most 255 have no standard range; save it with 8 bits")
    gray = ((values * 255 + white // 2) // white).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # WhiteIsZero
        gray = 255 - gray
    if "transparency" in image.info:
        gray = np.dstack([gray, np.uint8(255) * (values != image.info["transparency"])])
    return Image.fromarray(gray)
