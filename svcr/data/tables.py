"""Parsing of a user's table into sentences and boxes, tolerating the ways that common tools write cells."""

import ast
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from math import nan
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
import pandas as pd

from svcr.data.boxes import FORMATS, BoxEncoding, find_invalid_boxes
from svcr.data.coco import is_label_studio, parse_coco_sentences, parse_label_studio_sentences
from svcr.data.discovery import find_image_directory
from svcr.data.files import MAX_ANNOTATION_BYTES, decode_text, open_annotation_file
from svcr.data.rows import READERS, Row, find_extra_columns, find_known_columns
from svcr.data.sentences import (
    BOX_COLUMNS,
    Annotations,
    Sentence,
    build_sentence_table,
    find_invalid_sentences,
    raise_row_errors,
)
from svcr.display import FORMULA_PREFIXES
from svcr.errors import SvcrError

MAX_TABLE_BYTES = 256 * 2**20
BOX_COLUMN_FORMATS = {  # column names -> the box formats that they may contain
    "x1 y1 x2 y2": ("xyxy",),
    "x y w h": ("xywh",),
    **dict.fromkeys(["x0 y0 x1 y1", "left top right bottom"], ("xyxy",)),
    **dict.fromkeys(
        [f"{start} {size}" for start in ("x y", "x1 y1", "left top") for size in ("w h", "width height")], ("xywh",)
    ),
    **dict.fromkeys(["cx cy w h", "cx cy width height"], ("cxcywh",)),
    "bbox": FORMATS,
}
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_LIST = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED})\s*(?:,\s*)?)*[\])}}]")
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")  # as NumPy 2 prints one
_BOX_AS_TEXT = re.compile(r"\[+\s*[\d.]+(\s*,\s*[\d.]+){3}\s*\]+")
_BRACKETED = re.compile(r"""\[\s*\]|[\[({]\s*(['"{]|None|null|np\.).*[\])}]""", re.DOTALL)
_MISSING_VALUES = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_FORMULA_QUOTE = re.compile(f"^'(?=[{re.escape(FORMULA_PREFIXES)}])")  # added by format_spreadsheet_csv
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")
# Matches 1.250, whose separator may group thousands, but not 340.850: no image is 20,000 pixels wide.
_AMBIGUOUS_THOUSANDS = re.compile(r"[+-]?([1-9]|1\d)[.,]\d{3}")


def read_table(
    paths: Path | Sequence[Path],
    data_directory: Path | None = None,
    needs_boxes: bool = True,
    box_format: str | None = None,
    box_unit: str | None = None,
    for_evaluation: bool = True,
) -> Annotations:
    """Read and validate one table, or all of its shards.

    Sentences share a ref only if they are in one list cell or have the same `ref` value, never because of their box.

    Args:
        paths: The table, or its shards.
        data_directory: If given, the conventional image directories under it are searched too.
        needs_boxes: Whether invalid boxes are an error.
        box_format: One of `boxes.FORMATS`. If None, it is inferred.
        box_unit: A key of `boxes.BOX_UNITS`. If None, it is inferred.
        for_evaluation: With `needs_boxes`, rejects Label Studio tasks that have several rectangles for one phrase.
    """
    files = [paths] if isinstance(paths, Path) else list(paths)
    sentences: list[Sentence] = []
    errors: list[str] = []
    formats: tuple[str, ...] = ("xyxy",)
    directory_hints: list[Path] = []
    for path in files:
        suffix = path.suffix.lower()
        if suffix not in READERS:
            raise SvcrError(f"Cannot read {path} as a table. Save it as one of {', '.join(READERS)}.")
        with _open_table(path) as content:
            if isinstance(content, dict) and "images" in content:
                file_sentences = list(parse_coco_sentences(content))
                formats = (box_format or "xywh",)
                box_unit = box_unit or "pixel"
                recorded_directory = (content.get("info") or {}).get("image_folder")
                directory_hints = [Path(recorded_directory)] if recorded_directory else []
            elif isinstance(content, list) and is_label_studio(content):
                file_sentences = list(
                    parse_label_studio_sentences(content, path.parent, needs_boxes and for_evaluation)
                )
                box_unit = "pixel"
            else:
                rows = list(READERS[suffix](content, find_known_columns))
                file_sentences, formats, file_errors = _parse_rows(rows, needs_boxes, box_format)
                errors += [f"{path.name} {error}" for error in file_errors]
            if not file_sentences and not errors:
                raise ValueError("it has no phrase: expected an image or annotation caption, or a region's text")
        sentences += [
            sentence._replace(ref=(path, sentence.ref), origin=f"{path.name} {sentence.origin}")
            for sentence in file_sentences
        ]

    table = build_sentence_table(sentences)
    if len(table):
        table["path"] = table["path"].str.replace("\\", "/")
        image_directory = find_image_directory(
            table["path"].unique().tolist(), files[0], data_directory, directory_hints
        )
        table["path"] = table["path"].map({name: str(image_directory / name) for name in table["path"].unique()})
    errors += find_invalid_sentences(table)
    if needs_boxes and len(formats) == 1 and box_unit in (None, "pixel") and table[BOX_COLUMNS].max(axis=None) > 1.01:
        # Bounds are checked later, when the image sizes are known.
        errors += find_invalid_boxes(table, BoxEncoding(formats[0]), allow_zero_area=False)
    raise_row_errors(errors, files[0])
    return Annotations(
        table,
        needs_boxes=needs_boxes,
        files=files,
        box_formats=formats,
        box_unit=box_unit,
        is_format_explicit=bool(box_format),
    )


