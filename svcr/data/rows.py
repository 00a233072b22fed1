"""Row readers for CSV, TSV, JSON, JSONL, Excel and Parquet files, which map column aliases to canonical names."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, BinaryIO
from zipfile import ZipFile

import pyarrow.parquet

from svcr.data.files import MAX_ANNOTATION_BYTES, decode_text
from svcr.data.image_inspection import hash_image
from svcr.files import get_user_cache_directory, write_atomically

COLUMN_ALIASES = {  # canonical name -> groups of aliases; the first group that matches the header is used
    "image": [
        "image",
        "image_path img_path image_file image_name img picture photo",
        "file_name filename file file_path filepath path",
    ],
    "text": [
        "text",
        "sentence sent phrase phrases expression expressions caption captions query",
        "sentences answer description",
    ],
    "ref": ["ref", "ref_id"],
    "bbox": ["bbox", "box bbox_2d bounding_box"],
    **{f"{axis}1": [f"{axis}1", f"{axis}min {axis}_min"] for axis in "xy"},
    **{f"{axis}2": [f"{axis}2", f"{axis}max {axis}_max"] for axis in "xy"},
    **{f"c{axis}": [f"c{axis} {axis}c {axis}_center center_{axis} {axis}_centre centre_{axis}"] for axis in "xy"},
    **{name: [name, f"bbox_{key}"] for name, key in {"x": "x", "y": "y", "w": "width", "h": "height"}.items()},
    **{f"image_{side}": [f"image_{side} img_{side}"] for side in ("width", "height")},
    **{name: [name] for name in ("width", "height", "x0", "y0", "left", "top", "right", "bottom")},
}
_FILE_NAME = re.compile(r"\w\.[a-z]\w{2,3}\s*([,;\t|\r\n]|$)", re.IGNORECASE)
SEPARATORS = ",;\t|"
MAX_TITLE_ROWS = 50
MAX_PARQUET_ROWS = 5_000_000
PARQUET_BATCH_SIZE = 256  # rows, each of which may embed an image

# A row's origin, such as "row 12", and its cells by column name.
Row = tuple[str, dict[str, Any]]
ColumnSelector = Callable[[tuple[str, ...]], dict[str, int]]  # header -> the index of each column to read


def _read_delimited_rows(stream: BinaryIO, select_columns: ColumnSelector) -> Iterator[Row]:
    text = decode_text(stream.read())
    separator, header_number, header = _find_header(text)
    indices = select_columns(tuple(header))
    last_named_index = max(index for index, name in enumerate(header) if name.strip())
    number = header_number
    try:
        lines = io.StringIO(text, newline="")
        for _ in islice(csv.reader(lines, delimiter=separator, skipinitialspace=True), header_number):
            pass
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        for number, cells in enumerate(rows, header_number + 1):
            if not "".join(cells).strip() or cells == header:  # Concatenated files repeat their header.
                continue
            if "".join(cells[last_named_index + 1 :]).strip():
                raise ValueError(
                    f"row {number} has more cells than the header has names (a cell that contains "
                    f"{separator!r} needs double quotes around it)"
                )
            if any(re.search("[\r\n]", cell) and _FILE_NAME.search(cell) for cell in cells):
                raise ValueError(f"row {number} has a stray double quote, which joins it to the rows below")
            cells += [""] * (len(header) - len(cells))
            yield f"row {number}", {column: cells[index] for column, index in indices.items()}
    except csv.Error as error:
        raise ValueError(f"row {number + 1} has a stray double quote or an oversized cell ({error})") from error


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """Return the separator, 1-based row number and cells of the header that names the image and text columns."""
    head = text[: csv.field_size_limit()]
    for separator in SEPARATORS:
        rows = csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=True)
        headers = []
        for number, cells in enumerate(islice(rows, MAX_TITLE_ROWS + 1), 1):
            if _is_header(cells):
                headers.append((separator, number, cells))
            elif headers and any(map(_FILE_NAME.search, cells)):
                break
        if headers:  # a title such as "File,Description" also matches, so use the last match before the first image
            return next(header for header in headers if header[2] == headers[-1][2])
    first_line = head.strip().partition("\n")[0].strip()[:80]
    detail = f"it begins with {first_line!r}" if first_line else "it is empty"
    raise ValueError(f"no header names the columns image and text; {detail}")


def _read_jsonl_rows(stream: BinaryIO, select_columns: ColumnSelector) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(decode_text(stream.read()), newline=None), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not one JSON object ({error.msg})") from error
        yield _convert_record_to_row(f"line {number}", record, select_columns)


def _read_json_rows(content: Any, select_columns: ColumnSelector) -> Iterator[Row]:
    if not isinstance(content, list):
        raise ValueError("it is not a list of rows, a Label Studio export, or COCO's images and annotations")
    return (_convert_record_to_row(f"row {number}", record, select_columns) for number, record in enumerate(content, 1))


def _convert_record_to_row(origin: str, record: object, select_columns: ColumnSelector) -> Row:
    if not isinstance(record, dict):
        raise ValueError(f"{origin} is not one JSON object")
    cells = list(record.values())
    return origin, {column: cells[index] for column, index in select_columns(tuple(record)).items()}


def _read_xlsx_rows(stream: BinaryIO, select_columns: ColumnSelector) -> Iterator[Row]:
    from openpyxl import load_workbook

    if sum(member.file_size for member in ZipFile(stream).infolist()) > MAX_ANNOTATION_BYTES:
        raise ValueError("its uncompressed size is over the limit of 1 GiB")
    tables = {}
    for sheet in load_workbook(stream, read_only=True, data_only=True):
        sheet.reset_dimensions()  # some programs write wrong dimensions, which would truncate the table
        rows = enumerate(sheet.values, 1)
        first_rows = (tuple(str(cell or "") for cell in cells) for _, cells in islice(rows, MAX_TITLE_ROWS + 1))
        if header := next(filter(_is_header, first_rows), None):
            tables[sheet.title] = header, rows
    if len(tables) != 1:
        raise ValueError(f"{len(tables)} of its sheets have the columns image and text, but exactly one must")
    ((header, rows),) = tables.values()
    for number, cells in rows:
        is_empty = not any(str(cell).strip() for cell in cells if cell is not None)
        if is_empty or tuple(str(cell or "") for cell in cells) == header:
            continue
        indices = select_columns(header)
        yield f"row {number}", {column: cells[index] for column, index in indices.items() if index < len(cells)}


def _read_parquet_rows(stream: BinaryIO, select_columns: ColumnSelector) -> Iterator[Row]:
    file = pyarrow.parquet.ParquetFile(stream)
    if file.metadata.num_rows > MAX_PARQUET_ROWS:
        raise ValueError(f"it is over the limit of {MAX_PARQUET_ROWS:,} rows")
    names = file.schema_arrow.names
    if not _is_header(names):
        raise ValueError(f"it needs the columns image and text, and has {', '.join(names)}")
    selected_columns = {column: names[index] for column, index in select_columns(tuple(names)).items()}
    batches = file.iter_batches(PARQUET_BATCH_SIZE, columns=list(selected_columns.values()))
    for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
        cells = {column: record[name] for column, name in selected_columns.items()}
        if select_columns is find_known_columns:
            cells["image"] = _store_embedded_image(cells["image"])
        yield f"row {number}", cells


def _store_embedded_image(image: Any) -> Any:
    """Write embedded image bytes to the user's cache and return the path, because later stages read files."""
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path")
    if not isinstance(image, bytes):
        return image
    suffix = {b"\xff\xd8": ".jpg", b"\x89P": ".png"}.get(image[:2], ".image")
    path = get_user_cache_directory() / "images" / f"{hash_image(image)}{suffix}"
    if not path.is_file() or path.read_bytes() != image:
        write_atomically(path, image)
    return str(path)


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[ .-]+", "_", name.strip().lower())


