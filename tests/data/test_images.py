import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from svcr.data.images import open_image, validate_image
from svcr.errors import SvcrError

NOISE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8))


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("source", "colour"),
    [
        (encode_image(Image.new("L", (6, 4), 90), "JPEG"), (90, 90, 90)),
        (encode_image(Image.new("CMYK", (6, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encode_image(Image.new("RGB", (6, 4), (0, 0, 255)).convert("P"), "GIF"), (0, 0, 255)),
        (encode_image(Image.new("P", (6, 4)), "PNG", transparency=0), (255, 255, 255)),
        (encode_image(Image.new("RGBA", (6, 4), (255, 0, 0, 128)), "PNG"), (255, 127, 127)),
        (encode_image(Image.new("I;16", (6, 4), 100 * 257), "PNG"), (100, 100, 100)),
        (encode_image(Image.new("I;16B", (6, 4), 100 * 257), "TIFF"), (100, 100, 100)),
        (np.full((4, 6, 3), 100 * 257, np.uint16), (100, 100, 100)),
        (np.full((4, 6, 1), 7, np.uint8), (7, 7, 7)),
        (Image.new("1", (6, 4), 1), (255, 255, 255)),
    ],
    ids=["grey", "cmyk", "palette", "transparent", "alpha", "png16", "tiff16", "array16", "array", "bilevel"],
)
def test_open_image_converts_all_modes_to_rgb(source, colour):
    image = open_image(source)
    assert (image.mode, image.size) == ("RGB", (6, 4))
    assert image.getpixel((3, 2)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "stored_rotation"), [(1, 0), (3, 180), (6, 90), (8, 270)])
def test_exif_rotation_is_applied_once(image_format, orientation, stored_rotation):
    upright = Image.new("RGB", (64, 32))
    upright.paste("white", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encode_image(upright.rotate(stored_rotation, expand=True), image_format, exif=exif)
    image = open_image(open_image(content))
    assert image.size == validate_image(content) == (64, 32)
    assert min(image.getpixel((4, 4))) > 240


@pytest.mark.parametrize(("image_format", "options"), [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {})])
@pytest.mark.parametrize("retained_fraction", [0.5, 0.95])
def test_validate_image_and_open_image_reject_truncated_file(tmp_path, image_format, options, retained_fraction):
    content = encode_image(NOISE_IMAGE, image_format, **options)
    (tmp_path / "partial").write_bytes(truncated_content := content[: int(retained_fraction * len(content))])
    with pytest.raises(SvcrError, match=r"partial: .*[Tt]runcated"):
        open_image(tmp_path / "partial")
    with pytest.raises(OSError, match=r"[Tt]runcated"):
        validate_image(truncated_content)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_pixel_limit_is_checked_from_header(side):
    small_png = encode_image(NOISE_IMAGE, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + small_png[24:29]
    with pytest.raises(SvcrError, match="80 million pixels"):
        open_image(small_png[:12] + header + struct.pack(">I", zlib.crc32(header)) + small_png[33:])


def test_open_image_error_states_reason(tmp_path):
    (tmp_path / "huge.jpg").touch()
    os.truncate(tmp_path / "huge.jpg", 2**30)
    for source, cause in [
        (tmp_path / "huge.jpg", "over the limit of 256 MiB"),
        (tmp_path / "absent.jpg", r"absent\.jpg: no such file"),
        (tmp_path, "not a file"),
        (b"<html>", "not in a known image format"),
        (np.zeros((4, 6, 3)), "float64"),
        (np.zeros((3, 40, 60), np.uint8), r"\(3, 40, 60\)"),
        (Image.new("F", (6, 4)), "floating-point"),
    ]:
        with pytest.raises(SvcrError, match=cause):
            open_image(source)