@contextmanager
def _open_table(path: Path) -> Iterator[Any]:
    """Yield the input of a row reader: the parsed content of a .json file, or else a binary stream."""
    suffix = path.suffix.lower()
    max_bytes = MAX_ANNOTATION_BYTES if suffix in (".parquet", ".json") else MAX_TABLE_BYTES
    with open_annotation_file(path, "a table", max_bytes) as stream:
        yield json.loads(decode_text(stream.read())) if suffix == ".json" else stream


def read_extra_columns(paths: Sequence[Path]) -> dict[str, dict[str, Any]]:
    """Map each row's `origin` to its scalar values in the columns that `read_table` ignores."""
    extra_columns: dict[str, dict[str, Any]] = {}
    for path in paths:
        with _open_table(path) as content:
            if not (isinstance(content, dict) or (isinstance(content, list) and is_label_studio(content))):
                rows = READERS[path.suffix.lower()](content, find_extra_columns)
                extra_columns |= {f"{path.name} {origin}": _select_json_scalars(cells) for origin, cells in rows}
    return extra_columns


def _select_json_scalars(cells: dict[str, Any]) -> dict[str, Any]:
    """Return the scalar `cells` as JSON-serializable values."""
    values: dict[str, Any] = {}
    for name, cell in cells.items():
        if isinstance(cell, bytes | list | dict):
            continue
        if pd.isna(cell):
            values[name] = None
        else:
            values[name] = cell if isinstance(cell, str | int | float) else str(cell)
    return values


def read_data_frame(frame: pd.DataFrame, needs_boxes: bool) -> tuple[Annotations, dict[str, dict[str, Any]]]:
    """Convert `frame` like `read_table`, with image paths relative to the working directory.

    Returns:
        The annotations, and the extra columns in the form that `read_extra_columns` returns.
    """
    records = (
        frame.rename(columns=str).map(lambda cell: str(cell) if isinstance(cell, Path) else cell).to_dict("records")
    )
    try:
        rows = list(READERS[".json"](records, find_known_columns))
        sentences, formats, errors = _parse_rows(rows, needs_boxes, None)
    except ValueError as error:
        raise SvcrError(f"Cannot read the data frame as a table: {error}.") from None
    table = build_sentence_table(sentences)
    raise_row_errors(errors + find_invalid_sentences(table), "the data frame")
    table["path"] = table["path"].map(os.path.abspath)
    extra_columns = {
        origin: _select_json_scalars(cells) for origin, cells in READERS[".json"](records, find_extra_columns)
    }
    return Annotations(table, needs_boxes=needs_boxes, box_formats=formats, box_unit=None), extra_columns


def _parse_rows(
    rows: list[Row], needs_boxes: bool, box_format: str | None
) -> tuple[list[Sentence], tuple[str, ...], list[str]]:
    """Return the sentences of the valid rows, their possible box formats, and an error message for each other row."""
    if not rows:
        raise ValueError("it has no rows")
    columns = {column for _, cells in rows for column in cells}
    box_columns, formats = _select_box_columns(columns, needs_boxes, box_format)
    size_columns = [
        side if side not in box_columns and f"image_{side}" not in columns else f"image_{side}"
        for side in ("width", "height")
    ]
    decimal_separator = detect_decimal_separator(cells.get(column) for _, cells in rows for column in box_columns)
    sentences, errors = [], []
    for origin, cells in rows:
        try:
            image = _parse_text_cell(cells.get("image"), "image")
            texts = _parse_texts(cells.get("text"))
            if not image:
                raise ValueError("it has no image path")
            size = [
                round(np.nan_to_num(parse_coordinate(cells.get(column), decimal_separator))) for column in size_columns
            ]
            try:
                x1, y1, x2, y2 = _parse_box(cells, box_columns, decimal_separator)
            except ValueError:
                if needs_boxes:
                    raise
                x1, y1, x2, y2 = 0, nan, nan, nan  # an incomplete box, reported later with the other invalid boxes
        except ValueError as error:
            errors.append(f"{origin}: {error}")
            continue
        ref_label = str(cells.get("ref")).strip()
        ref = origin if ref_label.lower() in _MISSING_VALUES else (image, ref_label)
        width, height = size if all(size) else (0, 0)
        sentences += [Sentence(ref, image, text, x1, y1, x2, y2, origin, width, height) for text in texts]
    return sentences, formats, errors