def _is_header(names: Iterable[str]) -> bool:
    normalized_names = set(map(_normalize_column_name, names))
    return all(normalized_names.intersection(" ".join(COLUMN_ALIASES[column]).split()) for column in ("image", "text"))


@lru_cache(maxsize=64)
def find_known_columns(names: tuple[str, ...]) -> dict[str, int]:
    """Map the canonical name of each recognized column to its index in the header `names`."""
    indices = {}
    for column, groups in COLUMN_ALIASES.items():
        matches_by_group = (
            [index for index, name in enumerate(names) if _normalize_column_name(name) in group.split()]
            for group in groups
        )
        if len(matches := next(filter(None, matches_by_group), [])) > 1:
            duplicates = " and ".join(names[index] for index in matches)
            raise ValueError(f"it has two columns named {column} or an alias of it: {duplicates}. Keep only one")
        if matches:
            indices[column] = matches[0]
    return indices


@lru_cache(maxsize=64)
def find_extra_columns(names: tuple[str, ...]) -> dict[str, int]:
    """Map the name of each column that labels pass through to its index in the header `names`.

    Columns that could reveal a true box, or which rows share one, are excluded.
    """
    consumed_indices = {find_known_columns(names).get(column) for column in ("image", "text")}
    excluded_columns = COLUMN_ALIASES.keys() - {"image", "text"}
    excluded_names = " ".join(group for column in excluded_columns for group in COLUMN_ALIASES[column]).split()
    return {
        name.strip(): index
        for index, name in enumerate(names)
        if index not in consumed_indices and _normalize_column_name(name) not in ["", *excluded_names]
    }


RowReader = Callable[[Any, ColumnSelector], Iterator[Row]]  # takes a binary stream, or the parsed content of a .json

PRIMARY_READERS: dict[str, RowReader] = {
    ".csv": _read_delimited_rows,
    ".tsv": _read_delimited_rows,
    ".jsonl": _read_jsonl_rows,
    ".parquet": _read_parquet_rows,
}
# These files often lie next to a table that was exported from them, so discovery prefers the primary formats.
SECONDARY_READERS: dict[str, RowReader] = {".json": _read_json_rows, ".xlsx": _read_xlsx_rows}
READERS = PRIMARY_READERS | SECONDARY_READERS
