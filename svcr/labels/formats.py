"""Encoders from a table of labels to the bytes of each single-file format. docs/labels.md describes the formats.

Each encoder takes `labels`, with one row for each box, and `class_names` in the order of their ids. Boxes are
x1, y1, x2, y2 in pixels. In `labels`, `image` is the content digest, and `path` is written under the name `image`.
"""

import io
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import pandas as pd
import torch
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

from svcr.data.discovery import COCO_2014_NAME
from svcr.data.sentences import BOX_COLUMNS
from svcr.data.splits import SplitName
from svcr.display import format_spreadsheet_csv
from svcr.errors import SvcrError, format_list

OUTPUT_COLUMNS = [
    *("split", "path", "width", "height", "text", *BOX_COLUMNS),
    *("score", "present", "label", "given", "original", "mask"),
]
EXTRA_CELLS = "others"  # the internal column that holds a dict of each input row's additional cells
COLLISION_PREFIX = "input_"  # prepended to an input column whose name is reserved
MASK_FORMATS = "jsonl", "coco", "yolo"
COCO_PATH_PATTERN = re.compile(r"(?:/COCO_train2014_|/train2017/)(\d{12})\.jpg$")


class ImageIdentifier(NamedTuple):
    """How the COCO, SimREC and TransVG formats refer to an image."""

    collection: Literal["coco", "referit", "custom"]
    id: int  # negative for a custom image, so that no loader mistakes it for a COCO id
    file_name: str  # relative to the collection's directory, or absolute for a custom image


def is_model_labelled(extra_cells: object) -> bool:
    """Return whether a row's `extra_cells` have a `score` and do not set `given` to true."""
    if not isinstance(extra_cells, dict):
        return False
    cells = {name.lower(): str(cell).strip().lower() for name, cell in extra_cells.items()}
    return cells.get("score", "") not in ("", "none") and cells.get("given") != "true"


