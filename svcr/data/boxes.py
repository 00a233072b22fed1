"""Inference and validation of the format and unit of annotated boxes."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from svcr.data.sentences import BOX_COLUMNS, Annotations
from svcr.errors import SvcrError, format_list

FORMATS = ("xyxy", "xywh", "cxcywh")
BOX_UNITS = {
    "pixel": 0,
    "fraction": 1,
    "percent": 100,
    "thousandth": 1000,
}  # the value of a full image side; 0 for pixels
# Annotated boxes may extend outside the image by the larger of these two tolerances.
TOLERANCE_PIXELS = 2.0
TOLERANCE_FRACTION = 0.01
MIN_BOXES_TO_INFER_ENCODING = 3  # fewer may lie in an image's corner by chance


class BoxEncoding(NamedTuple):
    """The meaning of a box's four values: one of `FORMATS` and one of `BOX_UNITS`."""

    format: str
    unit: str = "pixel"

    def __str__(self) -> str:
        return f"--box-format {self.format} --box-unit {self.unit}"

    def convert_to_corners(self, values: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
        """Convert (rows, 4) `values` to x1, y1, x2, y2 in pixels, given (rows, 2) image widths and heights."""
        if BOX_UNITS[self.unit]:
            values = values * np.tile(image_sizes, 2) / BOX_UNITS[self.unit]
        first_pair, second_pair = np.split(values, 2, 1)
        top_left = first_pair - second_pair / 2 if self.format == "cxcywh" else first_pair
        bottom_right = second_pair if self.format == "xyxy" else top_left + second_pair
        return np.hstack([top_left, bottom_right])


BOX_ENCODINGS = [BoxEncoding(format, unit) for unit, format in product(BOX_UNITS, FORMATS)]


def check_box_options(box_format: str | None, box_unit: str | None) -> None:
    """Raise `SvcrError` if `box_format` or `box_unit` is neither None nor a supported value."""
    for option, value, allowed in (("--box-format", box_format, FORMATS), ("--box-unit", box_unit, BOX_UNITS)):
        if value is not None and value not in allowed:
            raise SvcrError(f"Unknown {option} {value!r}. Use {', '.join(allowed)}.")


def resolve_boxes(table: pd.DataFrame, annotations: Annotations) -> np.ndarray:
    """Return (rows, 4) corners in pixels, under the only encoding for which every box is valid.

    Args:
        table: Rows of `annotations.table`, with the actual size of each image in `width` and `height`.
        annotations: Provides the formats and the unit that the boxes may be in.

    Raises:
        SvcrError: Several encodings are valid, or none is.
    """
    formats = annotations.box_formats
    allow_zero_area = annotations.is_published
    values = table[BOX_COLUMNS].to_numpy()
    sizes = table[["width", "height"]].to_numpy()
    if np.isnan(values).all():
        return values

    def count_invalid_boxes(encoding: BoxEncoding) -> int:
        error_masks = _compute_error_masks(encoding.convert_to_corners(values, sizes), sizes, allow_zero_area)
        return int(np.any(list(error_masks.values()), 0).sum())

    # The columns x and y are a corner by default, but YOLO's files use the same names for the centre.
    possible_formats = ("xywh", "cxcywh") if formats == ("xywh",) and not annotations.is_format_explicit else formats
    units = [annotations.box_unit] if annotations.box_unit else _infer_units(values, sizes)
    candidates = [BoxEncoding(*pair) for pair in product(possible_formats if units == ["fraction"] else formats, units)]
    valid_encodings = [encoding for encoding in candidates if not count_invalid_boxes(encoding)]
    if len(valid_encodings) == 1:
        return valid_encodings[0].convert_to_corners(values, sizes)
    if valid_encodings:
        raise SvcrError(f"The box encoding is ambiguous. Pass one of these:\n{format_list(valid_encodings)}")

    errors = find_invalid_boxes(table, min(candidates, key=count_invalid_boxes), allow_zero_area, check_bounds=True)
    message = f"Correct or remove these boxes, whose coordinates refer to the upright image:\n{format_list(errors)}"
    alternatives = [
        encoding
        for encoding in BOX_ENCODINGS
        if encoding.format in possible_formats and not count_invalid_boxes(encoding)
    ]
    if alternatives:
        message += f"\nOr pass one of these, under which every box is valid:\n{format_list(alternatives, max_items=3)}"
    raise SvcrError(message)


def _infer_units(values: np.ndarray, sizes: np.ndarray) -> list[str]:
    """Return the plausible units of (rows, 4) box `values`, given (rows, 2) image `sizes`."""
    max_value = np.nanmax(values)
    has_box = ~np.isnan(values).any(1)
    if max_value <= 1 + TOLERANCE_FRACTION:
        return ["fraction"]
    has_enough_boxes = len(np.unique(values[has_box], axis=0)) >= MIN_BOXES_TO_INFER_ENCODING
    for unit in ("percent", "thousandth"):
        is_in_range = BOX_UNITS[unit] / 3 < max_value <= BOX_UNITS[unit] + 1
        if has_enough_boxes and is_in_range and np.median(sizes.max(1)) > 2.5 * BOX_UNITS[unit]:
            return [unit, "pixel"]  # as pixels, every box would lie in its image's top left corner
    return ["pixel"]


def find_invalid_boxes(
    table: pd.DataFrame, encoding: BoxEncoding, allow_zero_area: bool, check_bounds: bool = False
) -> list[str]:
    """Return an error message for each box of `table` that is invalid under `encoding`.

    Args:
        table: A sentence table.
        encoding: The format and unit of its boxes.
        allow_zero_area: Whether to accept a box with no area, which a mask one pixel wide produces.
        check_bounds: Whether to check each box against the `width` and `height` of its image.
    """
    sizes = table[["width", "height"]].to_numpy()
    error_masks = _compute_error_masks(
        encoding.convert_to_corners(table[BOX_COLUMNS].to_numpy(), sizes),
        sizes if check_bounds else None,
        allow_zero_area,
    )
    messages = (
        f"{row.origin}: the box ({row.x1:g}, {row.y1:g}, {row.x2:g}, {row.y2:g}) {template.format(row=row)}"
        for template, mask in error_masks.items()
        for row in table[mask].itertuples()
    )
    return list(dict.fromkeys(messages))  # the sentences of one ref share its box


def _compute_error_masks(boxes: np.ndarray, sizes: np.ndarray | None, allow_zero_area: bool) -> dict[str, np.ndarray]:
    """Map each error message template to a mask of the `boxes` that it applies to. `sizes=None` skips the bounds."""
    is_missing = np.isnan(boxes)
    sides = boxes[:, 2:] - boxes[:, :2]
    is_inverted = (sides < 0 if allow_zero_area else sides <= 0).any(1)
    error_masks = {
        "is missing some of its four values": is_missing.any(1) & ~is_missing.all(1),
        "looks normalised to 0-1, unlike the others": (np.abs(boxes) <= 1 + TOLERANCE_FRACTION).all(1) & ~is_inverted,
        "is inverted or empty": is_inverted,
    }
    if sizes is not None:
        tolerance = np.maximum(TOLERANCE_PIXELS, TOLERANCE_FRACTION * sizes)
        is_outside = ((boxes[:, :2] < -tolerance) | (boxes[:, 2:] > sizes + tolerance)).any(1)
        error_masks["is outside its {row.width} x {row.height} image"] = is_outside
    return error_masks