def _select_box_columns(
    columns: Set[str], needs_boxes: bool, box_format: str | None
) -> tuple[list[str], tuple[str, ...]]:
    """Return the names of the box columns among `columns`, and the formats that they may contain."""
    if missing := [column for column in ("image", "text") if column not in columns]:
        raise ValueError(f"it has no column named {' or '.join(missing)}")
    for names, formats in BOX_COLUMN_FORMATS.items():
        if columns >= set(names.split()):
            if box_format and formats == ("xyxy",) and box_format != "xyxy":
                raise SvcrError(
                    f"The columns {names.replace(' ', ',')} contain corners, but --box-format is {box_format}. "
                    "Remove that option, or extract this split separately."
                )
            return names.split(), (box_format,) if box_format else formats
    partial_columns = [column for column in [*BOX_COLUMNS, "x", "y", "w", "h", "cx", "cy"] if column in columns]
    if partial_columns and needs_boxes:
        raise ValueError(
            f"a box needs the columns x1,y1,x2,y2, or x,y,w,h, or bbox, and it has only {','.join(partial_columns)}"
        )
    return [], ("xyxy",)


def _parse_box(cells: dict[str, Any], columns: list[str], decimal_separator: str | None) -> list[float]:
    numbers = [cells.get(column) for column in columns]
    if columns == ["bbox"]:
        (cell,) = numbers
        numbers = cell if isinstance(cell, list) else re.findall(r"[^][(),;\s]+", _NUMPY_SCALAR.sub(r"\1", str(cell)))
        if len(numbers) == 1 and isinstance(numbers[0], list):
            (numbers,) = numbers
        if all(str(number).lower() in _MISSING_VALUES for number in numbers):
            numbers = []
        if len(numbers) not in (0, 4):
            raise ValueError(f"its bbox is not a list of four numbers: {shorten(str(cell), 80)}")
        decimal_separator = "."
    return [parse_coordinate(number, decimal_separator) for number in numbers] or [nan] * 4


def _parse_texts(cell: object) -> list[str]:
    """Return the texts of a cell. It may be a list, or the string that pandas or NumPy writes for a list."""
    if isinstance(cell, str) and _BRACKETED.fullmatch(cell.strip()):
        cell = _parse_list_literal(_NUMPY_SCALAR.sub(r"\1", cell.strip()))
    if isinstance(cell, str) and _BOX_AS_TEXT.fullmatch(cell.strip()):
        raise ValueError(f"its text {cell} is a box. Name the phrase column `text` and the box column `bbox`")
    items = [item for item in cell if item is not None] if isinstance(cell, list | tuple) else [cell]
    texts = [item.get("sent") or item.get("raw") if isinstance(item, dict) else item for item in items]
    return [_parse_text_cell(text, "text") for text in texts] or [""]


def _parse_list_literal(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if _LIST.fullmatch(text):  # NumPy writes no commas, so `literal_eval` would concatenate the strings
        return list(map(ast.literal_eval, re.findall(_QUOTED, text)))
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    if text.startswith(("[{", "['", '["')):
        raise ValueError(f"its text {text[:60]} begins like a list but cannot be parsed as one")
    return text


def _parse_text_cell(cell: object, column: str) -> str:
    if cell is None or cell != cell:  # Data frames write NaN for an empty cell.
        return ""
    if type(cell) not in (str, int):
        raise ValueError(f"its {column} is a {type(cell).__name__}, not text")
    text = _FORMULA_QUOTE.sub("", str(cell))
    return text.encode().decode().strip()  # encode() rejects the lone surrogates that JSON allows


def detect_decimal_separator(cells: Iterable[object]) -> str | None:
    """Return "." or "," if it is the only separator in unambiguous `cells` (12,5 but not 1,250), and else None."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    unambiguous_text = "".join(
        text for text in texts if _NUMBER.fullmatch(text) and not _AMBIGUOUS_THOUSANDS.fullmatch(text)
    )
    separators = [separator for separator in ".," if separator in unambiguous_text]
    return separators[0] if len(separators) == 1 else None


def parse_coordinate(cell: object, decimal_separator: str | None) -> float:
    """Return the number in `cell`, or NaN if it is empty. Raises ValueError if it is malformed or ambiguous."""
    text = str(cell).strip().lower()
    if text in _MISSING_VALUES:
        return math.nan
    if not _NUMBER.fullmatch(text) or math.isinf(value := float(text.replace(",", "."))):
        raise ValueError(f"{cell!r} is not a plain number of pixels, such as 1250 or 12.5")
    if isinstance(cell, str) and _AMBIGUOUS_THOUSANDS.fullmatch(text) and text[-4] != decimal_separator:
        raise ValueError(f"{cell!r} could be {text[:-4]}{text[-3:]} or {value:.4f}; write it as one of these")
    return value