def expand_extra_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Replace the `EXTRA_CELLS` column with one column for each key, and list those in `attrs["extra_columns"]`."""
    records = [cells if isinstance(cells, dict) else {} for cells in rows[EXTRA_CELLS]]
    extra = pd.DataFrame(records, rows.index, dtype=object)
    reserved_names = {*OUTPUT_COLUMNS, *rows, "image", "class", "sentence", "origin"}
    extra = extra.rename(columns=lambda name: _avoid_collision(name, reserved_names))
    extra = extra.loc[:, ~extra.columns.duplicated()]
    expanded = rows.drop(columns=EXTRA_CELLS).join(extra)
    expanded.attrs["extra_columns"] = list(extra)
    return expanded


def _avoid_collision(name: str, reserved_names: Container[str]) -> str:
    return COLLISION_PREFIX + name if name in reserved_names else name


def get_class_names(rows: pd.DataFrame, class_column: str | None) -> pd.Series:
    """Return each row's class name.

    Args:
        rows: A result of `expand_extra_columns`.
        class_column: The column to read, or None for `text`. "label" is the input's column of that name, or else the
            detector's class. Before prediction there is no such class, so `text` is returned instead.

    Raises:
        SvcrError: If the column does not exist or has empty cells.
    """
    candidates = f"{COLLISION_PREFIX}{class_column}", class_column or "text"
    column = next((name for name in candidates if name in rows), None)
    if column is None and class_column == "label":
        return rows["text"]
    if column is None:
        available = ["label", *(name.removeprefix(COLLISION_PREFIX) for name in rows.attrs["extra_columns"])]
        raise SvcrError(f"There is no column {class_column!r}. Give --class-column one of {', '.join(available)}.")
    class_names = rows[column].astype(object).where(rows[column].notna(), "").map(str).str.strip()
    if (class_names == "").any():
        lines = [f"{row.path}: {row.text}" for row in rows.loc[class_names == "", ["path", "text"]].itertuples()]
        raise SvcrError(f"These rows have no {class_column}, so they would have no class:\n{format_list(lines)}")
    return class_names


def identify_images(labels: pd.DataFrame) -> dict[str, ImageIdentifier]:
    """Map each image path in `labels` to its collection, id and file name."""
    images: dict[str, ImageIdentifier] = {}
    for path, split in labels[["path", "split"]].drop_duplicates("path").itertuples(index=False):
        file = Path(path)
        if match := COCO_PATH_PATTERN.search(file.as_posix()):
            images[path] = ImageIdentifier("coco", int(match[1]), COCO_2014_NAME.format(id=int(match[1])))
        elif SplitName.parse(split).dataset == "referit" and file.stem.isdecimal():
            images[path] = ImageIdentifier("referit", int(file.stem), file.name)
        else:
            images[path] = ImageIdentifier("custom", -1 - len(images), path)
    return images


def encode_jsonl(labels: pd.DataFrame, class_names: Sequence[str] = ()) -> bytes:
    """Encode one JSON object for each label, with null for missing values."""
    table = _select_output_columns(labels).astype(object)
    records = table.where(table.notna(), None).to_dict("records")
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def encode_csv(labels: pd.DataFrame, class_names: Sequence[str] = ()) -> bytes:
    """Encode one CSV row for each label, with the byte order mark that Excel needs to detect UTF-8."""
    return format_spreadsheet_csv(_select_output_columns(labels)).encode("utf-8-sig")


def _select_output_columns(labels: pd.DataFrame) -> pd.DataFrame:
    columns = [column for column in [*OUTPUT_COLUMNS, *labels.attrs.get("extra_columns", [])] if column in labels]
    return labels[columns].rename(columns={"path": "image"})


def _find_common_image_directory(labels: pd.DataFrame) -> str:
    return os.path.commonpath([Path(path).parent for path in labels["path"].unique()])


def encode_label_studio(labels: pd.DataFrame, class_names: Sequence[str] = ()) -> bytes:
    """Encode one Label Studio task for each image-phrase pair, lowest score first."""
    # Label Studio serves only files below its document root, and image URLs are relative to that.
    document_root = Path(_find_common_image_directory(labels)).parent
    tasks: dict[tuple[str, str], dict[str, Any]] = {}
    for row, record in zip(labels.itertuples(), _select_output_columns(labels).to_dict("records"), strict=True):
        url = f"/data/local-files/?d={quote(Path(row.path).relative_to(document_root).as_posix())}"
        extra_cells = {name: record[name] for name in labels.attrs.get("extra_columns", []) if pd.notna(record[name])}
        task = {
            "data": extra_cells | {"image": url, "text": row.text, "path": row.path},
            "predictions": [{"model_version": "svcr", "score": row.score, "result": []}],
        }
        (prediction,) = tasks.setdefault((row.path, row.text), task)["predictions"]
        prediction["score"] = min(prediction["score"], row.score)
        prediction["result"].append(_build_label_studio_rectangle(row))
    return json.dumps(sorted(tasks.values(), key=lambda task: task["predictions"][0]["score"])).encode()


def _build_label_studio_rectangle(row: Any) -> dict[str, Any]:
    x, y, width, height = _convert_to_xywh(row)
    return {
        "id": f"box{row.Index}",
        "type": "rectanglelabels",
        "from_name": "label",
        "to_name": "image",
        "original_width": row.width,
        "original_height": row.height,
        "score": row.score,
        "value": {  # in percent of the image size
            "x": 100 * x / row.width,
            "y": 100 * y / row.height,
            "width": 100 * width / row.width,
            "height": 100 * height / row.height,
            "rotation": 0,
            "rectanglelabels": ["object"],
        },
    }


def encode_coco(labels: pd.DataFrame, class_names: Sequence[str] = ()) -> bytes:
    """Encode COCO detection annotations. `labels["class"]` holds each row's entry of `class_names`."""
    identifiers = identify_images(labels)
    image_ids = {path: image.id for path, image in identifiers.items()}
    is_all_coco = all(image.collection == "coco" for image in identifiers.values())
    if not is_all_coco or len(set(image_ids.values())) < len(image_ids):
        image_ids = {path: image_id for image_id, path in enumerate(identifiers, 1)}
    image_directory = _find_common_image_directory(labels)
    category_ids = {name: category_id for category_id, name in enumerate(class_names, 1)}
    images = [
        {
            "id": image_ids[row.path],
            "file_name": Path(row.path).relative_to(image_directory).as_posix(),
            "width": row.width,
            "height": row.height,
        }
        for row in labels.drop_duplicates("path").itertuples()
    ]
    annotations = [
        {
            "id": annotation_id,
            "image_id": image_ids[row.path],
            "category_id": category_ids[class_name],
            "bbox": _convert_to_xywh(row),
            "area": round((row.x2 - row.x1) * (row.y2 - row.y1), 2),
            "iscrowd": 0,
            "caption": row.text,
        }
        for annotation_id, (row, class_name) in enumerate(zip(labels.itertuples(), labels["class"], strict=True), 1)
    ]
    remaining_columns = _select_output_columns(labels).drop(columns=["image", "width", "height", "text", *BOX_COLUMNS])
    for annotation, cells in zip(annotations, remaining_columns.to_dict("records"), strict=True):
        if mask := cells.pop("mask", None):
            annotation |= {"segmentation": mask, "area": int(coco_mask.area(mask))}
        reserved_names = {*annotation, "segmentation", "keypoints"}
        annotation |= {_avoid_collision(name, reserved_names): cell for name, cell in cells.items() if pd.notna(cell)}
    content = {
        "info": {"description": "Model-labelled boxes, predicted by svcr", "image_folder": image_directory},
        "licenses": [],
        "categories": [
            {"id": category_id, "name": name, "supercategory": "object"} for name, category_id in category_ids.items()
        ],
        "images": images,
        "annotations": annotations,
    }
    return json.dumps(content).encode()


