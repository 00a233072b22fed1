"""The sentence table that every format is read into, and validation of its rows."""

import json
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from math import nan
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from svcr.errors import SvcrError, format_list

BOX_COLUMNS = ["x1", "y1", "x2", "y2"]
MAX_SENTENCE_CHARACTERS = 10_000


class Sentence(NamedTuple):
    """One row of a sentence table. `svcr.data.annotations` describes the columns."""

    ref: Hashable  # Equal for the sentences about one object.
    path: str
    text: str
    x1: float
    y1: float
    x2: float
    y2: float
    origin: str
    width: int = 0
    height: int = 0
    targets: int = 1
    target_boxes: str = ""  # if targets > 1, their corners as JSON


@dataclass
class Annotations:
    """One split. Its table has the fields of `Sentence` as columns."""

    table: pd.DataFrame
    partition: str = ""  # "unrecorded" for SimREC's JSON, and empty for a user's table
    needs_boxes: bool = True  # if false, invalid boxes are not an error
    left_out: int = 0  # the number of sentences dropped because they or their images were unusable
    files: list[Path] = field(default_factory=list)  # the annotation files that were read
    box_formats: tuple[str, ...] = ("xyxy",)  # the formats that the table's box values may be in
    is_format_explicit: bool = False  # whether the user passed a box format
    box_unit: str | None = "pixel"  # None if it must be inferred
    is_published: bool = False  # whether it was read from a standard dataset format


def convert_xywh_to_xyxy(xywh: Sequence[float] | None) -> tuple[float, float, float, float]:
    """Convert x, y, width, height to corners. A missing box becomes four NaNs."""
    if not xywh:
        return nan, nan, nan, nan
    x, y, width, height = xywh
    return x, y, x + width, y + height


def encode_target_boxes(boxes: Sequence[Sequence[float]]) -> str:
    """Return `boxes` as JSON, or an empty string if there are none."""
    return json.dumps(boxes) if boxes else ""


def build_sentence_table(sentences: Iterable[Sentence]) -> pd.DataFrame:
    """Build a table with consecutive `ref` ids and normalized whitespace in `text`."""
    table = pd.DataFrame(list(sentences), columns=list(Sentence._fields))
    table["ref"] = pd.factorize(table["ref"])[0]
    table["text"] = pd.Series([" ".join(text.split()) for text in table["text"].tolist()], dtype="str")
    dtypes = dict.fromkeys(["ref", "width", "height"], "int64") | dict.fromkeys(BOX_COLUMNS, "float64")
    target_columns = ["targets", "target_boxes"] if (table["targets"] != 1).any() else []
    return table.astype(dtypes)[["ref", "path", "text", *BOX_COLUMNS, "width", "height", "origin", *target_columns]]


def raise_row_errors(errors: Sequence[str], source: object) -> None:
    """Raise one `SvcrError` that lists all row `errors` of `source`, if there are any."""
    if errors:
        raise SvcrError(f"Correct or remove these rows of {source}:\n{format_list(errors)}")


def find_invalid_sentences(table: pd.DataFrame) -> list[str]:
    """Return an error message for each row whose text is empty or too long."""
    lengths = table["text"].str.len()
    too_long_message = f"the phrase is over the limit of {MAX_SENTENCE_CHARACTERS:,} characters"
    return [
        *(f"{origin}: the phrase is empty" for origin in table["origin"][lengths == 0]),
        *(f"{origin}: {too_long_message}" for origin in table["origin"][lengths > MAX_SENTENCE_CHARACTERS]),
    ]
