"""Answers drawn on their image."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, ImageColor, ImageDraw, ImageFont
from PIL.Image import SAVE, Exif, Image, fromarray, registered_extensions
from PIL.Image import open as open_file

from svcr.errors import SvcrError
from svcr.extract.masks import Rle, decode_mask
from svcr.files import check_output_path, open_atomic_writer
from svcr.inference.answer import Answer, Box

PALETTE = ("#d7263d", "#1b6ca8", "#1a8a4a", "#c75c00", "#7b3fb3", "#00838f")
MASK_OPACITY = 110
MAX_CAPTION_LENGTH = 60
EXIF_SOFTWARE = "svcr predict"  # identifies a drawing that may be overwritten


class Annotation(NamedTuple):
    box: Box
    caption: str
    colour: tuple[int, ...]
    mask: Rle | None = None


def draw_answers(image: Image, answers: Sequence[Answer], path: str | Path | None) -> Image:
    """Return a copy of `image` with each phrase's answers in its own colour, and save it to any `path`."""
    texts = dict.fromkeys(answer.text for answer in answers)
    colours = {text: ImageColor.getrgb(PALETTE[index % len(PALETTE)]) for index, text in enumerate(texts)}
    annotations = [
        Annotation(answer.box, f"{answer.score:.2f} {answer.text}", colours[answer.text], answer.mask)
        if answer.box and not answer.is_absent
        else Annotation((0, 0, 0, 0), f"not there: {answer.text}", colours[answer.text])
        for answer in answers
    ]
    canvas, scale = image.copy(), max(1, round(max(image.size) / 500))
    for annotation in annotations:
        if annotation.mask:
            canvas.paste(annotation.colour, mask=fromarray(decode_mask(annotation.mask) * MASK_OPACITY))
    for annotation in annotations:
        ImageDraw.Draw(canvas).rectangle(annotation.box, outline=annotation.colour, width=3 * scale)
    _draw_captions(canvas, annotations, scale)
    if path is not None:
        _save_drawing(canvas, Path(path))
    return canvas


def _draw_captions(canvas: Image, annotations: Sequence[Annotation], scale: int) -> None:
    """Put each caption as near its box's top edge as it can be without covering an earlier caption."""
    draw, font_size = ImageDraw.Draw(canvas), 14 * scale
    font = ImageFont.load_default(font_size)
    occupied: list[Box] = []
    for annotation in annotations:
        caption = textwrap.shorten(annotation.caption, MAX_CAPTION_LENGTH, placeholder="...")
        width, height = draw.textlength(caption, font) + 4 * scale, font_size + 4 * scale
        left = max(0, min(annotation.box[0], canvas.width - width))
        preferred_top = max(0, annotation.box[1] - height)
        tops = sorted(range(max(1, canvas.height - height)), key=lambda top: abs(top - preferred_top))
        candidates = [(left, top, left + width, top + height) for top in tops]
        vacant = (box for box in candidates if not any(_is_overlapping(box, other) for other in occupied))
        occupied.append(next(vacant, candidates[0]))
        draw.rectangle(occupied[-1], fill=annotation.colour)
        draw.text((left + 2 * scale, occupied[-1][1] + scale), caption, "white", font)


def _is_overlapping(first: Box, second: Box) -> bool:
    return first[0] < second[2] and second[0] < first[2] and first[1] < second[3] and second[1] < first[3]


def resolve_drawing_paths(images: Sequence[Path], out: Path | None) -> Sequence[Path | None]:
    """Return each image's output path: `out` itself for one image, or a file in the directory `out` for several."""
    if out is None:
        return [None] * len(images)
    if len(images) > 1 and out.suffix.lower() in registered_extensions():
        raise SvcrError(f"With several images, --draw must be a directory, not {out}.")
    paths = [out] if len(images) == 1 and not out.is_dir() else [out / f"{image.stem}.png" for image in images]
    if len(set(paths)) < len(paths):
        raise SvcrError("Two of the images have the same name, so their drawings would too. Draw them one at a time.")
    if {path.resolve() for path in paths} & {image.resolve() for image in images}:
        raise SvcrError("--draw would overwrite the image itself. Name another file.")
    for path in paths:
        _check_drawing_path(path)
    return paths


def _check_drawing_path(path: Path) -> None:
    if registered_extensions().get(path.suffix.lower()) not in SAVE:
        raise SvcrError(f"{path} has no image file extension. Use .png or .jpg.")
    check_output_path(path, "Name a new file.", _is_drawing)


def _is_drawing(path: Path) -> bool:
    with open_file(path) as image:
        return image.getexif().get(ExifTags.Base.Software) == EXIF_SOFTWARE


def _save_drawing(canvas: Image, path: Path) -> None:
    _check_drawing_path(path)
    exif = Exif()
    exif[ExifTags.Base.Software] = EXIF_SOFTWARE
    with open_atomic_writer(path) as temporary_path:
        canvas.save(temporary_path, registered_extensions()[path.suffix.lower()], exif=exif)