def encode_simrec(labels: pd.DataFrame, class_names: Sequence[str] = ()) -> bytes:
    """Encode SimREC's JSON. Every entry has one sentence, even in train, because each sentence has its own box."""
    images = identify_images(labels)
    _check_referit_not_mixed(images.values())
    entries_by_split = defaultdict(list)
    label_counts = Counter[str]()  # by image path
    for row in labels.itertuples():
        image = images[row.path]
        entries_by_split[SplitName.parse(row.split).split].append(
            {
                "iid": image.id,
                "url": image.file_name,
                "bbox": _convert_to_xywh(row),
                "cat_id": 0,
                "refs": [row.text],
                # SimREC opens a mask even to train on boxes, and every mask directory has the low ids.
                "mask_id": label_counts[row.path],
                "score": row.score,
            }
        )
        label_counts[row.path] += 1
    return json.dumps(entries_by_split).encode()


def encode_transvg(labels: pd.DataFrame, class_names: Sequence[str] = ()) -> bytes:
    """Encode TransVG's list of tuples. Its loader unpacks exactly five fields, so the score is omitted."""
    images = identify_images(labels)
    _check_referit_not_mixed(images.values())
    _check_no_exif_rotation(path for path, image in images.items() if image.collection == "custom")
    entries: list[tuple[str, str, list[float], str, list[str]]] = []
    for row in labels.itertuples():
        image = images[row.path]
        box = [row.x1, row.y1, row.x2, row.y2] if image.collection == "referit" else _convert_to_xywh(row)
        entries.append((image.file_name, "", box, row.text, []))
    stream = io.BytesIO()
    torch.save(entries, stream)
    return stream.getvalue()


def _convert_to_xywh(row: Any) -> list[float]:
    return [row.x1, row.y1, round(row.x2 - row.x1, 2), round(row.y2 - row.y1, 2)]


def _check_referit_not_mixed(images: Iterable[ImageIdentifier]) -> None:
    if len({image.collection == "referit" for image in images}) > 1:
        raise SvcrError(
            "In this format, ReferItGame's image ids collide with those of other images, so one file cannot hold "
            "both. Label the referit splits into a separate file."
        )


def _check_no_exif_rotation(paths: Iterable[str]) -> None:
    rotated_paths = []
    for path in filter(os.path.isfile, paths):  # a cached split can be labelled without its images
        with Image.open(path) as image:
            if image.getexif().get(ExifTags.Base.Orientation) in range(2, 9):
                rotated_paths.append(path)
    if rotated_paths:
        raise SvcrError(
            "TransVG ignores EXIF rotation, so it would misplace the boxes in these images. "
            f"Save them upright, or choose another --format:\n{format_list(rotated_paths)}"
        )


ENCODERS: dict[str, Callable[[pd.DataFrame, Sequence[str]], bytes]] = {
    "jsonl": encode_jsonl,
    "csv": encode_csv,
    "coco": encode_coco,
    "labelstudio": encode_label_studio,
    "simrec": encode_simrec,
    "transvg": encode_transvg,
}
FORMAT_BY_SUFFIX = {".jsonl": "jsonl", ".csv": "csv", ".json": "coco", ".pth": "transvg"}
