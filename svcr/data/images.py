"""Decoding of images to upright, 8-bit RGB."""

import io
import re
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from svcr.data.files import describe_error, read_bytes
from svcr.errors import SvcrError

register_heif_opener()  # the default format of iPhone photos

IMAGE_SUFFIX_PATTERN = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|tiff?|gif|hei[cf]|avif|p[pg]m)$", re.IGNORECASE)
MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 256 * 2**20

_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.
_PIXEL_LIMIT_MESSAGE = f"it is over the limit of {MAX_PIXELS // 10**6} million pixels"

ImageSource = Path | str | bytes | Image.Image | np.ndarray


def open_image(source: ImageSource) -> Image.Image:
    """Decode `source` to an upright, 8-bit RGB image.

    Args:
        source: A path, a file's bytes, a PIL image, or an (H, W[, 1 | 3 | 4]) array of uint8 or uint16.

    Raises:
        SvcrError: The image is missing, corrupt, unsupported or over a size limit.
    """
    name = source if isinstance(source, Path | str) else f"given as {type(source).__name__}"
    try:
        return _convert_to_upright_rgb(_open_lazily(source))
    except Exception as error:  # Pillow's decoders raise many exception types for a corrupt file.
        raise SvcrError(
            f"Cannot read the image {name}: {describe_error(error)}. Correct its path, or replace it."
        ) from error


def validate_image(content: bytes) -> tuple[int, int]:
    """Return the upright (width, height) of an image file's bytes. Raises if `open_image` could not decode them."""
    image = _open_lazily(content)
    if image.format not in ("JPEG", "MPO"):
        return _convert_to_upright_rgb(image).size
    width, height = image.size
    # Decoding at an eighth of the size still reads every byte, so it detects truncation.
    image.draft(None, (1, 1))
    image.load()
    is_transposed = image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
    return (height, width) if is_transposed else (width, height)


def _open_lazily(source: ImageSource) -> Image.Image:
    """Open `source` and check the size in its header, without decoding the pixels."""
    if isinstance(source, Path | str):
        source = read_bytes(Path(source), MAX_IMAGE_BYTES)
    if isinstance(source, np.ndarray):
        source = _convert_array_to_image(source)
    elif isinstance(source, bytes):
        try:
            source = Image.open(io.BytesIO(source))
        except Image.DecompressionBombError as error:
            raise ValueError(_PIXEL_LIMIT_MESSAGE) from error
        # ultralytics patches `Image.open` to import a HEIF plugin after any failure.
        except (UnidentifiedImageError, ImportError) as error:
            raise ValueError("it is not in a known image format, such as JPEG, PNG or WebP") from error
    if source.width * source.height > MAX_PIXELS:
        raise ValueError(_PIXEL_LIMIT_MESSAGE)
    if 0 in source.size:
        raise ValueError("it has no pixels")
    return source


def _convert_array_to_image(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim < 2 or pixels.shape[2:] not in [(), (3,), (4,)] or pixels.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"it is {pixels.dtype} of shape {pixels.shape}, not uint8 or uint16 of (H, W[, 3 or 4])")
    return Image.fromarray(pixels if pixels.dtype == np.uint8 else (pixels >> 8).astype(np.uint8))


def _convert_to_upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers with no known range, not 8 or 16 bits")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit greys at 255, which leaves the image white.
        image = _convert_array_to_image(np.asarray(image).clip(0, 2**16 - 1).astype(np.uint16))
    if image.has_transparency_data:
        # Transparent pixels store arbitrary colours, so composite over white, as image viewers do.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
